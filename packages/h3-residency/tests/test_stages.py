"""The stages around sampling, against the host's own VAE and text encoder classes."""

import re

import comfy.model_management as management
import pytest
import torch
from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE

from h3_common.host import memory as host_memory
from h3_common.memory.tuning import ALLOWANCE
from h3_common.node.report import size
from h3_kit import codecs, memory
from h3_kit.bench.residency import plan, stage_error
from h3_kit.sampling import Job, Shape, references
from h3_residency import tuning
from h3_residency.job import codec_memory
from h3_residency.job.stages import NAMES

GIB = 2**30
LONG = Job(shape=Shape(107, 48, 84, 603), conditions=references())


@pytest.fixture(scope="module")
def vae():
    return codecs.video_vae()


@pytest.fixture(scope="module")
def encoder():
    return codecs.text_encoder(160)


@pytest.fixture
def on_the_card(vae, monkeypatch):
    monkeypatch.setattr(vae, "device", torch.device("cuda", 0))
    monkeypatch.setattr(vae.patcher, "load_device", vae.device)
    return vae


def stages(report):
    return {stage["name"]: stage for stage in report["stages"]}


@pytest.mark.parametrize(
    "shape", [Shape(*sides, 8) for sides in ((1, 4, 6), (2, 6, 8), (7, 6, 8), (42, 2, 4), (12, 6, 20))]
)
def test_video_decoding_is_predicted(vae, shape):
    assert 0 <= stage_error("video_decoding", shape, vae=vae)[1] <= 0.3


def test_a_decoder_that_takes_several_tiles_at_once_is_planned_for_them(vae, small, monkeypatch):
    def need():
        return stages(plan(small, Job(shape=Shape(7, 16, 64, 37)), vae=vae))["video_decoding"]["working_bytes"]

    monkeypatch.setattr(vae.first_stage_model, "comfy_has_chunked_io", True, raising=False)  # as on every such host
    monkeypatch.setattr(type(vae.first_stage_model), "_decode_tile_row", None, raising=False)
    several = need()
    monkeypatch.delattr(type(vae.first_stage_model), "_decode_tile_row")
    tile = 28 * 3 * 256**2 * 4
    assert several - need() >= 3 * tile


def test_a_decoder_without_tiles_is_planned_and_an_unknown_one_leaves_the_other_stages(small, shown):
    vae = codecs.video_vae()
    decoder = vae.first_stage_model.decoder
    blocks = decoder._modules.pop("transformer_blocks")
    found = stages(plan(small, Job(), vae=vae))
    assert [found[name]["fits"] for name in NAMES[2:]] == [True, None, True]
    assert "No plan for video decoding: its model cannot be read (AttributeError" in shown[-1]

    decoder.blocks, decoder.block, decoder.ring = blocks, 5, 2
    short, long = (stages(plan(small, Job(shape=Shape(t, 8, 8, 37)), vae=vae))["video_decoding"] for t in (7, 12))
    hidden, frames = 5 * 64 * 128 * 4, 17 * 3 * 128**2 * 4
    assert long["working_bytes"] - short["working_bytes"] > hidden + frames


def test_audio_decoding_is_predicted():
    narrow, latent = codecs.audio_vae(256), torch.zeros(1, 32, 2, 20)
    on_cpu = narrow.device.type == "cpu"
    with torch.inference_mode():
        peak = memory.peak_bytes(lambda: narrow.decode(latent), narrow.device)
    assert 0 <= ALLOWANCE * codec_memory.audio_decoding(20, on_cpu, channels=256).device / peak - 1 <= 0.3


def test_the_audio_vae_is_the_size_that_is_assumed():
    with torch.device("meta"):
        network = MiniMaxH3AudioVAE()
    assert sum(tensor.nbytes for tensor in network.state_dict().values()) == tuning.AUDIO_VAE_BYTES
    assert network.decoder.conv_pre.out_channels == tuning.AUDIO_DECODER_CHANNELS


@pytest.mark.parametrize("text", [20, 400])
def test_text_encoding_is_predicted(encoder, text):
    assert 0 <= stage_error("text_encoding", Shape(), clip=encoder, text=text)[1] <= 0.3


def test_each_stage_has_its_figures_and_its_bar(small, vae, encoder, shown):
    found = stages(plan(small, Job(conditions=references()), vae=vae, clip=encoder))
    assert tuple(found) == NAMES
    assert all(stage["fits"] and stage["ram_bytes"] > stage["need_bytes"] for stage in found.values())
    assert all(f" {size(stage['ram_bytes'])}\n" in shown[-1] for stage in found.values())
    bars = [line for line in shown[-1].splitlines() if line[0] in "█▓▒▚░"]
    assert len(bars) == len(NAMES) + 1
    assert max(map(len, bars)) <= 56


def test_without_a_vae_the_decoding_is_said_to_be_unchecked(small, shown):
    assert stages(plan(small, Job()))["video_decoding"]["reason"] == "the video vae is not connected"
    assert "Connect vae" in shown[-1].splitlines()[1]


def test_frames_that_overflow_the_ram_fail_the_job(small, on_a_card, on_the_card, monkeypatch, shown):
    monkeypatch.setattr(
        host_memory.psutil, "virtual_memory", lambda: type("", (), {"total": 8 * GIB, "available": 3 * GIB})
    )
    model = on_a_card(small, 40 * GIB, 40 * GIB)
    report = plan(model, LONG, vae=on_the_card)
    found, fit = stages(report), report["fit"]
    assert (found["sampling"]["fits"], found["video_decoding"]["short_of"]) == (True, "RAM")
    assert (fit["fits"], fit["failing_stage"], report["current_gate_pass"]) == (False, "video_decoding", False)
    first, second = shown[-1].splitlines()[:2]
    assert "Does not fit in the system's RAM: video decoding 362 frames (15.1 s) needs" in first
    assert f"set length to {fit['longest_frames']}" in second

    def lasting(frames):
        shape = LONG.shape._replace(frames=2 + (frames - 5) // 17 * 5, ticks=round(frames / 24 * 40))
        return plan(model, Job(shape=shape), vae=on_the_card)["fit"]["fits"]

    assert (lasting(fit["longest_frames"]), lasting(fit["longest_frames"] + 17)) == (True, False)


def test_a_decode_that_overflows_the_card_is_named(small, on_a_card, on_the_card, shown):
    report = plan(on_a_card(small, 2 * GIB, 2 * GIB), Job(shape=Shape(12, 96, 168, 65)), vae=on_the_card)
    assert (report["fit"]["failing_stage"], stages(report)["video_decoding"]["short_of"]) == ("video_decoding", "VRAM")
    assert "lower the width and height to " in shown[-1].splitlines()[1]
    assert re.search(r"▓ video decoding [\d.]+ GiB > 2\.0 GiB", shown[-1])
    assert management.loaded_models() == []


def test_weights_that_sampling_would_push_into_a_full_ram_are_not_blamed_on_the_clip(
    small, on_a_card, monkeypatch, shown
):
    model = on_a_card(small, 8 * GIB, 0)
    monkeypatch.setattr(model, "loaded_size", lambda: 8 * GIB)
    monkeypatch.setattr(management, "loaded_models", lambda: [model])
    ram = type("", (), {"total": 8 * GIB, "available": GIB // 8})
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: ram)
    assert stages(plan(model, Job()))["sampling"]["short_of"] == "RAM"
    assert "of system RAM" in shown[-1].splitlines()[1]
