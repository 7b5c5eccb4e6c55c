"""The packs under the real server, which keeps patched models between prompts and ends runs in its own ways."""

from dataclasses import replace

import pytest

from h3_kit.demo.takes import saved_clip, take
from h3_kit.workflows.usual import Graph, Size, node

OTHERS = ("h3-attn-chunk", "h3-strict-backend", "h3-residency")
STACKS = {
    cache: Graph(size=Size(64, 64, 5), steps=10, packs=(cache, *OTHERS)) for cache in ("h3-cache", "h3-block-cache")
}


def afresh(comfyui, graph):
    """With no patched model left from before: the server keeps only what the last prompt used."""
    comfyui.run(replace(graph, packs=(), steps=1).prompt())
    found = take(comfyui, graph.prompt())
    assert not set(graph.packs) & set(found.outcome.reused)
    assert found.evaluations < graph.steps
    return found


def with_fault(graph, kind):
    prompt = graph.prompt()
    prompt["fault"] = node("H3TestFault", guider=["guider", 0], block=77, kind=kind)  # after the first skips
    prompt["meter"]["inputs"]["guider"] = ["fault", 0]
    return prompt


def test_a_prompt_that_has_been_run_is_in_the_history_however_late_the_server_files_it(comfyui):
    comfyui.wait_until_idle()
    comfyui.request("/h3-test/file-late", {}).raise_for_status()
    outcome = comfyui.run(Graph(size=Size(64, 64, 5), steps=1).prompt())
    assert outcome.prompt_id in comfyui.request(f"/history/{outcome.prompt_id}").json()


def test_a_prompt_queued_again_with_another_seed_and_then_another_size(comfyui):
    graph = STACKS["h3-block-cache"]  # which keeps all that H3 Cache does, and hidden states too
    others = [replace(graph, seed=1), replace(graph, size=Size(96, 64, 22))]
    expected = [afresh(comfyui, changed) for changed in others]
    before = afresh(comfyui, graph)
    for changed, fresh in zip(others, expected, strict=True):
        again = take(comfyui, changed.prompt())
        assert set(graph.packs[:3]) <= set(again.outcome.reused)
        assert again.clip.equals(fresh.clip)
        assert not again.clip.equals(before.clip)
        assert all(again.outcome.texts[pack] for pack in graph.packs), "also nodes that did not execute again report"


def test_a_changed_setting_takes_effect_and_removed_packs_are_gone(comfyui):
    graph = STACKS["h3-cache"]
    stock = take(comfyui, replace(graph, packs=()).prompt())
    assert take(comfyui, graph.prompt()).evaluations < graph.steps
    prompt = graph.prompt()
    prompt["h3-cache"]["inputs"]["reuse_threshold"] = 0
    assert take(comfyui, prompt).evaluations == graph.steps
    removed = take(comfyui, replace(graph, packs=()).prompt())
    assert removed.clip.equals(stock.clip)
    assert removed.outcome.texts == {}


@pytest.mark.parametrize("graph", STACKS.values(), ids=STACKS)
def test_the_run_after_a_cancel_or_an_error_is_as_a_first_one(comfyui, graph):
    expected = afresh(comfyui, graph)

    def cancel_when_stalled(step, total):
        if total == 0:
            comfyui.request("/interrupt", {}).raise_for_status()

    for kind, ending in (("stall", "interrupted"), ("error", "error")):
        broken = comfyui.attempt(with_fault(graph, kind), cancel_when_stalled)
        assert broken.ending == ending
        assert ("a kernel failed" in broken.error) == (kind == "error")
        after = take(comfyui, graph.prompt())
        assert set(graph.packs[:3]) <= set(after.outcome.reused)
        assert after.clip.equals(expected.clip)
        assert after.evaluations == expected.evaluations


def test_two_samplers_on_one_patched_model(comfyui):
    graph = STACKS["h3-block-cache"]
    other = replace(graph, seed=5, sampler="euler", steps=8)
    alone = [afresh(comfyui, graph), take(comfyui, other.prompt())]
    prompt, second = graph.prompt(), other.prompt()
    own = ("noise", "solver", "sigmas", "guider", "meter", "sample", "latent")
    for name in own:
        inputs = second[name]["inputs"]
        links = {key: [f"{to[0]} 2", to[1]] for key, to in inputs.items() if isinstance(to, list) and to[0] in own}
        prompt[f"{name} 2"] = node(second[name]["class_type"], **inputs | links)
    both = comfyui.run(prompt)
    assert saved_clip(comfyui, both).equals(alone[0].clip)
    assert saved_clip(comfyui, both, "latent 2").equals(alone[1].clip)
    assert sorted(reading["evaluations"] for reading in both.readings) == sorted(one.evaluations for one in alone)


def test_memory_is_flat_over_three_rounds_of_runs(comfyui):
    """Each has both caches, patches made anew and kept, and errors. One tensor left by one of them would show."""
    censuses = []
    for run in range(1, 19):
        graph = replace(STACKS["h3-cache" if run % 6 in (1, 2, 3) else "h3-block-cache"], seed=run)
        if run % 6 in (2, 5):
            assert comfyui.attempt(with_fault(graph, "error")).ending == "error"
        elif run % 6 == 0:
            prompt = graph.prompt() | {"census": node("H3TestCensus", after=["sample", 0])}
            censuses.append({name: count for name, (count,) in comfyui.run(prompt).outputs["census"].items()})
        else:
            comfyui.run(graph.prompt())
    first, last = censuses[0], censuses[-1]
    assert last["tensors"] <= first["tensors"]
    assert last["tensor_bytes"] <= first["tensor_bytes"]
    assert last["resident_bytes"] - first["resident_bytes"] < 8 * 2**20  # the server's own history grows a little
