"""Find a run's first tensor that is not finite, with one read from the device a step."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

INPUT, DENOISED, RESULT = "model's input", "denoised latent", "sampler's result"


class Peaks:
    """Each tensor's largest magnitude, left on its device until the sampler reports a step. NaN carries through."""

    def __init__(self) -> None:
        self._noted: list[tuple[str, Tensor]] = []

    def note(self, name: str, tensor: Tensor) -> None:
        if tensor.numel():
            self._noted.append((name, tensor.abs().amax()))

    def first_fault(self) -> str | None:
        """Its name, among those noted since the last time."""
        noted, self._noted = self._noted, []
        # With several GPUs, each condition has its own device.
        values = torch.stack([peak.to(noted[0][1].device) for _, peak in noted]).tolist() if noted else []
        return next((name for (name, _), value in zip(noted, values, strict=True) if not math.isfinite(value)), None)


def likely_cause(name: str, step: int, sigmas: Sequence[float], in_float16: bool, mode: str) -> str:
    """`step` is the one that the sampler was reporting, or the step count at the end."""
    if name in (INPUT, RESULT):
        return _cause_outside_the_model(name, step, sigmas)
    if name == DENOISED:
        return "a cache, guidance or another patch outside the blocks, whose own output was sound. Remove it."
    if in_float16:
        return "float16 overflow, as H3's residuals pass 65,504. Load the model in bfloat16 or float32."
    suspects = "a LoRA, a block patch, the conditioning or a damaged checkpoint"
    if mode == "pytorch":
        return f"{suspects}. Take them away one at a time."
    return f"the {mode} kernel. Choose mode pytorch; if it happens again, suspect {suspects}."


def _cause_outside_the_model(name: str, step: int, sigmas: Sequence[float]) -> str:
    if 0 in sigmas[:-1][: step + 2]:  # Samplers such as `uni_pc` already fail in the step that leads to it.
        return "the sampler divided by a sigma of 0. The sigmas reach 0 before their end: keep only their first 0."
    for sigma, following in itertools.pairwise(sigmas[: step + 2]):  # `uni_pc` fails only in the step after it.
        if sigma == following:
            return f"the sampler divided by a step of no length. The sigmas repeat {sigma:g}: remove the repeat."
    if name == RESULT and sigmas[-1] == 1:
        return "the sigmas end at 1, and ComfyUI divides the result by 1 minus the last sigma. End them below 1."
    if name == INPUT and step == 0:
        return "the starting latent or the noise, or else the sampler's first step. Check those."
    return "the sampler's own arithmetic on these sigmas, or guidance. Try the sampler euler and the scheduler simple."
