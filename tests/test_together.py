"""The packs beside each other, and beside the host's own speed-up nodes."""

import itertools
import shutil
from dataclasses import replace

import pytest
import torch

from h3_kit import ROOT, host
from h3_kit.sampling import Shape, sample, sample_counted
from h3_kit.stack import CACHES, PATCHES, wired
from h3_kit.summaries import collected_facts
from h3_kit.survival import SHORT, unpatched

# Eight steps are enough for both caches to hit.
JOB = replace(SHORT, sampler="euler", steps=8)
TWO_CHUNKS = replace(JOB, shape=Shape(2, 22, 22, 8))  # 262 rows
EXACT = [name for name in PATCHES if name not in CACHES]
DECISIONS = ("mode", "skipped_steps", "planned_bytes", "stood_down")


@pytest.fixture(scope="module")
def model(shallow):
    """Clips are compared with each other here, so the weights need no training."""
    return shallow


def orders_of(names):
    """A few orders, among which every three names come in all six of theirs."""
    left, orders = set(itertools.permutations(names, 3)), list(itertools.permutations(names))
    while left:
        yield (best := max(orders, key=lambda order: len(left.intersection(itertools.combinations(order, 3)))))
        left -= set(itertools.combinations(best, 3))


def decided(model, order):
    """The clip, its evaluations, and what the packs say that they chose."""
    with collected_facts() as facts:
        clip, evaluations = sample_counted(wired(model, order), JOB)
    return clip, evaluations, {(key, str(each[key])) for each in facts for key in DECISIONS if key in each}


@pytest.mark.parametrize("cache", CACHES)
def test_the_order_of_wiring_changes_nothing(model, cache):
    alone, evaluations = sample_counted(wired(model, [cache]), JOB)
    (first, *outcome), *others = (decided(model, order) for order in orders_of([cache, *EXACT]))
    assert outcome[0] == evaluations < JOB.steps
    assert min(first.decibels_from(alone)) > 80
    assert [(clip.equals(first), *rest) for clip, *rest in others] == [(True, *outcome)] * len(others)


@pytest.mark.parametrize("cache", CACHES)
def test_nor_when_h3_fit_switches_chunking_on_after_running_out_of_memory(model, shown, cache):
    """H3 Fit puts its wrappers outside the others, and its chunking among them."""

    def fail_in_step_2(block, extra):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return extra["original_block"](block)

    failing, (alone, evaluations) = model.clone(), sample_counted(wired(model, [cache]), JOB)
    failing.set_model_patch_replace(fail_in_step_2, "dit", "double_block", 0)
    for order in itertools.permutations([cache, "strict", "fit"]):
        calls = itertools.count(1)
        clip, count = sample_counted(wired(failing, order), JOB)
        assert (min(clip.decibels_from(alone)) > 80, count) == (True, evaluations), order
        assert shown[-1].startswith("[H3 Fit]") and "It ran out of memory in step 2" in shown[-1], order


@pytest.mark.parametrize("pair", list(itertools.combinations(PATCHES, 2)), ids=" + ".join)
def test_every_pair_in_both_orders(model, pair):
    job = TWO_CHUNKS if "low VRAM" in pair else JOB
    caches = [name for name in pair if name in CACHES][:1]
    job = job if caches else replace(job, steps=2)
    one, other = (sample(wired(model, order), job) for order in (pair, pair[::-1]))
    assert one.equals(other)
    assert (min(one.decibels_from(unpatched(model, job))) < 80) == bool(caches)
    assert not caches or min(one.decibels_from(sample(wired(model, caches), job))) > 80


def test_hold_works_around_streamed_blocks(model):
    node = host.pack_node("h3-cache", "H3PacksCache")
    held = node.execute(model, reuse="hold", reuse_threshold=1).result[0]
    alone, evaluations = sample_counted(held, TWO_CHUNKS)
    assert evaluations < JOB.steps
    assert min(sample(wired(held, ["low VRAM", "strict"]), TWO_CHUNKS).decibels_from(alone)) > 80


@pytest.mark.parametrize("order", [CACHES, CACHES[::-1]])
@pytest.mark.parametrize("steps", [8, 20])
def test_of_two_caches_the_one_that_saves_more_runs_and_the_other_says_so(model, shown, order, steps):
    job = replace(JOB, steps=steps)
    together, evaluations = sample_counted(wired(model, order), job)
    assert sum("H3 Cache is also on this model" in text for text in shown) == 1
    assert together.equals(sample(wired(model, ["cache"]), job))
    assert evaluations < sample_counted(wired(model, ["block cache"]), job)[1] < steps


