"""The first two lines of every pack's summaries are in a video maker's words, however the run goes."""

import contextlib
import logging
import re
from dataclasses import replace

import pytest
import torch

from h3_kit import host, sampling
from h3_kit.sampling import Job, Shape, sample
from h3_kit.server import PACKS

JARGON = re.compile(
    r"\b(hits?|spans?|rows?|gates?|commit headroom|block-stack|theoretical|[KMG]iB kept|audit(ed|s)?|repaid)\b",
    re.IGNORECASE,
)
NEGATIVE_ZERO = re.compile(r"[-−]0(\.0+)? ?(s|min|%|[KMG]iB)\b")
NO_NEWS = re.compile(r"(about|was) 1\.0×|counted from 0|\bstep 0\b")  # a gain that is none, or a programmer's count
USUAL = Job(shape=Shape(2, 4, 4, 8))
ONE_STEP = replace(USUAL, steps=1)
CACHE_JOBS = {
    "20 steps": USUAL,
    "8 steps of euler": replace(USUAL, steps=8, sampler="euler"),
    "4 steps": replace(USUAL, steps=4, sampler="euler"),
    "one step": ONE_STEP,
    "two calls a step": replace(USUAL, steps=5, sampler="heun"),
    "noise in each step": replace(USUAL, steps=6, sampler="euler_ancestral"),
    "a schedule of zeros": replace(USUAL, sigmas=(0.0, 0.0)),
}
# The only cases that may raise, each with its cause. They have a summary too.
REFUSALS = [
    (("H3PacksStrictAttention", {}, "a schedule of zeros"), "not finite"),
    (("H3PacksFit", {"memory_limit_gib": 0.001}, "one step"), "^H3 Fit: "),
]
# A node on the model, its inputs, and the runs that make it say different things.
CASES = [
    *[("H3PacksCache", {}, job) for job in CACHE_JOBS],
    *[("H3PacksBlockCache", {}, job) for job in CACHE_JOBS],
    ("H3PacksCache", {"reuse": "hold"}, "8 steps of euler"),
    ("H3PacksCache", {"reuse_threshold": 0.0}, "4 steps"),
    ("H3PacksCache", {"reuse_threshold": 0.0001}, "8 steps of euler"),
    ("H3PacksBlockCache", {"profile": "4-step LoRA"}, "4 steps"),
    *[
        ("H3PacksLowVRAM", {"memory_mode": mode}, "one step")
        for mode in ("auto", "normal", "low_vram", "ultra_low_vram")
    ],
    *[("H3PacksStrictAttention", {"mode": mode}, "one step") for mode in ("pytorch", "sub_quad", "fastest")],
    ("H3PacksFit", {}, "one step"),
    ("H3PacksFit", {"memory_limit_gib": 0.001, "when_too_large": "try anyway"}, "one step"),
    *[case for case, _ in REFUSALS],
]


@pytest.fixture(scope="module")
def execute():
    for pack in PACKS:
        known = host.load_nodes(pack)
    return lambda node_id, **inputs: known[node_id].execute(**inputs).result


@pytest.fixture
def assert_plain(caplog):
    """Checks what has been said so far. Without `verbose`, only summaries are logged at the level INFO."""
    caplog.set_level(logging.INFO, "h3_packs")

    def check():
        ours = (record for record in caplog.records if record.name == "h3_packs")
        summaries = [record.getMessage() for record in ours if record.levelno == logging.INFO]
        assert summaries
        for summary in summaries:
            assert not JARGON.search("\n".join(summary.splitlines()[:2])), summary
            assert not NEGATIVE_ZERO.search(summary), summary
            assert not NO_NEWS.search(summary), summary
            assert "`" not in summary, summary

    return check


@pytest.mark.parametrize(("node_id", "inputs", "job"), CASES, ids=str)
def test_a_node_on_the_model(model, execute, assert_plain, node_id, inputs, job):
    cause = next((cause for case, cause in REFUSALS if case == (node_id, inputs, job)), None)
    with pytest.raises(RuntimeError, match=cause) if cause else contextlib.nullcontext():
        sample(execute(node_id, model=model, **inputs)[0], CACHE_JOBS[job])
    assert_plain()


def test_all_of_them_together_in_a_run_that_ends_and_in_one_that_is_cancelled(model, execute, assert_plain):
    from comfy.model_management import InterruptProcessingException

    def cancel(step):
        if step == 5:
            raise InterruptProcessingException

    for node_id in dict.fromkeys(node_id for node_id, *_ in CASES):
        model = execute(node_id, model=model)[0]
    sample(model, CACHE_JOBS["8 steps of euler"])
    with pytest.raises(InterruptProcessingException):
        sample(model, USUAL, cancel)
    assert_plain()


@pytest.mark.parametrize("strategy", ["report_only", "balanced", "auto"])
@pytest.mark.parametrize("shape", [USUAL.shape, Shape(1000, 480, 840, 6000)], ids=["fits", "too large"])
def test_the_planner_and_its_policy(model, execute, assert_plain, strategy, shape):
    from comfy.nested_tensor import NestedTensor

    video, audio = sampling.latent(USUAL)["samples"].unbind()
    sizes = (*video.shape[:2], *shape[:3]), (*audio.shape[:3], shape.ticks)
    latent = {"samples": NestedTensor([torch.zeros(()).expand(size) for size in sizes])}
    conditioning = sampling.conditioning(model, USUAL.prompt)
    policy, *_ = execute(
        "H3PacksResidencyStrategy", strategy=strategy, model=model, latent=latent, conditioning=conditioning
    )
    sample(execute("H3PacksApplyPolicy", model=model, vram_policy=policy)[0], ONE_STEP)
    assert_plain()


def test_the_planner_with_nothing_connected(execute, assert_plain):
    execute("H3PacksResidencyStrategy", strategy="faster")
    assert_plain()


def test_the_chunking_guider_and_its_report(model, execute, assert_plain):
    inputs = {"guider": sampling.guider(model, ONE_STEP), "requested_memory_mode": "low_vram"}
    guider, state = execute("H3PacksAttentionChunking", **inputs)
    execute("H3PacksChunkReport", state=state, latent=sampling.latent(ONE_STEP))  # before any run
    sampling.sample_guider(guider, ONE_STEP)
    execute("H3PacksChunkReport", state=state, latent=sampling.latent(ONE_STEP))
    assert_plain()


def test_the_comparison(model, execute, assert_plain):
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    job = CACHE_JOBS["8 steps of euler"]
    patched = execute("H3PacksCache", model=model, reuse="hold", reuse_threshold=1.0)[0]
    wired = {
        "noise": Noise_RandomNoise(0),
        "sampler": sampling.sampler_of(job),
        "sigmas": sampling.sigmas(model, job),
    }
    clip = {"positive": sampling.conditioning(model, job.prompt), "latent_image": sampling.latent(job)}
    execute("H3PacksCacheCompare", stock_model=model, patched_model=patched, **wired, **clip)
    assert_plain()
