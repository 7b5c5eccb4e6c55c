import gc
import math
import re
import sys
import time
import weakref
from dataclasses import replace

import pytest
import tomllib
import torch

from h3_cache.compare.comparison import Score
from h3_cache.compare.report import PatchKind, percent
from h3_cache.compare.report import verdict as verdict_on
from h3_common.model.attention import OVERRIDE_SLOT
from h3_common.run.declarations import PROTOCOL
from h3_kit import ROOT, foreign, host, miniature, sampling, weights
from h3_kit.sampling import Clip, sample, sample_counted
from h3_kit.summaries import collected_facts
from h3_kit.survival import SHORT


@pytest.fixture(scope="module")
def model(shallow):
    """Most reports are about counts and wiring, so the weights need no training."""
    return shallow


def compare(stock, patched, job=SHORT, **inputs):
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    wired = {
        "stock_model": stock,
        "patched_model": patched,
        "noise": Noise_RandomNoise(job.seed),
        "positive": sampling.conditioning(stock, job.prompt),
        "sampler": sampling.sampler_of(job),
        "sigmas": sampling.sigmas(stock, job),
        "latent_image": sampling.latent(job),
    }
    with torch.inference_mode():
        return host.pack_node("h3-cache", "H3PacksCacheCompare").execute(**wired | inputs)


