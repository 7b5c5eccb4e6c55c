"""The form in which an answer is kept: one that is smooth in time, so that it can be forecast and interpolated.

That is each stream's own velocity, which also still fits when a correction has moved the latent a little. Where the
sampler adds fresh noise, a guessed velocity leaves that noise in the denoised latent. That is right for the sampler:
the model would have made a part of it into the clip, and later steps remove the rest. Audits must look past it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..host.sampling import Shapes, VelocityTerms
from ..model.schedule import Schedule
from .samples import stream_samples, streams_of


class Factors(NamedTuple):
    """Of one stream at one step. What is kept is `of_latent` × the latent + `of_denoised` × the answer."""

    of_latent: float
    of_denoised: float
    own_scale: float  # of the stream's own latent, against the one that the sampler carries


@dataclass(frozen=True)
class Form:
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
