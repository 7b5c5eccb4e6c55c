"""The templates, the help and old workflows in ComfyUI's own front end, in Chromium."""

import itertools
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from h3_kit.demo import serve
from h3_kit.server import PACKS
from h3_kit.workflows.shrink import EXAMPLES, shrink_workflow
from h3_kit.workflows.usual import Graph

FIXTURES = Path(__file__).parents[1] / "fixtures"
HELP = {path.stem: path for pack in PACKS for path in sorted(pack.glob("*/web/docs/*.md"))}
LAYOUTS = sorted(FIXTURES.glob("layouts/*.json"))
BY_THEIR_CARDS = ("h3-cache", "stack-speed-lora")  # one of a pack, and one of the clone. The list is slow to draw.
LEAST_ZOOM = 0.7  # in a window 1366 pixels wide. Below 0.57 the front end stops drawing the nodes' text.
NARROWEST_PANEL = 235  # pixels, of the help's text
expect.set_options(timeout=30_000)


def small(path, seed, steps=None):
    """On the miniature, with a seed for which the server has no result to reuse."""
    workflow = shrink_workflow(json.loads(path.read_bytes()), Graph.size)
    for entry in workflow["nodes"]:
        if entry["type"] == "RandomNoise":
            entry["widgets_values"] = [seed, "fixed"]
        elif entry["type"] == "BasicScheduler" and steps:
            entry["widgets_values"][1] = steps
    return workflow


def ours(prompt):
    return {entry["class_type"]: entry["inputs"] for entry in prompt.values() if "H3Packs" in entry["class_type"]}


def widgets(prompt):
    return {
        node_type: {name: value for name, value in inputs.items() if not isinstance(value, list)}
        for node_type, inputs in ours(prompt).items()
    }


def assert_readable(ui, workflow):
    """After a run: no summary or note is cut off, and no node covers another."""
    ui.settle()
    cut_off = ui.page.evaluate(
        """[...document.querySelectorAll(".h3-packs-summary pre, .comfy-markdown .tiptap, .comfy-markdown-content")]
            .filter(text => text.scrollHeight > text.clientHeight + 1).map(text => text.innerText)"""
    )
    assert cut_off == []
    assert_apart(ui, workflow)


def assert_apart(ui, workflow):
    bounds = {f"{entry['type']} {entry['id']}": ui.node_bounds(entry["id"]) for entry in workflow["nodes"]}
    for (name, one), (other_name, other) in itertools.combinations(bounds.items(), 2):
        apart = [one[i] + one[i + 2] <= other[i] or other[i] + other[i + 2] <= one[i] for i in (0, 1)]
        assert any(apart), f"{name} at {one} and {other_name} at {other} overlap"


def replace_all(ui):
    ui.page.get_by_test_id("error-overlay-see-errors").click()
    ui.page.get_by_role("button", name="Replace All").click()
    ui.close_panel()
    assert ui.missing_nodes() == []


def test_five_packs_serve_one_summary_script(comfyui):
    (script,) = (path for path in comfyui.request("/extensions").json() if path.endswith("summary.js"))
    assert "registerExtension" in comfyui.request(script).text


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_demo_lists_each_example_with_its_thumbnail(comfyui, name):
    served = comfyui.request(f"/api/workflow_templates/{serve.SOURCE}/miniature-{name}.jpg")
    assert served.content == EXAMPLES[name].with_suffix(".jpg").read_bytes()


def test_the_address_of_serve_opens_the_cache_on_the_miniature(ui, first_prompts):
    prompt = first_prompts["newest"]
    assert "H3PacksCache" in ours(prompt)
    assert Graph.checkpoint in [entry["inputs"].get("unet_name") for entry in prompt.values()]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_listed_and_opens_and_can_be_read_after_a_run(comfyui, ui, name):
    saved = json.loads(EXAMPLES[name].read_bytes())
    assert any(name in listed for listed in comfyui.request("/workflow_templates").json().values())
    if name in BY_THEIR_CARDS:
        ui.open_template(name)
    else:
        ui.open(saved)
    assert ui.missing_nodes() == []
    assert set(ours(ui.prompt())) == {entry["type"] for entry in saved["nodes"] if "H3Packs" in entry["type"]}
    assert ui.page.evaluate("app.canvas.ds.scale") >= LEAST_ZOOM

    ui.open(small(EXAMPLES[name], seed=200 + list(EXAMPLES).index(name)))
    before = ui.prompt()
    assert ui.run() == "success"
    assert_readable(ui, saved)
    assert ours(ui.prompt()) == ours(before), "a summary is no input, or the next run would load the model anew"


@pytest.mark.parametrize("ui", ["newest vue"], indirect=True)
@pytest.mark.parametrize("name", ["h3-cache-compare", "stack-long-clip-16gb", "stack-speed-lora"])
def test_the_fullest_examples_can_also_be_read_with_vue_nodes(ui, name):
    workflow = small(EXAMPLES[name], seed=250)
    ui.open(workflow)
    assert ui.run() == "success"
    assert_readable(ui, workflow)