def row(report, name):
    (line,) = (line for line in report.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_it_reports_what_sampling_each_model_gives(trained, cached):
    with collected_facts() as facts:
        output = compare(trained, cached(trained))
    stock_latent, patched_latent, report, chart = output.result
    stock, (clip, evaluations) = sample(trained, SHORT), sample_counted(cached(trained), SHORT)
    fewer = sample(trained, replace(SHORT, steps=int(evaluations)))

    assert Clip(*stock_latent["samples"].unbind()).equals(stock)
    assert Clip(*patched_latent["samples"].unbind()).equals(clip)
    assert row(report, "stock")[:2] == ["20", "20"]
    assert row(report, "patched")[:2] == ["20", f"{evaluations:g}"]
    assert row(report, "patched")[3:] == [percent(db) for db in clip.decibels_from(stock)]
    errors = [
        [float((theirs - ours).norm() / ours.norm()) for ours, theirs in zip(stock, other, strict=True)]
        for other in (clip, fewer)
    ]
    for name, expected in zip(("patched", "fewer steps"), errors, strict=True):
        assert [float(cell.rstrip("%")) / 100 for cell in row(report, name)[3:]] == pytest.approx(expected, rel=0.08)
    assert facts[-1]["evaluations"] == evaluations
    assert [facts[-1]["error"][word] for word in ("picture", "sound")] == pytest.approx(errors[0], rel=1e-3)
    assert "reuse_threshold=" in report
    assert "`" not in report
    picture, sound = clip.decibels_from(stock)
    first, second, *_ = report.splitlines()
    closer = f"closer to the stock clip than {evaluations:g} steps without the patch"
    assert first.startswith(f"Picture: {closer} ({percent(picture)} off, against ")
    assert f"Sound: {closer} ({percent(sound)} off, against " in first
    assert "beats fewer steps" in second
    assert "dB" not in report
    assert chart.shape[::3] == (1, 3)
    assert 0 <= chart.min() < 0.2 < chart.max() <= 1
    assert output.ui["images"]


def model_calls(stock, patched, job, **inputs):
    calls = []
    with stock.model.diffusion_model.blocks[0].register_forward_hook(lambda *_: calls.append(1)):
        return compare(stock, patched, job, **inputs).result, len(calls)


def test_trying_another_setting_samples_only_the_patched_model(model, cached):
    stock, job = model.clone(), replace(SHORT, steps=12)
    (latent, _, report, _), _ = model_calls(stock, cached(model), job)
    expected = [stream.clone() for stream in latent["samples"].unbind()]
    with torch.inference_mode():
        latent["samples"].unbind()[0].zero_()  # as a careless node after it might
    (latent, _, again, _), calls = model_calls(stock, cached(model), job)
    assert calls == 1 + float(row(again, "patched")[1])  # and one step that loads the weights
    assert all(map(torch.equal, latent["samples"].unbind(), expected))
    assert [row(again, name) for name in ("stock", "fewer steps")] == [
        row(report, name) for name in ("stock", "fewer steps")
    ]
    assert again.endswith("and timed then: stock, fewer steps")


def test_a_kept_clip_is_not_taken_for_another_and_goes_with_its_model(model, monkeypatch):
    import comfy.samplers

    node = sys.modules[host.pack_node("h3-cache", "H3PacksCacheCompare").__module__]
    monkeypatch.setattr(node, "draw", lambda _: torch.zeros(1, 1, 1, 3))  # a chart takes longer than these runs
    stock, job = model.clone(), replace(SHORT, steps=1)
    other = sampling.conditioning(model, job.prompt._replace(colour=""))
    latent = sampling.latent(job)

    changes = {
        "seed": {"job": replace(job, seed=job.seed + 1)},
        "sampler": {"job": replace(job, sampler="heun")},
        "sampler's option": {"sampler": comfy.samplers.ksampler(job.sampler, {"s_noise": 0.5})},
        "sigmas": {"sigmas": torch.tensor([0.9, 0])},
        "prompt": {"positive": other},
        "guidance": {"negative": other, "cfg": 2.0},
        "latent": {"latent_image": latent | {"samples": latent["samples"] + 1}},
    }
    compare(stock, stock, job)
    for name, change in changes.items():
        assert "Kept from" not in compare(stock, stock, **{"job": job} | change).result[2], name
        assert "Kept from" in compare(stock, stock, job).result[2]
    # A careless node changes the model that it is given, and not a clone.
    weight = "diffusion_model.blocks.0.attn.out_proj.weight"
    in_place = {
        "LoRA": lambda model: model.add_patches({weight: (torch.ones_like(model.model_state_dict()[weight]),)}),
        "bypass LoRA": lambda model: model.set_injections("theirs", []),
        "block": lambda model: model.set_model_patch_replace(lambda args, _: args, "dit", "double_block", 0),
        "odd values": lambda model: model.model_options.update(theirs=[torch.float16, torch.ones(2, 3)[:1, 0]]),
    }
    for name, change in in_place.items():
        change(stock)
        assert "Kept from" not in compare(stock, stock, job).result[2], name
    assert "Kept from" in compare(stock, stock, job).result[2]

    gone = weakref.ref(stock)
    del stock
    sample(model, job)  # the host holds the last model that it loaded
    gc.collect()
    assert gone() is None


def test_a_chart_that_cannot_be_saved_loses_nothing_and_names_no_path(model, monkeypatch, tmp_path):
    import folder_paths

    (tmp_path / "temp").touch()
    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path / "temp"))
    output = compare(model, model, replace(SHORT, steps=1))
    _, latent, report, chart = output.result
    assert report.startswith("Picture: the same")
    assert "The chart could not be saved" in report
    assert tmp_path.name not in report
    assert (latent["samples"].is_nested, chart.ndim, list(output.ui)) == (True, 4, ["text"])


def test_it_judges_another_packs_cache(model):
    from comfy_extras.nodes_easycache import EasyCacheNode

    theirs = EasyCacheNode.execute(model, 0.2, 0.15, 0.95, False).result[0]
    evaluations = sample_counted(theirs, SHORT)[1]
    assert evaluations < 20
    assert row(compare(model, theirs, fewer_steps=False).result[2], "patched")[1] == f"{evaluations:g}"


