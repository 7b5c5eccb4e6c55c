"""What the trial of `fastest` found, and what was chosen from it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .reference import Errors, worst


@dataclass
class Measurement:
    mode: str
    seconds: float = math.inf  # for the attention of a whole block, at the trial's length
    errors: Errors = field(default_factory=dict)
    failure: str | None = None
    ran_out_of_memory: bool = False

    def within(self, max_error: float) -> bool:
        return self.failure is None and worst(self.errors) <= max_error


@dataclass(frozen=True)
class Comparison:
    """What a trial found. It holds no tensor."""

    measurements: tuple[Measurement, ...]
    rows: int  # that the trial took
    of_rows: int  # that the run had
    seconds: float  # that the whole trial took

    @property
    def ran_out_of_memory(self) -> bool:
        return any(measured.ran_out_of_memory for measured in self.measurements)

    def best(self, max_error: float) -> Measurement | None:
        accurate = (measured for measured in self.measurements if measured.within(max_error))
        return min(accurate, key=lambda measured: measured.seconds, default=None)


# The first trial for each device, type and head size. Later runs choose from its figures and time nothing, so the
# noise in timings cannot make two segments differ, whichever nodes sample them.
Trials = dict[tuple[str, torch.dtype, int], Comparison]


class Choice(NamedTuple):
    mode: str
    comparison: Comparison | None = None
    held: bool = False  # whether an earlier run made the comparison
