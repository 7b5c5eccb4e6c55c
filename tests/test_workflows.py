"""Saved workflows: today's examples, the frozen ones of earlier releases, and those with the original nodes."""

import json
from pathlib import Path

import av
import pytest

from h3_kit import ROOT
from h3_kit.server import PACKS
from h3_kit.workflows.shrink import EXAMPLES, shrink_prompt
from h3_kit.workflows.usual import PATCHES, Graph, Size

FIXTURES = Path(__file__).parent / "fixtures"
FROZEN = sorted(FIXTURES.glob("frozen/*/*.api.json"))
REPLACEMENTS = json.loads((FIXTURES / "originals.expected.json").read_bytes())


def read(path):
    return json.loads(path.read_bytes())


def distinct_frozen():
    """The latest of those that are the same prompt on the miniature, but for their titles and their files' names."""
    found = {}
    for path in FROZEN:
        prompt = shrink_prompt(read(path), Graph.size)
        nodes = {key: [entry["class_type"], entry["inputs"] | {"filename_prefix": ""}] for key, entry in prompt.items()}
        found[json.dumps(nodes, sort_keys=True)] = path
    return list(found.values())


def originals():
    return shrink_prompt(read(FIXTURES / "originals.api.json"), Size(64, 64, 5))


def as_run(comfyui, outcome):
    """The widgets of each of our nodes in the prompt that the server ran, by node id."""
    _, _, prompt, *_ = comfyui.request(f"/history/{outcome.prompt_id}").json()[outcome.prompt_id]["prompt"]
    return {
        entry["class_type"]: {
            name: value for name, value in entry["inputs"].items() if not isinstance(value, list | None)
        }
        for entry in prompt.values()
        if entry["class_type"].startswith("H3Packs")
    }


@pytest.fixture(scope="module")
def known_nodes(comfyui):
    return comfyui.request("/object_info").json()


def test_every_pack_has_an_example_and_every_example_a_frozen_copy():
    assert {pack.name for pack in PACKS} <= set(EXAMPLES)
    assert set(EXAMPLES) <= {path.name.removesuffix(".api.json") for path in FROZEN}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_needs_only_the_packs_that_it_comes_with_or_names(known_nodes, name):
    nodes, home = read(EXAMPLES[name])["nodes"], EXAMPLES[name].parents[1]
    (note,) = (entry["widgets_values"][0] for entry in nodes if entry["type"] == "MarkdownNote")
    modules = {known_nodes[entry["type"]]["python_module"] for entry in nodes if entry["type"] != "MarkdownNote"}
    needed = {module.removeprefix("custom_nodes.") for module in modules if module.startswith("custom_nodes.")}
    if home != ROOT:
        assert needed == {home.name}
        return
    # H3 Fit uses h3-attn-chunk without a node of that pack.
    unseen = {"h3-attn-chunk"} if any(entry["type"] == "H3PacksFit" for entry in nodes) else set()
    assert needed | unseen == {pack.name for pack in PACKS if pack.name in note}


@pytest.mark.parametrize("pack", ["h3-cache", "h3-block-cache"])
def test_the_demo_and_the_template_of_a_cache_use_its_defaults(known_nodes, pack):
    inputs = known_nodes[PATCHES[pack]["class_type"]]["input"]["required"]
    defaults = {name: options["default"] for name, (_, options) in inputs.items() if "default" in options}
    (entry,) = (entry for entry in read(EXAMPLES[pack])["nodes"] if entry["type"] == PATCHES[pack]["class_type"])
    assert PATCHES[pack]["inputs"] == defaults
    assert entry["widgets_values"] == list(defaults.values())


@pytest.mark.parametrize("path", distinct_frozen(), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_frozen_example_runs(comfyui, path):
    prompt = shrink_prompt(read(path), Graph.size)
    for entry in prompt.values():
        if entry["class_type"] == "RandomNoise":
            entry["inputs"]["noise_seed"] = 100 + FROZEN.index(path)  # so that the server has no result to reuse
        elif entry["class_type"] == "BasicScheduler":
            entry["inputs"]["steps"] = min(entry["inputs"]["steps"], 8)  # enough for a cache to skip
    outcome = comfyui.run(prompt)
    assert {key for key, entry in prompt.items() if entry["class_type"].startswith("H3Packs")} == set(outcome.texts)
    films = [outcome.outputs[key]["images"][0] for key, entry in prompt.items() if entry["class_type"] == "SaveVideo"]
    assert bool(films) == any(entry["class_type"] == "RandomNoise" for entry in prompt.values())  # one only plans
    segments = sum(entry["class_type"].endswith("ToVideo") for entry in prompt.values())
    for film in films:
        with av.open(comfyui.file(film)) as container:
            assert [stream.type for stream in container.streams] == ["video", "audio"]
            assert container.streams.video[0].frames == Graph.size.length * segments


def test_a_summary_goes_to_this_workflows_node_after_an_equal_one_with_another_id(comfyui):
    saved = json.dumps(shrink_prompt(read(FIXTURES / "frozen/0.1.0/stack-fastest-20-steps.api.json"), Graph.size))
    for seed, node_id in enumerate(["first", "second"], 900):
        prompt = json.loads(saved.replace('"10"', f'"{node_id}"'))
        (noise,) = (entry for entry in prompt.values() if entry["class_type"] == "RandomNoise")
        noise["inputs"]["noise_seed"] = seed
        assert set(comfyui.run(prompt).texts) == {node_id}


def test_the_original_nodes_run_as_ours_with_their_values(comfyui):
    prompt = originals()
    outcome = comfyui.run(prompt)
    assert as_run(comfyui, outcome) == REPLACEMENTS
    previews = [outcome.outputs[key]["text"][0] for key, entry in prompt.items() if entry["class_type"] == "PreviewAny"]
    reserve, state = map(json.loads, previews)  # from the second output of two of them
    assert (reserve, state["chunk_tokens"]) == (6, 512)
    assert any("ultra_low_vram" in text for text in outcome.texts.values())


def test_a_script_may_leave_out_meta_and_inputs_or_use_the_first_spelling(comfyui):
    prompt = originals()
    for entry in prompt.values():
        del entry["_meta"]
        if entry["class_type"] == "MiniMaxH3Cache":
            entry["inputs"] = {"model": entry["inputs"]["model"], "resuse_threshold": 0.2}
        elif entry["class_type"] == "MiniMaxH3ResidencyStrategyT8Advanced":
            entry["inputs"] = {"strategy": "faster"}
    ran = as_run(comfyui, comfyui.run(prompt))
    assert (ran["H3PacksCache"]["reuse_threshold"], ran["H3PacksCache"]["max_steps"]) == (0.2, 2)
    assert ran["H3PacksResidencyStrategy"] == {"strategy": "faster", "policy_epoch": 0}


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("layouts/*.json")), ids=lambda path: path.stem)
def test_an_earlier_layout_of_an_original_runs_as_ours_with_its_values(comfyui, path):
    layout, prompt = read(path), originals()
    (entry,) = (entry for entry in prompt.values() if entry["class_type"] == layout["type"])
    entry["inputs"] = {name: link for name, link in entry["inputs"].items() if isinstance(link, list)} | layout[
        "inputs"
    ]
    assert as_run(comfyui, comfyui.run(prompt)) == REPLACEMENTS | layout["expected"]


def test_no_pack_takes_an_original_id(comfyui, known_nodes):
    replaced = comfyui.request("/node_replacements").json()
    ours = {old for old, news in replaced.items() if news[0]["new_node_id"] in REPLACEMENTS}
    assert len(ours) == len(PACKS)
    assert not ours & set(known_nodes)
