"""In Chromium: a summary is current only for the graph that made it, with classic and Vue nodes."""

import itertools
import json
import re
import uuid
from pathlib import Path

import pytest
from playwright.sync_api import expect

from h3_kit.workflows.shrink import shrink_workflow
from h3_kit.workflows.usual import Size

FIXTURES = Path(__file__).parents[1] / "fixtures"
CACHE, COMPARE, STRICT = "H3PacksCache", "H3PacksCacheCompare", "H3PacksStrictAttention"
EARLIER = "From an earlier run"
RECEIPT = re.compile(r"fingerprint [0-9a-f]{12}", re.IGNORECASE)
SEEDS = itertools.count(400)
expect.set_options(timeout=30_000)


def set_ups(*names):
    """Each is a front end, "newest" or "oldest", and a kind of node, "classic" or "vue"."""
    return pytest.mark.parametrize("ui", names, indirect=True)


both_kinds_of_node = set_ups("newest classic", "newest vue")
also_on_the_oldest = set_ups("newest classic", "oldest classic")
everywhere = set_ups("newest classic", "newest vue", "oldest vue")


@pytest.fixture
def server(comfyui):
    yield comfyui
    pause(comfyui, False)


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


def chart(ui):
    """The address of the one chart on Compare, once it is drawn."""
    image = ui.summary(COMPARE).locator("img")
    expect(image).to_be_visible()
    ui.page.wait_for_function("image => image.naturalWidth > 500", arg=image.element_handle())
    own = """node => node.imgs?.length || document.querySelectorAll(`[data-node-id="${node.id}"] img`).length > 1"""
    assert not ui.edit(COMPARE, own), "the front end draws one too"
    return image.get_attribute("src")


def copied(ui, node_type):
    ui.summary(node_type).get_by_role("button", name=re.compile("Cop")).dispatch_event("click")
    return ui.page.evaluate("navigator.clipboard.readText()")


def assert_empty(ui, node_type, index=0):
    ui.await_summaries()
    expect(text_of(ui, node_type, index)).to_be_empty()
    expect(ui.summary(node_type, index).locator("img")).to_be_hidden()


def undo(ui):
    with ui.loading():
        ui.page.keyboard.press("Control+z")


def undo_until(ui, node_type, script):
    """The front end also takes its own reordering and resizing of nodes for edits."""
    for _ in range(5):
        undo(ui)
        if ui.page.evaluate(f"type => ({script})(app.rootGraph.findNodesByType(type))", node_type):
            return
    pytest.fail("five undos were not enough")


def test_an_ignored_node_says_so_and_only_in_the_graph_where_it_is_ignored(ui):
    workflow = saved("h3-cache")
    ui.open(workflow)
    assert ui.run() == "success"
    alone = assert_current(ui, CACHE, "steps")
    ui.insert_after(CACHE, CACHE)
    assert ui.run() == "success"
    assert_current(ui, CACHE, "^This node was ignored: a later H3 Cache node")
    assert "ignored" not in assert_current(ui, CACHE, "steps", index=1)

    undo_until(ui, CACHE, "nodes => nodes.length === 1")
    assert assert_current(ui, CACHE, "steps") == alone
    ui.edit(CACHE, "node => void node.graph.add(LiteGraph.createNode(node.type, null, {pos: [0, 2000]}))")
    assert_empty(ui, CACHE, index=1)  # though it has the id of the one that ran


@also_on_the_oldest
def test_an_edit_or_a_bypass_makes_a_summary_an_earlier_one_but_a_move_or_a_seed_that_rolls_does_not(ui):
    ui.open(saved("h3-cache", steps=3))
    ui.set_widgets("RandomNoise", {"control_after_generate": "randomize"})
    ui.set_widgets("BasicScheduler", {"steps": 4})
    assert ui.run() == "success"
    summary = assert_current(ui, CACHE)
    ui.set_widgets("BasicScheduler", {"steps": 3})
    expect(text_of(ui, CACHE)).to_have_text(f"{EARLIER}:{summary}")
    ui.edit(CACHE, "node => { node.pos = [node.pos[0], node.pos[1] - 50]; node.title = 'mine'; }")
    ui.set_widgets("MarkdownNote", {"text": "another note"})
    ui.set_widgets("BasicScheduler", {"steps": 4})
    assert assert_current(ui, CACHE) == summary
    ui.edit(CACHE, "node => { node.mode = 4; }")
    assert ui.run() == "success"
    ui.await_summaries()
    expect(text_of(ui, CACHE)).to_have_text(f"{EARLIER}:{summary}")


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
    assert assert_current(ui, CACHE) == f"Not sampled again. {summary}"


