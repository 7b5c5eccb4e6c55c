"""In Chromium: a summary is current only for the graph that made it, with classic and Vue nodes."""

import itertools
import json
import re
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from h3_kit import browser
from h3_kit.workflows.shrink import shrink_workflow
from h3_kit.workflows.usual import Size

FIXTURES = Path(__file__).parent / "fixtures"
CACHE, COMPARE, STRICT = "H3PacksCache", "H3PacksCacheCompare", "H3PacksStrictAttention"
EARLIER = "From an earlier run"
RECEIPT = re.compile(r"fingerprint [0-9a-f]{12}", re.IGNORECASE)
BLOCK_CACHE = "H3PacksBlockCache"
SEEDS = itertools.count(400)
expect.set_options(timeout=30_000)


def set_ups(*names):
    return pytest.mark.parametrize("set_up", names, indirect=True, scope="module")


# Each list starts as the one before, so that pytest opens each set-up only once.
classic = set_ups("classic")
both_kinds_of_node = set_ups("classic", "vue")


@pytest.fixture(scope="module")
def set_up(request, tmp_path_factory):
    """The front end and its server. Only for a module: Playwright holds this thread's event loop while it is open."""
    if browser.chromium() is None:
        pytest.skip("needs Chromium on PATH")
    with ExitStack() as stack:
        server = request.getfixturevalue("comfyui")
        front_end = stack.enter_context(browser.front_end(server))
        settings = {"Comfy.VueNodes.Enabled": request.param == "vue", "Comfy.Workflow.Persist": True}
        server.request("/settings", settings).raise_for_status()
        front_end.visit(server.url)
        yield front_end, server


@pytest.fixture
def server(set_up):
    yield set_up[1]
    pause(set_up[1], False)


@pytest.fixture
def ui(set_up):
    with set_up[0].without_script_errors() as front_end:
        yield front_end
    front_end.close_other_tabs()


def pause(server, paused):
    server.request("/h3-test/pause", paused).raise_for_status()


def saved(name, steps=2):
    """A small workflow, with a seed for which the server has no result to reuse."""
    workflow = shrink_workflow(json.loads((FIXTURES / f"frozen/0.1.0/{name}.json").read_bytes()), Size(64, 64, 5))
    values = {"RandomNoise": [next(SEEDS), "fixed"], "BasicScheduler": ["simple", steps, 1]}
    for entry in workflow["nodes"]:
        entry["widgets_values"] = values.get(entry["type"], entry.get("widgets_values"))
    return workflow | {"id": str(uuid.uuid4())}


def text_of(ui, node_type, index=0):
    return ui.summary(node_type, index).locator("pre")


def assert_current(ui, node_type, pattern=r"\w", index=0):
    """Returns the whole text, folded lines included."""
    text = text_of(ui, node_type, index)
    expect(text).to_contain_text(re.compile(pattern))
    expect(text).not_to_contain_text(EARLIER)
    expect(text).to_be_in_viewport()
    return text.text_content()


def wait_for_chart(ui, shown):
    ui.summary(COMPARE)
    ui.page.wait_for_function(
        """([type, shown]) => {
            const [node] = app.rootGraph.findNodesByType(type);
            const onPage = document.querySelectorAll(`[data-node-id="${node.id}"] img`);
            const images = LiteGraph.vueNodesMode ? onPage : node.imgs;
            return shown ? images?.[0]?.naturalWidth > 500 : !images?.length;
        }""",
        arg=[COMPARE, shown],
        polling=100,
        timeout=30_000,
    )


def assert_empty(ui, node_type, index=0):
    ui.await_summaries()
    expect(text_of(ui, node_type, index)).to_be_empty()


def undo(ui):
    with ui.loading():
        ui.page.keyboard.press("Control+z")


@both_kinds_of_node
def test_a_bypassed_node_marks_its_summary_as_an_earlier_one(ui):
    ui.open(saved("h3-strict-backend"))
    assert ui.run() == "success"
    receipt = assert_current(ui, STRICT, RECEIPT)
    ui.edit(STRICT, "node => { node.mode = 4; }")
    assert ui.run() == "success"
    expect(text_of(ui, STRICT)).to_have_text(f"{EARLIER}:{receipt}")


