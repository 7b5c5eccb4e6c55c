"""Skip steps, and correct their error by running the sampler again.

A skipped step is extrapolated. Once the next step is computed it can be interpolated, which is much closer. The sampler
has moved on by then, so it is started again from the same noise, and each call up to that point is answered from what
was kept. Only the sampler runs again: each of its calls reaches the guider once, and so costs at most what stock does.

    DECIDING ── a computed step follows a skip ──▶ REPLAYING ── it has caught up ──▶ DECIDING
        └────── no skip is left, or allowed ─────▶ RESTING
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ..host.sampling import ConditionsCall, Guided, GuiderCall, SamplerCall, stop_if_cancelled
from ..run.random_state import RandomState, StartingPoint
from ..run.storage import Store
from . import tuning
from .answers import AnswerForm, Answers, Name
from .forecast import rms, stream_samples
from .rehearsal import NOT_REPEATABLE, OWN_STEPS
from .skip_plan import NOT_FINITE, TOO_EARLY, SkipPlan, Verdict
from .skipper import ANSWERED_BY_ANOTHER, BlockWatch, Skipper
from .summary import BAD_GUESS, SkipRecord

LATENT_EDITED = "another node changes the latent as the run goes, so no step can be corrected"
STRAY_CALL = "another node calls the model in a way of its own"
ANOTHER_PROCESS = "another GPU could not go on skipping"
NEW_PROMPT = Verdict(False, "a prompt begins or ends there")
NEEDED_ELSEWHERE = Verdict(False, "another GPU had to compute the step")
_ROUNDING = 1e-4  # how far a replayed latent may lie from the one that it repeats


class Phase(Enum):
    DECIDING = auto()  # a call goes to the guider, its conditions are computed or guessed, and the answers are kept
    REPLAYING = auto()  # a call is answered from what was kept
    RESTING = auto()  # a call goes to the guider, and nothing is kept


class _Restart(BaseException):
    """Ends a pass of the sampler. It is no `Exception`, so that no sampler on its way catches it."""


@dataclass
class _GuiderVisit:
    """A call of the guider that has been made."""

    step: int
    number: int  # within the step
    latent: Tensor | None  # a sample, as long as a replay must give the same
    risk: float | None = None  # of skipping its step, if it is the first and the run has been audited
    random_after: RandomState | None = None  # Guidance may have drawn from the generator that the sampler uses.


@dataclass
class _SamplerProgress:
    """How far the present pass of the sampler has come."""

    calls: int = 0
    evaluations: int = 0  # of the conditions, in the latest call
    callbacks: int = 0


@dataclass
class Replay:
    """One call of the sampler, made in as many passes as there are corrections. It is a `GoBetween`."""

    sampler: SamplerCall
    start: StartingPoint
    plan: SkipPlan
    store: Store
    skipper: Skipper
    watch: BlockWatch
    outcome: SkipRecord
    _phase: Phase = Phase.DECIDING
    _place: _SamplerProgress = field(default_factory=_SamplerProgress)
    _calls: list[_GuiderVisit] = field(default_factory=list)
    _after_callbacks: list[RandomState] = field(default_factory=list)
    _uncorrected: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        form = AnswerForm(self.plan.schedule, self.sampler.audio_terms, self.plan.noisy)
        self._answers = Answers(form, self.sampler.shapes, self.store)

    def run(self) -> Tensor:
        with self.sampler.progress_bar() as self._bar:
            while True:
                sampler = self.sampler.with_own_options() if self.plan.traits.writes_options else self.sampler
                try:
                    return sampler.run_through(self)
                except _Restart:
                    self._phase, self._place = Phase.REPLAYING, _SamplerProgress()
                    self.start.restore()

    def guide(self, call: GuiderCall) -> Tensor:
        stop_if_cancelled()
        index, self._place.calls = self._place.calls, self._place.calls + 1
        self._place.evaluations = 0
        if self._phase is Phase.REPLAYING:
            return self._recall(self._calls[index], call)
        if self._phase is Phase.DECIDING:
            self._begin_call(index, call)
        guided = self._compute(call)
        if self._phase is Phase.DECIDING:
            self._end_call(index, call, guided)
        return guided.denoised

    def evaluate(self, call: ConditionsCall) -> list[Tensor]:
        number, self._place.evaluations = self._place.evaluations, self._place.evaluations + 1
        self._notice_stray_calls()
        if self._phase is not Phase.DECIDING or not self._calls or self._calls[-1].random_after is not None:
            return self._in_full(call, number)  # no call of the guider is under way, or none that is kept
        made = self._calls[-1]
        # Guidance nodes evaluate one condition several times in a call, each time with other patches.
        found = call.names(self.plan.schedule.sigmas[made.step])
        names = [None if name is None else Name(made.number, (number, name)) for name in found]
        known = min((self._answers.known_steps(name) for name in names if name is not None), default=0)
        if made.number == number == 0:
            self._decide(made, call, audited=known >= 2)
        if guess := known > 0 and made.step in self._uncorrected:
            denoised = self.skipper.guess(call, lambda: self._forecast(call, names))
            self.watch.overlook()
        else:
            denoised = self._in_full(call, number)
        for name, answer in zip(names, denoised, strict=True):
            if name is not None:
                self._answers.keep_condition(name, call.latent, answer, call.shapes, guess)
        return denoised

    def mask(self, function: Callable[[], Tensor], plain: Tensor) -> Tensor:
        if self._phase is Phase.REPLAYING:
            return self.store.get(("mask", self._place.calls)).clone()
        made = function()
        if self._phase is Phase.DECIDING:
            self.store.put(("mask", self._place.calls), made.clone())
        return made

    def report(self, *arguments: Any) -> None:
        """The user gets each callback once, and after a correction gets the corrected one."""
        index, self._place.callbacks = self._place.callbacks, self._place.callbacks + 1
        if index < len(self._after_callbacks):
            self._after_callbacks[index].restore()
            return
        self._bar.update()
        if self.plan.noisy and self._phase is not Phase.RESTING and self._calls:
            arguments = self._with_clean_preview(*arguments)
        watched = [] if self._phase is Phase.RESTING else [each for each in arguments if self._is_latent(each)]
        before = [self._sample(latent) for latent in watched]
        if self.sampler.callback is not None:
            self.sampler.callback(*arguments)
        for latent, sample in zip(watched, before, strict=True):
            self._notice_edits(latent, sample)
        self._after_callbacks.append(self.start.now())

    def set_on_guider(self, assign: Callable[[], None]) -> None:
        if self._phase is not Phase.REPLAYING:
            assign()

    def _with_clean_preview(self, step: int, denoised: Any, *others: Any) -> tuple[Any, ...]:
        """A guess leaves fresh noise in the denoised latent, and so does its correction in that of the next step.

        Both steps show the model's latest own answer.
        """
        latest = self._calls[-1].step
        if self._is_latent(denoised) and {latest - 1, latest}.intersection(self.outcome.skipped):
            denoised = self.store.get("preview").clone()
        return step, denoised, *others

    def _begin_call(self, index: int, call: GuiderCall) -> None:
        """Makes a record of the call, or else goes to rest."""
        levels, outcome = self.plan.traits.levels, self.outcome
        if index >= len(levels):
            return self._rest()
        step, samples = levels[index], stream_samples(call.latent, self.sampler.shapes)
        if not self.plan.schedule.is_at(step, call.sigma):
            self._end_skipping(OWN_STEPS, replayable=False)
        made = _GuiderVisit(step, index - levels.index(step), torch.cat(samples))
        if made.number == 0:
            if not (self._uncorrected or self.plan.skips_ahead(step, outcome.skipped)):
                return self._rest()
            self._answers.begin_step(samples)
            made.risk = self._agreed_risk(step)
            if made.risk == math.inf and not self._uncorrected:
                return self._rest()
        self._calls.append(made)
        return None

    def _end_call(self, index: int, call: GuiderCall, guided: Guided) -> None:
        """Keeps the answer. If it ends the step after a skip, that is corrected, and the sampler starts again."""
        made = self._calls[index]
        self._answers.keep_guided(made.number, call.latent, guided)
        if self.plan.noisy and made.step not in self._uncorrected:
            self.store.put("preview", guided.denoised.clone())
        made.random_after = self.start.now()
        self._notice_edits(call.latent, made.latent)
        self._notice_stray_calls()
        if not self._place.evaluations:
            self._end_skipping(ANSWERED_BY_ANOTHER)
        ends_step = self.plan.traits.levels[index + 1 : index + 2] != (made.step,)
        if ends_step and self._uncorrected and made.step not in self._uncorrected and self._correct():
            raise _Restart

    def _agreed_risk(self, step: int) -> float | None:
        """The largest of the processes that sample together. Infinity ends the skipping in all of them."""
        own = math.inf if self.outcome.refusal else self._answers.risk(self.plan.gap_move(step))
        risk = self.skipper.agree(own or 0.0)
        if risk == math.inf:
            self._end_skipping(NOT_FINITE.reason if own == math.inf else ANOTHER_PROCESS)
        return None if own is None and risk != math.inf else risk

    def _decide(self, made: _GuiderVisit, call: ConditionsCall, audited: bool) -> None:
        """One verdict for all of a step's conditions, because CFG multiplies any difference between them."""
        step, skipped, sigmas = made.step, self.outcome.skipped, self.plan.schedule.sigmas
        verdict = self.plan.decide(step, skipped, made.risk)
        if verdict.skip and call.names(sigmas[step]) != call.names(sigmas[step + 1]):
            verdict = NEW_PROMPT
        elif verdict.skip:
            verdict = (self.skipper.objection(step) or verdict) if audited else TOO_EARLY
        # Processes that share weights may each have a clip of their own, whose prompts change at other steps.
        if self.skipper.agree(float(not verdict.skip)) and verdict.skip:
            verdict = NEEDED_ELSEWHERE
        self.outcome.verdicts[step] = verdict
        if verdict.skip:
            skipped.append(step)
            self._uncorrected.append(step)
        self.skipper.begin_step(self.plan.schedule, step, verdict, self.plan.skips_ahead(step + 1, skipped))

    def _in_full(self, call: ConditionsCall, number: int) -> list[Tensor]:
        """Computes the conditions. The first evaluation in a call of the guider shows another cache at work."""
        denoised = call.compute()
        if number == 0 and any(call.names(float(call.timestep.flatten()[0]))) and (rival := self.watch.rival()):
            self._end_skipping(rival)
        self.watch.overlook()
        return denoised

    def _forecast(self, call: ConditionsCall, names: list[Name | None]) -> list[Tensor]:
        forecast = self._answers.forecast
        return [torch.zeros_like(call.latent) if name is None else forecast(name, call.latent) for name in names]

    def _correct(self) -> bool:
        """The skipped steps before the one that has just been computed. Returns whether the sampler is to replay."""
        steps, self._uncorrected = self._uncorrected, []
        tolerance = self.plan.tolerance(len(self.plan.steps))
        for step in steps:
            self.outcome.risks[step] = [
                risk / tolerance for risk in self._answers.correct(step, self.skipper.correction)
            ]
            if (worst := max(self.outcome.risks[step])) > tuning.BAD_GUESS_MARGIN:
                self._end_skipping(BAD_GUESS if math.isfinite(worst) else NOT_FINITE.reason)
        for made in self._calls:
            if (made.step, made.number) > (steps[0], 0):
                made.latent = None
        return self.outcome.replayable

    def _recall(self, made: _GuiderVisit, call: GuiderCall) -> Tensor:
        before, made.latent = made.latent, self._sample(call.latent)
        if before is not None and not rms(made.latent - before) <= _ROUNDING * rms(before) < math.inf:
            self._end_skipping(NOT_REPEATABLE, replayable=False)
        if made is self._calls[-1]:
            self._phase = Phase.DECIDING
        assert made.random_after is not None
        made.random_after.restore()
        return call.answer_with(self._answers.recall(made.step, made.number, call.latent))

    def _notice_edits(self, latent: Tensor, before: Tensor | None) -> None:
        """A callback or guidance that writes to the latent is a part of the sampler that no replay would repeat."""
        if before is not None and not self._sample(latent).allclose(before, 0, 0, equal_nan=True):
            self._end_skipping(LATENT_EDITED, replayable=False)

    def _notice_stray_calls(self) -> None:
        """A model call that is no evaluation of the conditions can be neither guessed nor weighed in a correction."""
        if self.watch.overlook():
            self._end_skipping(STRAY_CALL)

    def _end_skipping(self, reason: str, replayable: bool = True) -> None:
        """From the next step on. What was skipped stays so: computing it now would cost more than stock."""
        self.outcome.refusal = self.outcome.refusal or reason
        self.outcome.replayable &= replayable

    def _rest(self) -> None:
        self._phase = Phase.RESTING
        self.skipper.rest()
        self.store.close()

    def _compute(self, call: GuiderCall) -> Guided:
        levels, started = self.plan.traits.levels, time.perf_counter()
        guided, step = call.compute(), levels[min(self._place.calls, len(levels)) - 1]
        guided.denoised[(0,) * guided.denoised.ndim].item()  # waits for the device
        self.outcome.step_seconds[step] += time.perf_counter() - started
        return guided

    def _is_latent(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == self.sampler.noise.shape

    def _sample(self, latent: Tensor) -> Tensor:
        return torch.cat(stream_samples(latent, self.sampler.shapes))
