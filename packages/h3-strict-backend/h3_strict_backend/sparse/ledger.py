"""What sparse attention did and learnt: in one model call, and over a run."""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ..evidence.tally import Layout, wait_for
from .allocation import Allocation


class Head(NamedTuple):
    """One head's attention in one sparse step. Errors are squared."""

    step: int
    block: int
    head: int
    threshold: float | None  # None if it ran dense
    picture_error: float
    sound_error: float
    unexplained_error: float  # what the tiles that were left out do not account for, in the worse stream


class Timing(NamedTuple):
    seconds: float
    queries: int


@dataclass
class Ledger:
    """Attention is counted in elements of q, as the tally counts it."""

    queries: int = 0
    left_out: float = 0.0
    rows: int = 0  # of the longest sequence
    heads: list[Head] = field(default_factory=list)
    dense_timings: list[Timing] = field(default_factory=list)  # of the kernel alone, in the dense start
    sparse_timings: list[Timing] = field(default_factory=list)  # with survey, copies and check
    # The newest for each condition, block and attention within that block.
    allocations: dict[tuple[object, int, int], Allocation] = field(default_factory=dict)

    def add(self, call: "Ledger") -> None:
        """A call counts only once it has ended, so one that runs out of memory and is made again leaves no trace."""
        self.queries += call.queries
        self.left_out += call.left_out
        self.rows = max(self.rows, call.rows)
        self.heads += call.heads
        self.dense_timings += call.dense_timings
        self.sparse_timings += call.sparse_timings
        self.allocations |= call.allocations

    def seconds_saved(self) -> float | None:
        """The sparse calls' time at the dense ones' pace, less what they took. The median leaves out any warming up."""
        if not self.dense_timings:
            return None
        pace = statistics.median(timing.seconds / timing.queries for timing in self.dense_timings)
        return sum(pace * timing.queries - timing.seconds for timing in self.sparse_timings)

    def block_errors(self) -> dict[tuple[int, int], tuple[float, float]]:
        """By step and block, the root mean square of the heads' errors: in the picture, and in the sound."""
        blocks: dict[tuple[int, int], list[tuple[float, float]]] = {}
        for head in self.heads:
            blocks.setdefault((head.step, head.block), []).append((head.picture_error, head.sound_error))
        return {key: (_root_mean(errors, 0), _root_mean(errors, 1)) for key, errors in blocks.items()}


@contextmanager
def timed(timings: list[Timing], call: Layout) -> Iterator[None]:
    wait_for(call.device)
    started = time.perf_counter()
    yield
    wait_for(call.device)
    timings.append(Timing(time.perf_counter() - started, call.shape.numel()))


def _root_mean(errors: list[tuple[float, float]], stream: int) -> float:
    return math.sqrt(statistics.fmean(pair[stream] for pair in errors))
