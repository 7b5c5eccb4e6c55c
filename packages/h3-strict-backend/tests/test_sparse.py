"""Mode `sparse` through the node, on kitchen's reference kernel."""

import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import comfy.ops
import comfy_kitchen
import pytest
import torch

from h3_common.run.declarations import declared
from h3_kit import foreign, host, memory, prefetch, weights
from h3_kit.bench.sparse import planned_widths
from h3_kit.given_attention import Judge, sparse_calls
from h3_kit.sampling import Job, Shape, drawn, references, sample, sample_counted
from h3_strict_backend.kernels.needs import Target
from h3_strict_backend.sparse import sol

SHAPE, PICTURE = Shape(4, 24, 24, 20), 4 * 12 * 12
JOB = Job(shape=SHAPE, steps=3, sampler="euler")
LATE = replace(JOB, sigmas=(0.8, 0.0), start=drawn(SHAPE))
pytestmark = pytest.mark.usefixtures("pack")


def node(pack, name, model, *args, **settings):
    return host.pack_node(pack, name).execute(model, *args, **settings).result[0]


def strict(model, mode="sparse", **settings):
    return node("h3-strict-backend", "H3PacksStrictAttention", model, mode, **{"sparse_from_rows": 0} | settings)


def low_vram(model):
    return node("h3-attn-chunk", "H3PacksLowVRAM", model, "low_vram", 256)


@pytest.fixture(autouse=True)
def one_dense_backend(pack, monkeypatch):
    """So that no timing decides what the dense calls run on."""
    for mode in set(pack.kernels.backends.BACKENDS) - {"pytorch"}:
        monkeypatch.delitem(pack.kernels.backends.BACKENDS, mode)


@pytest.fixture(scope="module")
def small():
    return weights.random_model(weights.Widths(128, 8, 32, 192), 2)


def local(step, block, rows, reach=(1, 1, 2, 2, 3, 4, 6, 0)):
    """Heads that look about as far as their `reach`, and further in each step. One of reach 0 looks anywhere."""
    generator = torch.Generator().manual_seed(10 * step + block)
    places = torch.cartesian_prod(*(torch.arange(size) for size in (4, 12, 12))).float()
    inputs = torch.randn(3, rows, len(reach), 32, generator=generator)
    for head, distance in enumerate(reach):
        if distance:
            angles = places @ torch.randn(3, 16, generator=generator) / (distance * (1 + step / 2))
            inputs[:2, -PICTURE:, head] = 1.5 * torch.cat([angles.sin(), angles.cos()], 1)
            inputs[2, :, head] += 0.5
    return inputs


def judged(model, job, source=local, **settings):
    judge = Judge(PICTURE)
    try:
        sample(strict(judge.given(model, source), **settings), job)
    finally:
        sample(model, replace(LATE, shape=Shape(1, 2, 2, 1), start=None))  # This takes the judge's patches off.
    return judge.judged


def root_mean(errors):
    return float(errors.square().mean().sqrt())


@pytest.mark.parametrize("bound", [0.1, 0.3])
def test_each_block_keeps_its_bound_as_errors_drift_and_the_receipt_tells_the_truth(small, shown, bound):
    found = judged(small, replace(JOB, conditions=references()), max_sparse_error=bound)
    assert [each.share for each in found[:2]] == [1, 1]
    for each in found[2:]:
        assert each.share < 0.9
        assert bound / 2 < root_mean(each.picture) <= 1.05 * bound
    assert max(each.others for each in found) < 1e-5
    first, _, details = shown[-1].split("\n", 2)
    left_out = re.search(r"Left out (\d+)% .*, which saves no time on a CPU. The sound's attention was exact.", first)
    assert int(left_out[1]) == pytest.approx(100 - 100 * sum(each.share for each in found) / len(found), abs=1)
    block, step, error = re.search(r"Worst block: (\d+), in step (\d+), with an error of ([\d.]+)", details).groups()
    assert root_mean(found[2 * (int(step) - 1) + int(block)].picture) == pytest.approx(float(error), rel=0.08)
    assert float(error) == pytest.approx(max(root_mean(each.picture) for each in found), rel=0.08)
    head, block, step, error = re.search(r"head: (\d+) of block (\d+), in step (\d+), with ([\d.]+)", details).groups()
    assert found[2 * (int(step) - 1) + int(block)].picture[int(head)] == pytest.approx(float(error), rel=0.08)


