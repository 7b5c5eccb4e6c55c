"""Drive ComfyUI's own front end in Chromium."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from playwright.sync_api import Locator, Page, sync_playwright

from .server import Server

_NAMES = ("chromium", "chromium-browser", "google-chrome")
# No first-run dialogs, and nothing that lies over the graph.
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.VersionCompatibility.DisableWarnings": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "Comfy.Workflow.Persist": False,
}
_LISTEN = """() => {
    window.ending = null;
    for (const kind of ["success", "error", "interrupted"])
        app.api.addEventListener(`execution_${kind}`, ({detail}) => {
            window.ending = detail.exception_message ?? kind;
        }, {once: true});
}"""


def chromium() -> str | None:
    return next(filter(None, map(shutil.which, _NAMES)), None)


@dataclass(frozen=True)
class FrontEnd:
    page: Page

    def visit(self, address: str) -> None:
        self.page.goto(address)
        self.page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")

    def open(self, workflow: dict[str, Any]) -> None:
        self.page.evaluate("workflow => app.loadGraphData(workflow).then(() => {})", workflow)

    def open_template(self, name: str) -> None:
        """By its card in the template list."""
        self.page.get_by_role("button", name="Templates").click()
        self.page.get_by_role("dialog").get_by_placeholder("Search").first.fill(name)
        self.page.get_by_test_id(f"template-workflow-{name}").click()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)

    def help(self, node_type: str) -> Locator:
        """Add a node of that type to the graph, and open its help."""
        self.page.evaluate(
            """type => {
                const node = app.rootGraph.add(LiteGraph.createNode(type));
                app.canvas.centerOnNode(node);
                app.canvas.selectItems([node]);
            }""",
            node_type,
        )
        self.page.get_by_test_id("info-button").click()
        return self.page.locator(".node-help-content")

    def close_panel(self) -> None:
        self.page.get_by_test_id("properties-panel").get_by_role("button", name="Toggle properties panel").click()

    def prompt(self) -> dict[str, Any]:
        """The open workflow in API format, as Run would send it."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def missing_nodes(self) -> list[str]:
        return self.page.evaluate(
            "app.rootGraph.nodes.map(node => node.type).filter(type => !(type in LiteGraph.registered_node_types))"
        )

    def run(self) -> str:
        """Press Run. Returns "success", "interrupted" or the error's message."""
        self.page.evaluate(_LISTEN)
        with self.page.expect_response("**/api/prompt") as queued:
            self.page.get_by_test_id("queue-button").click()
        if not queued.value.ok or queued.value.json()["node_errors"]:
            return queued.value.text()
        return self.page.wait_for_function("window.ending", polling=200).json_value()

    def summary(self, node_type: str) -> Locator:
        """The box on the first node of that type, brought into view."""
        self.page.evaluate(
            """type => {
                const node = app.canvas.graph.findNodesByType(type)[0];
                for (const box of document.querySelectorAll("[data-chosen]")) delete box.dataset.chosen;
                node.widgets.find(widget => widget.type === "h3-packs-summary").element.dataset.chosen = "";
                app.canvas.ds.scale = 1;
                app.canvas.centerOnNode(node);
            }""",
            node_type,
        )
        return self.page.locator("[data-chosen]")


@contextmanager
def front_end(server: Server) -> Iterator[FrontEnd]:
    """A blank page that can reach `server` and nothing else."""
    server.request("/settings", _SETTINGS).raise_for_status()
    with sync_playwright() as playwright:
        # The route below does not see what the browser fetches for itself, so no name resolves either.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=chromium(), args=flags)
        page = browser.new_page(
            viewport={"width": 1600, "height": 1000},
            locale="en-US",
            reduced_motion="reduce",
            permissions=["clipboard-read", "clipboard-write"],
        )
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(f"{server.url}/"), lambda route: route.abort())
        yield FrontEnd(page)