def test_blocks_count_when_they_compute_whoever_runs_them():
    model = weights.load(miniature.checkpoint())  # not the shared one: undoing the patch leaves a trace on block 5
    block = model.model.diffusion_model.blocks[0]

    def calls_it_itself(args, extra):
        return {"img": block(args["img"], args["t_emb"], args["mod_segments"], args["rope_freqs"])}

    theirs = model.clone()
    theirs.set_model_patch_replace(calls_it_itself, "dit", "double_block", 0)
    theirs.add_object_patch("diffusion_model.blocks.5.forward", lambda hidden, *_, **__: hidden)
    assert row(compare(model, theirs, replace(SHORT, steps=3)).result[2], "patched")[1] == "2.75"
    assert not block.adaln_proj._forward_pre_hooks


def test_an_unpatched_model_is_the_same_and_cfg_counts_both_conditions(model):
    negative = sampling.conditioning(model, SHORT.prompt._replace(colour=""))
    report = compare(model, model, replace(SHORT, steps=3), fewer_steps=True, negative=negative, cfg=2.0).result[2]
    assert row(report, "patched")[1] == "6"
    assert row(report, "patched")[3:] == ["same", "same"]
    assert "| fewer steps" not in report


def test_progress_runs_to_the_end_and_a_cancel_stops_it(model, cached, monkeypatch):
    import comfy.model_management
    import comfy.utils

    seen = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: seen.append((value, total)))
    compare(model.clone(), cached(model), replace(SHORT, steps=3), fewer_steps=False)
    assert (seen[0], seen[-1]) == ((1, 7), (7, 7))

    cancel = comfy.model_management.interrupt_current_processing
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: cancel())
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        compare(model, cached(model))


def test_each_run_starts_without_the_malloc_graph_of_the_one_before(model, monkeypatch):
    """Hosts from 0.35 have this function. What it frees exists only on a GPU."""
    import comfy.model_prefetch

    events = []
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_malloc_graph", lambda: events.append("free"), raising=False)
    with model.model.diffusion_model.blocks[0].register_forward_hook(lambda *_: events.append("step")):
        compare(model.clone(), model, replace(SHORT, steps=2))
    assert " ".join(events) == "step free step step free step step free"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("broken", ["stock", "patched"])
def test_a_nan_run_is_explained(model, broken):
    patched = model.clone()
    if broken == "patched":
        patched.set_model_patch_replace(lambda args, _: {"img": args["img"] * math.nan}, "dit", "double_block", 0)
    sigmas = torch.tensor([1, 0.5, 0, 0] if broken == "stock" else [1, 0.5, 0])
    _, _, report, chart = compare(model, patched, replace(SHORT, sampler="euler"), sigmas=sigmas).result
    expected = {"stock": "No verdict: the stock run's", "patched": "The patch broke the clip"}[broken]
    assert re.match(rf"{expected}(?=.*picture and sound).*NaN", report)
    assert row(report, broken)[3:] == ["NaN", "NaN"]
    assert "inf" not in report
    assert chart.isfinite().all()


def result(steps, picture, sound, seconds=10.0):
    return Score(steps, seconds, (picture, sound), (True, True), steps)


def verdict(*runs, patch=PatchKind.OTHER):
    return verdict_on(*runs, patch, "H3 Cache Compare")


@pytest.mark.parametrize(
    ("fewer", "same_cost", "findings", "advice"),
    [
        (result(12, 25, 20), 12, "than 12 steps without the patch (7.9% off, against 10%).", "Keep the patch"),
        (result(12, 25, 22.5), 12, "Sound: as close to the stock clip as 12", "Keep the patch"),
        (result(12, 25, 26), 12, "Sound: further from", "If the sound matters more, remove the speed-up"),
        (result(12, 35, 22), 12, "Picture: as close to", "Remove the speed-up and set steps to 12"),
        (None, 12, "stock clip (1.8% off). Sound: close", "would do as well, set fewer"),
        (None, 20, "Picture: very close", "The patched run was"),
        (Score(12, 1, (-math.inf,) * 2, (False,) * 2), 12, "Picture: very close", "came out broken (NaN)"),
    ],
)
def test_the_verdict_follows_the_figures(fewer, same_cost, findings, advice):
    first, second = verdict(result(20, math.inf, math.inf, 16.0), result(20, 35, 22), fewer, same_cost)
    assert findings in first
    assert advice in second
    assert ("set fewer_steps" in second) == (fewer is None and same_cost < 20)
    assert "emove the speed-up" in second or "1.6× as fast" in second