def test_a_late_pass_starts_sparse_with_a_call_for_each_threshold_and_the_worst_head_dense(small):
    one_block = weights.random_model(weights.Widths(128, 8, 32, 192), 1)
    with sparse_calls() as calls:
        (found,) = judged(one_block, LATE, max_sparse_error=0.05)
    calls = calls[1:]  # The first is the trial when the node runs.
    assert len({call.tau for call in calls}) == len(calls) > 1
    assert len(calls) < sum(call.heads for call in calls) < 8
    assert found.picture[-1] < 1e-5


@pytest.mark.parametrize(
    "settings, job, reason",
    [
        ({"sparse_from_rows": 12_288}, JOB, "the clip is short: 6.. rows, where sparse_from_rows is 12,288"),
        ({"max_sparse_error": 0}, JOB, "max_sparse_error 0 allows nothing"),
        ({}, replace(JOB, steps=1), "the start of a clip is always dense"),
    ],
)
def test_a_run_that_stays_dense_is_that_of_fastest_and_says_why(small, shown, settings, job, reason):
    clip = sample(strict(small, **settings), job)
    assert re.search(f"] Nothing was left out, as {reason}", receipt := shown[-1])
    assert clip.equals(sample(strict(small, "fastest"), job))
    assert re.search(r"Backend .*", shown[-1])[0] in receipt


def test_the_fingerprint_follows_the_setting_and_not_the_clip(small, shown):
    def fingerprint(job, **settings):
        sample(strict(small, **settings), job)
        return re.search(r"Backend sparse, fingerprint (\w+)", shown[-1])[1]

    first = fingerprint(LATE)
    assert re.search(r"Kernel: SDPA \w+ and comfy-kitchen Sol", shown[-1])
    assert fingerprint(replace(JOB, steps=2, seed=1, shape=Shape(3, 23, 21, 9))) == first
    assert fingerprint(LATE, max_sparse_error=0.3) != first
    assert "as its max_sparse_error changed" in shown[-1].splitlines()[1]


def test_no_timing_changes_the_clip_and_a_gpu_is_told_the_time_saved(small, shown, pack, monkeypatch):
    patched, job, clips = strict(small, max_sparse_error=0.4), replace(JOB, steps=2), []
    monkeypatch.setattr(pack.sampling.receipt.Receipt, "_on_cpu", False)
    for sparse_seconds, first, second in [(2, "saved 6.0 s against", "flicker"), (7, "cost 4.0 s", "mode to fastest")]:
        clock = itertools.accumulate([0, 5, 0, 5, 0, sparse_seconds, 0, sparse_seconds])
        monkeypatch.setattr(pack.sparse.ledger, "time", SimpleNamespace(perf_counter=clock.__next__))
        clips.append(sample(patched, job))
        assert [first in shown[-1].splitlines()[0], second in shown[-1].splitlines()[1]] == [True, True]
    assert clips[0].equals(clips[1])