@both_kinds_of_node
def test_an_ignored_node_says_so_and_only_in_the_graph_where_it_is_ignored(ui):
    workflow = saved("h3-cache")
    ui.open(workflow)
    assert ui.run() == "success"
    alone = assert_current(ui, CACHE, "steps")
    ui.insert_after(CACHE, CACHE)
    assert ui.run() == "success"
    assert_current(ui, CACHE, "^This node was ignored: a later H3 Cache node")
    assert "ignored" not in assert_current(ui, CACHE, "steps", index=1)

    for _ in range(4):  # the front end also takes its own reordering and resizing of nodes for edits
        if ui.page.evaluate("type => app.rootGraph.findNodesByType(type).length", CACHE) > 1:
            undo(ui)
    assert assert_current(ui, CACHE, "steps") == alone
    ui.edit(CACHE, "node => void node.graph.add(LiteGraph.createNode(node.type, null, {pos: [0, 2000]}))")
    expect(text_of(ui, CACHE)).to_contain_text(EARLIER)
    assert_empty(ui, CACHE, index=1)  # though it has the id of the one that ran
    ui.open(workflow)
    assert assert_current(ui, CACHE, "steps") == alone


@classic
def test_an_edit_makes_a_summary_an_earlier_one_but_a_move_or_a_seed_that_rolls_does_not(ui):
    ui.open(saved("h3-cache", steps=3))
    ui.set_widgets("RandomNoise", {"control_after_generate": "randomize"})
    ui.set_widgets("BasicScheduler", {"steps": 4})
    assert ui.run() == "success"
    summary = assert_current(ui, CACHE, "4 steps")
    ui.set_widgets("BasicScheduler", {"steps": 3})
    expect(text_of(ui, CACHE)).to_have_text(f"{EARLIER}:{summary}")
    ui.edit(CACHE, "node => { node.pos = [node.pos[0], node.pos[1] - 50]; }")
    ui.set_widgets("BasicScheduler", {"steps": 4})
    assert assert_current(ui, CACHE) == summary


@classic
def test_a_summary_is_current_with_a_primitive_that_rolls_a_muted_node_and_a_reused_sampler(ui):
    ui.open(saved("h3-cache"))
    feed = """node => {
        const primitive = node.graph.add(LiteGraph.createNode("PrimitiveNode", null, {pos: [0, 2000]}));
        primitive.connect(0, node, "noise_seed");
    }"""
    ui.edit("RandomNoise", feed)
    ui.set_widgets("PrimitiveNode", {"control_after_generate": "randomize"})
    for _ in range(2):
        assert ui.run() == "success"
        ui.await_summaries()
        assert_current(ui, CACHE)

    ui.set_widgets("PrimitiveNode", {"control_after_generate": "fixed"})
    assert ui.run() == "success"
    ui.await_summaries()
    summary = assert_current(ui, CACHE)
    ui.edit("VAEDecodeAudio", "node => { node.mode = LiteGraph.NEVER; }")
    expect(text_of(ui, CACHE)).to_contain_text(EARLIER)
    assert ui.run() == "success"
    assert assert_current(ui, CACHE) == summary


@both_kinds_of_node
def test_a_cancelled_comparison_marks_the_old_report(ui, server):
    ui.open(saved("h3-cache-compare"))
    ui.insert_after(CACHE, "H3TestPause")
    assert ui.run() == "success"
    report = assert_current(ui, COMPARE, "^Picture: ")
    wait_for_chart(ui, shown=True)
    ui.set_widgets("RandomNoise", {"noise_seed": next(SEEDS)})
    pause(server, True)
    ui.start()
    server.request("/interrupt", {}).raise_for_status()
    assert ui.ending() == "interrupted"
    expect(text_of(ui, COMPARE)).to_have_text(f"{EARLIER}:{report}")
    wait_for_chart(ui, shown=True)  # it stays with its report


@pytest.mark.parametrize(("name", "node_type"), [("h3-block-cache", BLOCK_CACHE), ("h3-cache-compare", COMPARE)])
@both_kinds_of_node
def test_a_summary_reaches_its_own_tab_while_another_is_open(ui, server, name, node_type):
    """The nodes of both tabs have the same ids."""
    ui.open(saved(name), f"idle {name}")
    ui.open(saved(name), f"running {name}")
    ui.insert_after("UNETLoader", "H3TestPause")
    pause(server, True)
    ui.start()
    ui.switch_to(f"idle {name}")
    pause(server, False)
    assert ui.ending() == "success"
    assert_empty(ui, node_type)
    if node_type == COMPARE:
        wait_for_chart(ui, shown=False)
    ui.switch_to(f"running {name}")
    assert_current(ui, node_type)
    if node_type == COMPARE:
        wait_for_chart(ui, shown=True)