@pytest.mark.parametrize("order", [CACHES, CACHES[::-1]])
def test_at_six_steps_two_caches_cost_and_give_what_stock_does(model, order):
    job = replace(JOB, steps=6)
    together, evaluations = sample_counted(wired(model, order), job)
    assert evaluations == 6
    assert together.equals(sample(model, job))


def test_a_cache_that_can_skip_nothing_yields_to_the_other(model):
    job = replace(JOB, steps=10)
    idle = host.pack_node("h3-cache", "H3PacksCache").execute(model, start_percent=0.95, end_percent=1.0).result[0]
    assert sample_counted(wired(idle, ["block cache"]), job)[1] < 10


def test_a_cache_that_is_held_back_yields_to_the_other(model, shown):
    node = host.pack_node("h3-cache", "H3PacksCache")
    both = node.execute(wired(model, ["block cache"]), start_percent=0.5).result[0]
    job = replace(JOB, steps=16)
    assert sample(both, job).equals(sample(wired(model, ["block cache"]), job))
    assert sum("H3 Block Cache is also on this model" in text for text in shown) == 1


@pytest.mark.parametrize("ours", PATCHES)
@pytest.mark.parametrize("theirs", ["EasyCache", "LazyCache"])
def test_beside_the_hosts_caches_their_result_stands(model, shown, theirs, ours):
    from comfy_extras import nodes_easycache

    def with_theirs(model):
        return getattr(nodes_easycache, f"{theirs}Node").execute(model, 0.5, 0.15, 0.95, False).result[0]

    alone, evaluations = sample_counted(with_theirs(model), JOB)
    assert evaluations < JOB.steps
    for together in (with_theirs(wired(model, [ours])), wired(with_theirs(model), [ours])):
        assert min(sample(together, JOB).decibels_from(alone)) > 80
        assert (f"{theirs} is also on this model" in shown[-1]) == (ours in CACHES)


@pytest.mark.parametrize("ours", PATCHES)
def test_beside_the_hosts_attention_node(model, ours):
    from comfy_extras import nodes_model_advanced

    if not hasattr(nodes_model_advanced, "ModelAttentionBackend"):
        pytest.skip("this host has no ModelAttentionBackend node: it came with 0.32")

    def with_theirs(model):
        return nodes_model_advanced.ModelAttentionBackend().patch(model, "pytorch attention")[0]

    for together in (lambda: with_theirs(wired(model, [ours])), lambda: wired(with_theirs(model), [ours])):
        if ours == "strict":
            with pytest.raises((ValueError, RuntimeError), match=r"override.*comfy|comfy.*override"):
                sample(together(), JOB)
        else:
            assert min(sample(together(), JOB).decibels_from(sample(wired(model, [ours]), JOB))) > 80


def test_packs_of_different_ages_work_together_or_refuse_by_name(model, tmp_path, monkeypatch):
    """Each pack has a private h3-common. This copy's is a later one."""
    import nodes

    expected = sample(wired(model, ["block cache", "low VRAM"]), JOB)

    def later_block_cache(folder, module, old, new):
        copy = shutil.copytree(ROOT / "packages/h3-block-cache/h3_block_cache", tmp_path / folder)
        source = copy / "_common" / module
        assert old in source.read_text(encoding="utf-8")
        source.write_text(source.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "H3PacksBlockCache", None)  # so that ours is put back
        node = host.load_nodes(copy)["H3PacksBlockCache"]
        return lambda model: node.execute(model).result[0]

    compatible = later_block_cache("compatible", "run/loop.py", " net=net,", " net=net, novelty=1,")
    assert sample(wired(compatible(model), ["low VRAM"]), JOB).equals(expected)
    assert sample(compatible(wired(model, ["low VRAM"])), JOB).equals(expected)

    incompatible = later_block_cache("incompatible", "run/declarations.py", "PROTOCOL = ", "PROTOCOL = 1 + ")
    for wire in (lambda: wired(incompatible(model), ["low VRAM"]), lambda: incompatible(wired(model, ["low VRAM"]))):
        with pytest.raises(RuntimeError, match=r"h3-block-cache.*Update h3-attn-chunk"):
            wire()
