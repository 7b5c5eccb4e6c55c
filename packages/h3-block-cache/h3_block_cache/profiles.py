"""Which steps to shorten, and by which blocks, for each kind of run."""

import math
from dataclasses import dataclass

from . import tuning
from ._common.caching.skip_plan import SkipLimits
from ._common.model.schedule import Schedule

AUTO = "auto"


@dataclass(frozen=True)
class Profile:
    name: str
    steps: int | None  # of the whole schedule that it is for, or None for any run
    limits: SkipLimits
    shortening: tuning.Shortening = tuning.WIDE

    def span(self, depth: int) -> range:
        """The blocks that a shortened step leaves out. The first and the last always run."""
        low, high = (round(share * depth, 6) for share in self.shortening.bounds)
        return range(max(1, math.ceil(low)), min(depth - 1, math.floor(high)))

    def suits(self, schedule: Schedule) -> bool:
        return self.steps == schedule.steps and schedule.whole and schedule.falling


# Two in a row only make up for a skip that an audit has refused.
STANDARD = Profile("standard", None, SkipLimits(window=(0.1, 1.0), most_in_a_row=2))
FOUR_STEP = Profile("4-step LoRA", 4, SkipLimits(most_skips=1, asked_share=tuning.FOUR_STEP_SHARE), tuning.EARLY)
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