@classic
def test_another_packs_node_of_the_same_id_gets_no_summary(ui, server):
    workflow = saved("h3-strict-backend")
    ui.open(workflow, "ours")
    ui.insert_after("UNETLoader", "H3TestPause")
    pause(server, True)
    ui.start()
    ui.open(json.loads(json.dumps(workflow).replace(STRICT, "H3TestPause")), "theirs")
    pause(server, False)
    assert ui.ending() == "success"
    assert ui.edit("H3TestPause", "node => node.widgets?.length ?? 0") == 0


@both_kinds_of_node
def test_summaries_outlast_an_undo_a_change_of_tabs_a_reload_and_a_reused_result(ui):
    ui.open(saved("h3-cache"), "other")
    ui.open(saved("h3-block-cache"), "kept")
    assert ui.run() == "success"
    summary = assert_current(ui, BLOCK_CACHE)
    ui.edit("RandomNoise", "node => { node.title = 'to be undone'; }")

    def switch_tabs(ui):
        ui.switch_to("other")
        ui.switch_to("kept")

    def reload(ui):
        ui.reload()
        ui.wait_for_tab("kept")

    for leave in (undo, switch_tabs, reload):
        leave(ui)
        assert assert_current(ui, BLOCK_CACHE) == summary, leave.__name__
    assert ui.run() == "success"
    assert assert_current(ui, BLOCK_CACHE) == summary


@classic
def test_a_report_that_came_while_the_page_was_closed_is_there_with_its_chart(ui, server):
    workflow = saved("h3-cache-compare")
    ui.open(workflow, "left")
    ui.insert_after(CACHE, "H3TestPause")
    pause(server, True)
    ui.start()
    is_drafted = "id => Object.values(localStorage).some(draft => draft.includes(id) && draft.includes('H3TestPause'))"
    ui.page.wait_for_function(is_drafted, arg=workflow["id"])
    ui.page.goto("about:blank")
    pause(server, False)
    server.wait_until_idle()
    ui.visit(server.url)
    ui.wait_for_tab("left")
    assert_current(ui, COMPARE, "^Picture: ")
    wait_for_chart(ui, shown=True)


@both_kinds_of_node
def test_the_properties_panel_shows_only_inputs_and_leaves_the_box_alone(ui):
    ui.open(saved("h3-cache"))
    assert ui.run() == "success"
    assert_current(ui, CACHE)
    box = ui.summary(CACHE)
    width = box.bounding_box()["width"]
    ui.edit(CACHE, "node => app.canvas.selectItems([node])")
    ui.page.get_by_role("button", name="Toggle properties panel").click()
    panel = ui.page.get_by_test_id("properties-panel")
    expect(panel).to_contain_text("reuse_threshold")
    expect(panel).not_to_contain_text("text-preview")
    assert ui.summary(CACHE).bounding_box()["width"] == pytest.approx(width, abs=1)
    ui.close_panel()


@both_kinds_of_node
def test_details_unfold_without_becoming_an_edit_and_copy_takes_them(ui):
    ui.open(saved("h3-cache-compare"))
    ui.edit(COMPARE, "node => node.setSize([400, node.computeSize()[1]])")
    assert ui.run() == "success"
    assert_current(ui, COMPARE)
    box, text = ui.summary(COMPARE), text_of(ui, COMPARE)
    assert len(text.inner_text().splitlines()) == 2
    wait_for_chart(ui, shown=True)
    height = ui.edit(COMPARE, "node => node.serialize().size[1]")
    box.get_by_role("button", name="Details").click()
    expect(text).to_contain_text(re.compile(r"stock +2 +2 "), use_inner_text=True)
    ui.page.wait_for_function("box => box.scrollHeight <= box.clientHeight + 1", arg=text.element_handle())
    assert ui.edit(COMPARE, "node => node.serialize().size[1]") == height

    copy = ui.summary(COMPARE).get_by_role("button", name="Copy")
    assert copy.bounding_box()["y"] >= text.bounding_box()["y"] + text.bounding_box()["height"] - 1
    copy.dispatch_event("click")
    report = ui.page.evaluate("navigator.clipboard.readText()")
    assert report.startswith("Picture: ")
    assert "\n| stock | 2 | 2 |" in report


