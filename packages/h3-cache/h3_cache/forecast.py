"""`reuse = forecast`: whole steps are skipped, and corrected by replay. The work is in `_common/caching/`."""

from collections.abc import Callable
from itertools import chain

from . import tuning
from ._common.caching import summary
from ._common.caching.cache import ReplayingCache, target_rows
from ._common.caching.skip_plan import SkipPlan, Verdict
from ._common.caching.skipper import Skipper
from ._common.model.attention import attention_is_stock, override_owner
from ._common.model.schedule import Schedule
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from ._common.node.report import Reporter
from ._common.run.patch import Run
from ._common.run.storage import Store
from .settings import Settings

Agree = Callable[[float], float]  # see `Skipper.agree`
_THRESHOLDS = [hundredths / 100 for hundredths in range(1, 101)]  # all that the widget keeps, but 0


class VerboseLog:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._verbose, self._reporter = settings.verbose, reporter

    def __call__(self, step: int, verdict: Verdict) -> None:
        if self._verbose:
            done = "skipped" if verdict.skip else "computed"
            self._reporter.info(f"step {step + 1}: {done}, {verdict.reason}. {verdict.figures}")


class StepSkipper(Skipper):
    def __init__(self, log: VerboseLog, agree: Agree | None) -> None:
        self._log, self._agree = log, agree

    def agree(self, value: float) -> float:
        return self._agree(value) if self._agree else value

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        self._log(step, verdict)


class Forecast(ReplayingCache):
    """Its advice names a setting only if the plan that it leads to keeps the promise."""

    def __init__(self, settings: Settings, reporter: Reporter, agree: Agree | None, run: Run, store: Store) -> None:
        super().__init__(
            run, reporter.title, store, StepSkipper(VerboseLog(settings, reporter), agree), settings.limits
        )
        self._on_a_worker = agree is not None  # where no other node of ours can join it
        self.recovers = not self._on_a_worker  # a call that one worker alone repeats would wait for the others for ever

    def summary(self) -> tuple[str, Facts]:
        text, facts = super().summary()
        outcome, plan = self.outcome, self.outcome.plan
        if plan and outcome.skipped and len(outcome.skipped) == len(plan.steps) and not outcome.refusal:
            higher = (self._at_threshold(plan, each) for each in _THRESHOLDS if each > plan.limits.threshold)
            if more := summary.to_skip_more(each for each in higher if (each.amount or 0) > len(plan.steps)):
                text += f"\n{more}"
        return text, facts

    def for_speed(self, plan: SkipPlan) -> str | None:
        usual = Settings()
        window = {"start_percent": usual.start_percent, "end_percent": usual.end_percent}
        defaults = [
            Advice(self.title, "plans skips", window, len(plan.with_limits(window=usual.limits.window).steps)),
            self._at_threshold(plan, usual.reuse_threshold),
        ]
        if not plan.steps and (more := summary.to_skip_more(chain(defaults, summary.other_sampling(plan)))):
            return more
        if not self._sparse_would_act():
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

    def _sparse_would_act(self) -> bool:
        if self._on_a_worker or override_owner(self.run.options) or target_rows(self.run) < tuning.SPARSE_FROM_ROWS:
            return False
        return attention_is_stock(self.run.model)
