"""h3-strict-backend: each backend's time, peak and error, `fastest` against the named modes, and the checks' cost."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from h3_common.host.attention import attend

from .. import host, memory, weights
from ..sampling import REAL_CLIPS, Job, Shape, sample
from . import Settings, clock, device, device_name, seconds, table

DEPTH, STEPS = 50, 4  # Real H3 has that many blocks, and a speed LoRA takes no fewer steps.
NARROW = weights.Widths(128, 56, 32, 192)  # Attention is most of its time, as it is in a long clip of real H3.


def run(settings: Settings) -> None:
    on_gpu = device().type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if settings.quick:
        widths, run_widths, depth = weights.SMALL, weights.SMALL, 2
        shapes = [run_shape := Shape(2, 8, 8, 8)]
    elif on_gpu:
        widths, run_widths, depth = weights.FULL, weights.FULL, DEPTH
        shapes = list(REAL_CLIPS.values())
        run_shape = shapes[0]
    else:
        widths, run_widths, depth = weights.QUARTER, NARROW, DEPTH
        shapes, run_shape = [Shape(7, 32, 32, 37)], Shape(6, 16, 16, 31)
    where = f"random weights, {str(dtype).removeprefix('torch.')}, {device_name()}"
    one_block = weights.random_model(widths, 1, dtype)
    table(
        f"One block of hidden width {widths.hidden}, {widths.heads} heads of {widths.head_dim}: {where}. "
        f"The time of fastest includes its trial, which is also given as a share of {STEPS} steps of {DEPTH} blocks.",
        ["Rows", "Low VRAM", "Mode", "ms", "Peak MiB", "Picture error", "Sound error", "Trial"],
        (row for shape in shapes for chunked in (False, True) for row in _backends(one_block, shape, chunked)),
    )
    table(
        f"A run of {STEPS} steps, {depth} blocks of hidden width {run_widths.hidden}, {run_widths.heads} heads, "
        f"{run_shape.rows:,} rows: {where}. Each run of fastest makes its trial anew.",
        ["Mode", "Seconds", "Against the best named mode"],
        _whole_runs(_deep(run_widths, depth, dtype), run_shape),
    )
    _cost_of_the_checks(settings)


def _node() -> Any:
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention")


def _strict(model: Any, mode: str = "pytorch") -> Any:
    return _node().execute(model, mode).result[0]


def _earlier_runs() -> Any:
    return host.pack_module("h3-strict-backend", "nodes").EARLIER_RUNS


def _deep(widths: weights.Widths, depth: int, dtype: torch.dtype) -> Any:
    """One block's weights stand for all, to save memory."""
    model = weights.random_model(widths, 1, dtype)
    net = model.model.diffusion_model
    net.blocks = torch.nn.ModuleList([net.blocks[0]] * depth)
    return model


def _first_run(model: Any, job: Job) -> None:
    """A run as after a restart: `fastest` holds no choice, and the receipt has none to compare itself with."""
    _earlier_runs().trials.clear()
    _earlier_runs().settings.clear()
    sample(model, job)


def _backends(model: Any, shape: Shape, chunked: bool) -> Iterator[tuple[object, ...]]:
    if chunked:
        model = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram").result[0]
    job, labels = Job(shape=shape, steps=1, sampler="euler"), (f"{shape.rows:,}", "yes" if chunked else "no")
    try:
        _first_run(_strict(model, "fastest"), job)
    except torch.OutOfMemoryError:
        yield *labels, "out of memory", *[""] * 5
        return
    (trial,) = _earlier_runs().trials.values()
    for found in trial.measurements:
        figures = found.failure or _time_and_peak(_strict(model, found.mode), job)
        if isinstance(figures, str):
            yield *labels, found.mode, figures, *[""] * 4
        else:
            yield *labels, found.mode, *figures, *(f"{error:.1e}" for error in found.errors.values()), ""
    patched = _strict(model, "fastest")
    _first_run(patched, job)
    (trial,) = _earlier_runs().trials.values()
    started = time.perf_counter()  # The trial times itself by this clock.
    sample(patched, job)  # This run holds the choice, and makes no trial.
    share = trial.seconds / (STEPS * DEPTH * (time.perf_counter() - started))
    figures = _time_and_peak(patched, job)
    cells = (figures, "") if isinstance(figures, str) else figures
    yield *labels, "fastest", *cells, "", "", f"{share:.2%}, on {trial.rows:,} of {trial.of_rows:,} rows"


