"""Drive ComfyUI's own front end in Chromium."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from playwright.sync_api import (
    Browser,
    ConsoleMessage,
    Error,
    Locator,
    Page,
    Response,
    Route,
    ViewportSize,
    sync_playwright,
)

from .server import Server

_NAMES = ("chromium", "chromium-browser", "google-chrome")
# No first-run dialogs, and nothing that lies over the graph.
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.VersionCompatibility.DisableWarnings": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Workflow.Persist": False,
    "LiteGraph.Canvas.MaximumFps": 15,  # every frame is drawn by the CPU
}
WINDOW: ViewportSize = {"width": 1366, "height": 768}  # a small laptop's, on which everything must still be readable
_LISTEN = """() => {
    window.ending = window.started = null;
    app.api.addEventListener("execution_start", () => { window.started = true; }, {once: true});
    for (const kind of ["success", "error", "interrupted"])
        app.api.addEventListener(`execution_${kind}`, ({detail}) => {
            window.ending = detail.exception_message ?? kind;
        }, {once: true});
}"""
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
_SETTLED = """() => app.rootGraph.nodes.every(node => {
    const box = node.widgets?.find(widget => widget.type === "h3-packs-summary")?.element;
    if (box) return box.querySelector("pre").textContent && box.querySelector("img").complete;
    const drawn = LiteGraph.vueNodesMode
        ? document.querySelector(`[data-node-id="${node.id}"] :is(img[src*="/view?"], video)`)
        : node.imgs ?? node.videoContainer;
    return drawn || !app.nodeOutputs[node.id]?.images?.length;
})"""


def chromium() -> str | None:
    return next(filter(None, map(shutil.which, _NAMES)), None)


def _is_queueing(response: Response) -> bool:
    return response.request.method == "POST" and response.url.endswith("/api/prompt")


@dataclass(frozen=True)
class FrontEnd:
    page: Page

    def visit(self, address: str) -> None:
        self.page.goto(address)
        self.page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")

    def reload(self) -> None:
        self.visit(self.page.url.split("?")[0].split("#")[0])

    def set(self, setting: str, value: Any) -> None:
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [setting, value])

    def open(self, workflow: dict[str, Any], name: str | None = None) -> None:
        """In a new tab."""
        self.page.evaluate(
            "([workflow, name]) => app.loadGraphData(workflow, true, true, name).then(() => {})", [workflow, name]
        )

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around what makes the front end load a graph, such as an undo. It waits until the nodes are new ones."""
        self.page.evaluate("window.before = app.rootGraph.nodes[0], null")
        yield
        self.page.wait_for_function("app.rootGraph.nodes.length && !app.rootGraph.nodes.includes(window.before)")

    @contextmanager
    def without_script_errors(self) -> Iterator["FrontEnd"]:
        """Raise for any error in our scripts, also those that the front end catches and only logs."""
        errors: list[str] = []

        def thrown(error: Error) -> None:
            errors.append(error.stack or "")

        def logged(message: ConsoleMessage) -> None:
            if message.type == "error" and "extension" in message.text:
                errors.append(message.text)

        self.page.on("pageerror", thrown)
        self.page.on("console", logged)
        yield self
        self.page.remove_listener("pageerror", thrown)
        self.page.remove_listener("console", logged)
        if ours := [error for error in errors if "h3-packs" in error]:
            raise AssertionError("\n".join(ours))

    def switch_to(self, name: str) -> None:
        self.page.locator(".workflow-tab").get_by_text(name, exact=True).click()
        self.wait_for_tab(name)

    def wait_for_tab(self, name: str) -> None:
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)

    def close_other_tabs(self) -> None:
        self.page.evaluate(
            """async () => {
                const store = app.extensionManager.workflow;
                for (const other of store.openWorkflows.filter(open => !store.isActive(open)))
                    await store.closeWorkflow(other);
            }"""
        )

    def clear(self) -> None:
        """Leave one empty tab, which costs nothing to draw."""
        self.open({"version": 0.4, "last_node_id": 0, "last_link_id": 0, "nodes": [], "links": []})
        self.close_other_tabs()

    def edit(self, node_type: str, script: str) -> Any:
        """Call the JavaScript function `script` on the first node of that type, as one step that can be undone."""
        return self.page.evaluate(
            f"""type => {{
                const result = ({script})(app.canvas.graph.findNodesByType(type)[0]);
                app.canvas.setDirty(true, true);
                app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
                return result;
            }}""",
            node_type,
        )

    def set_widgets(self, node_type: str, values: dict[str, Any]) -> None:
        script = f"""node => Object.entries({json.dumps(values)}).forEach(([name, value]) => {{
            node.widgets.find(widget => widget.name === name).value = value;
        }})"""
        self.edit(node_type, script)

    def await_summaries(self) -> None:
        """Have the page ask the server for its summaries once more, and wait until it has shown them."""
        with self.page.expect_request("**/h3-packs/shown") as asked:
            self.page.evaluate("app.api.dispatchCustomEvent('h3-packs.summary', {})")
        if (answer := asked.value.response()) is not None:
            answer.finished()
        self.page.evaluate(_TWO_FRAMES)

    def settle(self) -> None:
        """Wait until each node of ours has spoken in the last run, and each chart and video has been drawn."""
        self.await_summaries()
        self.page.wait_for_function(_SETTLED, polling=25)
        self.page.evaluate(_TWO_FRAMES)

    def insert_after(self, node_type: str, added_type: str) -> None:
        """Add a node between the first output of a node of `node_type` and all that this output feeds."""
        self.edit(
            node_type,
            f"""node => {{
                const added = node.graph.add(LiteGraph.createNode("{added_type}"));
                added.pos = [node.pos[0], node.pos[1] + 1500];
                for (const link of node.outputs[0].links.map(id => node.graph.links.get(id)))
                    added.connect(0, node.graph.getNodeById(link.target_id), link.target_slot);
                node.connect(0, added, 0);
            }}""",
        )

    def open_template(self, name: str) -> None:
        """By its card in the template list."""
        self.page.get_by_role("button", name="Templates").click()
        self.page.get_by_role("dialog").get_by_placeholder("Search").first.fill(name)
        # The search takes effect a moment later, and would close the template's page again.
        self.page.get_by_text(re.compile(r"Showing (\d+) of (?!\1 )")).wait_for()
        self.page.get_by_test_id(f"template-workflow-{name}").click()
        self.page.get_by_role("button", name="Just open").click()  # without downloading its models
        self.wait_for_tab(name)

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
        self.page.get_by_role("button", name="Node Info").click()
        return self.page.locator(".node-help-content")

    def close_panel(self) -> None:
        self.page.get_by_test_id("properties-panel").get_by_role("button", name="Toggle properties panel").click()

    def prompt(self) -> dict[str, Any]:
        """The open workflow in API format, as Run would send it."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def node_bounds(self, node_id: int) -> list[float]:
        """Left, top, width and height on the graph, with the title. A Vue node is measured on the page."""
        script = """id => {
            const node = app.rootGraph.getNodeById(id);
            if (!LiteGraph.vueNodesMode) return node.updateArea(), [...node.boundingRect];
            const shown = document.querySelector(`[data-node-id="${id}"]`);
            const top = node.pos[1] - LiteGraph.NODE_TITLE_HEIGHT;
            return shown?.offsetHeight && [node.pos[0], top, shown.offsetWidth, shown.offsetHeight];
        }"""
        return self.page.wait_for_function(script, arg=node_id).json_value()

    def missing_nodes(self) -> list[str]:
        return self.page.evaluate(
            "app.rootGraph.nodes.map(node => node.type).filter(type => !(type in LiteGraph.registered_node_types))"
        )

    def run(self) -> str:
        """Press Run. Returns "success", "interrupted", the error's message or the server's refusal."""
        return self.start() or self.ending()

    def start(self) -> str | None:
        """Press Run, and wait only until the server has begun. Returns its answer if it refuses."""
        self.page.evaluate(_LISTEN)
        with self.page.expect_response(_is_queueing) as queued:
            self.page.get_by_test_id("queue-button").click()
        if not queued.value.ok or queued.value.json()["node_errors"]:
            return queued.value.text()
        self.page.wait_for_function("window.started", polling=25)
        return None

    def ending(self) -> str:
        return self.page.wait_for_function("window.ending", polling=25).json_value()

    def summary(self, node_type: str, index: int = 0) -> Locator:
        """The box on a node of that type, brought into view. They count in the order of their ids."""
        self.page.evaluate(
            """([type, index]) => {
                const node = app.canvas.graph.findNodesByType(type).sort((a, b) => a.id - b.id)[index];
                for (const box of document.querySelectorAll("[data-chosen]")) delete box.dataset.chosen;
                node.widgets.find(widget => widget.type === "h3-packs-summary").element.dataset.chosen = "";
                app.canvas.ds.scale = 1;
                app.canvas.centerOnNode(node);
            }""",
            [node_type, index],
        )
        return self.page.locator("[data-chosen]")


@contextmanager
def launched() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        # A page's routes do not see what the browser fetches for itself, so no name resolves either.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=chromium(), args=flags)


def new_page(browser: Browser, server: Server, pixel_ratio: float = 1, files: Path | None = None) -> FrontEnd:
    """A blank page that can reach `server` and nothing else. `files` is another front end than the server's own."""
    server.request("/settings", _SETTINGS).raise_for_status()
    page = browser.new_page(
        viewport=WINDOW,
        device_scale_factor=pixel_ratio,
        locale="en-US",
        reduced_motion="reduce",
        permissions=["clipboard-read", "clipboard-write"],
    )
    page.set_default_timeout(90_000)
    page.on("dialog", lambda dialog: dialog.accept())  # the question whether to leave unsaved workflows
    page.route(re.compile(f"^(?!{re.escape(server.url)}/)"), lambda route: route.abort())
    if files is not None:
        # Chromium cannot tell that such a page is local, and would keep it from the server's websocket.
        page.context.grant_permissions(["local-network-access"])
        page.route(re.compile(f"^{re.escape(server.url)}/(?!api/)"), partial(_serve_from, files))
    return FrontEnd(page)


@contextmanager
def front_end(server: Server, pixel_ratio: float = 1) -> Iterator[FrontEnd]:
    with launched() as browser:
        yield new_page(browser, server, pixel_ratio)


def _serve_from(files: Path, route: Route) -> None:
    file = files / (unquote(urlsplit(route.request.url).path).lstrip("/") or "index.html")
    if file.is_file():
        route.fulfill(path=file)
    else:
        route.fallback()
