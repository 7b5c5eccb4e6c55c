"""The memory that a replaying cache needs, as it declares it to the run's plan."""

from dataclasses import replace
from typing import Any

from ..model.schedule import Schedule
from ..run.declarations import CacheMemory
from . import tuning
from .cache import usual_plan
from .rehearsal import SamplerTraits
from .skip_plan import SkipLimits, SkipPlan

# Beside a model call, the sampler's copy of the noise. Between calls, for each condition, a sum, a fetched answer, a
# guess and its correction.
_LATENTS_IN_A_CALL, _LATENTS_BETWEEN_CALLS = 1, 4
_RANDOM_STATE_BYTES = 5056


def replay_memory(
    limits: SkipLimits, latent_bytes: int, steps: int, conditions: int, schedule: dict[str, Any] | None = None
) -> CacheMemory:
    """The guider's answer in each step up to the one after the last skip, and each condition's in the latest few."""
    # Without the run's schedule, assume the first half of a split one, which has skips up to its very end.
    plan = widest_plan(limits, Schedule(**schedule)) if schedule else usual_plan(limits, steps, parts=2)
    if not plan.steps:
        return CacheMemory(kept_bytes=0, working_bytes=0, skipping_bytes=0)
    kept_steps = plan.last_open_step + 2  # Audits may put the skips off as far as the last open step.
    outputs = min(conditions, 2)  # Some samplers also read the negative answer.
    recent = min(kept_steps, tuning.INTERPOLATION_POINTS + limits.most_in_a_row)
    kept = kept_steps * outputs + recent * conditions + 1  # and the latent that a correction moves, or a preview
    # Each step leaves a sample of its latent and of each answer, in two streams of fp32, and torch's random state.
    sample = min(latent_bytes, 2 * 4 * tuning.SAMPLED_VALUES)
    samples = (kept_steps + 1) * (1 + outputs + conditions) * sample + 2 * steps * _RANDOM_STATE_BYTES
    return CacheMemory(
        kept_bytes=kept * latent_bytes,
        working_bytes=_LATENTS_IN_A_CALL * latent_bytes + samples,
        skipping_bytes=_LATENTS_BETWEEN_CALLS * conditions * latent_bytes,
    )


def widest_plan(limits: SkipLimits, schedule: Schedule) -> SkipPlan:
    """One that opens every step which the plan of any sampler with one call a step could open."""
    share = tuning.LARGEST_SHARE_EULER if limits.asked_share is None else limits.asked_share
    return SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1]), replace(limits, asked_share=share))
