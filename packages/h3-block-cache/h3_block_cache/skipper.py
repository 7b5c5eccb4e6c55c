"""Shortens a step: the blocks of the span do not run, and their residual is forecast in their place."""

from collections.abc import Callable, Collection, Hashable

from torch import Tensor

from . import tuning
from ._common.caching.cache import ReplayingCache
from ._common.caching.skip_plan import TOO_EARLY, Verdict
from ._common.caching.skipper import ByCondition
from ._common.host.sampling import ConditionsCall
from ._common.model.schedule import Schedule
from ._common.node.facts import Facts
from ._common.run.layer import BlockArgs, Call, Layer, Lesson, rows_of, snapshot
from ._common.run.patch import Run
from ._common.run.stages import Stage
from ._common.run.storage import Store
from .profiles import choose
from .residuals import SpanResiduals

UNSTABLE = Verdict(False, "the work of the blocks that it would leave out changed too much from step to step")


class BlockCache(ReplayingCache, Layer):
    """The shared replay says which steps to shorten. This does it, and learns from the steps that are computed."""

    verb = "Shortened"
    span: range
    _residuals: SpanResiduals  # of the present model call

    def __init__(self, asked: str, title: str, run: Run, store: Store) -> None:
        (self._profile, self._why), depth = choose(asked, run.schedule), len(run.net.blocks)
        super().__init__(run, title, store, self._profile.limits, self._profile.span(depth))
        if not self.span:
            self.outcome.refusal = f"a model of {depth} blocks has none to skip between its first and its last"
        self._shortening, self.correction = self._profile.shortening, self._profile.shortening.correction
        self._schedule, self._step, self._last_computed = run.schedule, -1, -1
        self._conditions = ByCondition(lambda name: SpanResiduals(name, store), SpanResiduals.drop)
        self._learning = self._guessing = False
        self._later_skips = 0
        self._called: set[Hashable] = set()  # the conditions that the present step has come to

    def begin(self) -> None:
        super().begin()
        self.run.add_layer(Stage.SPAN_CACHE, self, steady=True)  # at work, the cache turns the graph off

    def opening(self, facts: Facts) -> list[str]:
        facts["mode"] = self._profile.name
        lines = [*super().opening(facts), f"It used the profile {facts['mode']}, {self._why}."]
        if self.outcome.skipped:
            lines.append(
                f"A shortened step leaves out {len(self.span)} of the model's {len(self.run.net.blocks)} blocks."
            )
        return lines

    def objection(self, step: int) -> Verdict | None:
        states = self._conditions.states()
        if not states or not all(residuals.steps[-1:] == [self._last_computed] for residuals in states):
            return TOO_EARLY
        drift = max(residuals.drift for residuals in states)
        return None if drift <= tuning.MOST_DRIFT else UNSTABLE._replace(figures=f"drift {drift:.2f}")

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        self._schedule, self._step, self._learning = schedule, step, not verdict.skip and later_skips > 0
        if not verdict.skip:
            self._last_computed = step
        self._later_skips, self._called = later_skips, set()
        self._conditions.begin_step()

    def guess(self, call: ConditionsCall, forecast: Callable[[], list[Tensor]]) -> list[Tensor]:
        self._guessing = True
        try:
            guesses = call.compute()
        finally:
            self._guessing = False
        if not (weight := self._shortening.forecast_weight):
            return guesses
        return [whole.lerp_(guess.float(), 1 - weight) for guess, whole in zip(guesses, forecast(), strict=True)]

    def rest(self) -> None:
        self._learning = False
        self._conditions.clear()

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self, self._conditions, *self._conditions.states())

    def before_call(self, call: Call) -> None:
        if self._learning or self._guessing:
            self._residuals = self._conditions.state_of(call)
            self._called.add(self._residuals.name)

    def watches_blocks(self, call: Call) -> bool:
        return self._learning or (self._guessing and self._residuals.can_forecast)

    def reads_rows(self, call: Call, index: int) -> bool:
        return index in (self.span.start, self.span.stop)

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        hidden = args["img"]
        if index == self.span.start:
            if self._guessing:
                trend = self._shortening.sound_trend
                self._residuals.add_forecast(hidden, rows_of(call), self._schedule, self._step, trend)
            else:
                self._residuals.enter(hidden)
        return {"img": hidden} if self._guessing and index in self.span else None

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        if index == self.span[-1]:
            self._residuals.leave(self._step, result["img"], rows_of(call))

    def lesson(self, call: Call) -> Lesson:
        learnt = self._learning and self._residuals.steps[-1:] == [self._step]
        return {str(stream): sample for stream, sample in enumerate(self._residuals.samples)} if learnt else {}

    def relearn(self, call: Call, lesson: Lesson) -> None:
        self.before_call(call)
        if self._learning:
            device = call["timestep"].device
            self._residuals.relearn(self._step, [lesson[stream].to(device) for stream in sorted(lesson)])

    def large_lessons(self) -> Collection[Hashable]:
        return [(each.name, step) for each in self._conditions.states() for step in self._still_needed(each)]

    def _still_needed(self, residuals: SpanResiduals) -> list[int]:
        waiting, shortened = residuals.name not in self._called, self._last_computed != self._step
        if waiting and shortened:
            return residuals.steps
        if not self._later_skips:
            return []
        return residuals.steps[1 - tuning.RESIDUALS :] if waiting else residuals.steps  # This step pushes one out.
