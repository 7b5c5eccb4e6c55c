"""Learn how a sampler behaves from what it does, never from its name: run it alone, on answers that cost nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..host.out_of_memory import is_out_of_memory
from ..host.sampling import ConditionsCall, Guided, GuiderCall, SamplerCall, stop_if_cancelled
from ..model.schedule import same_level
from ..run.random_state import StartingPoint
from . import tuning
from .forecast import stream_samples

NOT_REPEATABLE = "this sampler does not give the same result twice, so no step can be corrected"
OWN_STEPS = "this sampler chooses its own steps as it goes, so no skip can be planned"
OWN_WAY = "this sampler calls the model in a way of its own"
NO_MEMORY = "there was not enough memory to try the sampler out"

_MOST_CALLS_A_STEP = 4  # ends a sampler that would never stop. The host's make 3 at most.
# Each answer is this share of its input. That is nearly nothing, so a sampler that adds no noise only shrinks its
# latent. It is not quite nothing, in case a sampler divides by the answer's size.
_ANSWER = 1e-4


class Unsuitable(BaseException):
    """No cache can be right in this run. It is no `Exception`, so that no sampler on its way catches it."""


@dataclass(frozen=True)
class SamplerTraits:
    sigmas: tuple[float, ...]  # each noise level at which it calls the guider, in order
    leverage: float = 1.0  # how far an answer moves the latent, against Euler. Methods of higher order lean on it more.
    sensitive_levels: int = 0  # how many at the end have answers that the long last steps multiply many times over
    fresh_noise: float = 0.0  # the share of the noise that it replaces in a step, against the share that it removes
    guided: bool = False  # whether its guider weighs several prompts, as under CFG
    levels: tuple[int, ...] = ()  # for each call, its place in `sigmas`. Some samplers call twice at one level.
    # For a sampler that reads the negative answer: the share of the guided one's gap from it that each step adds.
    gap_moves: tuple[float, ...] = ()
    writes_options: bool = False  # Such a sampler needs a fresh copy of them in each pass, or what it adds piles up.


class _DryRun:
    """One run of the sampler, with a record of what it gave the guider at each noise level.

    Each level has two places of its own in the latent. A `kicked` pass raises the answers there by 1: at the first
    place both the guided and the negative one, and at the second only the guided one.
    """

    def __init__(self, sampler: SamplerCall, start: StartingPoint, kicked: bool = False) -> None:
        self.sigmas: list[float] = []
        self.levels: list[int] = []
        self.videos: list[Tensor] = []  # a sample at each level
        self.outcomes: list[Tensor] = []  # what each step left at its two places
        self.remains = torch.empty(0)  # what the latest level was given, at the first place of each earlier one
        self.reads_negative = False
        self._sampler, self._kicked = sampler, kicked
        start.restore()
        own = sampler.with_own_options()
        try:
            self.result = torch.cat(stream_samples(own.run_through(self), sampler.shapes))
        except Exception as error:  # noqa: BLE001  The stock run comes next, and shows a fault that is not ours.
            raise Unsuitable(NO_MEMORY if is_out_of_memory(error) else f"{OWN_WAY} ({type(error).__name__})") from None
        self.wrote_options = not own.has_options_of(sampler)

    def repeats(self, other: "_DryRun") -> bool:
        return self.sigmas == other.sigmas and torch.allclose(self.result, other.result, 1e-5, 1e-12, equal_nan=True)

    def guide(self, call: GuiderCall) -> Tensor:
        stop_if_cancelled()
        if len(self.levels) >= _MOST_CALLS_A_STEP * len(self._sampler.sigmas):
            raise Unsuitable(OWN_STEPS)
        if call.latent.shape != self._sampler.noise.shape:
            raise Unsuitable("this sampler changes the size of the clip as it goes")
        if not (self.sigmas and same_level(call.sigma, self.sigmas[-1])):
            if self.sigmas:
                self.outcomes.append(self._places(call.latent).to("cpu", copy=True))
                places = [self._first_place(level) for level in range(len(self.sigmas))]
                self.remains = call.latent.flatten()[places].cpu()
            self.sigmas.append(call.sigma)
            self.videos.append(stream_samples(call.latent, self._sampler.shapes)[0])
        self.levels.append(len(self.sigmas) - 1)
        self.reads_negative |= bool(call.readers)
        denoised, negative = (call.latent.contiguous() * _ANSWER for _ in range(2))
        self._places(denoised).add_(float(self._kicked))
        self._places(negative)[0].add_(float(self._kicked))
        return call.answer_with(Guided(denoised, negative))

    def evaluate(self, call: ConditionsCall) -> list[Tensor]:
        raise Unsuitable(OWN_WAY)

    def set_on_guider(self, assign: Callable[[], None]) -> None:
        raise Unsuitable("this sampler changes its guider as it goes")

    def mask(self, function: Callable[[], Tensor], plain: Tensor) -> Tensor:
        return plain

    def report(self, *arguments: Any) -> None:
        pass

    def _places(self, latent: Tensor) -> Tensor:
        first = self._first_place(len(self.sigmas) - 1)
        return latent.flatten()[first : first + 2]

    def _first_place(self, level: int) -> int:
        return 2 * level % (math.prod(self._sampler.shapes[0]) - 1)


def rehearse(sampler: SamplerCall, start: StartingPoint) -> SamplerTraits:
    """Raises `Unsuitable` for a sampler that cannot be replayed. Either way all is back at `start` afterwards."""
    # A run that goes on from an earlier one has no noise of its own, and a mask would hide what the sampler does.
    noise = torch.randn(sampler.noise.shape, generator=torch.Generator().manual_seed(0)).to(sampler.noise)
    mask = None if sampler.denoise_mask is None else torch.ones_like(sampler.denoise_mask)
    try:
        return _traits(replace(sampler, noise=noise, latent_image=torch.zeros_like(noise), denoise_mask=mask), start)
    finally:
        start.restore()


def _traits(sampler: SamplerCall, start: StartingPoint) -> SamplerTraits:
    with start.noting_generators(beyond_torch=not sampler.is_the_hosts):
        first = _DryRun(sampler, start)
    sigmas = first.sigmas
    if not sigmas:
        raise Unsuitable(OWN_WAY)
    if not all(a > b > 0 for a, b in pairwise(sigmas)):
        raise Unsuitable("this sampler goes back to a higher noise level between its calls of the model")
    if sigmas[0] > 1:
        raise Unsuitable("the sigmas start above 1, which is more noise than H3 knows")
    traits = SamplerTraits(
        tuple(sigmas), guided=sampler.guided, levels=tuple(first.levels), writes_options=first.wrote_options
    )
    if len(sigmas) < 3:
        return traits
    middle = (len(sigmas) - 1) // 2
    (sigma, next_sigma), (before, after) = sigmas[middle : middle + 2], first.videos[middle : middle + 2]
    replaced_share = 1 - float(torch.cosine_similarity(before.double(), after.double(), dim=0)) ** 2
    # A step lowers the ratio of the noise's power to the clip's by this share.
    removed_share = 1 - (next_sigma * (1 - sigma) / (sigma * (1 - next_sigma))) ** 2
    traits = replace(traits, fresh_noise=replaced_share / removed_share)
    if traits.fresh_noise > tuning.MOST_FRESH_NOISE:  # nothing will be skipped, and such samplers are slow to rehearse
        return traits
    if not _DryRun(sampler, start).repeats(first):
        raise Unsuitable(NOT_REPEATABLE)
    kicked = _DryRun(sampler, start, kicked=True)
    if kicked.sigmas != sigmas:
        raise Unsuitable(OWN_STEPS)
    moves = (torch.stack(kicked.outcomes) - torch.stack(first.outcomes)).tolist()
    gap_moves = tuple(abs(guided_alone - both) for both, guided_alone in moves) if first.reads_negative else ()
    traits = replace(traits, leverage=abs(moves[middle][0]) / (1 - next_sigma / sigma), gap_moves=gap_moves)
    if not math.isfinite(traits.leverage + traits.fresh_noise):
        raise Unsuitable(OWN_WAY)
    return replace(traits, sensitive_levels=_sensitive_levels(sigmas, (kicked.remains - first.remains).tolist()))


def _sensitive_levels(sigmas: list[float], remains: list[float]) -> int:
    """From what `remains` of each level's kick at the last level. A multistep method uses an answer again later."""
    for level, ((sigma, next_sigma), left) in enumerate(zip(pairwise(sigmas), remains, strict=True)):
        under_euler = sigmas[-1] * (1 / next_sigma - 1 / sigma)
        if abs(left) > tuning.MOST_LASTING_LEVERAGE * under_euler:
            return len(sigmas) - level
    return 0
