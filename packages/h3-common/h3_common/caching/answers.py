"""The answers of a run so far: each condition's, to forecast from, and the guider's, to replay the sampler from.

Guidance is never run again. So when a condition's guess is corrected, the guided answer moves by that correction,
times the condition's weight in it. A least-squares fit finds the weights: 1 at CFG 1, and 3 and −2 at CFG 3.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..host.sampling import Guided, Shapes, VelocityTerms
from ..model.schedule import Schedule
from ..run.storage import Store
from . import tuning
from .forecast import (
    best_bend,
    combine,
    expected_error,
    exposure,
    extrapolation,
    interpolation,
    past_error,
    rms,
    stream_samples,
    streams_of,
)


class Factors(NamedTuple):
    """Of one stream at one step. What is kept is `of_latent` × the latent + `of_denoised` × the answer."""

    of_latent: float
    of_denoised: float
    own_scale: float  # of the stream's own latent, against the one that the sampler carries


@dataclass(frozen=True)
class AnswerForm:
    """The form in which an answer is kept: one that is smooth in time, so that it can be forecast and interpolated.

    That is each stream's own velocity, which also still fits when a correction has moved the latent a little. Where the
    sampler adds fresh noise, a guessed velocity leaves that noise in the denoised latent. That is right for the
    sampler: the model would have made a part of it into the clip, and later steps remove the rest. Audits look past it.
    """

    schedule: Schedule
    audio_terms: Callable[[float, float, tuple[float, float]], VelocityTerms]
    noisy: bool

    def factors(self, step: int, stream: int) -> Factors:
        sigmas, shifts = self.schedule.stream_sigmas(step), (self.schedule.video_shift, self.schedule.audio_shift)
        terms = self.audio_terms(*sigmas, shifts) if stream else VelocityTerms(0.0, 1.0)
        own_scale = sigmas[stream] / sigmas[0] if terms.of_latent else 1.0
        of_latent, of_denoised = (1 / sigmas[0] - terms.of_latent) / terms.of_own, -1 / sigmas[0] / terms.of_own
        return Factors(of_latent, of_denoised, own_scale)

    def kept(self, step: int, denoised: Tensor, latent: Tensor, shapes: Shapes) -> Tensor:
        kept = denoised.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for stream, (part, given) in enumerate(zip(streams_of(kept, shapes), streams_of(latent, shapes), strict=True)):
            factors = self.factors(step, stream)
            part.mul_(factors.of_denoised).add_(given, alpha=factors.of_latent)
        return kept

    def audited(self, step: int, kept: Tensor, latent: Tensor, shapes: Shapes) -> list[Tensor]:
        """A sample of each stream: its velocity, or under fresh noise its own denoised latent, which has none."""
        velocities = stream_samples(kept, shapes)
        if not self.noisy:
            return velocities
        sigmas = self.schedule.stream_sigmas(step)
        return [
            given * self.factors(step, stream).own_scale - sigmas[stream] * velocities[stream]
            for stream, given in enumerate(stream_samples(latent, shapes))
        ]

    def denoised(self, step: int, kept: Tensor, latent: Tensor, shapes: Shapes) -> Tensor:
        """Writes over `kept`."""
        for stream, (part, given) in enumerate(zip(streams_of(kept, shapes), streams_of(latent, shapes), strict=True)):
            factors = self.factors(step, stream)
            part.sub_(given, alpha=factors.of_latent).div_(factors.of_denoised)
        return kept


class Name(NamedTuple):
    """Tells an answer from the others of its step. The same name in other steps gives its course."""

    call: int  # which of the sampler's calls in the step it belongs to
    source: Hashable  # a condition, or one of `_OUTPUTS`


_OUTPUTS = _GUIDED, _NEGATIVE = Guided._fields
_ROUNDING = 1e-5  # of fp32, as a share


class Mix(NamedTuple):
    """The weight of each condition in one stream of the guider's answer. The two differ only under momentum."""

    at_once: dict[Name, float]  # in this step alone, which is all that a correction can move
    over_time: dict[Name, float]  # with what guidance has kept of it from earlier steps, as it will keep an error


@dataclass
class _KeptAnswer:
    shapes: Shapes
    guessed: bool
    samples: list[Tensor]  # of each stream, in the form that is audited
    mixes: list[Mix] = field(default_factory=list)  # for each stream of the guider's, if it is made of whole conditions


