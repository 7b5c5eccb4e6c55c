"""Models whose answers are rougher than a miniature's."""

from typing import Any

import torch
from torch import Tensor


def with_noise(model: Any, share: float, columns: slice = slice(None)) -> Any:
    """Adds noise of this share of its size to each stream's answer, as a quantised kernel may.

    The noise depends on the sigma alone, so a run repeats itself. With `columns` only those of each frame get any.
    """

    def roughen(executor: Any, x: Any, timestep: Tensor, *arguments: Any, **keywords: Any) -> list[Tensor]:
        video, audio = (answer.clone() for answer in executor(x, timestep, *arguments, **keywords))
        generator = torch.Generator().manual_seed(round(100 * float(timestep.flatten()[0])))
        for part in (video, audio) if columns == slice(None) else (video[..., columns],):
            part += share * part.square().mean().sqrt() * torch.randn(part.shape, generator=generator).to(part)
        return [video, audio]

    clone = model.clone()
    clone.add_wrapper_with_key("diffusion_model", "rough", roughen)
    return clone
