import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from h3_cache._common.caching.cache import usual_plan
from h3_cache.settings import CacheSettings
from h3_common.run.declarations import CachedRun, declared
from h3_kit import ROOT, foreign, host, miniature, rough, weights
from h3_kit.bench.replay import without_network
from h3_kit.prefetch import dynamic_vram
from h3_kit.release.imports import LIBRARY
from h3_kit.sampling import Job, Shape, blocks_run, sample, sample_counted
from h3_kit.summaries import collected_facts
from h3_kit.survival import JOBS, SHORT, unpatched

BOTH = pytest.mark.parametrize("reuse", ["forecast", "hold"])


def skipped_steps(model, job=SHORT):
    counts = []
    with blocks_run(model) as ran:
        sample(model, job, lambda step: counts.append(len(ran)))
    return [step for step, (before, after) in enumerate(zip([0, *counts], counts, strict=False)) if before == after]


@pytest.mark.parametrize("name", [miniature.MINIATURE, miniature.HELD_OUT])
def test_the_defaults_beat_fewer_steps_by_6_db(cached, name):
    model, job = weights.load(miniature.checkpoint(name)), Job(seed=11)
    stock = sample(model, job)
    clip, evaluations = sample_counted(cached(model), job)
    fewer = sample(model, replace(job, steps=round(evaluations)))
    assert evaluations == 12
    assert all(
        ours >= theirs + 6 for ours, theirs in zip(clip.decibels_from(stock), fewer.decibels_from(stock), strict=True)
    )


@BOTH
def test_threshold_0_is_stock(shallow, cached, shown, reuse):
    assert sample(cached(shallow, reuse_threshold=0, reuse=reuse), SHORT).equals(unpatched(shallow, SHORT))
    assert "No step was skipped: reuse_threshold is 0" in shown[-1]


@BOTH
def test_a_run_without_a_skip_is_stock_and_says_why(shallow, cached, shown, reuse):
    assert sample(cached(shallow, start_percent=0.96, end_percent=0.99, reuse=reuse), SHORT).equals(
        sample(shallow, SHORT)
    )
    assert "No step was skipped: " in shown[-1]
    assert "the part of the run in which it may skip is too short" in shown[-1]


def test_four_steps_get_no_skip_and_the_reason(shallow, cached, shown):
    assert skipped_steps(cached(shallow), replace(SHORT, steps=4)) == []
    assert "too much to be guessed" in shown[-1]
    assert "simple" not in shown[-1]


def test_holds_window_is_closed_at_both_ends_and_counts_steps_from_1(shallow, cached, shown):
    patched = cached(shallow, reuse="hold", reuse_threshold=1, start_percent=0.5, end_percent=0.7, max_steps=1)
    assert skipped_steps(patched) == [9, 11, 13]
    assert "the work of 17 steps in place of 20" in shown[-1]


@pytest.mark.parametrize(("reuse", "power"), [("hold", 0), ("forecast", 1)])
def test_a_stack_that_the_cache_can_follow_exactly_is_reproduced(model, cached, reuse, power):
    """Each block adds a constant in place, or for the forecast puts a constant in place of its input."""

    def constant(args, extra):
        hidden = args["img"]
        return {"img": hidden.mul_(1 - power).add_(torch.arange(hidden.shape[1]).sin().to(hidden))}

    toy = model.clone()
    for index in range(12):
        toy.set_model_patch_replace(constant, "dit", "double_block", index)
    toy.add_object_patch("diffusion_model.final_layer.adaln_proj.forward", lambda t: t.new_zeros(2, len(t), 128))
    calls = []
    counted = cached(toy, reuse=reuse, reuse_threshold=1)
    counted.set_model_patch_replace(lambda *args: calls.append(1) or constant(*args), "dit", "double_block", 0)
    assert min(sample(counted, SHORT).decibels_from(sample(toy, SHORT))) > 55
    assert len(calls) <= 12


