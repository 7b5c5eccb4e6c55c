"""`reuse = hold`, the published algorithm: repeat the last residual while the stack's input has barely changed.

It stands in for the node MiniMaxH3Cache, and decides as that does: on video and audio together, with steps counted
from 1. Unlike that node, it keeps a residual for each condition.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import tuning
from ._common.caching import summary
from ._common.caching.cache import SEVERAL_GPUS, Cache, Sampling
from ._common.caching.rehearsal import SamplerTraits
from ._common.caching.skip_plan import IN_A_ROW, NOT_FINITE, OUTSIDE_WINDOW, TOO_EARLY, SkipPlan, Verdict
from ._common.caching.skipper import ByCondition
from ._common.host.sampling import is_guided, is_sampler
from ._common.model.rows import Rows
from ._common.model.schedule import Schedule
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from ._common.node.report import Reporter
from ._common.run.layer import BlockArgs, Call, Layer, Lesson, rows_of, sigma_of, snapshot
from ._common.run.patch import Run
from ._common.run.stages import Stage
from ._common.run.storage import Store
from .forecast import log_verdict
from .settings import CacheSettings


def signature(stream: Tensor) -> Tensor:
    """`[rows, hidden]` to the mean magnitude of about a hundred of its rows."""
    rows = stream[:: max(1, len(stream) // tuning.SIGNATURE_ROWS), : tuning.SIGNATURE_COLUMNS]
    return rows.abs().mean(1).float()


@dataclass
class Held:
    """One condition since its last computed step."""

    name: Hashable
    step: int = -1
    signature: Tensor | None = None
    finite: bool = True
    change: float = 0.0  # accumulated
    seen: int = -1  # the latest step that was decided
    in_store: bool = True  # The residual is not, if its step was answered from disk.

    def may_be_held_next(self, settings: CacheSettings, steps: int) -> bool:
        step = self.seen + 1
        allowed = step < steps and settings.limits.in_window(step + 1, steps) and step - self.step <= settings.max_steps
        return allowed and self.signature is not None and self.change < settings.reuse_threshold

    def decide(self, settings: CacheSettings, step: int, steps: int, signature: Tensor) -> Verdict:
        self.seen = step
        if self.signature is None or step <= self.step:
            return TOO_EARLY
        self.change += float((signature - self.signature).abs().mean() / (self.signature.mean() + 1e-6))
        figures = f"the input changed by {self.change:.4f}"
        if not settings.limits.in_window(step + 1, steps):
            return OUTSIDE_WINDOW._replace(figures=figures)
        if step - self.step > settings.max_steps:
            return IN_A_ROW._replace(figures=figures)
        if not self.finite:
            return NOT_FINITE
        if self.change < settings.reuse_threshold:
            return Verdict(True, "held", figures)
        return Verdict(False, "each step changed the clip by more than reuse_threshold", figures)


def expected_skips(settings: CacheSettings, schedule: Schedule) -> int:
    """If the stack's input changes as the picture's noise level does. The run itself may well decide otherwise."""
    held, count = Held(None), 0
    for step, sigma in enumerate(torch.tensor(schedule.sigmas[:-1])):
        if held.decide(settings, step, schedule.steps, sigma).skip:
            count += 1
        else:
            held = Held(None, step, sigma)
    return count


class Hold(Cache, Layer):
    """A sampler that restarts comes to a step of the schedule several times. Each such visit counts as a step."""

    _held: Held
    _rows: Rows
    _signature: Tensor | None  # of the present call, once it has reached the blocks

    def __init__(self, settings: CacheSettings, reporter: Reporter, run: Run, store: Store) -> None:
        super().__init__(run, reporter.title, store)
        self._settings, self._schedule, self._reporter = settings, run.schedule, reporter
        self._conditions = ByCondition(Held, lambda held: store.drop(held.name))
        self._step, self._first_in_step, self._skipping = -1, False, False
        self.visits: list[bool] = []  # whether every model call of each was skipped
        self.verdicts: list[Verdict] = []

    def begin(self) -> None:
        self.run.add_layer(Stage.STACK_CACHE, self)

    def saving(self, sampling: Sampling) -> float:
        return expected_skips(self._settings, sampling.schedule)

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self, self._conditions, *self._conditions.states())

    def before_call(self, call: Call) -> None:
        sigma, outcome = sigma_of(call), self.outcome
        step, self._skipping, self._signature = self._schedule.step_of(sigma), False, None
        if "multigpu_thread_device" in call["options"]:
            outcome.refusal = outcome.refusal or f"{SEVERAL_GPUS}. Set reuse to forecast"
        elif not self._schedule.is_at(step, sigma):
            between = "this sampler calls the model between its steps. Use res_multistep or euler"
            outcome.refusal = outcome.refusal or between
        if not self.visits:
            self.find_a_place()
        self._first_in_step = step != self._step
        if self._first_in_step:
            self._step = step
            self._conditions.begin_step()
            self.visits.append(outcome.refusal is None)
        if outcome.refusal is None:
            self._held = self._conditions.state_of(call)
            self._rows = rows_of(call)

    def watches_blocks(self, call: Call) -> bool:
        return self.outcome.refusal is None

    def reads_rows(self, call: Call, index: int) -> bool:
        return index in (0, len(call["net"].blocks))

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        if index == 0:
            self._enter_stack(args["img"])
        return {"img": args["img"]} if self._skipping else None

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        if index < len(call["net"].blocks) - 1:
            return
        # The residual takes the place of the input, so a condition never holds more than one tensor.
        held = self._held
        residual = self.store.get(held.name).neg_().add_(self._rows.target(result["img"]))
        self.store.put(held.name, residual)
        self._computed(finite=bool(residual.sum(dtype=torch.float32).isfinite()), in_store=True)

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        if self._first_in_step and not self._skipping:
            self.outcome.refusal = self.outcome.refusal or self.watch.rival()
        self.watch.overlook()

    def lesson(self, call: Call) -> Lesson:
        return {} if self._signature is None else {"signature": self._signature, "finite": self._held.finite}

    def relearn(self, call: Call, lesson: Lesson) -> None:
        self.before_call(call)
        if lesson:
            self._decide(lesson["signature"].to(call["timestep"].device), can_skip=True)
            if not self._skipping:
                self._computed(lesson["finite"], in_store=False)
        self.after_call(call, [])

    def large_lessons(self) -> Collection[Hashable]:
        states = [] if self.outcome.refusal else self._conditions.states()
        return [
            (held.name, held.step) for held in states if held.may_be_held_next(self._settings, self._schedule.steps)
        ]

    def _decide(self, signature: Tensor, can_skip: bool) -> None:
        verdict = self._held.decide(self._settings, self._step, self._schedule.steps, signature)
        verdict = TOO_EARLY if verdict.skip and not can_skip else verdict
        if self._settings.verbose:
            log_verdict(self._reporter, self._step, verdict)
        self.verdicts.append(verdict)
        self.visits[-1] &= verdict.skip
        self._signature, self._skipping = signature, verdict.skip

    def _computed(self, finite: bool, in_store: bool) -> None:
        held = self._held
        held.step, held.signature, held.change = self._step, self._signature, 0.0
        held.finite, held.in_store = finite, in_store

    def _enter_stack(self, hidden: Tensor) -> None:
        """Apply the residual, or else keep the input, which the blocks will overwrite."""
        self._decide(torch.cat([signature(stream) for stream in self._rows.streams(hidden)]), self._held.in_store)
        target = self._rows.target(hidden)
        if self._skipping:
            target.add_(self.store.get(self._held.name))
        else:
            self.store.put(self._held.name, target.clone())

    def summary(self) -> tuple[str, Facts]:
        self.outcome.steps = len(self.visits) or self.outcome.steps
        self.outcome.skipped = [visit for visit, skipped in enumerate(self.visits) if skipped]
        return super().summary()

    def opening(self, facts: Facts) -> list[str]:
        outcome, forecast = self.outcome, Advice(self.title, "forecasts", {"reuse": "forecast"})
        if outcome.refusal:
            remark = summary.switched_off(outcome)
        elif outcome.skipped:
            remark = f"With reuse set to hold, no guess is checked or corrected. For a closer clip, {forecast.give()}."
        else:
            remark = f"To let it skip, {forecast.give()}." if self._forecast_plans_skips() else summary.AS_WITHOUT
        if outcome.skipped:
            return [summary.gain(self.verb, outcome, facts), remark]
        reason = "" if outcome.refusal else f": {summary.main_reason(self.verdicts)}"
        return [f"No step was skipped{reason}.", remark]

    def _forecast_plans_skips(self) -> bool:
        """`hold` does not rehearse the sampler, so this is known only for the two usual ones."""
        run = self.run
        known = [leverage for name, leverage in tuning.USUAL_LEVERAGES.items() if is_sampler(run.sampler, [name])]
        traits = (SamplerTraits(run.schedule.sigmas[:-1], each, guided=is_guided(run.guider)) for each in known)
        return any(SkipPlan(run.schedule, each, self._settings.limits).steps for each in traits)
