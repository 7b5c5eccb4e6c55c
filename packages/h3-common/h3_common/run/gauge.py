"""Measure a run: its seconds, and its peak beside the one that was planned."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .. import host
from .declarations import Plan
from .patch import Run, identity, plan_in


@dataclass
class Reading:
    """Of the sampler alone, which starts when the weights are loaded. Both peaks are without those weights."""

    steps: int
    plan: Plan | None = None  # None: no pack on the model plans
    peak_bytes: int | None = None  # None: the device keeps no record, as a CPU does not
    seconds: float = 0.0

    @property
    def planned_bytes(self) -> int | None:
        return (self.plan["planned_bytes"] or None) if self.plan else None

    @property
    def seconds_a_step(self) -> float:
        return self.seconds / max(1, self.steps)


def gauge(run: Run) -> Reading:
    """Call it on entering a run's scope. The reading is complete when the run has ended."""
    reading = Reading(run.schedule.steps)
    measure = partial(_measure, reading, identity(run), run.model.load_device)
    host.options.add_wrapper(run.options, "sampler_sample", f"h3_packs.gauge.{id(reading)}", measure, outermost=True)
    return reading


def _measure(
    reading: Reading, made_for: str, device: torch.device, executor: Any, guider: Any, *args: Any, **kwargs: Any
) -> Any:
    reading.plan = plan_in(guider.model_options, made_for)
    allocator = {"cuda": torch.cuda, "xpu": torch.xpu}.get(device.type)
    if allocator:
        allocator.reset_peak_memory_stats(device)
        before = allocator.memory_allocated(device)
    started = time.perf_counter()
    samples = executor(guider, *args, **kwargs)
    if allocator:
        allocator.synchronize(device)
        reading.peak_bytes = max(reading.peak_bytes or 0, allocator.max_memory_allocated(device) - before)
    reading.seconds += time.perf_counter() - started
    return samples
