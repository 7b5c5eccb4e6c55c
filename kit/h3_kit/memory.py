"""Measure tensor memory: the peak of a call, and what outlives it."""

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Peak:
    bytes: int = 0  # the most that was allocated at once, beyond what existed before


@contextmanager
def measuring(device: torch.device) -> Iterator[Peak]:
    """The peak is known when the context has ended."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield peak
    assert profile.kineto_results is not None
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    peak.bytes = max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most that `action` had allocated at once, beyond what existed before it."""
    with measuring(device) as peak:
        action()
    return peak.bytes


def survivors(action: Callable[[], object], collect: bool) -> list[Tensor]:
    """Tensors made during `action` that are still alive after it.

    Without `collect`, those that a reference cycle holds count too. An exception's traceback is such a cycle.
    """
    gc.collect()
    before = {id(tensor): weakref.ref(tensor) for tensor in _tensors()}
    gc.disable()
    try:
        action()
        if collect:
            gc.collect()
        return [found for found in _tensors() if id(found) not in before or before[id(found)]() is not found]
    finally:
        gc.enable()


def _tensors() -> list[Tensor]:
    return [found for found in gc.get_objects() if type(found) is Tensor]