@dataclass
class _Step:
    answers: dict[Name, _KeptAnswer] = field(default_factory=dict)
    content: list[float] = field(default_factory=list)  # of each stream: all that it holds besides its first noise
    moved_calls: set[int] = field(default_factory=set)  # whose latent is kept until a replay shows where it has moved


class Answers:
    def __init__(self, form: AnswerForm, shapes: Shapes, store: Store) -> None:
        self._form, self._schedule, self._shapes, self._store = form, form.schedule, shapes, store
        self._steps: list[_Step] = []
        self._first_noise: list[Tensor] = []  # a sample of each stream
        self._to_fit: dict[Name, list[Tensor]] = {}  # samples of the denoised conditions of the present call
        self._last_fitted: dict[Name, list[list[Tensor]]] = {}  # for each output, samples of it and of its conditions

    @property
    def _latest(self) -> int:
        return len(self._steps) - 1

    def begin_step(self, latent_samples: Sequence[Tensor]) -> None:
        self._steps.append(_Step())
        step = self._latest
        sigmas = self._schedule.stream_sigmas(step)
        for stream, sample in enumerate(latent_samples):
            own = sample * self._form.factors(step, stream).own_scale
            if step == 0:
                self._first_noise.append(own / sigmas[stream])
            held = rms((own - sigmas[stream] * self._first_noise[stream]).nan_to_num())
            self._steps[step].content.append(0.0 if self._form.noisy else held)
        computed = [earlier for earlier in range(step) if not self._is_guess(earlier)]
        for earlier in computed[: 1 - tuning.INTERPOLATION_POINTS][-2:]:  # no estimate reaches back to these
            self._drop_conditions(earlier)

    def known_steps(self, name: Name) -> int:
        """How many computed steps a forecast has to go on."""
        return len(self._computed_with(name, before=self._latest))

    def forecast(self, name: Name, latent: Tensor) -> Tensor:
        """A condition's denoised latent in the latest step."""
        step = self._latest
        known = self._computed_with(name, before=step)
        shapes = self._steps[known[-1]].answers[name].shapes
        # All conditions bend alike, because guidance multiplies any difference between them.
        bends = [best_bend(self._schedule, self._course(_GUIDED, stream)) for stream in range(len(self._shapes))]
        weights = [extrapolation(self._schedule, known, step, bend) for bend in bends]
        terms = {(other, name): [each[other] for each in weights] for other in weights[0]}
        return self._form.denoised(step, self._sum(terms, shapes), latent, shapes)

    def keep_condition(self, name: Name, latent: Tensor, denoised: Tensor, shapes: Shapes, guessed: bool) -> None:
        self._keep(name, latent, denoised, shapes, guessed)
        self._to_fit[name] = stream_samples(denoised, shapes)

    def keep_guided(self, call: int, latent: Tensor, guided: Guided) -> None:
        """What the guider made of the conditions that were kept since its last answer."""
        step, conditions, self._to_fit = self._steps[-1], self._to_fit, {}
        guessed = any(step.answers[name].guessed for name in conditions)
        whole = conditions and all(step.answers[name].shapes == self._shapes for name in conditions)
        for output, denoised in zip(_OUTPUTS, guided, strict=True):
            if denoised is not None:
                answer = self._keep(Name(call, output), latent, denoised, self._shapes, guessed)
                if whole:
                    answer.mixes = self._mixes(Name(call, output), conditions, stream_samples(denoised, self._shapes))
        if not guessed and self._follows_a_short_skip():
            self._store.put(("latent", self._latest, call), latent.clone())
            step.moved_calls.add(call)

    def recall(self, step: int, call: int, latent: Tensor) -> Guided:
        """The guider's answer, for `latent`."""
        if call in self._steps[step].moved_calls:
            self._follow_the_move(step, call, latent)
        names = (name for output in _OUTPUTS if (name := Name(call, output)) in self._steps[step].answers)
        kept = (self._store.get((step, name)).clone() for name in names)
        return Guided(*(self._form.denoised(step, each, latent, self._shapes) for each in kept))

    def risk(self, gap_move: float) -> float | None:
        """Of skipping the latest step, in the worse stream. None until an audit has measured the run."""
        step, risks = self._latest, []
        for stream, content in enumerate(self._steps[step].content):
            course, negative = self._course(_GUIDED, stream), self._course(_NEGATIVE, stream)
            if len(course) < 2:
                return None
            # The sound's noise level falls ever faster, and its errors grow with that. Fresh noise drowns this out.
            clock = self._schedule.audio_sigma if stream and not self._form.noisy else self._schedule.time
            risk = expected_error(self._schedule, course, step, clock)
            gaps = {at: course[at] - negative[at] for at in course if at in negative}
            if gap_move and len(gaps) >= 2:
                gap_leverage = gap_move / self._euler_move(step, stream)
                risk = max(risk, expected_error(self._schedule, gaps, step, clock) * gap_leverage)
            risks.append(risk * exposure(self._schedule, stream, step, content))
        return max(risks)

    def correct(self, step: int, share: float) -> list[float]:
        """Interpolate the guesses at `step`, as the latest step is computed. Returns the risk that each stream had."""
        answers = self._steps[step].answers
        changes: dict[Name, Tensor] = {}
        for name, answer in answers.items():  # A call's conditions come before what the guider made of them.
            if not answer.guessed:
                continue
            if name.source in _OUTPUTS and answer.mixes:
                self._move_with_conditions(step, name, changes)
            elif name in self._steps[-1].answers and (name.source in _OUTPUTS or answer.shapes == self._shapes):
                weights = interpolation(self._schedule, self._computed_with(name), step)
                better = self._sum({(at, name): [weight] * 2 for at, weight in weights.items()}, self._shapes)
                if name.source in _OUTPUTS:  # as under context windows, whose conditions are only parts of the clip
                    self._store.put((step, name), better.lerp_(self._store.get((step, name)), 1 - share))
                else:
                    changes[name] = better.sub_(self._store.get((step, name))).mul_(share)
        self._drop_conditions(step)
        return [
            self._past_error(step, stream) * exposure(self._schedule, stream, step, content)
            for stream, content in enumerate(self._steps[-1].content)
        ]

    def _past_error(self, step: int, stream: int) -> float:
        """Of the guess at `step`, which has just been corrected."""
        if self._form.noisy:  # The correction itself is mostly fresh noise.
            return past_error(self._schedule, self._course(_GUIDED, stream, with_latest=True), step)
        first = Name(0, _GUIDED)
        corrected = stream_samples(self._store.get((step, first)), self._shapes)
        return rms(corrected[stream] - self._steps[step].answers[first].samples[stream])

    def _mixes(self, output: Name, conditions: Mapping[Name, list[Tensor]], guided: list[Tensor]) -> list[Mix]:
        earlier, self._last_fitted[output] = self._last_fitted.get(output, []), [*conditions.values(), guided]
        return [
            _fit({name: each[stream] for name, each in conditions.items()}, sample, [each[stream] for each in earlier])
            for stream, sample in enumerate(guided)
        ]

    def _move_with_conditions(self, step: int, name: Name, changes: Mapping[Name, Tensor]) -> None:
        answers, kept = self._steps[step].answers, self._store.get((step, name))
        first_change = next(iter(changes.values()), None)
        for stream, mix in enumerate(answers[name].mixes):
            for condition, weight in mix.at_once.items():
                # A condition that has just ended moves with the first one: CFG multiplies any gap between them.
                change = changes.get(condition, first_change)
                if answers[condition].guessed and change is not None:
                    streams_of(kept, self._shapes)[stream].add_(streams_of(change, self._shapes)[stream], alpha=weight)
        self._store.put((step, name), kept)

    def _follows_a_short_skip(self) -> bool:
        before = self._latest - 1
        after_a_skip = before >= 0 and self._is_guess(before) and not self._form.noisy
        return after_a_skip and self._schedule.length(before) < tuning.LONGEST_STEP_WITH_RESPONSE

    def _follow_the_move(self, step: int, call: int, latent: Tensor) -> None:
        """Change a call's answers as the model would have, had it been given the corrected `latent`."""
        kept = self._steps[step]
        kept.moved_calls.remove(call)
        move = (latent - self._store.get(("latent", step, call))).contiguous()
        self._store.drop(("latent", step, call))
        for stream, part in enumerate(streams_of(move, self._shapes)):
            sigma = self._schedule.stream_sigmas(step)[stream]
            response = max(1.0, 1 / (max(1 - sigma, kept.content[stream]) + tuning.RESPONSE_DAMPING))
            part.mul_((1 - response) / sigma * self._form.factors(step, stream).own_scale)
        for name, answer in kept.answers.items():
            if name.call == call and answer.shapes == self._shapes:
                self._store.put((step, name), self._store.get((step, name)).add_(move))

    def _keep(self, name: Name, latent: Tensor, denoised: Tensor, shapes: Shapes, guessed: bool) -> _KeptAnswer:
        kept = self._form.kept(self._latest, denoised, latent, shapes)
        samples = self._form.audited(self._latest, kept, latent, shapes)
        answer = self._steps[-1].answers[name] = _KeptAnswer(shapes, guessed, samples)
        self._store.put((self._latest, name), kept)
        return answer

    def _drop_conditions(self, step: int) -> None:
        for name in self._steps[step].answers:
            if name.source not in _OUTPUTS:
                self._store.drop((step, name))

    def _is_guess(self, step: int) -> bool:
        return any(answer.guessed for answer in self._steps[step].answers.values())

    def _computed_with(self, name: Name, before: int | None = None) -> list[int]:
        """The latest computed steps, as far back as each has an answer of this name."""
        found: list[int] = []
        for step in reversed(range(len(self._steps) if before is None else before)):
            if self._is_guess(step):
                continue
            if name not in self._steps[step].answers or len(found) == tuning.INTERPOLATION_POINTS:
                break
            found.insert(0, step)
        return found

    def _course(self, output: str, stream: int, with_latest: bool = False) -> dict[int, Tensor]:
        """Samples of an output at the computed steps before the latest, as the last one's guidance would have mixed it.

        So an audit sees how guidance multiplies an error, and takes no change of CFG for one.
        """
        name, before = Name(0, output), None if with_latest else self._latest
        known = self._computed_with(name, before)
        mixes = self._steps[known[-1]].answers[name].mixes if known else []
        mix = mixes[stream].over_time if mixes else {name: 1.0}
        shared = min((self._computed_with(each, before) for each in mix), key=len)
        return {
            step: combine(mix.values(), (self._steps[step].answers[each].samples[stream] for each in mix))
            for step in shared
        }

    def _euler_move(self, step: int, stream: int) -> float:
        return 1 - self._schedule.stream_sigmas(step + 1)[stream] / self._schedule.stream_sigmas(step)[stream]

    def _sum(self, terms: Mapping[tuple[int, Name], Sequence[float]], shapes: Shapes) -> Tensor:
        """Of kept answers, with a weight for each stream. They are fetched one at a time, as they may be in RAM."""
        total = None
        for key, weights in terms.items():
            kept = self._store.get(key)
            total = torch.zeros_like(kept) if total is None else total
            for into, part, weight in zip(streams_of(total, shapes), streams_of(kept, shapes), weights, strict=False):
                into.add_(part, alpha=weight)
        assert total is not None
        return total


def _fit(conditions: Mapping[Name, Tensor], guided: Tensor, step_before: Sequence[Tensor]) -> Mix:
    """Guidance with momentum also answers with what it has kept, which looks much like the present conditions.

    So where the conditions alone leave something unexplained, the samples of the `step_before` are fitted along with
    them, and take that part's weight.
    """
    over_time, exact = _least_squares([*conditions.values()], guided)
    at_once = over_time if exact else _least_squares([*conditions.values(), *step_before], guided)[0]
    return Mix(dict(zip(conditions, at_once, strict=False)), dict(zip(conditions, over_time, strict=True)))


def _least_squares(parts: Sequence[Tensor], whole: Tensor) -> tuple[list[float], bool]:
    """The weights, and whether they explain all of it. Parts that differ only by rounding share their weight."""
    columns = torch.stack([*parts, whole], dim=1).nan_to_num(0, 0, 0).double()
    given, wanted = columns[:, :-1], columns[:, -1]
    weights = torch.linalg.pinv(given, rtol=_ROUNDING) @ wanted
    return weights.tolist(), bool((given @ weights - wanted).norm() <= _ROUNDING * wanted.norm())