class TestRefusals:
    @pytest.mark.parametrize(
        "name, value",
        [("max_sparse_error", v) for v in (-0.1, 2, float("nan"), None)] + [("sparse_from_rows", v) for v in (-1, 0.5)],
    )
    def test_a_wrong_setting(self, small, name, value):
        with pytest.raises(ValueError, match=f"{name} is .* from 0 to"):
            strict(small, **{name: value})

    def test_an_old_kitchen_stops_this_mode_alone(self, small, monkeypatch):
        monkeypatch.delattr(comfy_kitchen, "sol_attn")
        with pytest.raises(RuntimeError, match=r"^sparse is unavailable.*too old.*pip install.*choose mode fastest"):
            strict(small)
        assert strict(small, "fastest") is not small

    @pytest.mark.card
    @pytest.mark.parametrize(
        "dtype, cause", [(torch.bfloat16, "no compiled sparse kernel"), (torch.float32, "float32")]
    )
    def test_a_gpu_on_which_kitchen_would_fall_back_to_its_reference(self, dtype, cause):
        with pytest.raises(RuntimeError, match=f"^sparse is unavailable.*{cause}"):
            strict(weights.random_model(weights.SMALL, 1, dtype))

    def test_a_right_answer_that_is_not_the_kernels(self, small, monkeypatch):
        def other(q, k, v, scale, **_):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return ((q @ k.mT * scale).softmax(-1) @ v).transpose(1, 2)

        patched = strict(small)
        monkeypatch.setattr(comfy_kitchen, "sol_attn", other)
        with pytest.raises(RuntimeError, match="The sparse kernel never ran"):
            sample(patched, LATE)

    @pytest.mark.parametrize("spoil", [lambda answer: answer.roll(1, -1), lambda answer: answer * torch.nan])
    def test_noise_stops_the_run(self, small, monkeypatch, spoil):
        patched, kernel = strict(small, max_sparse_error=1), comfy_kitchen.sol_attn
        monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *args, **kwargs: spoil(kernel(*args, **kwargs)))
        with pytest.raises(RuntimeError, match="sparse kernel gives noise: in step 1, block 0"):
            sample(patched, LATE)
        with pytest.raises(RuntimeError, match=r"sparse is unavailable.*a trial call"):
            strict(small)


def test_a_kernel_that_rounds_is_measured_and_allowed_for(small, shown, monkeypatch):
    kernel = comfy_kitchen.sol_attn
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *args, **kwargs: kernel(*args, **kwargs) * 1.08)
    found = judged(small, replace(JOB, sigmas=(0.8, 0.4, 0.0)), max_sparse_error=0.1)
    assert root_mean(found[0].picture) > 0.11
    assert all(root_mean(each.picture) <= 0.105 and each.share < 1 for each in found[2:])
    assert re.search(r"exact, but for the kernel's rounding \([5-8]% at worst\)", shown[-1].splitlines()[0])


def test_where_the_dense_kernel_rounds_too_dense_heads_are_charged(small, pack, monkeypatch):
    kernel, exact = comfy_kitchen.sol_attn, torch.nn.functional.scaled_dot_product_attention
    table = pack.kernels.backends.BACKENDS
    monkeypatch.setitem(table, "pytorch", replace(table["pytorch"], tolerance=0.1))
    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", lambda *a, **k: exact(*a, **k) * 1.08)
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *args, **kwargs: kernel(*args, **kwargs) * 1.08)
    found = judged(small, replace(JOB, sigmas=(0.8, 0.6, 0.4, 0.0)), max_sparse_error=0.1, max_error=0.1)
    assert max(root_mean(each.picture) for each in found[2:]) <= 0.11


def test_a_part_of_a_schedule_within_the_dense_start_is_dense_at_its_end_too(small, shown):
    sample(strict(small), replace(JOB, sampler="heun", sigmas=(1.0, 0.97)))
    assert "] Nothing was left out" in shown[-1]


def test_a_short_pass_and_its_upscale_are_not_told_to_match(small, shown):
    patched = strict(small, sparse_from_rows=500)
    for shape in (Shape(1, 8, 8, 8), SHAPE, Shape(1, 8, 8, 8)):
        sample(patched, replace(LATE, shape=shape, start=None))
        assert not re.search("not match|not the last", shown[-1])


