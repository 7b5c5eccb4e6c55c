"""The packs beside each other, and beside the host's own speed-up nodes."""

import itertools
import shutil
from dataclasses import replace

import pytest

from h3_kit import ROOT, host
from h3_kit.sampling import Shape, sample, sample_counted
from h3_kit.stack import CACHES, PATCHES, wired
from h3_kit.survival import SHORT

# Eight steps are enough for both caches to hit.
JOB = replace(SHORT, sampler="euler", steps=8)
TWO_CHUNKS = replace(JOB, shape=Shape(2, 22, 22, 8))  # 262 rows


@pytest.mark.parametrize("cache", CACHES)
def test_all_24_orders_give_the_same_run(model, cache):
    orders = itertools.permutations([cache, "low VRAM", "strict", "policy"])
    (first, evaluations), *others = (sample_counted(wired(model, order), JOB) for order in orders)
    alone, evaluations_alone = sample_counted(wired(model, [cache]), JOB)
    assert evaluations == evaluations_alone < JOB.steps
    assert min(first.decibels_from(alone)) > 80
    assert [(clip.equals(first), count) for clip, count in others] == [(True, evaluations)] * 23


@pytest.mark.parametrize("pair", list(itertools.combinations(PATCHES, 2)), ids=" + ".join)
def test_every_pair_in_both_orders(model, pair):
    (one, one_count), (other, other_count) = (sample_counted(wired(model, o), TWO_CHUNKS) for o in (pair, pair[::-1]))
    assert one.equals(other)
    assert one_count == other_count
    assert (one_count < JOB.steps) == any(name in CACHES for name in pair)
    assert min(one.decibels_from(sample(model, TWO_CHUNKS))) > (20 if one_count < JOB.steps else 100)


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
    assert sum("Stood down: H3 Cache (h3-cache) is also on this model" in text for text in shown) == 1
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
    assert sum("Stood down: H3 Block Cache (h3-block-cache) is also on this model" in text for text in shown) == 1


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
