"""Which steps to shorten, and by which blocks, for each kind of run. The numbers were chosen on the miniatures.

Those that decide whether a step is shortened serve both caches, and are in `_common/caching/tuning.py`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ._common.caching.skip_plan import SkipLimits
from ._common.model.schedule import Schedule

AUTO = "auto"


class Shortening(NamedTuple):
    """How a step is shortened. Its guess competes with what the neighbouring steps alone say of it."""

    bounds: tuple[float, float]  # of the span, as shares of the depth
    sound_trend: float  # how much of the latest change of the sound's residual is expected to go on
    forecast_weight: float  # in the guess, of a forecast of the whole step
    correction: float  # how far the guess is moved afterwards, towards the curve through the steps on either side


# Blocks 3 to 46 of 50. So few blocks guess the sound up to 6 dB worse than the neighbouring steps do.
WIDE = Shortening((0.06, 0.94), sound_trend=1.0, forecast_weight=0.75, correction=1.0)
# Blocks 3 to 29, where those lie that matter least to real H3. In 4 steps the neighbours are far off, and half of the
# blocks guess much better. The only trend is that of the first step, which under a speed LoRA the sound does not keep.
EARLY = Shortening((0.06, 0.6), sound_trend=0.5, forecast_weight=0.0, correction=0.25)

RESIDUALS = 2  # a parabola measured no better than a line, and each residual is a whole hidden state
# The most that the span's residual may change in a step, against its own size. Unrelated residuals differ by √2.
MOST_DRIFT = 1.0

FOUR_STEP_SHARE = 0.35  # of the remaining noise. Step 2 of 4 removes a third.


@dataclass(frozen=True)
class Profile:
    name: str
    steps: int | None  # of the whole schedule that it is for, or None for any run
    limits: SkipLimits
    shortening: Shortening = WIDE

    def span(self, depth: int) -> range:
        """The blocks that a shortened step leaves out. The first and the last always run."""
        low, high = (round(share * depth, 6) for share in self.shortening.bounds)
        return range(max(1, math.ceil(low)), min(depth - 1, math.floor(high)))

    def suits(self, schedule: Schedule) -> bool:
        return self.steps == schedule.steps and schedule.whole and schedule.falling


# Two in a row only make up for a skip that an audit has refused.
STANDARD = Profile("standard", None, SkipLimits(window=(0.1, 1.0), most_in_a_row=2))
FOUR_STEP = Profile("4-step LoRA", 4, SkipLimits(most_skips=1, asked_share=FOUR_STEP_SHARE), EARLY)
EIGHT_STEP = Profile("8-step LoRA", 8, SkipLimits(most_skips=2))
PROFILES = {profile.name: profile for profile in (STANDARD, FOUR_STEP, EIGHT_STEP)}


def choose(asked: str, schedule: Schedule) -> tuple[Profile, str]:
    """The profile in force, and the end of a sentence that says why."""
    if asked == AUTO:
        for profile in PROFILES.values():
            if profile.suits(schedule):
                return profile, f"because this is a whole run of {profile.steps} steps"
        return STANDARD, "which suits any run"
    profile = PROFILES[asked]
    if profile is STANDARD or profile.suits(schedule):
        return profile, "as you asked"
    if profile.steps != schedule.steps:
        return STANDARD, f"because {asked} does not apply to a run of {schedule.steps} steps"
    return STANDARD, f"because {asked} needs a whole run, from pure noise to the finished clip"
