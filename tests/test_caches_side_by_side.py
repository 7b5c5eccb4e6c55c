"""Which cache runs where there are two, where it is kept, and what it says of other packs."""

from dataclasses import replace

import pytest

from h3_kit import foreign, host
from h3_kit.bench.fidelity import TOLERATED_LOSS
from h3_kit.sampling import Job, Shape, sample, sample_counted
from h3_kit.stack import CACHES, wired
from h3_kit.summaries import collected_facts
from h3_kit.survival import SHORT

EIGHT = replace(SHORT, sampler="euler", steps=8)


@pytest.fixture(scope="module")
def model(shallow):
    """Steps are counted here, so the weights need no training."""
    return shallow


def holding(model, threshold):
    return host.pack_node("h3-cache", "H3PacksCache").execute(model, threshold, reuse="hold").result[0]


@pytest.mark.parametrize("hold_first", [True, False])
@pytest.mark.parametrize(
    ("sampler", "threshold", "hold_saves_more"),
    [("euler_ancestral", 0.5, True), ("euler", 0.5, True), ("euler", 0.001, False)],
)
def test_of_hold_and_the_block_cache_the_one_that_saves_more_runs(
    model, hold_first, sampler, threshold, hold_saves_more
):
    job, hold, block = replace(EIGHT, sampler=sampler), holding(model, threshold), wired(model, ["block cache"])
    clip, evaluations = sample_counted(wired(hold, ["block cache"]) if hold_first else holding(block, threshold), job)
    assert clip.equals(sample(hold if hold_saves_more else block, job))
    assert evaluations < sample_counted(block if hold_saves_more else hold, job)[1]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("enabled", [True, False])
def test_raylights_own_block_cache_is_noticed_while_it_is_on(model, shown, cache, enabled):
    theirs = model.clone()
    theirs.model_options["transformer_options"]["minimax_h3_block_cache_config"] = {"enabled": enabled}
    assert (sample_counted(wired(theirs, [cache]), EIGHT)[1] == 8) == enabled
    assert ("Raylight's own block cache is also on this model" in shown[-1]) == enabled


@pytest.mark.parametrize(
    ("cache", "block", "named"), [("cache", 0, True), ("block cache", 5, True), ("block cache", 0, False)]
)
def test_a_patch_of_a_block_that_is_left_out_is_named(trained, shown, cache, block, named):
    sample(wired(foreign.disturbed(trained, block, lambda step, hidden: hidden), [cache]), EIGHT)
    assert ("were left out in those steps: h3_kit.foreign." in shown[-1]) == named


@pytest.mark.parametrize("cache", CACHES)
def test_the_facts_are_what_was_done(model, cache):
    with collected_facts() as facts:
        _, evaluations = sample_counted(wired(model, [cache]), EIGHT)
    assert (facts[-1]["evaluations"], facts[-1]["skipped_steps"]) == (pytest.approx(evaluations), [3, 5])


@pytest.mark.parametrize(("cache", "turned_off"), [("cache", False), ("block cache", True)])
def test_the_malloc_graph_stays_on_where_nothing_of_ours_allocates_in_the_model(model, monkeypatch, cache, turned_off):
    from comfy.cli_args import args

    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)
    seen = set()
    with model.model.diffusion_model.register_forward_pre_hook(lambda *_: seen.add(args.disable_comfy_compiler)):
        assert sample_counted(wired(model, [cache]), EIGHT)[1] < 8
    assert seen == {turned_off}


@pytest.mark.card
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("widths", [30, 40])
def test_without_a_plan_the_cache_goes_to_ram_unless_there_is_room(model, shown, monkeypatch, cache, widths):
    import comfy.model_management

    sample(model, replace(EIGHT, steps=1))  # loads the weights
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_: widths * EIGHT.shape.rows * 512)
    sample(wired(model, [cache]), EIGHT)
    assert ("of RAM" in shown[-1]) == (widths == 30)


def test_four_steps_are_shortened_beside_sparse_attention_and_h3_fit(trained, shown):
    def sparse_and_fit(base):
        node = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
        sparse = node.execute(base, mode="sparse", sparse_from_rows=0).result[0]
        return host.pack_node("h3-residency", "H3PacksFit").execute(sparse).result[0]

    job = Job(sampler="euler", steps=4, shape=Shape(4, 16, 16, 8))
    stock, three = sample(trained, job), sample(sparse_and_fit(trained), replace(job, steps=3))
    clip, evaluations = sample_counted(sparse_and_fit(wired(trained, ["block cache"])), job)
    assert evaluations == 3.5
    assert any("Left out" in text for text in shown)
    pairs = zip(clip.decibels_from(stock), three.decibels_from(stock), strict=True)
    assert all(ours >= fewer - TOLERATED_LOSS for ours, fewer in pairs)
