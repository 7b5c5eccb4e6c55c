"""The packs in ComfyUI's own front end, in Chromium."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from h3_kit import browser
from h3_kit.demo import serve
from h3_kit.server import PACKS
from h3_kit.workflows.shrink import EXAMPLES, shrink_workflow
from h3_kit.workflows.usual import Graph

FIXTURES = Path(__file__).parent / "fixtures"
HELP = {path.stem: path for pack in PACKS for path in sorted(pack.glob("*/web/docs/*.md"))}
SAYS = {
    "H3PacksCache": r"Evaluated 1\d of 20 steps",
    "H3PacksCacheCompare": r"stock +20 +20 ",
    "H3PacksBlockCache": r"Profile 8-step LoRA",
    "H3PacksAttentionChunking": r"Mode: ",
    "H3PacksLowVRAM": r"Mode: ",
    "H3PacksChunkReport": r"Peak: ",
    "H3PacksStrictAttention": r"fingerprint [0-9a-f]{12}",
    "H3PacksResidencyStrategy": r"█.*░",
    "H3PacksApplyPolicy": r"Reserving ",
}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")  # not the session: Playwright holds this thread's event loop while it is open
def visited(request):
    if browser.chromium() is None:
        pytest.skip("needs Chromium on PATH")
    server = request.getfixturevalue("comfyui")
    with browser.front_end(server) as front_end:
        front_end.visit(serve.address(server))
        front_end.page.wait_for_function("app.rootGraph.findNodesByType('H3PacksCache').length")
        yield front_end, front_end.prompt()


@pytest.fixture
def ui(visited, tmp_path):
    front_end, _ = visited
    errors = []

    def note(error):
        errors.append(error.stack)

    front_end.page.on("pageerror", note)
    yield front_end
    front_end.page.remove_listener("pageerror", note)
    assert [stack for stack in errors if "/extensions/h3-" in stack] == []


def small(path, seed):
    """On the miniature, with a seed for which the server has no result to reuse."""
    workflow = shrink_workflow(json.loads(path.read_bytes()), Graph.size)
    return with_widgets(workflow, "RandomNoise", [seed, "fixed"])


def with_widgets(workflow, node_type, values):
    (entry,) = (entry for entry in workflow["nodes"] if entry["type"] == node_type)
    entry["widgets_values"] = values
    return workflow


def ours(prompt):
    return {entry["class_type"]: entry["inputs"] for entry in prompt.values() if "H3Packs" in entry["class_type"]}


def assert_says(ui, node_type, pattern):
    text = ui.summary(node_type).locator("pre")
    expect(text).to_be_in_viewport()
    expect(text).to_contain_text(re.compile(pattern), use_inner_text=True)
    ui.page.wait_for_function(
        "box => box.scrollHeight <= box.clientHeight + 1", arg=text.element_handle(), timeout=10_000
    )


def test_five_packs_serve_one_summary_script(comfyui):
    (script,) = (path for path in comfyui.request("/extensions").json() if path.endswith("summary.js"))
    assert "registerExtension" in comfyui.request(script).text


def test_the_address_of_serve_opens_the_cache_on_the_miniature(visited):
    _, prompt = visited
    assert "H3PacksCache" in ours(prompt)
    assert Graph.checkpoint in [entry["inputs"].get("unet_name") for entry in prompt.values()]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_opens_from_the_template_list_and_runs_on_the_miniature(ui, name):
    saved = json.loads(EXAMPLES[name].read_bytes())
    ui.open_template(name)
    assert ui.missing_nodes() == []
    assert set(ours(ui.prompt())) == {entry["type"] for entry in saved["nodes"] if "H3Packs" in entry["type"]}

    ui.open(small(EXAMPLES[name], seed=200 + list(EXAMPLES).index(name)))
    before = ui.prompt()
    assert ui.run() == "success"
    for node_type in ours(before):
        assert_says(ui, node_type, SAYS[node_type])
    assert ours(ui.prompt()) == ours(before), "a summary is no input, or the next run would load the model anew"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("frozen/*/*.api.json")), ids=lambda path: path.name)
def test_a_frozen_example_opens_with_the_values_that_it_was_saved_with(ui, path):
    ui.open(json.loads(path.with_name(path.name.replace(".api", "")).read_bytes()))
    now = ours(ui.prompt())
    for node_type, inputs in ours(json.loads(path.read_bytes())).items():
        assert {name: now[node_type][name] for name in inputs} == inputs


def test_the_comparison_shows_its_chart_and_its_report_can_be_copied(ui):
    workflow = with_widgets(small(EXAMPLES["h3-cache-compare"], seed=300), "BasicScheduler", ["simple", 6, 1])
    for _ in ("sampled", "reused by the server"):
        ui.open(workflow)
        assert ui.run() == "success"
        box = ui.summary("H3PacksCacheCompare")
        ui.page.wait_for_function(
            "app.rootGraph.findNodesByType('H3PacksCacheCompare')[0].imgs?.[0].naturalWidth > 500"
        )
        box.hover()
        box.get_by_role("button", name="Copy").click()
        report = ui.page.evaluate("navigator.clipboard.readText()")
        assert report.startswith("| Run | Steps |")
        assert "\n| stock | 6 | 6 |" in report
        ui.page.evaluate("navigator.clipboard.writeText('')")


def test_a_summary_reaches_a_node_inside_a_subgraph(ui):
    """The official workflows keep the model and its sampler in one."""
    ui.open(small(EXAMPLES["h3-strict-backend"], seed=301))
    ui.page.evaluate(
        "void app.rootGraph.convertToSubgraph(new Set(app.rootGraph.findNodesByType('H3PacksStrictAttention')))"
    )
    assert ui.run() == "success"
    ui.page.evaluate("""() => {
        const outer = app.rootGraph.nodes.find(node => node.subgraph);
        app.canvas.openSubgraph(outer.subgraph, outer);
    }""")
    assert_says(ui, "H3PacksStrictAttention", SAYS["H3PacksStrictAttention"])


def test_a_refusal_is_readable_on_its_node(ui):
    workflow = small(EXAMPLES["h3-cache"], seed=302)
    ui.open(with_widgets(workflow, "H3PacksCache", [0.05, 0.9, 0.1, 2, "auto", False, "forecast"]))
    message = ui.run().strip()
    assert re.search("start_percent.*end_percent", message)
    expect(ui.page.get_by_test_id("error-overlay")).to_contain_text("H3 Cache")
    assert_says(ui, "H3PacksCache", re.escape(message))


def test_a_summary_is_text_and_never_markup(ui):
    text = "f.<locals>.g <img src=x> & <b>co</b>"
    ui.open(small(EXAMPLES["h3-cache"], seed=303))
    ui.page.evaluate(
        """text => {
            const [node] = app.rootGraph.findNodesByType("H3PacksCache");
            app.api.dispatchCustomEvent("progress_text", {text, nodeId: node.id});
        }""",
        text,
    )
    assert_says(ui, "H3PacksCache", f"^{re.escape(text)}$")


def test_the_help_of_every_node_opens(ui, comfyui):
    assert set(HELP) == {name for name in comfyui.request("/object_info").json() if name.startswith("H3Packs")}
    ui.open({"version": 0.4, "last_node_id": 0, "last_link_id": 0, "nodes": [], "links": []})
    for node_type, path in HELP.items():
        # The page that the front end makes up for a node without help has no first-level heading.
        heading = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        expect(ui.help(node_type).get_by_role("heading", level=1)).to_have_text(heading)
    ui.close_panel()


def test_the_original_nodes_are_replaced_with_their_values_and_run(ui):
    ui.open(small(FIXTURES / "originals.json", seed=304))
    assert len(ui.missing_nodes()) == len(PACKS)
    ui.page.get_by_test_id("error-overlay-see-errors").click()
    ui.page.get_by_role("button", name="Replace All").click()
    ui.close_panel()
    assert ui.missing_nodes() == []
    widgets = {
        node_type: {name: value for name, value in inputs.items() if not isinstance(value, list)}
        for node_type, inputs in ours(ui.prompt()).items()
    }
    assert widgets == json.loads((FIXTURES / "originals.expected.json").read_bytes())
    assert ui.run() == "success"
    assert_says(ui, "H3PacksStrictAttention", SAYS["H3PacksStrictAttention"])