def test_swapped_models_are_named(model, cached):
    advice = compare(cached(model), model).result[2].splitlines()[1]
    assert "If the cache feeds stock_model, swap the two model inputs." in advice


@pytest.mark.parametrize("seconds", [5.0, 9.0, 10.0, 20.0])
@pytest.mark.parametrize(
    ("patch", "advice"),
    [
        (PatchKind.NONE, "Both inputs have"),
        (PatchKind.CACHE, "The cache skipped nothing"),
        (PatchKind.OTHER, "The patch changed neither"),
    ],
)
def test_the_same_work_and_clip_are_no_gain_whatever_the_clock_says(seconds, patch, advice):
    stock = result(20, math.inf, math.inf)
    said = verdict(stock, stock._replace(seconds=seconds), None, 20, patch=patch)[1]
    assert said.startswith(advice)
    assert "×" not in said
    assert ("does not measure whether it saved memory" in said) == (patch is PatchKind.OTHER)


def test_a_cache_that_skipped_nothing_is_not_blamed_on_the_wiring(model, cached):
    first, second, *_ = compare(model, cached(model), replace(SHORT, steps=3)).result[2].splitlines()
    assert first == "Picture: the same as the stock clip. Sound: the same as the stock clip."
    assert second.startswith("The cache skipped nothing")


def low_vram(model):
    return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram", 256).result[0]


LARGE = replace(SHORT, steps=2, shape=sampling.Shape(7, 24, 24, 37))


def test_a_plan_is_read_where_a_pack_has_made_one(model):
    report = compare(model, low_vram(model), LARGE).result[2]
    assert row(report, "patched")[1] == "2"
    assert re.search(r"^- Peak memory, patched: planned \S+ \w+, not measured", report, re.M)
    assert "- Peak memory, stock: not measured" in report


@pytest.mark.card
def test_the_peak_is_measured_on_a_card_and_a_stock_run_that_does_not_fit_is_a_finding(card):
    model = weights.random_model(weights.SMALL, 2)
    job = replace(LARGE, steps=1)
    report = compare(model, low_vram(model), job).result[2]
    stock, patched = (float(peak) * 2**20 for peak in re.findall(r"measured (\S+) MiB", report))
    assert patched < stock
    assert "of memory in place of" in report.splitlines()[1]
    assert "- Device: Pretend card (capability 8.6)" in report
    with card.having(usable=card.used + (stock + patched) / 2):
        _, latent, report, chart = compare(model.clone(), low_vram(model), job).result
    assert report.startswith("The stock run ran out of memory, and the patched run fits.")
    assert "| stock" not in report
    assert all(stream.isfinite().all() for stream in (chart, *latent["samples"].unbind()))


def test_cheaper_attention_has_to_beat_the_plain_steps_that_take_as_long(model, monkeypatch):
    """On a clock that only attention moves, and that the patched model's attention moves half as far."""
    now = [0.0]

    def attention(cost, inner):
        def attend(*args, **kwargs):
            now[0] += cost
            return inner(*args, **kwargs)

        clone = model.clone()
        clone.model_options["transformer_options"][OVERRIDE_SLOT] = attend
        return clone

    softened = foreign.attention_override(model).model_options["transformer_options"][OVERRIDE_SLOT]
    stock, patched = attention(2, lambda func, *args, **kwargs: func(*args, **kwargs)), attention(1, softened)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    report = compare(stock, patched, replace(SHORT, steps=4)).result[2]
    assert row(report, "patched")[1] == "4"
    assert row(report, "fewer steps")[:3] == ["2", "2", row(report, "patched")[2]]


