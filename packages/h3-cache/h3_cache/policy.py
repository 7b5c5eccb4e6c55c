"""Which steps to forecast: numbers in, verdict out.

A skip must pass two tests, and `reuse_threshold` scales both. Its cost, from the schedule, must be low: short steps
are cheap to get wrong. And the audits must show no roughness. Both are ratios, the same at any error scale.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ._common.schedule import Schedule
from .settings import NOT_FINITE, TOO_EARLY, Settings, Verdict

# At the default threshold. This cost admits single skips for the first four fifths of the usual schedule, and pairs
# for its first half. A first skip needs only that nothing looks wrong; a further one needs a smooth stretch.
_COST, _ROUGHNESS_FIRST, _ROUGHNESS_FURTHER = 2.1, 3.0, 1.5
_UNAUDITED = 2.0  # the roughness assumed before the first audit
# A step that removes more of the remaining noise than this leaves too few steps after it to repay and heal an error.
_LARGEST_SHARE = 0.2
_TYPICAL_SKILL = 0.5  # a forecast's error over that of holding the last step, on a well-behaved trajectory
_NEGLIGIBLE = 1e-6  # fp32 rounding: errors below it are all alike


class Audit(NamedTuple):
    """A computed step against what the cache would have said. Errors are relative, one for each stream."""

    reach: int  # steps since the computed step before it
    forecast_errors: Sequence[float]
    hold_errors: Sequence[float]


def growth(reach: int) -> float:
    """How an extrapolated line's error grows with the steps that it reaches."""
    return reach * (reach + 1) / 2


def roughness(audits: Sequence[Audit]) -> float:
    """About 1 on a well-behaved trajectory. It rises when the forecast does little better than holding the last step,
    and when its error jumps above the audits before. The worse stream decides.
    """
    if not audits:
        return _UNAUDITED
    latest, earlier = audits[-1], audits[-3:-1]
    if not all(map(math.isfinite, (*latest.forecast_errors, *latest.hold_errors))):
        return math.inf

    def of_stream(stream: int) -> float:
        def error(audit: Audit) -> float:
            return max(audit.forecast_errors[stream], _NEGLIGIBLE) / growth(audit.reach)

        skill = latest.forecast_errors[stream] / max(latest.hold_errors[stream], _NEGLIGIBLE)
        if skill > 1:  # worse than no forecast at all: this is noise, not a curve
            return skill**2 / _TYPICAL_SKILL
        usual = [value for value in map(error, earlier) if math.isfinite(value)]
        surprise = error(latest) / statistics.geometric_mean(usual) if usual else 1.0
        return math.sqrt(surprise * skill / _TYPICAL_SKILL)

    return max(map(of_stream, range(len(latest.forecast_errors))))


def decide(settings: Settings, schedule: Schedule, step: int, streak: int, found: float) -> Verdict:
    """Whether to forecast `step`, after `streak` skipped steps and with the roughness `found`."""
    if forbidden := settings.forbids(step, schedule.steps, streak):
        return forbidden
    if step < 2:
        return TOO_EARLY
    if math.isinf(found):
        return NOT_FINITE
    # On audio's clock: video's crowds most of the run into sigmas near 1, where errors still change the clip.
    noise, left = schedule.audio_sigma(step), schedule.audio_sigma(step + 1)
    if step == schedule.steps - 1 or noise - left > _LARGEST_SHARE * noise:
        return Verdict(False, "too few steps would be left to repay the error")
    length = (noise - left) * schedule.steps / (schedule.audio_sigma(0) - schedule.audio_sigma(schedule.steps))
    cost = length**2 * growth(streak + 1)  # a longer step has a larger error, and carries it further
    scale = settings.reuse_threshold / Settings.reuse_threshold
    most_cost, most_roughness = _COST * scale**0.75, (_ROUGHNESS_FURTHER if streak else _ROUGHNESS_FIRST) * scale**0.5
    figures = f"cost {cost:.2f} of {most_cost:.2f}, roughness {found:.2f} of {most_roughness:.2f}"
    if cost > most_cost:
        return Verdict(False, "a skip would cost more than reuse_threshold allows", figures)
    if found > most_roughness:
        return Verdict(False, "the audits found the trajectory too rough for reuse_threshold", figures)
    return Verdict(True, "forecast", figures)


def replay(settings: Settings, schedule: Schedule, trace: Mapping[int, float]) -> int:
    """How many steps `settings` would skip, given the roughness that a run found before each step."""
    skipped = streak = 0
    for step, found in trace.items():
        streak = streak + 1 if decide(settings, schedule, step, streak, found).skip else 0
        skipped += bool(streak)
    return skipped


def advice(settings: Settings, schedule: Schedule, trace: Mapping[int, float]) -> str:
    """The nearest higher threshold that would have made a difference."""
    skipped = replay(settings, schedule, trace)
    for hundredths in range(math.floor(round(settings.reuse_threshold * 100, 6)) + 1, 101):
        more = replay(replace(settings, reuse_threshold=hundredths / 100), schedule, trace) - skipped
        if more > 0:
            return f"At {hundredths / 100:g} this run would have skipped about {more} more step{'s' * (more > 1)}."
    return "A higher reuse_threshold would have skipped no more steps."