def saved_forms(path):
    """Each of our nodes as it was saved, with its sockets and its values."""
    nodes = json.loads(path.with_name(path.name.replace(".api", "")).read_bytes())["nodes"]
    return {
        json.dumps([entry["type"], [socket["name"] for socket in entry["inputs"]], entry.get("widgets_values")])
        for entry in nodes
        if "H3Packs" in entry["type"]
    }


def distinct_frozen():
    """A few, which together hold every form in which a node of ours was saved."""
    forms = {path: saved_forms(path) for path in sorted(FIXTURES.glob("frozen/*/*.api.json"))}
    left, chosen = set().union(*forms.values()), []
    while left:
        chosen.append(max(forms, key=lambda path: len(forms[path] & left)))
        left -= forms[chosen[-1]]
    return chosen


@pytest.mark.parametrize("path", distinct_frozen(), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_frozen_example_opens_with_the_values_that_it_was_saved_with(ui, path):
    ui.open(json.loads(path.with_name(path.name.replace(".api", "")).read_bytes()))
    now = ours(ui.prompt())
    for node_type, inputs in ours(json.loads(path.read_bytes())).items():
        assert {name: now[node_type][name] for name in inputs} == inputs


@pytest.mark.parametrize("node_type", HELP)
def test_the_help_of_a_node_opens_and_does_not_scroll_sideways(ui, node_type):
    page = ui.help(node_type)
    # The page that the front end makes up for a node without help has no first-level heading.
    heading = HELP[node_type].read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
    expect(page.get_by_role("heading", level=1)).to_have_text(heading)
    too_wide = page.evaluate(
        """(page, width) => {
            page.style.width = `${Math.min(width, page.offsetWidth)}px`;
            const parts = [page, ...page.querySelectorAll("*")];
            const found = parts.filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1);
            page.style.width = "";
            return found.map(part => part.innerText.slice(0, 80));
        }""",
        NARROWEST_PANEL,
    )
    ui.close_panel()
    assert too_wide == []


def test_a_users_words_find_the_right_node(ui):
    wanted = {"memory": "H3 Fit", "oom": "H3 Fit", "sparse": "H3 Strict", "faster": "H3 Cache", "sage": "H3 Strict"}
    ui.clear()
    ui.page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")  # a double click is timed
    for word, title in wanted.items():
        ui.page.locator("input[role=combobox]:focus").fill(word)
        expect(ui.page.get_by_test_id("result-item").first).to_contain_text(title)
    ui.page.keyboard.press("Enter")
    ui.page.wait_for_function("app.rootGraph.nodes[0]?.title === 'H3 Strict Attention'")
    ui.page.keyboard.press("Escape")  # the new node follows the pointer until then


def test_the_menu_shows_five_nodes_before_its_submenus(comfyui):
    known = comfyui.request("/object_info").json().values()
    first = {node["display_name"] for node in known if node["category"] == "h3-packs"}
    assert first == {"H3 Fit", "H3 Cache", "H3 Strict Attention", "H3 Cache Compare", "H3 Resume"}


def test_every_node_has_help(comfyui):
    assert set(HELP) == {name for name in comfyui.request("/object_info").json() if name.startswith("H3Packs")}


def test_the_original_nodes_are_replaced_with_their_values_and_run(ui):
    workflow = small(FIXTURES / "originals.json", seed=304)
    ui.open(workflow)
    assert len(ui.missing_nodes()) == len(PACKS)
    replace_all(ui)
    replaced = widgets(ui.prompt())
    for node_type, expected in json.loads((FIXTURES / "originals.expected.json").read_bytes()).items():
        assert {name: replaced[node_type][name] for name in expected} == expected
    assert ui.run() == "success"
    ui.settle()  # before the view moves: the front end makes a video's preview only while its node is in view
    text = ui.summary("H3PacksStrictAttention").locator("pre")
    expect(text).to_be_in_viewport()
    expect(text).to_contain_text("fingerprint", ignore_case=True)
    assert_apart(ui, workflow)


@pytest.mark.parametrize("path", LAYOUTS, ids=lambda path: path.stem)
def test_an_earlier_layout_of_an_original_is_replaced_with_its_values_and_runs(ui, path):
    layout, workflow = json.loads(path.read_bytes()), small(FIXTURES / "originals.json", seed=305, steps=2)
    (entry,) = (entry for entry in workflow["nodes"] if entry["type"] == layout["type"])
    entry["widgets_values"] = layout["widgets_values"]
    ((node_type, expected),) = layout["expected"].items()
    if linked := layout.get("linked"):
        output = {"name": "FLOAT", "type": "FLOAT", "links": [99]}
        source = {"id": 99, "type": "PrimitiveFloat", "outputs": [output], "widgets_values": [linked["value"]]}
        workflow["nodes"].append(entry | source | {"inputs": [], "properties": {}})
        workflow["links"].append([99, 99, 0, entry["id"], len(entry["inputs"]), "FLOAT"])
        entry["inputs"].append(
            {"name": linked["name"], "type": "FLOAT", "widget": {"name": linked["name"]}, "link": 99}
        )
        expected[linked["as"]] = ["99", 0]
    ui.open(workflow)
    replace_all(ui)
    inputs = ours(ui.prompt())[node_type]
    assert {name: inputs[name] for name in expected} == expected
    assert ui.run() == "success"