@BOTH
def test_a_skipped_step_runs_no_attention_and_prefetches_no_weights(model, cached, reuse):
    attentions = []
    with dynamic_vram(model) as (dynamic, events):
        options = dynamic.model_options["transformer_options"]
        options["optimized_attention_override"] = lambda func, *args, **kwargs: (
            attentions.append(1) or func(*args, **kwargs)
        )
        _, evaluations = sample_counted(cached(dynamic, reuse=reuse, reuse_threshold=0.5), SHORT)
    assert evaluations < 15
    assert len(attentions) == 12 * evaluations
    assert events == [(event, index) for index in range(12) for event in ("fetch", "run", "release")] * int(evaluations)


@BOTH
def test_a_residual_that_is_not_finite_is_never_reused(model, cached, shown, reuse):
    broken = foreign.disturbed(model, 11, lambda step, hidden: hidden * (torch.inf if step == 2 else 1))
    assert skipped_steps(cached(broken, reuse=reuse, reuse_threshold=1, start_percent=0.2)) == []
    assert "NaN or infinite" in shown[-1]


def test_an_erratic_audio_stream_holds_the_cache_back(model, cached):
    def shake_audio(step, hidden):
        hidden[4:20] *= 1 + 0.5 * torch.randn(16, 128, generator=torch.Generator().manual_seed(step)).to(hidden)
        return hidden

    assert len(skipped_steps(cached(model))) >= 6
    assert skipped_steps(cached(foreign.disturbed(model, 11, shake_audio))) == []


def test_conditions_skip_together_under_cfg(model, cached):
    with blocks_run(model) as ran:
        skipped = skipped_steps(cached(model), JOBS["cfg"])
    assert len(skipped) >= 5
    assert len(ran) == 2 * 12 * (20 - len(skipped))


def test_what_a_mask_keeps_stays_as_it_was(model, cached):
    job = JOBS["denoise mask"]
    clip, evaluations = sample_counted(cached(model), job)
    assert evaluations <= 15
    torch.testing.assert_close(clip.video[..., :2], job.start.video[..., :2], atol=1e-4, rtol=0)
    torch.testing.assert_close(clip.audio[..., :3], job.start.audio[..., :3], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"sampler": "euler_ancestral"}, "so much fresh noise"),
        ({"sampler": "dpmpp_2s_ancestral_cfg_pp", "steps": 8}, "multiplies any error"),
        ({"sampler": "heunpp2", "steps": 5}, "goes back to a higher noise level"),
        ({"sampler": "dpm_adaptive"}, "chooses its own steps"),
        ({"sigmas": (1.0, 0.9, 0.9, 0.5, 0.0), "sampler": "euler"}, "do not fall"),
        ({"scheduler": "karras", "steps": 10}, "set scheduler to simple"),
    ],
)
def test_where_it_cannot_gain_the_run_is_stock_and_it_says_why(shallow, cached, shown, job, reason):
    job = replace(SHORT, **job)
    (clip, evaluations), (stock, stock_evaluations) = sample_counted(cached(shallow), job), sample_counted(shallow, job)
    assert (clip.equals(stock), evaluations) == (True, stock_evaluations)
    assert reason in shown[-1]


def test_karras_gains_with_euler(model, cached):
    assert len(skipped_steps(cached(model), replace(SHORT, sampler="euler", scheduler="karras"))) >= 5


@pytest.mark.parametrize(
    "settings", [{}, {"reuse_threshold": 0.1}, {"end_percent": 0.6}, {"start_percent": 0.5}], ids=str
)
def test_the_readme_gives_each_settings_price(settings):
    gains = [steps / (steps - len(usual_plan(CacheSettings(**settings).limits, steps).steps)) for steps in (20, 8)]
    setting = "".join(f"`{name}` {value}" for name, value in settings.items()) or "nothing"
    row = " | ".join([setting, *(f"{gain:.2f}×" if gain > 1 else "no gain" for gain in gains)])
    assert row in (ROOT / "packages/h3-cache/README.md").read_text(encoding="utf-8")


def test_eight_steps_of_euler_take_six_evaluations_and_no_setting_skips_the_second(model, cached):
    job = replace(SHORT, sampler="euler", steps=8)
    assert skipped_steps(cached(model), job) == [2, 4]
    assert skipped_steps(cached(model, start_percent=0, reuse_threshold=1), job)[0] == 2


