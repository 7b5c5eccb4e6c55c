"""Estimating a skipped step from computed ones, and auditing such estimates.

Each estimate is a weighted sum, so here are only the weights. Each computed step shows, at no cost, how wrong its
forecast would have been, and that predicts the next one's error. Audits work on samples: a few thousand values that
stand for a stream. Errors are root mean squares, in units of the noise.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..host.sampling import Shapes
from ..model.schedule import Schedule
from . import tuning

Clock = Callable[[int], float]  # from a step
Weights = dict[int, float]  # by computed step
Course = Mapping[int, Tensor]  # samples of one stream by computed step, oldest first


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


def expected_error(schedule: Schedule, course: Course, step: int, clock: Clock) -> float:
    """Of a forecast of `step`, from the audit of the last step in `course`, which has two or more.

    The error grows with the distance from the steps that are known, on the `clock` by which the stream changes.
    """
    *earlier, last = course
    before = {other: course[other] for other in earlier}
    error = rms(_forecast(schedule, before, last, best_bend(schedule, before)) - course[last])
    if len(earlier) == 1:  # The first audit has only a step to repeat, so it measures the whole change, and errs high.
        return error * _reach(schedule.time, [last], step) / _reach(schedule.time, earlier, last)
    return error * _reach(clock, list(course), step) / _reach(clock, earlier, last)


def past_error(schedule: Schedule, course: Course, step: int) -> float:
    """Of a forecast of the skipped `step`, now that `course` ends with the step after it."""
    before = {other: course[other] for other in course if other < step}
    if not before:
        return 0.0
    weights = interpolation(schedule, list(course), step)
    between = combine(weights.values(), (course[other] for other in weights))
    return rms(between - _forecast(schedule, before, step, best_bend(schedule, before)))


def best_bend(schedule: Schedule, course: Course) -> float:
    """The share of a parabola's bend that would have forecast the last step best. Near 0, bending amplifies noise."""
    if len(course) < 4:
        return tuning.FIRST_BEND
    *earlier, last = course
    line, parabola = (_forecast(schedule, {other: course[other] for other in earlier}, last, bend) for bend in (0, 1))
    best = ((course[last] - line) * (parabola - line)).sum() / (parabola - line).square().sum()
    return float(best.nan_to_num().clamp(0, 1))


def exposure(schedule: Schedule, stream: int, step: int, content: float) -> float:
    """What turns a velocity's error at `step` into a share of the picture or sound that the latent holds after it.

    Early on the latent is nearly all noise, so a small error there decides much of the clip. A latent holds
    1 − σ of the clip, unless it was measured to hold more `content`, as under strong guidance or a `cfg_pp` sampler.
    """
    now, after = (schedule.stream_sigmas(each)[stream] for each in (step, step + 1))
    return (now - after) / max(1 - after, content)


def rms(values: Tensor) -> float:
    """The root mean square, which is infinite if any value is not finite."""
    found = float(values.double().square().mean().sqrt())
    return found if math.isfinite(found) else math.inf


def _forecast(schedule: Schedule, course: Course, step: int, bend: float) -> Tensor:
    weights = extrapolation(schedule, list(course), step, bend)
    return combine(weights.values(), (course[other] for other in weights))


def _reach(clock: Clock, known: Sequence[int], step: int) -> float:
    """The error of a line through the last two steps `known` grows with the product of the distances to them."""
    return math.prod(clock(other) - clock(step) for other in known[-2:])


def sample_count(shape: Sequence[int]) -> int:
    return min(math.prod(shape), max(tuning.SAMPLED_VALUES, *shape))


@lru_cache(maxsize=16)
def sampled_places(shape: tuple[int, ...]) -> NDArray[numpy.int64]:
    """Flat indices, the same for each tensor of this shape. Along each axis every position comes equally often.

    A stride would not do: it falls in step with the rows of a frame, and then sees only a few of its columns.
    """
    count = sample_count(shape)
    if count == math.prod(shape):
        return numpy.arange(count, dtype=numpy.int64)
    generator, places = numpy.random.default_rng(0), numpy.zeros(count, numpy.int64)
    for size in shape:
        places = places * size + generator.permutation(count) % size
    return places


def sample_of(values: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """In fp32, on the CPU. `shape` is that of the stream which flat `values` hold."""
    places = torch.from_numpy(sampled_places(tuple(values.shape if shape is None else shape)))
    return values.flatten().index_select(0, places.to(values.device)).to("cpu", torch.float32)


def streams_of(latent: Tensor, shapes: Shapes) -> Sequence[Tensor]:
    """Views of a contiguous latent's streams, `[batch, values]` each."""
    return latent.flatten(1).split([math.prod(shape[1:]) for shape in shapes], dim=1)


def stream_samples(latent: Tensor, shapes: Shapes) -> list[Tensor]:
    return [sample_of(stream, shape) for stream, shape in zip(streams_of(latent, shapes), shapes, strict=True)]