def _time_and_peak(model: Any, job: Job) -> tuple[float, float] | str:
    try:
        peak = memory.peak_bytes(partial(_first_run, model, job), device())  # This also warms the kernel up.
        return 1000 * seconds(partial(_first_run, model, job)), peak / 2**20
    except torch.OutOfMemoryError:
        return "out of memory"


def _whole_runs(model: Any, shape: Shape) -> Iterator[tuple[object, ...]]:
    job = Job(shape=shape, steps=STEPS, sampler="euler")
    _first_run(_strict(model, "fastest"), Job(shape=shape, steps=1))
    (trial,) = _earlier_runs().trials.values()
    modes = [found.mode for found in trial.measurements if not found.failure]
    took = {mode: seconds(partial(_first_run, _strict(model, mode), job)) for mode in (*modes, "fastest")}
    best = min(modes, key=took.__getitem__)
    for mode in ("fastest", best):  # The two that are compared run again in the other order, and the less counts.
        took[mode] = min(took[mode], seconds(partial(_first_run, _strict(model, mode), job)))
    for mode, time_taken in took.items():
        yield mode, f"{time_taken:.2f}", f"{time_taken / took[best] - 1:+.1%}"


def _cost_of_the_checks(settings: Settings) -> None:
    shape = Shape(2, 8, 8, 8) if settings.quick else Shape(7, 16, 16, 37)
    model = weights.random_model(weights.SMALL, DEPTH)
    checks = _checks_alone(model, shape, rounds=2 if settings.quick else 20)
    steps = {weights.SMALL: _step_seconds(model, shape, 2)}
    if not settings.quick:
        steps[weights.QUARTER] = _step_seconds(_deep(weights.QUARTER, DEPTH, torch.float32), shape, 1)
    table(
        f"Cost of the checks in mode pytorch: random weights, fp32, {device_name()}, {DEPTH} blocks, "
        f"{shape.rows} rows. The checks take {checks * 1000:.2f} ms a step.",
        ["Hidden width", "Stock step, ms", "Checks, % of it"],
        ((widths.hidden, step * 1000, f"{checks / step:.3%}") for widths, step in steps.items()),
    )


def _step_seconds(model: Any, shape: Shape, steps: int) -> float:
    """The mean of a run's steps after its first, which also loads and prepares."""
    ends: list[float] = []
    sample(model, Job(shape=shape, steps=steps + 1, sampler="euler"), lambda _: ends.append(clock()))
    return (ends[-1] - ends[0]) / steps


def _checks_alone(model: Any, shape: Shape, rounds: int) -> float:
    """Whole steps vary by more than the checks cost, so this times them around blocks that do next to nothing."""
    heads = weights.SMALL.heads

    def hollow(hidden: torch.Tensor, *_: Any, transformer_options: dict[str, Any], **__: Any) -> torch.Tensor:
        q = hidden.unflatten(1, (heads, -1)).transpose(0, 1)[None]
        attend(None, q, q[:, :, :1], q[:, :, :1], transformer_options)
        return hidden

    stock = model.clone()
    for index in range(DEPTH):
        stock.add_object_patch(f"diffusion_model.blocks.{index}.forward", hollow)
    strict = _strict(stock)
    extra = [_step_seconds(strict, shape, 3) - _step_seconds(stock, shape, 3) for _ in range(rounds)]
    model.unpatch_model()
    return statistics.median(extra)