@pytest.mark.parametrize("columns", [slice(1, 9), slice(18, 26), slice(46, 54)], ids=str)
def test_noise_in_a_part_of_the_frame_holds_the_cache_back_at_a_real_width(cached, columns):
    smooth, job = without_network(), Job(shape=Shape(5, 30, 54, 9))  # whose answers are of size 0.01
    with collected_facts() as facts:
        for each in (smooth, rough.with_noise(smooth, 100, columns)):
            sample(cached(each), job)
    assert facts[0]["evaluations"] == 12 < 17 <= facts[1]["evaluations"]


def test_the_summary_and_the_verbose_log(model, cached, shown):
    skipped = skipped_steps(cached(model, verbose=True))
    *decisions, summary = shown
    assert [int(re.search(r"step (\d+)", line)[1]) - 1 for line in decisions if ": skipped" in line] == skipped
    assert len(decisions) == skipped[-1] + 2
    assert "risk" in decisions[2]
    first, second, *details = summary.splitlines()
    assert re.search(r"Skipped 8 of 20 steps, (about (?!1\.0)\d\.\d× faster|which saved|but they were so quick)", first)
    assert second.startswith("Each guess agreed with the step computed after it.")
    assert details[:2] == [
        "Skipped steps: 3, 5, 7, 9, 11, 13, 15, 17.",
        "The model did the work of 12 steps in place of 20.",
    ]
    suggested = float(re.search(r"skip up to 9 steps, set reuse_threshold to (\d\.\d+)", summary)[1])
    assert len(skipped_steps(cached(model, reuse_threshold=suggested))) == 9


@BOTH
def test_it_keeps_no_more_than_it_declares(shallow, cached, shown, reuse):
    patched = cached(shallow, reuse=reuse, reuse_threshold=0.3)
    sample(patched, JOBS["image reference"])
    run = CachedRun(67, 32, 16, hidden=128, itemsize=4, latent_bytes=14336, conditions=1, steps=20, schedule=None)
    kept = float(re.search(r"took ([\d.]+) KiB", shown[-1])[1]) * 1024
    most = declared(patched.model_options)["h3-cache"]["cache_memory"](run)["kept_bytes"]
    assert 0.8 * most < kept <= most


@BOTH
def test_a_cached_run_executes_nothing_of_the_planner(small_model, cached, reuse):
    files, earlier = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        _, evaluations = sample_counted(cached(small_model, reuse=reuse, reuse_threshold=1), replace(SHORT, steps=8))
    finally:
        sys.setprofile(earlier)
    folders = {Path(file).resolve().parent for file in files}
    assert evaluations < 8
    assert LIBRARY / "caching" in folders
    assert LIBRARY / "memory" not in folders


def test_cuda_is_refused_for_a_model_on_the_cpu(model, cached):
    on_cpu = model.clone()
    on_cpu.load_device = torch.device("cpu")
    with pytest.raises(ValueError, match="cuda"):
        cached(on_cpu, device="cuda")


def test_the_schema_is_the_contract():
    inputs = host.pack_node("h3-cache", "H3PacksCache").define_schema().inputs
    assert [(entry.id, getattr(entry, "default", None)) for entry in inputs] == [
        ("model", None),
        ("reuse_threshold", 0.05),
        ("start_percent", 0.10),
        ("end_percent", 0.90),
        ("max_steps", 2),
        ("device", "auto"),
        ("verbose", False),
        ("reuse", "forecast"),
    ]


@pytest.mark.card
@BOTH
def test_where_the_cache_is_kept_changes_nothing(shallow, cached, shown, reuse):
    import comfy.model_management

    pinned = comfy.model_management.TOTAL_PINNED_MEMORY
    job = replace(SHORT, steps=10)
    clips = [sample(cached(shallow, reuse=reuse, reuse_threshold=0.3, device=d), job) for d in ("cuda", "auto", "cpu")]
    assert clips[0].equals(clips[1])
    assert clips[0].equals(clips[2])
    assert ["of RAM" in summary for summary in shown] == [False, False, True]
    assert pinned == comfy.model_management.TOTAL_PINNED_MEMORY
