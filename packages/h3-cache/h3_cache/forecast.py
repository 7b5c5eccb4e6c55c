"""`reuse = forecast`: whole steps are skipped, and corrected by replay. The work is in `_common/caching/`."""

from collections.abc import Callable
from itertools import chain

from ._common.caching import summary
from ._common.caching.cache import ReplayingCache, target_rows
from ._common.caching.skip_plan import SkipPlan, Verdict
from ._common.model.attention import override_owner, sparse_would_gain
from ._common.model.schedule import Schedule
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from ._common.node.report import Reporter
from ._common.run.patch import Run
from ._common.run.storage import Store
from .settings import CacheSettings

Agree = Callable[[float], float]  # see `Skipper.agree`
_THRESHOLDS = [hundredths / 100 for hundredths in range(1, 101)]  # all that the widget keeps, but 0


def log_verdict(reporter: Reporter, step: int, verdict: Verdict) -> None:
    reporter.info(f"step {step + 1}: {'skipped' if verdict.skip else 'computed'}, {verdict.reason}. {verdict.figures}")


class Forecast(ReplayingCache):
    """Its advice names a setting only if the plan that it leads to keeps the promise."""

    def __init__(
        self, settings: CacheSettings, reporter: Reporter, agree: Agree | None, run: Run, store: Store
    ) -> None:
        super().__init__(run, reporter.title, store, settings.limits)
        self._verbose, self._reporter, self._with_other_workers = settings.verbose, reporter, agree
        self.recovers = agree is None  # a call that one worker alone repeats would wait for the others for ever

    def agree(self, value: float) -> float:
        return self._with_other_workers(value) if self._with_other_workers else value

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        if self._verbose:
            log_verdict(self._reporter, step, verdict)

    def summary(self) -> tuple[str, Facts]:
        text, facts = super().summary()
        outcome, plan = self.outcome, self.outcome.plan
        if plan and outcome.skipped and len(outcome.skipped) == len(plan.steps) and not outcome.refusal:
            higher = (self._at_threshold(plan, each) for each in _THRESHOLDS if each > plan.limits.threshold)
            if more := summary.to_skip_more(each for each in higher if (each.amount or 0) > len(plan.steps)):
                text += f"\n{more}"
        return text, facts

    def for_speed(self, plan: SkipPlan) -> str | None:
        usual = CacheSettings()
        window = {"start_percent": usual.start_percent, "end_percent": usual.end_percent}
        defaults = [
            Advice(self.title, "plans skips", window, len(plan.with_limits(window=usual.limits.window).steps)),
            self._at_threshold(plan, usual.reuse_threshold),
        ]
        if not plan.steps and (more := summary.to_skip_more(chain(defaults, summary.other_sampling(plan)))):
            return more
        # On a worker, no other node of ours can join this one.
        taken = self._with_other_workers or override_owner(self.run.options)
        if taken or not sparse_would_gain(self.run.model, target_rows(self.run)):
            return None
        advice = Advice("H3 Strict Attention", "runs sparse", {"mode": "sparse"}, action="add")
        return f"For more speed, {advice.give()}."

    def for_fewer_skips(self, plan: SkipPlan) -> Advice:
        for threshold in reversed([each for each in _THRESHOLDS if each < plan.limits.threshold]):
            if len(plan.with_limits(threshold=threshold).steps) < len(self.outcome.skipped):
                return Advice(self.title, "skips fewer", {"reuse_threshold": threshold})
        return super().for_fewer_skips(plan)

    def _at_threshold(self, plan: SkipPlan, threshold: float) -> Advice:
        planned = plan.with_limits(threshold=threshold)
        return Advice(self.title, "plans skips", {"reuse_threshold": threshold}, len(planned.steps))
