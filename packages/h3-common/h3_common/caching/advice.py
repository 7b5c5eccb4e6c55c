"""What to tell the user to do. A setting is advised only if the plan that it leads to keeps the promise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..memory.plan import plan_for
from ..model.attention import SPARSE_FROM_ROWS, override_owner, takes_sparse
from ..model.schedule import Schedule
from ..node.advice import Advice
from ..run.patch import Run
from .rehearsal import SamplerTraits
from .skip_plan import SkipLimits, SkipPlan

_THRESHOLDS = [hundredths / 100 for hundredths in range(1, 101)]  # all that the widget keeps, but 0


@dataclass(frozen=True)
class Adviser:
    run: Run
    title: str  # of the cache's node
    defaults: SkipLimits | None = None  # of that node, if it has a threshold and a window to set
    alone: bool = False  # whether no other node of ours can join it

    def for_speed(self, plan: SkipPlan) -> str:
        """A sentence, for a run that skipped nothing."""
        for advice in () if plan.steps else self._other_plans(plan):
            if advice.amount:
                return _up_to(advice)
        if self._sparse_would_act():
            advice = Advice("H3 Strict Attention", "runs sparse", {"mode": "sparse"}, action="add")
            return f"For more speed, {advice.give()}."
        return "Every step ran in full, as without this node."

    def for_more_skips(self, plan: SkipPlan) -> list[str]:
        """A sentence, if a higher threshold would plan more."""
        for threshold in _THRESHOLDS:
            if threshold > plan.limits.threshold and len(steps := plan.with_limits(threshold=threshold).steps) > len(
                plan.steps
            ):
                return [_up_to(Advice(self.title, "plans skips", {"reuse_threshold": threshold}, len(steps)))]
        return []

    def for_fewer_skips(self, plan: SkipPlan, skipped: int) -> str:
        """The end of a sentence."""
        lower = [threshold for threshold in _THRESHOLDS if self.defaults and threshold < plan.limits.threshold]
        for threshold in reversed(lower):
            if len(plan.with_limits(threshold=threshold).steps) < skipped:
                return Advice(self.title, "skips fewer", {"reuse_threshold": threshold}).give()
        return Advice(self.title, "skips fewer", action="remove").give()

    def _other_plans(self, plan: SkipPlan) -> Iterator[Advice]:
        """From the smallest change on. The amount is what each would plan to skip."""
        if self.defaults is not None:
            (start, end), threshold = self.defaults.window, self.defaults.threshold
            window, planned = {"start_percent": start, "end_percent": end}, plan.with_limits(window=(start, end))
            yield Advice(self.title, "plans skips", window, len(planned.steps))
            planned = plan.with_limits(threshold=threshold)
            yield Advice(self.title, "plans skips", {"reuse_threshold": threshold}, len(planned.steps))
        schedule = plan.run_schedule
        with_euler = SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1], guided=plan.traits.guided), plan.limits)
        yield Advice("KSamplerSelect", "plans skips", {"sampler_name": "euler"}, len(with_euler.steps))
        # Another scheduler's plan is known for a whole run, with a sampler that calls the model once at each sigma.
        if schedule.whole and plan.schedule.steps == schedule.steps:
            simple = Schedule.even(schedule.steps)
            planned = SkipPlan(simple, replace(plan.traits, sigmas=simple.sigmas[:-1]), plan.limits)
            yield Advice("BasicScheduler", "plans skips", {"scheduler": "simple"}, len(planned.steps))

    def _sparse_would_act(self) -> bool:
        if self.alone or override_owner(self.run.options) or plan_for(self.run)["rows"] < SPARSE_FROM_ROWS:
            return False
        return takes_sparse(self.run.model)


def _up_to(advice: Advice) -> str:
    return f"To let it skip up to {advice.amount} step{'s' * (advice.amount != 1)}, {advice.give()}."