@everywhere
def test_a_summary_and_its_chart_reach_their_own_tab_while_another_is_open(ui, server):
    """The nodes of both tabs have the same ids."""
    ui.open(saved("h3-cache-compare"), "idle")
    ui.open(saved("h3-cache-compare"), "running")
    ui.insert_after("UNETLoader", "H3TestPause")
    pause(server, True)
    ui.start()
    ui.switch_to("idle")
    pause(server, False)
    assert ui.ending() == "success"
    assert_empty(ui, COMPARE)
    assert_empty(ui, CACHE)
    ui.switch_to("running")
    assert_current(ui, CACHE)
    assert_current(ui, COMPARE, "^Picture: ")
    chart(ui)


@set_ups("newest vue")
def test_an_undo_brings_back_the_verdict_with_its_own_chart(ui):
    ui.open(saved("h3-cache-compare", steps=3))
    assert ui.run() == "success"
    first = assert_current(ui, COMPARE, r"stock +3 "), chart(ui)
    ui.set_widgets("BasicScheduler", {"steps": 2})
    assert ui.run() == "success"
    assert_current(ui, COMPARE, r"stock +2 ")
    assert chart(ui) != first[1]
    undo_until(ui, "BasicScheduler", "([node]) => node.widgets[1].value === 3")
    assert (assert_current(ui, COMPARE, r"stock +3 "), chart(ui)) == first


def test_a_cancel_is_said_and_a_mended_error_is_gone_and_never_copied(ui, server):
    ui.open(saved("h3-cache-compare"))
    ui.insert_after(CACHE, "H3TestPause")
    ui.set_widgets(COMPARE, {"cfg": 3})
    message = ui.run().strip()
    assert "needs a negative" in message
    assert assert_current(ui, COMPARE) == message
    failure = copied(ui, COMPARE)
    assert re.match(rf"{COMPARE} failed with ValueError\..*\n- Versions: h3-attn-chunk \d", failure)
    assert "negative" not in failure

    ui.set_widgets(COMPARE, {"cfg": 1})
    pause(server, True)
    ui.start()
    assert_empty(ui, COMPARE)
    server.request("/interrupt", {}).raise_for_status()
    assert ui.ending() == "interrupted"
    assert_current(ui, COMPARE, "^The run was cancelled")


def test_a_fresh_copy_of_a_template_shows_nothing_of_another_copy(ui):
    """They have the same workflow id."""
    template = saved("h3-cache")
    ui.open(template, "changed")
    ui.set_widgets("BasicScheduler", {"steps": 3})
    assert ui.run() == "success"
    assert_current(ui, CACHE)
    ui.open(template, "fresh")
    assert_empty(ui, CACHE)


def test_a_pass_keeps_its_number_names_its_sampler_and_says_if_it_was_reused(ui):
    ui.open(saved("h3-cache"))
    second_sampler = """first => {
        const add = (type) => first.graph.add(LiteGraph.createNode(type, null, {pos: [0, 2000]}));
        const [second, noise, save] = ["SamplerCustomAdvanced", "RandomNoise", "PreviewAny"].map(add);
        for (const slot of first.inputs.keys())
            first.getInputNode(slot).connect(first.getInputLink(slot).origin_slot, second, slot);
        noise.connect(0, second, 0);
        noise.widgets[1].value = "fixed";
        second.connect(0, save, 0);
        [first.title, second.title] = ["Opening", "<img src=x> & <b>Ending</b>"];
    }"""
    ui.edit("SamplerCustomAdvanced", second_sampler)
    passes = r"^Pass 1 of 2 \(Opening #\d+\): .*Pass 2 of 2 \(<img src=x> & <b>Ending</b> #\d+\): {}"
    assert ui.run() == "success"
    assert_current(ui, CACHE, passes.format("(?!Not)"))
    ui.edit("SamplerCustomAdvanced", "first => { first.getInputNode(0).widgets[0].value += 1000; }")
    assert ui.run() == "success"
    assert_current(ui, CACHE, passes.format("Not sampled again"))
    assert "Pass 1 of 2 (SamplerCustomAdvanced #" in copied(ui, CACHE), "a title is the user's own"


