"""H3 Fit, on the real host."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import comfy.model_management as management
import folder_paths
import pytest
import torch

from h3_common.node.report import duration, size
from h3_kit import foreign, host, memory, summaries, weights
from h3_kit.advice import as_widget_takes
from h3_kit.bench.residency import GIB, NARROW, applied, fitted, in_mode, plan, run_peak, watched
from h3_kit.resuming import resuming
from h3_kit.sampling import Job, Shape, blocks_run, guider, references, sample, sample_guider
from h3_kit.stack import wired

JOB = Job(steps=1, shape=Shape(12, 16, 20, 65))  # 39 frames


@pytest.fixture(scope="module")
def narrow():
    return weights.random_model(NARROW, 1)


def limit_for(model, share, job=JOB):
    """The weights, and a share of what the stock run needs beside them."""
    fit = plan(model, job)["fit"]
    return fit["weights_bytes"] + share * fit["need_bytes"]


def opening(shown):
    return next(text for text in reversed(shown) if text.startswith("[H3 Fit]")).partition("] ")[2].splitlines()[:2]


def test_the_schema_is_the_contract():
    schema = host.pack_node("h3-residency", "H3PacksFit").define_schema()
    assert [entry.id for entry in schema.inputs] == ["model", "memory_limit_gib", "when_too_large"]
    assert [entry.default for entry in schema.inputs[1:]] == [0.0, "stop"]
    assert schema.inputs[2].options == ["stop", "try anyway"]


def test_with_room_to_spare_the_run_is_stock(small, with_chunking, shown):
    before, seen = management.EXTRA_RESERVED_VRAM, []

    def look(executor, x, timestep, context, options, **kwargs):
        seen.append(
            (management.EXTRA_RESERVED_VRAM, {"patches_replace", "optimized_attention_override"} & set(options))
        )
        return executor(x, timestep, context, options, **kwargs)

    model = fitted(small)
    sample(model, Job(steps=1))
    assert opening(shown)[0].startswith("Fits in ")
    assert opening(shown)[1] == "There is room to spare, so the model runs as it is."
    model.add_wrapper_with_key("diffusion_model", "look", look)
    assert sample(model, Job(steps=1)).equals(sample(small, Job(steps=1)))
    assert seen == [(before, set())]


@pytest.mark.parametrize("patch", [lambda model: model, foreign.lora, foreign.bypass_lora, foreign.control_block])
@pytest.mark.parametrize("wired_first", [True, False])
def test_it_switches_chunking_on_and_keeps_within_the_limit(narrow, with_chunking, shown, patch, wired_first):
    limit, held = limit_for(patch(narrow), 0.8), limit_for(patch(narrow), 0)
    model, plans = watched(patch(fitted(narrow, limit)) if wired_first else fitted(patch(narrow), limit))
    assert held + run_peak(model, JOB) <= limit
    assert plans[0]["mode"] == "low_vram"
    assert "Switched on H3 Low VRAM" in opening(shown)[1]


def test_each_run_is_decided_by_its_own_clip(narrow, with_chunking):
    model, plans = watched(fitted(narrow, limit_for(narrow, 0.8)))
    short = replace(JOB, shape=JOB.shape._replace(frames=2, ticks=8))
    for job in (short, JOB, replace(short, conditions=references(("image",), 72, 72)), short):
        assert min(sample(model, job).decibels_from(sample(narrow, job))) > 100
    assert [made["mode"] for made in plans] == ["stock", "low_vram", "low_vram", "stock"]


def test_low_vrams_auto_follows_the_limit(narrow):
    low_vram = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    model, state = low_vram.execute(fitted(narrow, limit_for(narrow, 0.8)), "auto").result
    sample(model, JOB)
    assert state["mode"] == "low_vram"


@pytest.mark.parametrize("cache", ["cache", "block cache"])
def test_a_cache_is_counted_for_the_steps_and_conditions_of_the_run(shallow, with_chunking, cache):
    job = Job(steps=8, sampler="euler", cfg=2.0, shape=Shape(2, 12, 12, 8))
    cached, plans = watched(wired(shallow, [cache]))
    sample(cached, job)
    limit = shallow.model_size() + plans[0]["need_bytes"] + 1
    assert shallow.model_size() + run_peak(fitted(wired(shallow, [cache]), limit), job) <= limit


@pytest.mark.parametrize("sampler", ["euler", "heun", "dpm_2"])
def test_a_cache_is_counted_for_each_answer_that_it_keeps(small, sampler):
    job = Job(steps=16, sampler=sampler, shape=Shape(2, 12, 12, 8))
    cached, plans = watched(wired(small, ["cache", "low VRAM"]))
    assert run_peak(cached, job) <= plans[0]["need_bytes"]


def test_a_clip_that_cannot_fit_stops_before_the_first_step(narrow, with_chunking, shown):
    limit = limit_for(narrow, 0.3)
    with blocks_run(narrow) as ran, pytest.raises(RuntimeError, match=r"does not fit.*try anyway") as refusal:
        sample(fitted(narrow, limit), JOB)
    assert ran == []
    assert re.match("Does not fit in the limit .*Stopped before the first step", opening(shown)[0])
    assert not re.search(r"\b(hit|span|rows|gate)\b", " ".join(opening(shown)))

    message = str(refusal.value)
    frames = int(re.search(r"set length to (\d+)", message)[1])
    shorter = JOB.shape._replace(frames=2 + (frames - 5) // 17 * 5, ticks=round(frames / 24 * 40))
    assert narrow.model_size() + run_peak(fitted(narrow, limit), replace(JOB, shape=shorter)) <= limit
    sample(fitted(narrow, GIB * float(re.search(r"set memory_limit_gib to ([\d.]+\d)", message)[1])), JOB)


def test_try_anyway_runs_on_in_the_way_that_needs_least(narrow, with_chunking, shown):
    model, plans = watched(fitted(narrow, 1, "try anyway"))
    assert min(sample(model, JOB).decibels_from(sample(narrow, JOB))) > 100
    assert (plans[0]["mode"], plans[0]["fits"]) == ("low_vram", False)
    assert "Trying anyway" in shown[0].splitlines()[0]
    first, second = opening(shown)
    assert re.match(r"Sampled 39 frames .* planned at [\d.]+ MiB, over the limit of", first)
    assert second.startswith("To make it fit, set memory_limit_gib to")


def test_a_cancelled_chunked_run_leaves_nothing_behind(small, with_chunking):
    model, job = fitted(small, 1, "try anyway"), Job(steps=2, shape=Shape(2, 8, 8, 8))
    expected = sample(model, job)

    def cancel(_):
        raise management.InterruptProcessingException

    def cancelled():
        with suppress(management.InterruptProcessingException):
            sample(model, job, cancel)

    assert memory.survivors(cancelled, collect=True) == []
    assert "h3-attn-chunk" not in model.model_options["h3_packs"]
    assert sample(model, job).equals(expected)


def test_without_h3_attn_chunk_it_says_that_it_would_help(narrow, without_chunking, shown):
    with pytest.raises(RuntimeError, match=r"does not fit.*install h3-attn-chunk"):
        sample(fitted(narrow, limit_for(narrow, 0.8)), JOB)
    sample(fitted(narrow), JOB)
    assert "h3-attn-chunk" not in shown[-1]


def test_a_mode_that_the_user_set_stays_and_is_named(narrow):
    with pytest.raises(RuntimeError, match="set memory_mode to auto on H3 Low VRAM"):
        sample(in_mode(fitted(narrow, limit_for(narrow, 0.8)), "normal"), JOB)


def test_where_the_weights_alone_are_too_large_no_smaller_clip_is_advised(narrow, with_chunking):
    with pytest.raises(RuntimeError, match="set memory_limit_gib") as refusal:
        sample(fitted(narrow, narrow.model_size() / 2), JOB)
    assert "width and height" not in str(refusal.value)


def test_text_of_another_width_is_refused(small):
    chosen = guider(fitted(small), JOB)
    chosen.set_conds([[torch.zeros(1, 77, 768), {}]])
    with pytest.raises(ValueError, match="width of 768"):
        sample_guider(chosen, JOB)


@pytest.mark.parametrize("method", ["diffusion_model.preprocess_text_embeds", "extra_conds"])
def test_text_of_another_width_is_sampled_where_another_pack_adapts_it(small, method):
    stock, adapted = small.get_model_object(method), small.clone()
    if method == "extra_conds":
        adapted.add_object_patch(method, lambda cross_attn, **rest: stock(cross_attn=cross_attn[..., 7:], **rest))
    else:
        adapted.add_object_patch(method, lambda text: stock(text[..., 7:]))
    job = Job(steps=1, shape=Shape(2, 4, 4, 8))
    expected, chosen = sample(small, job), guider(fitted(adapted), job)
    (positive,) = chosen.original_conds["positive"]
    positive["cross_attn"] = torch.nn.functional.pad(positive["cross_attn"], (7, 0))
    assert min(sample_guider(chosen, job).decibels_from(expected)) > 100


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_a_wrapped_text_projection_is_planned(shown):
    model = weights.random_model(weights.SMALL, 1)
    chosen, net = guider(fitted(model), JOB), model.model.diffusion_model
    net.condition_proj = Wrapped(net.condition_proj)
    sample_guider(chosen, JOB)
    assert opening(shown)[0].startswith("Fits in ")


@pytest.mark.parametrize("others", [[], ["policy"], ["cache"], ["block cache"], ["strict"], ["low VRAM"]], ids=str)
def test_a_model_that_cannot_be_read_is_sampled_without_a_plan(model, monkeypatch, shown, others):
    job = Job(steps=2, shape=Shape(2, 4, 4, 8))
    expected = sample(model, job)
    net = model.model.diffusion_model
    stock = SimpleNamespace(rope=net.rope)
    monkeypatch.setattr(net, "rope_freqs", partial(type(net).rope_freqs, stock))
    monkeypatch.setitem(net._modules, "rope", Wrapped(net.rope))
    assert min(sample(wired(fitted(model), others), job).decibels_from(expected)) > 80
    assert opening(shown)[0] == "No plan: the model cannot be read (AttributeError)."
    assert "inv_freq" in plan(model, job)["prediction"]["reason"]
    assert "] No plan: " in shown[-1]


def test_after_a_run_it_tells_the_time_and_the_planner_estimates_a_step_from_it(small, shown):
    sample(fitted(small), Job(steps=2))
    took = opening(shown)[0]
    same, longer = (
        plan(small, Job(shape=shape))["speed"]["seconds_a_step"] for shape in (Shape(), Shape(70, 8, 8, 370))
    )
    assert f"It took {duration(same)} a step" in took
    assert longer > 10 * same
    assert "each step would take" in shown[-1].splitlines()[1]
    assert "2 steps" not in shown[-1]
    sample(fitted(small), Job(steps=3))
    assert "3 steps would take" in shown[-2].splitlines()[1]


def test_no_time_is_given_for_a_clip_that_does_not_fit_nor_from_another_model(small, shown):
    sample(fitted(small), Job(steps=1))
    for model in (fitted(small, 1), weights.random_model(weights.SMALL, 7)):
        assert plan(model, Job())["speed"]["seconds_a_step"] is None
        assert "would take" not in shown[-1]


def test_steps_that_come_from_disk_set_no_pace(small, shown, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    model, paces = resuming(fitted(small)), []
    for computed in (True, False):
        sample(model, Job(steps=2))
        assert ("It took" in opening(shown)[0]) == computed
        paces.append(plan(small, Job())["speed"]["seconds_a_step"])
    assert paces[0] == paces[1] > 0


def test_it_gives_the_need_with_and_without_chunks_and_the_same_as_facts(narrow, with_chunking, shown):
    model = fitted(narrow, limit_for(narrow, 0.8))
    with summaries.collected_facts() as facts:
        sample(model, JOB)
    chunked, stock = (plan(each, JOB)["fit"]["need_bytes"] for each in (model, narrow))
    said = f"needs {size(chunked)} beside the weights in place of {size(stock)}, for the same clip."
    assert said in opening(shown)[1]
    assert facts[-1] == {"mode": "low_vram", "planned_bytes": chunked, "recoveries": 0}


@pytest.mark.parametrize("typed", [0.0004, 0.00001, 20.5])
def test_a_small_limit_stays_a_limit_in_its_widget(typed):
    assert as_widget_takes("H3 Fit", "memory_limit_gib", typed) == typed


@pytest.mark.card
def test_on_a_card_it_gives_the_measured_peak_beside_the_planned(card, shown):
    model, job = weights.random_model(NARROW, 1), replace(JOB, shape=Shape(2, 16, 20, 8))
    for run in (JOB, job):  # the first sets a record that the second must not report
        sample(fitted(model), run)
    found = re.search(r"a step and ([\d.]+) MiB beside the weights, of ([\d.]+) MiB planned", opening(shown)[0])
    measured, planned = (float(figure) * 2**20 for figure in found.groups())
    assert measured <= planned == pytest.approx(plan(fitted(model), job)["fit"]["need_bytes"], rel=0.001)
    assert measured == pytest.approx(stages(plan(model, job))["sampling"]["working_bytes"], rel=0.25)


def stages(report):
    return {stage["name"]: stage for stage in report["stages"]}


def test_it_stands_beside_a_policy(small, node):
    seen, policy = [], node.execute("faster").result[0]
    for model in (fitted(applied(small, policy)), applied(fitted(small), policy)):
        sample(model, Job(steps=1), lambda _: seen.append(management.EXTRA_RESERVED_VRAM))
    assert seen == [2 * GIB] * 2


@pytest.mark.parametrize("ending", [None, management.InterruptProcessingException])
def test_on_a_card_the_reserve_keeps_the_run_within_the_limit(small, on_a_card, ending):
    """The card is a stand-in, so a wrapper inside H3 Fit's looks at the reserve and takes the sampler's place."""
    before, seen = management.EXTRA_RESERVED_VRAM, []

    def look(executor, noise, *_, **__):
        seen.append(management.EXTRA_RESERVED_VRAM)
        if ending:
            raise ending
        return noise

    model = fitted(on_a_card(small, 24 * GIB, 24 * GIB), 16 * GIB)
    model.model_options["transformer_options"]["wrappers"]["outer_sample"]["look"] = [look]
    with suppress(ending or ()):
        sample(model, Job(steps=1))
    assert (seen, management.EXTRA_RESERVED_VRAM) == ([8 * GIB + before], before)
