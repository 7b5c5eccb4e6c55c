"""Each computed step shows, at no cost, how wrong its forecast would have been. That predicts the next one's error.

Audits work on samples of one stream. Errors are root mean squares, in units of the noise.
"""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..model.schedule import Schedule
from . import tuning
from .forecast import combine, extrapolation, interpolation

Course = Mapping[int, Tensor]  # by computed step, oldest first


def expected_error(schedule: Schedule, course: Course, step: int) -> float:
    """Of a forecast of `step`, from the audit of the last step in `course`, which has two or more."""
    *earlier, last = course
    before = {other: course[other] for other in earlier}
    error = size(_forecast(schedule, before, last, best_bend(schedule, before)) - course[last])
    if len(earlier) == 1:  # The first audit has only a step to repeat, so it measures the whole change.
        return error * _reach(schedule, [last], step) / _reach(schedule, earlier, last)
    return error * _reach(schedule, list(course), step) / _reach(schedule, earlier, last)


def past_error(schedule: Schedule, course: Course, step: int) -> float:
    """Of a forecast of the skipped `step`, now that `course` ends with the step after it."""
    before = {other: course[other] for other in course if other < step}
    if not before:
        return 0.0
    weights = interpolation(schedule, list(course), step)
    between = combine(weights.values(), (course[other] for other in weights))
    return size(between - _forecast(schedule, before, step, best_bend(schedule, before)))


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


def size(values: Tensor) -> float:
    """The root mean square, which is infinite if any value is not finite."""
    found = float(values.double().square().mean().sqrt())
    return found if math.isfinite(found) else math.inf


def _forecast(schedule: Schedule, course: Course, step: int, bend: float) -> Tensor:
    weights = extrapolation(schedule, list(course), step, bend)
    return combine(weights.values(), (course[other] for other in weights))


def _reach(schedule: Schedule, known: Sequence[int], step: int) -> float:
    """The error of a line through the last two steps `known` grows with the product of the distances to them."""
    return math.prod(schedule.time(other) - schedule.time(step) for other in known[-2:])