@classic
def test_a_summary_outlasts_folding_and_follows_the_values_on_the_subgraph_node(ui):
    """The official workflows keep the model and its sampler in a subgraph, with a seed that rolls."""

    def enter():
        ui.page.evaluate("""() => {
            const outer = app.rootGraph.nodes.find(node => node.subgraph);
            app.canvas.openSubgraph(outer.subgraph, outer);
        }""")

    ui.open(saved("h3-strict-backend"))
    # Folding moves the text and the seed of these to the subgraph node. They lead to no output, so they never run.
    chain = """node => ["CLIPTextEncode", "KSampler", "VAEDecode"]
        .map(type => node.graph.add(LiteGraph.createNode(type, null, {pos: [0, 2000]})))
        .reduce((source, target) => (source.connectByType(0, target, source.outputs[0].type), target)) && null"""
    ui.edit(STRICT, chain)
    assert ui.run() == "success"
    receipt = assert_current(ui, STRICT, RECEIPT)
    fold = """node => {
        const inner = node.graph.nodes.filter(other => /H3|Guider|TextEncode|KSampler$/.test(other.type));
        return node.graph.convertToSubgraph(new Set(inner)).node.type;
    }"""
    subgraph = ui.edit(STRICT, fold)
    assert ui.edit(subgraph, "node => node.widgets.map(widget => widget.name).sort()") == ["seed", "text"]
    enter()
    assert assert_current(ui, STRICT, RECEIPT) == receipt
    assert ui.run() == "success"
    assert_current(ui, STRICT, RECEIPT)
    ui.page.evaluate("app.canvas.setGraph(app.rootGraph)")
    ui.edit(subgraph, "node => { node.widgets.find(widget => widget.name === 'text').value = 'red up low'; }")
    enter()
    expect(text_of(ui, STRICT)).to_contain_text(EARLIER)


@classic
def test_a_refusal_is_readable_on_its_node(ui):
    ui.open(saved("h3-cache"))
    ui.set_widgets(CACHE, {"start_percent": 0.9, "end_percent": 0.1})
    message = ui.run().strip()
    assert re.search("start_percent.*end_percent", message)
    expect(ui.page.get_by_test_id("error-overlay")).to_contain_text("H3 Cache")
    assert assert_current(ui, CACHE) == message


@both_kinds_of_node
def test_a_summary_is_text_and_never_markup(ui):
    text = "f.<locals>.g <img src=x> & <b>co</b> `x` [a|http://127.0.0.1/]"
    ui.open(saved("h3-cache"))
    ui.edit(CACHE, f"node => void app.api.dispatchCustomEvent('progress_text', {{text: '{text}', nodeId: node.id}})")
    assert assert_current(ui, CACHE) == text


@classic
def test_run_works_though_every_function_of_our_scripts_throws(set_up):
    """As after an update of the front end that we have not foreseen."""
    ui = set_up[0]
    opening = re.compile(r"^( *(?:export |async |function )*(?!if|for|catch|guarded|constructor)\w+\(.*\) \{)$", re.M)
    sabotaged = []

    def sabotage(route):
        script, count = opening.subn(r'\1 if (window.broken) throw new Error("sabotaged");', route.fetch().text())
        sabotaged.append(count)
        route.fulfill(body=script, content_type="text/javascript")

    ui.page.route("**/extensions/h3-packs-summary/*.js", sabotage)
    try:
        ui.reload()
        assert sum(sabotaged) > 20
        assert (
            ui.page.evaluate("['queuePrompt', 'dispatchCustomEvent'].some(name => Object.hasOwn(app.api, name))")
            is False
        )
        ui.open(saved("h3-cache"))
        ui.page.evaluate("window.broken = true")
        assert ui.run() == "success"  # with a box that was made before the fault
        expect(text_of(ui, CACHE)).to_be_empty()
        ui.open(saved("h3-cache"))
        assert ui.run() == "success"
    finally:
        ui.page.unroute("**/extensions/h3-packs-summary/*.js")
        ui.reload()