def test_only_a_value_that_decides_a_result_is_an_edit(ui):
    """Other packs' nodes keep a result among their values, and some do work when a prompt is made."""
    ui.open(saved("h3-cache"))
    edits = ui.page.evaluate(
        """async () => {
            const {digest} = await import("/extensions/h3-packs-summary/graph.js");
            const [node] = app.rootGraph.findNodesByType("SaveVideo"), found = [];
            for (const name of ["videopreview", "loras"]) {
                const widget = node.addWidget("text", name, {on: true}, () => {});
                widget.serializeValue = () => found.push("a prompt was made");
                const before = digest(app.rootGraph);
                widget.value = {on: false};
                if (digest(app.rootGraph) !== before) found.push(name);
            }
            const before = digest(app.rootGraph);
            node.disconnectInput(0);
            return digest(app.rootGraph) === before ? found : [...found, "a wire"];
        }"""
    )
    assert edits == ["loras", "a wire"]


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


def test_a_report_that_came_while_the_page_was_closed_is_there_with_its_chart(ui, server):
    """So is a summary of another tab that an edit had dimmed."""
    ui.open(saved("h3-cache"), "edited")
    assert ui.run() == "success"
    dimmed = f"{EARLIER}:{assert_current(ui, CACHE)}"
    ui.set_widgets("BasicScheduler", {"steps": 3})
    expect(text_of(ui, CACHE)).to_have_text(dimmed)
    ui.open(saved("h3-cache-compare"), "left")
    ui.insert_after(CACHE, "H3TestPause")
    ui.set_widgets("RandomNoise", {"control_after_generate": "randomize"})
    pause(server, True)
    with ui.page.expect_response("**/h3-packs/queued"):
        ui.start()
    ui.page.goto("about:blank")
    pause(server, False)
    server.wait_until_idle()
    ui.visit(server.url)
    ui.wait_for_tab("left")
    assert_current(ui, COMPARE, "^Picture: ")
    chart(ui)
    ui.switch_to("edited")
    expect(text_of(ui, CACHE)).to_have_text(dimmed)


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
    expect(panel).not_to_contain_text("h3-packs-summary")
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
    chart(ui)
    height = ui.edit(COMPARE, "node => node.serialize().size[1]")
    box.get_by_role("button", name="Details").click()
    expect(text).to_contain_text(re.compile(r"stock +2 +2 "), use_inner_text=True)
    ui.page.wait_for_function("box => box.scrollHeight <= box.clientHeight + 1", arg=text.element_handle())
    assert ui.edit(COMPARE, "node => node.serialize().size[1]") == height

    copy = ui.summary(COMPARE).get_by_role("button", name="Copy")
    assert copy.bounding_box()["y"] >= text.bounding_box()["y"] + text.bounding_box()["height"] - 1
    report = copied(ui, COMPARE)
    assert report.startswith("Picture: ")
    assert "\n| stock | 2 | 2 |" in report


@also_on_the_oldest
def test_a_summary_in_a_subgraph_follows_the_values_on_the_subgraph_node(ui):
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
    ui.await_summaries()
    assert assert_current(ui, STRICT) == receipt, "folding is no edit"
    seed = "app.rootGraph.nodes.find(node => node.subgraph).widgets.find(widget => widget.name === 'seed').value"
    before = ui.page.evaluate(seed)
    assert ui.run() == "success"
    assert ui.page.evaluate(seed) != before
    assert_current(ui, STRICT, RECEIPT)
    ui.page.evaluate("app.canvas.setGraph(app.rootGraph)")
    ui.edit(subgraph, "node => { node.widgets.find(widget => widget.name === 'text').value = 'red up low'; }")
    enter()
    expect(text_of(ui, STRICT)).to_contain_text(EARLIER)


def test_run_works_though_every_function_of_our_scripts_throws(pages):
    """As after an update of the front end that we have not foreseen."""
    ui = pages("newest")
    ui.set("Comfy.VueNodes.Enabled", False)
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
        ui.page.evaluate("window.broken = false")
