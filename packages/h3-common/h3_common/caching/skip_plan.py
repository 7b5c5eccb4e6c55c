"""Which steps to skip: numbers in, verdict and reason out.

Every other step is skipped, so that each can be corrected from its two neighbours. The schedule and the sampler set
which steps are open to that, and how large an error a skip may risk. The run's own audits then decide each one.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..model.schedule import Schedule
from . import tuning
from .rehearsal import SamplerTraits

_ROUNDING = 1e-9  # a slider gives 0.7000000000000001 for 0.7
_EULER_AND_ROUNDING = 1.1  # as a leverage
_FIRST = 2  # the first step with an audit before it, which takes two computed steps


class Verdict(NamedTuple):
    skip: bool
    reason: str  # without figures, so that a run's reasons can be compared
    figures: str = ""


OUTSIDE_WINDOW = Verdict(False, "the part of the run in which it may skip is too short")
TOO_LONG = Verdict(False, "with so few steps, each changes the clip too much to be guessed")
TOO_EARLY = Verdict(False, "there are too few computed steps to go on")
IN_A_ROW = Verdict(False, "a computed step must follow a skipped one")
ENOUGH = Verdict(False, "the settings allow no more skips")
NOT_FINITE = Verdict(False, "the model's output was broken (NaN or infinite values)")
TOO_FAST = Verdict(False, "the picture or the sound changed too fast to guess")
TOO_FEW = Verdict(False, "with so few steps, simply lowering steps gives as good a clip")
TOO_NOISY = Verdict(False, "this sampler adds so much fresh noise in each step that none can be guessed")
TOO_SENSITIVE = Verdict(False, "this sampler multiplies any error in a step many times over")
ROUTINE = (OUTSIDE_WINDOW, TOO_EARLY, TOO_LONG, IN_A_ROW, ENOUGH)  # every run has such steps


@dataclass(frozen=True)
class SkipLimits:
    """What the user allows."""

    threshold: float = tuning.DEFAULT_THRESHOLD
    window: tuple[float, float] = (0.0, 1.0)  # as shares of the run
    most_in_a_row: int = 1
    most_skips: float = math.inf
    asked_share: float | None = None  # opens each step that removes no more noise than this, wise or not

    def in_window(self, step: int, steps: int) -> bool:
        return self.window[0] - _ROUNDING <= step / steps <= self.window[1] + _ROUNDING


def skipped_in_a_row(step: int, skipped: Collection[int]) -> int:
    """Just before `step`."""
    return next(count for count in itertools.count() if step - 1 - count not in skipped)


class SkipPlan:
    def __init__(self, run_schedule: Schedule, traits: SamplerTraits, limits: SkipLimits) -> None:
        """Here a step is each noise level at which the sampler calls the guider."""
        self.schedule = replace(run_schedule, sigmas=(*traits.sigmas, run_schedule.sigmas[-1]))
        self.traits, self.limits, self.run_schedule = traits, limits, run_schedule
        self.noisy = traits.fresh_noise > tuning.LEAST_FRESH_NOISE
        self._growth = math.sqrt(limits.threshold / tuning.DEFAULT_THRESHOLD)
        per_evaluation = tuning.SKIPS_PER_EVALUATION * self._growth / (2 if self.noisy else 1)
        budget = min(round(self.schedule.steps * per_evaluation / (1 + per_evaluation)), limits.most_skips)
        self._budget = 0 if self._objection() else int(budget)
        end = self.schedule.steps - max(1, traits.sensitive_levels)
        short_enough = [step for step in range(_FIRST, end) if self._can_heal(step, step)]
        self._open = [step for step in short_enough if limits.in_window(step, self.schedule.steps)]
        if self.noisy:
            self._open = self._late_steps(self._open)
        # Two skips in a row cost about 8 dB, so they only make up for lost ones, or serve a raised threshold.
        self._wanted = min(self._budget, round(len(_alternate(short_enough)) * self._growth))
        self._least = 1 if limits.asked_share else tuning.LEAST_SKIPS + traits.guided
        possible = self._continued(0, [])
        # The sound changes fastest in the longest step that Euler may skip, so audits often refuse it. A plan must be
        # worth it without that one, or it would end as a single skip.
        likely = len(possible) - any(self.schedule.noise_removed(step) > tuning.LARGEST_SHARE for step in possible)
        worth_it = len(possible) >= self._least and (limits.asked_share or likely >= tuning.LEAST_SKIPS)
        self.steps = possible if worth_it else []  # those that are skipped if no audit objects
        # Where each step adds the gap between the prompts, refusals at the start show guidance so strong that even a
        # small error later on gives another clip.
        if traits.gap_moves:
            self._least = max(self._least, len(self.steps) - 1)

    @property
    def splits_steps(self) -> bool:
        """Whether the sampler also calls the guider between the sigmas that it was given."""
        return self.schedule.steps > self.run_schedule.steps + 1

    @property
    def last_open_step(self) -> int:
        return max(self._open, default=0)

    def gap_move(self, step: int) -> float:
        return self.traits.gap_moves[step] if step < len(self.traits.gap_moves) else 0.0

    def tolerance(self, skips: int) -> float:
        """The risk that a step may carry in a run that skips so many. Fewer skips must beat a better alternative.

        Under fresh noise they need not: with even one step less, the sampler draws other noise, and so another clip.
        """
        mean_length = (self.schedule.time(0) - self.schedule.time(self.schedule.steps)) / self.schedule.steps
        return (
            tuning.TOLERATED_RISK
            * self._growth
            * mean_length
            * (1 if self.noisy else min(1, skips / max(1, len(self.steps))))
        )

    def skips_ahead(self, step: int, skipped: Sequence[int]) -> int:
        """How many more could be skipped, from `step` on."""
        in_all = len(self._continued(step, skipped))
        return in_all - len(skipped) if skipped or in_all >= self._least else 0

    def decide(self, step: int, skipped: Sequence[int], risk: float | None) -> Verdict:
        """`risk` is the expected error as a share of the picture or sound by then, or None before any audit."""
        if obstacle := self._obstacle(step, skipped):
            return obstacle
        if risk is None:
            return TOO_EARLY
        if not math.isfinite(risk):
            return NOT_FINITE
        if not (ahead := self.skips_ahead(step, skipped)):
            return TOO_FEW
        tolerance = self.tolerance(len(skipped) + ahead) / (1 + skipped_in_a_row(step, skipped))
        figures = f"risk {risk:.4f} of {tolerance:.4f}, {len(skipped)} of {self._budget} skips used"
        return TOO_FAST._replace(figures=figures) if risk > tolerance else Verdict(True, "the audits allow it", figures)

    def why_none(self) -> Verdict:
        """Why `steps` is empty."""
        if objection := self._objection():
            return objection
        if self.with_limits(window=(0, 1)).steps:
            return OUTSIDE_WINDOW
        if self.with_limits(threshold=max(self.limits.threshold, tuning.DEFAULT_THRESHOLD), window=(0, 1)).steps:
            return ENOUGH
        if SkipPlan(self.run_schedule, replace(self.traits, sensitive_levels=0), self.limits).steps:
            return TOO_SENSITIVE
        return TOO_FEW if self._open else TOO_LONG

    def with_limits(self, **changes: Any) -> "SkipPlan":
        return SkipPlan(self.run_schedule, self.traits, replace(self.limits, **changes))

    def _objection(self) -> Verdict | None:
        if self.traits.fresh_noise > tuning.MOST_FRESH_NOISE:
            return TOO_NOISY
        return TOO_SENSITIVE if self.traits.leverage > tuning.MOST_LEVERAGE else None

    def _late_steps(self, steps: Sequence[int]) -> list[int]:
        """Early on fresh noise decides what the clip will be, so a sampler that adds it skips late.

        Its steps take away the noise that they replace too. Those that are too long by that count are used last.
        Every step from the first skip on is open, so that a skip which an audit refuses is only put off.
        """
        share = tuning.LARGEST_SHARE / (1 + self.traits.fresh_noise)
        short = [step for step in steps if self.schedule.noise_removed(step) <= share]
        preferred, widest = (sorted(_alternate(each[::-1])[: self._budget]) for each in (short, steps))
        skips = preferred if len(preferred) == len(widest) else widest
        return [step for step in steps if skips and step >= skips[0]]

    def _can_heal(self, first: int, last: int) -> bool:
        """Whether the steps from `first` to `last` leave enough of the noise for the later ones to heal an error."""
        first_order = self.traits.leverage < _EULER_AND_ROUNDING and not self.noisy
        usual = tuning.LARGEST_SHARE_EULER if first_order else tuning.LARGEST_SHARE
        left = math.prod(1 - self.schedule.noise_removed(step) for step in range(first, last + 1))
        return 1 - left <= (usual if self.limits.asked_share is None else self.limits.asked_share)

    def _continued(self, first: int, skipped: Sequence[int]) -> list[int]:
        """`skipped`, and all from `first` on that nothing but an audit could prevent."""
        steps = list(skipped)
        for step in self._open:
            if step >= first and self._obstacle(step, steps) is None:
                steps.append(step)
        return steps

    def _obstacle(self, step: int, skipped: Sequence[int]) -> Verdict | None:
        if step not in self._open:
            if not self.limits.in_window(step, self.schedule.steps):
                return OUTSIDE_WINDOW
            return TOO_EARLY if self._open and step < self._open[0] else TOO_LONG
        if len(skipped) >= self._budget:
            return ENOUGH
        in_a_row = skipped_in_a_row(step, skipped)
        if in_a_row == 0:
            return None
        if self.noisy:
            return IN_A_ROW
        first, reachable = step - in_a_row, len(skipped) + len(_alternate([at for at in self._open if at > step]))
        allowed = in_a_row < self.limits.most_in_a_row and first > _FIRST and self._can_heal(first, step)
        return None if allowed and reachable < self._wanted else IN_A_ROW


def _alternate(steps: Sequence[int]) -> list[int]:
    """As many of `steps` as have no neighbour among them, taken from the first on."""
    taken: list[int] = []
    for step in steps:
        if not taken or abs(step - taken[-1]) > 1:
            taken.append(step)
    return taken
