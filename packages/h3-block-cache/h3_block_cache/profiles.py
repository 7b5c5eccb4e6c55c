"""How boldly to shorten steps, by kind of run."""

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


# Two in a row only make up for a skip that an audit has refused.
STANDARD = Profile("standard", None, SkipLimits(window=(0.1, 1.0), most_in_a_row=2))
# No skip in 4 steps has measured better than simply sampling 3, so only this profile, chosen by name, takes one.
FOUR_STEP = Profile("4-step LoRA", 4, SkipLimits(most_skips=1, asked_share=tuning.FOUR_STEP_SHARE))
EIGHT_STEP = Profile("8-step LoRA", 8, SkipLimits(most_skips=2))
PROFILES = {profile.name: profile for profile in (STANDARD, FOUR_STEP, EIGHT_STEP)}


def choose(asked: str, schedule: Schedule) -> tuple[Profile, str]:
    """The profile in force, and why."""
    if asked == AUTO:
        return STANDARD, "it suits any run"
    profile = PROFILES[asked]
    if profile.steps not in (None, schedule.steps):
        return STANDARD, f"the chosen profile does not apply: the run has {schedule.steps} steps"
    if profile.steps is not None and not (schedule.whole and schedule.falling):
        return STANDARD, "the chosen profile does not apply: the sigmas do not fall all the way from full noise to zero"
    return profile, "as asked"
