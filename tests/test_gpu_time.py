"""The model of a GPU's time, and the counts of our nodes at real size. No test here reads a clock."""

import sys
import time
from dataclasses import replace

import pytest
import torch

from h3_kit import gpu_time
from h3_kit.bench import gpu_time as bench
from h3_kit.gpu_time import RTX_4090, hollow, published
from h3_kit.gpu_time.cards import Kernel
from h3_kit.gpu_time.kernels import SparseCall
from h3_kit.gpu_time.recorder import RECORDER
from h3_kit.gpu_time.timeline import BlockStart, Python, Trace, Wait
from h3_kit.sampling import REAL_CLIPS, Job, Shape

JOB = Job(shape=REAL_CLIPS["864×480, 124 frames"], steps=4, sampler="euler")
ONE_STEP = replace(JOB, steps=1)
MILLISECOND = Kernel("a copy", traffic=1008e6 * 0.87)


def timeline(events, peak_gib=0):
    return Trace(events, RTX_4090, peak_gib * 2**30, block_bytes=11_000_000, summaries=[])  # half a ms on the link


def test_it_gives_the_published_times_within_15_percent():
    checks = list(published.checks())
    assert [check for check in checks if abs(check.miss) > 0.15] == []
    assert sum(not check.fitted for check in checks) >= 6


def test_python_hides_behind_the_card_until_it_waits():
    work = [Python(0.0005), MILLISECOND]
    assert timeline(work * 100).seconds() == pytest.approx(0.1, rel=0.02)
    assert timeline([*work, Wait()] * 100).seconds() == pytest.approx(0.15, rel=0.02)
    assert timeline([Python(0.002), MILLISECOND] * 100).seconds() == pytest.approx(0.2, rel=0.02)


@pytest.mark.parametrize(("ending", "seconds"), [([], 0.05), ([Wait()], 0.075)])
def test_weights_arrive_unseen_unless_each_block_waits(ending, seconds):
    events = [event for block in range(50) for event in (BlockStart(block), MILLISECOND, *ending)]
    assert timeline(events).seconds() == pytest.approx(0.05, rel=0.03)
    assert timeline(events, peak_gib=24).seconds() == pytest.approx(seconds, rel=0.03)


def test_a_kernel_of_few_tiles_leaves_the_card_idle():
    full, quarter = (RTX_4090.seconds(Kernel("a product", 0, 1e13, "int8", tiles)) for tiles in (128, 32))
    assert quarter == pytest.approx(4 * full, rel=0.01)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: (x.float() * 3 - 1).square().sum(1),
        lambda x: x.norm(dim=0) / x.abs().amax(),
        lambda x: (x[:8] @ x.T).softmax(-1) @ x,
        lambda x: x.logsumexp(-1),
        lambda x: torch.cat([x, x])[[1, 5]].mean(),
        lambda x: torch.empty_like(x).index_copy_(0, torch.arange(len(x)), x + 1)[3],
        lambda x: torch.stack([x.mean(), (x * 2).mean(), x.isfinite().all().float()]),
    ],
)
def test_a_hollow_tensor_answers_as_a_full_one_would(compute):
    shape = 4096, 512
    with torch.inference_mode(), RECORDER.operations:
        found = compute(hollow.make(shape, torch.float32, 0.25)).clone()
    torch.testing.assert_close(found, compute(torch.full(shape, 0.25)))


def test_a_stock_block_has_the_arithmetic_of_real_h3_and_the_traced_depth_does_not_matter():
    few, more = (gpu_time.trace(job=ONE_STEP, blocks=blocks) for blocks in (3, 6))
    assert few.counts() == pytest.approx(more.counts()) and few.blocks_run == 50
    rows, inner = JOB.shape.rows, 56 * 128
    expected = 2 * rows * 5376 * (4 * inner + 3 * 14336) + 4 * rows**2 * inner
    assert few.a_block().operations == pytest.approx(expected, rel=0.01)
    assert few.inside_blocks().counts().waits == 0


def test_the_hosts_node_is_sparse_after_its_dense_start_in_one_call_a_block():
    calls = [call.a_block() for call in gpu_time.trace(gpu_time.host_sparse, JOB, blocks=3).evaluations()]
    assert [(call.dense_calls, call.sparse_calls) for call in calls] == [(1, 0), (0, 1), (0, 1), (0, 1)]
    assert max(call.waits for call in calls) < 1
    short = gpu_time.trace(gpu_time.host_sparse, replace(JOB, shape=Shape(7, 30, 54, 37)), blocks=3)
    assert short.counts().sparse_calls == 0


def test_extra_tokens_cost_no_less_where_fewer_tiles_are_kept_and_no_more_where_more_are_exact():
    def extra(kept, exact_tiles):
        calls = (SparseCall(56, 64000, 64000, 128, 1, (0, exact_tiles), (0, 0), kept, tokens) for tokens in (0, 64))
        without, with_them = (call.kernels(gpu_time.Answers())[-1].operations for call in calls)
        return with_them - without

    assert extra(0.05, 0) == pytest.approx(extra(0.2, 0))
    assert extra(0.2, 500) == pytest.approx(extra(0.2, 0) / 2)


def test_a_check_of_the_sparse_kernel_finds_the_error_that_is_stated():
    import comfy_kitchen

    errors = []

    def checked(_, q, k, v, *__, **___):
        result = comfy_kitchen.sol_attn(*(each.transpose(1, 2) for each in (q, k, v)), tau=1.0)
        exact = torch.nn.functional.scaled_dot_product_attention(q[:, :, :64], k, v).transpose(1, 2).float()
        errors.append(float((result[:, :64] - exact).norm() / exact.norm()))
        return result.flatten(2)

    def wire(model):
        clone = model.clone()
        clone.model_options["transformer_options"]["optimized_attention_override"] = checked
        return clone

    answers = gpu_time.Answers(error={0: 0.25, 25: 0.125, 49: 0.5}, cubes={0: 0.5})
    run = gpu_time.trace(wire, ONE_STEP, blocks=3, answers=answers)
    assert errors == pytest.approx([0.125, 0.0625, 0.25], rel=0.01)
    assert run.inside_blocks().a_block().waits == 1


def test_a_job_that_is_too_large_runs_out_of_memory_and_the_host_is_as_before():
    before = time.perf_counter, torch.cuda.is_available(), sys.modules.get("sageattention")
    with pytest.raises(torch.OutOfMemoryError):
        gpu_time.trace(job=ONE_STEP, gpu=RTX_4090._replace(gib=1), blocks=3)
    assert (time.perf_counter, torch.cuda.is_available(), sys.modules.get("sageattention")) == before


def test_a_depth_that_cannot_stand_for_fifty_is_refused():
    with pytest.raises(ValueError, match="Take 3, 4"):
        gpu_time.trace(blocks=7)


@pytest.mark.parametrize(
    ("patch", "steps", "blocks"),
    [(bench.FIT, 2, 3), (bench.BLOCK_CACHE, 4, 50), (bench.CACHE, 8, 3)],
    ids=["fit", "block cache", "cache"],
)
def test_a_node_adds_little_to_the_blocks_that_it_runs(patch, steps, blocks):
    stock = gpu_time.trace(job=ONE_STEP, blocks=3).a_block()
    run = gpu_time.trace(patch, replace(JOB, steps=steps), blocks=blocks)
    assert run.a_block().traffic <= 1.05 * stock.traffic and run.a_block().launches <= 1.5 * stock.launches
    assert run.inside_blocks().a_block().waits <= 0.1
