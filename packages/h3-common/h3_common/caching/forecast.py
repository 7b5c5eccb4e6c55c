"""Estimating a skipped step from computed ones. Each estimate is a weighted sum, so here are only the weights."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..model.schedule import Schedule
from . import tuning

Weights = dict[int, float]  # by computed step


def polynomial(schedule: Schedule, known: Sequence[int], step: int) -> Weights:
    return dict(zip(known, schedule.weights(known, step), strict=True))


def extrapolation(schedule: Schedule, known: Sequence[int], step: int, bend: float) -> Weights:
    """The line through the last two steps `known`, with the share `bend` of the parabola through the last three."""
    line, parabola = (polynomial(schedule, known[-points:], step) for points in (2, 3))
    return {other: bend * weight + (1 - bend) * line.get(other, 0.0) for other, weight in parabola.items()}


def interpolation(schedule: Schedule, known: Sequence[int], step: int) -> Weights:
    """The curve through the two steps `known` on either side of `step`, and through earlier ones that lie near it."""
    earlier = known[-tuning.INTERPOLATION_POINTS : -2]
    near = [other for other in earlier if schedule.time(other) - schedule.time(step) <= tuning.INTERPOLATION_REACH]
    return polynomial(schedule, [*near, *known[-2:]], step)


def combine(factors: Iterable[float], tensors: Iterable[Tensor]) -> Tensor:
    """A weighted sum, in fp32."""
    pairs = zip(factors, tensors, strict=True)
    factor, first = next(pairs)
    total = first.to(torch.float32, copy=True).mul_(factor)
    for factor, tensor in pairs:
        total.add_(tensor, alpha=factor)
    return total


def relative_error(estimate: Tensor, truth: Tensor) -> Tensor:
    """L2, as a scalar tensor."""
    return (estimate.float() - truth).norm() / truth.float().norm().clamp(min=1e-30)
