from dataclasses import replace

import pytest
import torch

from h3_kit import host, sampling
from h3_kit.sampling import Clip, sample, sample_counted
from h3_kit.survival import SHORT


def compare(stock, patched, job=SHORT, **inputs):
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    wired = {
        "noise": Noise_RandomNoise(job.seed),
        "positive": sampling.conditioning(stock, job.prompt),
        "sampler": comfy.samplers.sampler_object(job.sampler),
        "sigmas": sampling.sigmas(stock, job),
        "latent_image": sampling.latent(job),
    }
    with torch.inference_mode():
        return host.pack_node("h3-cache", "H3PacksCacheCompare").execute(stock, patched, **wired | inputs)


def row(report, name):
    (line,) = (line for line in report.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_it_reports_what_sampling_each_model_gives(model, cached):
    output = compare(model, cached(model), fewer_steps=True)
    stock_latent, patched_latent, report, chart = output.result
    stock, (clip, evaluations) = sample(model, SHORT), sample_counted(cached(model), SHORT)
    fewer = sample(model, replace(SHORT, steps=int(evaluations)))

    assert Clip(*stock_latent["samples"].unbind()).equals(stock)
    assert Clip(*patched_latent["samples"].unbind()).equals(clip)
    assert row(report, "stock")[:2] == ["20", "20"]
    assert row(report, "patched")[:2] == ["20", f"{evaluations:g}"]
    assert row(report, "patched")[3:] == [f"{db:.1f}" for db in clip.decibels_from(stock)]
    assert [float(cell) for cell in row(report, "fewer steps")[3:]] == pytest.approx(
        fewer.decibels_from(stock), abs=0.5
    )
    assert "reuse_threshold=0.05" in report
    assert chart.shape[::3] == (1, 3)
    assert 0 <= chart.min() < 0.2 < chart.max() <= 1
    assert output.ui["images"]


def test_it_judges_another_packs_cache(model):
    from comfy_extras.nodes_easycache import EasyCacheNode

    theirs = EasyCacheNode.execute(model, 0.2, 0.15, 0.95, False).result[0]
    evaluations = sample_counted(theirs, SHORT)[1]
    assert evaluations < 20
    assert row(compare(model, theirs).result[2], "patched")[1] == f"{evaluations:g}"


def test_blocks_count_when_they_compute_whoever_runs_them(model):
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
    compare(model, cached(model), replace(SHORT, steps=3))
    assert (seen[0], seen[-1]) == ((1, 7), (7, 7))

    cancel = comfy.model_management.interrupt_current_processing
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: cancel())
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        compare(model, cached(model))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"cfg": 3.0}, "negative"),
        ({"cfg": float("nan")}, "cfg is nan"),
        ({"noise": 0}, "NOISE"),
        ({"latent_image": None}, "H3 latent"),
        ({"sigmas": torch.zeros(0)}, "at least one step"),
        ({"latent_image": {"samples": torch.zeros(1, 4, 8, 8)}}, "H3 latent"),
    ],
)
def test_bad_input_is_named(model, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(model, model, **inputs)
