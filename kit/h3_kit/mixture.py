"""The exact denoiser of a mixture of Gaussians, answering inside the host's H3 class.

The miniatures settle what a clip will be early, and follow a smooth course from there. Here that moment can be chosen
for each stream: each group of values lies near +1 or near −1 together, and a larger group makes up its mind sooner.
Like the judge, it tests skips of whole steps, and ignores the prompt.
"""

from typing import Any

import torch
from torch import Tensor

from . import judge

_SPREAD = 0.3  # of a value around its group's mean


def load(video_group: int, audio_group: int) -> Any:
    """A MODEL. The groups' sizes are powers of two up to 64."""
    return judge.answering(
        lambda x, sigma: _velocity(x, sigma, video_group), lambda x, sigma: _velocity(x, sigma, audio_group)
    )


def _velocity(latent: Tensor, sigma: float, group: int) -> Tensor:
    values, signal = latent.reshape(-1, group), 1 - sigma
    variance = sigma**2 + (signal * _SPREAD) ** 2
    mean = torch.tanh(signal * values.sum(1, keepdim=True) / variance)
    clean = mean + signal * _SPREAD**2 / variance * (values - signal * mean)
    return ((values - clean) / sigma).reshape(latent.shape)
