"""What the caches' benchmarks share: the clips that they are scored on, and the free alternative."""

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
TOLERATED_LOSS = 1.0  # dB behind fewer steps


class Score(NamedTuple):
    """Means over the clips."""

    evaluations: float
    video: float
    audio: float


class Contest(NamedTuple):
    """A cache against fewer steps at its cost. The dB, of video and audio, are means over the clips it changed."""

    cost: float  # in steps, as a mean over all clips
    changed: int  # clips
    decibels: Sequence[float] = (math.inf, math.inf)
    fewer_steps: Sequence[float] = (math.inf, math.inf)

    @property
    def lead(self) -> float:
        """In the stream where it is smaller. A cache that changed no clip is neither ahead nor behind."""
        return min(a - b for a, b in zip(self.decibels, self.fewer_steps, strict=True)) if self.changed else 0.0


def pair(decibels: Sequence[float]) -> str:
    return "unchanged" if math.isinf(decibels[0]) else " / ".join(f"{value:.1f}" for value in decibels)


def fewer_steps(model: Any, job: Job, stock: Clip, cost: float) -> list[float]:
    """Each stream's dB when simply sampling `cost` steps, between the two nearest step counts."""
    return _between(lambda steps: sample(model, replace(job, steps=steps)).decibels_from(stock), cost, job.steps)


def _between(decibels: Callable[[int], Sequence[float]], cost: float, steps: int) -> list[float]:
    below = math.floor(cost)
    if below in (cost, steps - 1):  # all `steps` are the reference itself, infinitely close
        return list(decibels(below))
    return [low + (high - low) * (cost - below) for low, high in zip(decibels(below), decibels(below + 1), strict=True)]


class Clips:
    """Prompts and seeds that nothing was tuned on. Each uncached run is made once, for any step count."""

    def __init__(self, model: Any, count: int, **job: Any) -> None:
        self.model = model
        self.jobs = [Job(PROMPTS[(11 * i + 5) % len(PROMPTS)], seed=100 + i, **job) for i in range(count)]
        self._uncached: dict[tuple[int, int], tuple[Clip, float]] = {}

    def score(self, patch: Patch) -> Score:
        patched, figures = patch(self.model), []
        for index, job in enumerate(self.jobs):
            clip, evaluations = sample_counted(patched, job)
            figures.append((evaluations, *clip.decibels_from(self._stock(index, job.steps)[0])))
        return Score(*_means(figures))

    def fewer_steps(self, cost: float) -> Score:
        return Score(cost, *_means([self._fewer(index, cost, job.steps) for index, job in enumerate(self.jobs)]))

    def contest(self, patch: Patch, steps: int) -> Contest:
        patched, costs, ours, theirs = patch(self.model), [], [], []
        for index, job in enumerate(self.jobs):
            stock, stock_evaluations = self._stock(index, steps)
            clip, evaluations = sample_counted(patched, replace(job, steps=steps))
            costs.append(round(steps * evaluations / stock_evaluations, 6))
            if not clip.equals(stock):
                ours.append(clip.decibels_from(stock))
                theirs.append(self._fewer(index, min(costs[-1], steps), steps))
        cost = statistics.fmean(costs)
        return Contest(cost, len(ours), _means(ours), _means(theirs)) if ours else Contest(cost, 0)

    def _stock(self, index: int, steps: int) -> tuple[Clip, float]:
        if (index, steps) not in self._uncached:
            self._uncached[index, steps] = sample_counted(self.model, replace(self.jobs[index], steps=steps))
        return self._uncached[index, steps]

    def _fewer(self, index: int, cost: float, steps: int) -> list[float]:
        stock = self._stock(index, steps)[0]
        return _between(lambda fewer: self._stock(index, fewer)[0].decibels_from(stock), cost, steps)


def _means(rows: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.fmean(column) for column in zip(*rows, strict=True)]


def miniatures(settings: Settings, names: Sequence[str] = (miniature.MINIATURE, miniature.HELD_OUT)) -> dict[str, Any]:
    return {name: weights.load(miniature.checkpoint(name)) for name in (names[:1] if settings.quick else names)}
