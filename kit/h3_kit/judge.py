"""A judge that we did not train: a public diffusion model of real photographs, answering inside the host's H3 class.

The miniatures' trajectories are smooth, and flatter any forecast. Here each stream's latent is one 32×32 picture, which
the public model denoises at that stream's own noise level. The blocks still run, so that evaluations can be counted,
but the answer does not come from them: this judges skips of whole steps, not of spans.
"""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from h3_common.host.model import audio_velocity_gain, sigma_shifts
from h3_common.model.schedule import Schedule

from . import host, weights
from .sampling import Shape

NAME = "google/ddpm-cifar10-32"  # Ho, Jain and Abbeel's DDPM, trained on CIFAR-10
SHAPE = Shape(frames=2, height=8, width=8, ticks=48)  # each stream then holds 3 × 32 × 32 values

Velocity = Callable[[Tensor, float], Tensor]  # from a stream's latent and its own sigma


class PhotoDenoiser:
    """The public model, which was trained to predict noise, as a model of the flow that H3 follows."""

    def __init__(self) -> None:
        from diffusers import DDPMScheduler, UNet2DModel

        try:
            self._unet = UNet2DModel.from_pretrained(NAME, low_cpu_mem_usage=False)
            signal = DDPMScheduler.from_pretrained(NAME).alphas_cumprod.double()
        except OSError as error:
            raise host.UsageError(f"{NAME} could not be downloaded from the Hugging Face Hub: {error}") from None
        # H3's sigma at each of the model's timesteps, where noise and signal are in the same proportion.
        self._sigmas = ((1 - signal).sqrt() / ((1 - signal).sqrt() + signal.sqrt())).numpy()

    def velocity(self, latent: Tensor, sigma: float) -> Tensor:
        pixels = latent.reshape(1, 3, 32, 32)
        known = min(sigma, float(self._sigmas[-1]))  # the model has never seen pure noise
        timestep = torch.tensor([numpy.interp(known, self._sigmas, numpy.arange(len(self._sigmas)))])
        noise = self._unet.to(latent.device)(pixels / (known**2 + (1 - known) ** 2) ** 0.5, timestep.float()).sample
        clean = ((pixels - known * noise) / (1 - known)).clamp(-1, 1)
        return ((pixels - clean) / sigma).reshape(latent.shape)


def load() -> Any:
    """A MODEL for latents of `SHAPE`. It ignores the prompt."""
    denoiser = PhotoDenoiser()
    return answering(denoiser.velocity, denoiser.velocity)


def answering(video: Velocity, audio: Velocity) -> Any:
    """A MODEL whose streams follow these velocities."""
    model = weights.random_model(weights.SMALL, blocks=1)
    net = model.model.diffusion_model
    blocks_forward = net._forward

    def forward(x: Any, timestep: Tensor, context: Tensor, options: Any, **kwargs: Any) -> list[Tensor]:
        blocks_forward(x, timestep, context, options, **kwargs)
        sigma, shifts = float(timestep.flatten()[0]) / 1000, sigma_shifts(net, options)
        sound = audio(x[1], Schedule((sigma,), *shifts).audio_sigma(0))
        return [video(x[0], sigma), sound * audio_velocity_gain(sigma, *shifts)]

    model.add_object_patch("diffusion_model._forward", forward)
    return model