class TestBesideOthers:
    def test_under_low_vram_one_coarse_head_is_not_taken_for_noise(self, small, monkeypatch):
        patched, kernel, spoilt = low_vram(strict(small, max_sparse_error=1)), comfy_kitchen.sol_attn, [1.9]

        def coarse_once(*args, **kwargs):
            answer = kernel(*args, **kwargs)
            answer[:, :, 0] *= spoilt.pop() if spoilt else 1
            return answer

        monkeypatch.setattr(comfy_kitchen, "sol_attn", coarse_once)
        sample(patched, LATE)
        assert not spoilt

    def test_under_low_vram_the_clip_is_the_same(self, small, shown):
        job, patched = replace(JOB, steps=2, cfg=2.0), strict(small, max_sparse_error=0.3)
        alone, receipt = sample(patched, job), shown[-1]
        assert min(sample(low_vram(patched), job).decibels_from(alone)) > 80
        chunked = [text for text in shown if "calls verified" in text][-1]
        assert re.search("Heads by threshold.*", chunked)[0] in receipt
        assert min(alone.decibels_from(sample(small, job))) < 70

    @pytest.mark.parametrize("theirs", [foreign.bypass_lora, foreign.control_block, foreign.compiled_blocks])
    def test_another_packs_patch_takes_effect(self, small, shown, theirs):
        with torch._dynamo.config.patch(recompile_limit=1):
            clip = sample(theirs(strict(small)), LATE)
        torch.compiler.reset()
        assert "] Left out" in shown[-1]
        assert min(clip.decibels_from(sample(small if theirs is foreign.compiled_blocks else theirs(small), LATE))) > 30

    def test_under_dynamic_vram(self, small):
        with prefetch.dynamic_vram(small, resident=False) as (dynamic, _):
            clip = sample(strict(dynamic), LATE)
        assert clip.equals(sample(strict(small), LATE))

    @pytest.mark.parametrize("cache", [("h3-cache", "H3PacksCache"), ("h3-block-cache", "H3PacksBlockCache")])
    def test_beside_a_cache(self, model, shown, cache):
        job = Job(shape=Shape(7, 12, 12, 8), steps=12, sampler="euler")
        clip, evaluations = sample_counted(node(*cache, strict(model)), job)
        assert any("] Left out" in text for text in shown)
        assert evaluations < 11
        assert min(clip.decibels_from(sample(strict(model), job))) > 20

    def test_nothing_outlives_a_run(self, small):
        patched = strict(small)
        sample(patched, LATE)
        assert memory.survivors(lambda: sample(patched, LATE), collect=False) == []


class TestMemory:
    def test_at_real_size_the_plan_under_low_vram_counts_it_and_stays_lean(self):
        dense, sparse = (planned_widths(Shape(37, 48, 84, 207), mode) for mode in ("fastest", "sparse"))
        assert dense < sparse <= 3.5

    @pytest.mark.parametrize("heads", [4, 56])
    def test_the_declared_workspace_covers_a_call(self, pack, monkeypatch, heads):
        patched = strict(weights.random_model(weights.Widths(128, heads, 32, 192), 1), max_sparse_error=1)
        override, peaks = pack.sparse.override.SparseOverride, []
        attend = override._attend
        # The most is needed where all heads take one threshold.
        monkeypatch.setattr(pack.sparse.allocation, "bisect_right", lambda needs, _: len(needs))
        monkeypatch.setattr(pack.tuning, "THRESHOLDS", (1.0,) * len(pack.tuning.THRESHOLDS))

        def measured(self, call, q, *rest):
            results = []
            peak = memory.peak_bytes(lambda: results.append(attend(self, call, q, *rest)), q.device)
            peaks.append((peak - q.nbytes, q.shape[2]))
            return results[0]

        monkeypatch.setattr(override, "_attend", measured)
        sample(patched, LATE)
        ((peak, rows),) = peaks
        workspace = declared(patched.model_options)["h3-strict-backend"]["attention_workspace"]
        assert peak <= workspace(heads=heads, queries=rows, keys=rows, head_dim=32, itemsize=4, on_cpu=1) <= 1.5 * peak


@pytest.mark.gpu
def test_on_a_gpu_the_compiled_kernel_keeps_the_bound(shown):
    if lack := sol.lack(Target(torch.device("cuda"), torch.bfloat16, 128)):
        pytest.skip(lack.constraint)

    def widened(*where):
        return torch.nn.functional.pad(local(*where) * torch.tensor([2, 1, 1]).view(3, 1, 1, 1), (0, 96))

    found = judged(weights.random_model(weights.Widths(256, 8, 128, 384), 2, torch.bfloat16), JOB, widened)
    assert all(each.share < 0.9 and root_mean(each.picture) <= 1.2 * 0.17 for each in found[2:])
    assert max(each.others for each in found) < 0.1
    assert re.search("\nKernel: .*comfy-kitchen Sol(\n| and)", shown[-1])
