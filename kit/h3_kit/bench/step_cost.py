"""What a cache's hit and miss cost in time and memory, on random weights at real proportions."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .. import memory, weights
from ..sampling import Job, Shape, blocks_run, sample
from . import Settings, clock, device, device_name, table
from .fidelity import Patch

REAL_DEPTH = 50
# 864×480 and 1344×768 at 124 frames: 15,399 and 37,710 rows.
_GPU_SHAPES = [Shape(37, 30, 54, 207), Shape(37, 48, 84, 207)]
_DEPTH = 3


def _steps(model: Any, job: Job) -> list[tuple[int, float]]:
    """Blocks run and seconds taken, for each step but the first, which loads the weights."""
    marks = []
    with blocks_run(model) as ran:
        sample(model, job, lambda step: marks.append((len(ran), clock())))
    return [(after[0] - before[0], after[1] - before[1]) for before, after in itertools.pairwise(marks)]


def report(settings: Settings, patches: dict[str, Patch]) -> None:
    on_gpu = device().type == "cuda"
    if settings.quick:
        name, widths, shapes = "small", weights.SMALL, [Shape()]
    elif on_gpu:
        name, widths, shapes = "full-width", weights.FULL, _GPU_SHAPES
    else:
        name, widths, shapes = "quarter-width", weights.QUARTER, [Shape(7, 16, 16, 37)]
    dtype = torch.bfloat16 if on_gpu else torch.float32
    shallow, model = (weights.random_model(widths, depth, dtype) for depth in (1, _DEPTH))

    def rows() -> Iterator[list[object]]:
        for shape in shapes:
            one, all_ = (
                statistics.median(s for _, s in _steps(m, Job(shape=shape, steps=4))) for m in (shallow, model)
            )
            block = (all_ - one) / (_DEPTH - 1)
            full = one + (REAL_DEPTH - 1) * block
            count = shape.frames * shape.height * shape.width // 4 + 2 * shape.ticks
            job = Job(shape=shape, sampler="euler", steps=8)
            for label, patch in {"stock": lambda m: m, **patches}.items():
                steps = _steps(patch(model), job)
                miss = statistics.median(seconds for blocks, seconds in steps if blocks == _DEPTH)
                hits = [seconds - blocks * block for blocks, seconds in steps if blocks < _DEPTH]
                hit = (
                    [f"{1000 * statistics.median(hits):.1f}", f"{statistics.median(hits) / full:.2%}"]
                    if hits
                    else ["–", "–"]
                )
                peak = memory.peak_bytes(partial(sample, patch(model), job), device()) if on_gpu else None
                yield [
                    label,
                    f"{count:,}",
                    f"{1000 * miss:.0f}",
                    *hit,
                    "not measured" if peak is None else peak / 2**20,
                ]

    table(
        f"A step's cost: {name} random weights, {_DEPTH} blocks, {dtype}, on {device_name()}. A hit leaves out blocks that still run.",
        ["Cache", "Rows", "Miss, ms", "Hit, ms", f"Hit, of a {REAL_DEPTH}-block step", "Peak VRAM, MiB"],
        rows(),
    )