def test_the_report_names_sparse_attention_and_other_patches_but_no_path_or_prompt(model):
    base = foreign.block_replacement(foreign.lora(model))
    strict = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
    patched = strict.execute(base, mode="sparse", sparse_from_rows=0).result[0]
    patched.model_options["h3_packs"]["h3-theirs"] = {
        "protocol": PROTOCOL,
        "inputs": {"file": "/home/me/mine.safetensors"},
    }
    report = compare(base, patched, replace(SHORT, steps=2), fewer_steps=False).result[2]
    assert row(report, "patched")[1] == "2"
    assert re.search(r"on patched: h3-strict-backend \(.*mode=sparse.*a LoRA .* weights; .*steer", report)
    assert f"torch {torch.__version__}" in report
    for pack in ("h3-cache", "h3-strict-backend"):
        project = tomllib.loads((ROOT / "packages" / pack / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        assert re.search(rf"^- Versions: .*{pack} {project['version']},", report, re.M)
    assert not re.search(rf"[/\\]|safetensors|\b{SHORT.prompt.colour}\b", report)


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize("path", ["condition_proj", "blocks.1"])
def test_a_model_that_another_pack_has_wrapped_is_compared_all_the_same(model, path):
    job = replace(SHORT, steps=2)
    wrapped = weights.load(miniature.checkpoint())
    net = wrapped.model.diffusion_model
    net.set_submodule(path, Wrapped(net.get_submodule(path)))
    report = compare(model, model, job, stock_model=wrapped, patched_model=wrapped.clone()).result[2]
    assert row(report, "patched")[1::2] == ["2", "same"]


def test_a_model_without_sound_is_judged_by_its_picture():
    """As the image model of later hosts."""
    stock = Score(8, 10.0, [math.inf], [True], 8)
    patched, fewer = Score(8, 5.0, [30.0], [True], 6), Score(6, 5.0, [20.0], [True], 6)
    assert (
        verdict(stock, patched, fewer, 6)[0]
        == "Picture: closer to the stock clip than 6 steps without the patch (3.2% off, against 10%)."
    )
    assert verdict(stock, patched, None, 6)[0] == "Picture: very close to the stock clip (3.2% off)."


def test_a_missing_matplotlib_is_named_before_anything_is_sampled(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    sampled = model.model.diffusion_model.blocks[0].register_forward_hook(lambda *_: pytest.fail("a step was sampled"))
    with sampled, pytest.raises(ModuleNotFoundError, match="python -m pip install matplotlib"):
        compare(model, model)


def test_a_patch_that_saved_no_time_is_not_recommended():
    _, advice = verdict(result(20, math.inf, math.inf), result(20, 35, 30), result(12, 25, 20), 12)
    assert advice.startswith("The patch beats fewer steps, but saved no time here.")


@pytest.mark.parametrize(
    "name", ["stock_model", "patched_model", "noise", "positive", "sampler", "sigmas", "latent_image", "fewer_steps"]
)
@pytest.mark.parametrize("value", [None, 0, "text", [1.0, 0.0], {}], ids=repr)
def test_a_value_of_another_kind_is_refused_by_its_inputs_name(model, name, value):
    inputs = {"stock_model": model, "patched_model": model} | {name: value}
    with pytest.raises((ValueError, TypeError), match=f"H3 Cache Compare: {name} needs "):
        compare(model, model, **inputs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"cfg": 3.0}, "negative"),
        ({"negative": "blurry"}, "negative needs a CONDITIONING"),
        ({"positive": [[torch.zeros(1, 4, 7), {}]]}, "positive comes from another model's text encoder"),
        ({"noise": 0}, "NOISE"),
        ({"latent_image": None}, "H3 latent"),
        ({"sigmas": torch.zeros(0)}, "at least one step"),
        ({"latent_image": {"samples": torch.zeros(1, 4, 8, 8)}}, "H3 latent"),
    ],
)
def test_bad_input_is_named(model, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(model, model, **inputs)
