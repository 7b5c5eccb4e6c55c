"""What the caches' benchmarks share: the clips that they are scored on, and the free alternative."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import miniature, weights
from ..miniature.clips import PROMPTS
from ..sampling import Clip, Job, sample, sample_counted
from . import Settings

Patch = Callable[[Any], Any]


class Score(NamedTuple):
    """Means over the clips."""

    evaluations: float
    video: float
    audio: float


def fewer_steps(model: Any, job: Job, stock: Clip, cost: float) -> list[float]:
    """Each stream's dB when simply sampling `cost` steps, between the two nearest step counts."""
    return _between(lambda steps: sample(model, replace(job, steps=steps)).decibels_from(stock), cost, job.steps)


def _between(decibels: Callable[[int], Sequence[float]], cost: float, steps: int) -> list[float]:
    below = math.floor(cost)
    if below in (cost, steps - 1):  # all `steps` are the reference itself, infinitely close
        return list(decibels(below))
    return [low + (high - low) * (cost - below) for low, high in zip(decibels(below), decibels(below + 1), strict=True)]


class Clips:
    """Prompts and seeds that nothing was tuned on, with their uncached runs."""

    def __init__(self, model: Any, count: int, **job: Any) -> None:
        self.model = model
        self.jobs = [Job(PROMPTS[(11 * i + 5) % len(PROMPTS)], seed=100 + i, **job) for i in range(count)]
        self._stock = [sample(model, job) for job in self.jobs]
        self._fewer = functools.cache(lambda steps: self._score(model, steps)[1:])

    def score(self, patch: Patch) -> Score:
        return self._score(patch(self.model), self.jobs[0].steps)

    def fewer_steps(self, cost: float) -> Score:
        return Score(cost, *_between(self._fewer, cost, self.jobs[0].steps))

    def _score(self, model: Any, steps: int) -> Score:
        runs = [sample_counted(model, replace(job, steps=steps)) for job in self.jobs]
        figures = [(cost, *clip.decibels_from(stock)) for (clip, cost), stock in zip(runs, self._stock, strict=True)]
        return Score(*map(statistics.fmean, zip(*figures, strict=True)))


def miniatures(settings: Settings) -> dict[str, Any]:
    names = [miniature.MINIATURE] if settings.quick else [miniature.MINIATURE, miniature.HELD_OUT]
    return {name: weights.load(miniature.checkpoint(name)) for name in names}
