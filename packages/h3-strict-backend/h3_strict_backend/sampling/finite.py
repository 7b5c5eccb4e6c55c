"""Find a run's first tensor that is not finite, and the step that made it, with one read from the device a step."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.model.rows import STREAMS
from .._common.model.schedule import Schedule

INPUT, DENOISED, RESULT = "model's input", "denoised latent", "sampler's result"


class Fault(NamedTuple):
    name: str
    step: int


class _Peak(NamedTuple):
    name: str
    value: Tensor
    sigma: Tensor | None  # of a model call. The calls for the conditions of one prediction share this very tensor.


class Peaks:
    """Each tensor's largest magnitude, left on its device until the sampler reports a step. NaN carries through."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._noted: list[_Peak] = []

    def note(self, name: str, tensor: Tensor, sigma: Tensor | None = None) -> None:
        if tensor.numel():
            self._noted.append(_Peak(name, tensor.abs().amax(), sigma))

    def note_output(self, streams: Sequence[Tensor], sigma: Tensor | None) -> None:
        for name, stream in zip(STREAMS, streams, strict=False):
            self.note(f"model's {name} output", stream, sigma)

    def first_fault(self, step: int) -> Fault | None:
        """Among those noted since the last time. `step` is the one being reported, or the step count at the end."""
        noted, self._noted = self._noted, []
        if not noted:
            return None
        device = noted[-1].value.device  # With several GPUs, each condition has its own.
        values = torch.stack([peak.value.to(device) for peak in noted]).tolist()
        index = next((index for index, value in enumerate(values) if not math.isfinite(value)), None)
        if index is None:
            return None
        step = self._step_that_made(noted[index], noted[index + 1 :], step)
        return Fault(noted[index].name, max(0, min(step, self._schedule.steps - 1)))

    def _step_that_made(self, peak: _Peak, later: list[_Peak], reported: int) -> int:
        """Most samplers report a step after its first prediction, so the rest of it is judged with the next step."""
        if peak.sigma is None:
            return reported
        schedule, sigma = self._schedule, float(peak.sigma.flatten()[0])
        # A sampler may predict at an earlier step's sigma after it has reported that step.
        own = next((step for step in range(reported, -1, -1) if schedule.is_at(step, sigma)), None)
        if own is not None and peak.name == INPUT:  # A step's input is what the step before made.
            return own - 1
        if own is not None and own < reported:
            return own
        if not 0 < reported < schedule.steps:
            return reported
        # `heun` ends a step by predicting at the next one's sigma, and `heunpp2` at the one after that too.
        others = (other.sigma for other in later if other.sigma is not None and other.sigma is not peak.sigma)
        before_first_prediction = any(schedule.is_at(reported, float(other.flatten()[0])) for other in others)
        low, high = sorted(schedule.sigmas[reported - 1 : reported + 1])
        return reported - 1 if before_first_prediction or (own is None and low < sigma < high) else reported


def likely_cause(fault: Fault, schedule: Schedule, in_float16: bool, mode: str) -> str:
    if fault.name in (INPUT, RESULT):
        return _cause_outside_the_model(fault, schedule.sigmas)
    if fault.name == DENOISED:
        return "a cache, guidance or another patch outside the blocks, whose own output was sound. Remove it."
    if in_float16:
        return "float16 overflow, as H3's residuals pass 65,504. Load the model in bfloat16 or float32."
    suspects = "a LoRA, a block patch, the conditioning or a damaged checkpoint"
    if mode == "pytorch":
        return f"{suspects}. Take them away one at a time."
    return f"the {mode} kernel. Choose mode pytorch; if it happens again, suspect {suspects}."


def _cause_outside_the_model(fault: Fault, sigmas: Sequence[float]) -> str:
    step = fault.step
    if 0 in sigmas[:-1][step : step + 2]:  # Samplers such as `uni_pc` already fail in the step that leads to it.
        return "the sampler divided by a sigma of 0. The sigmas reach 0 before their end: keep only their first 0."
    for sigma, following in itertools.pairwise(sigmas[: step + 2]):  # `uni_pc` fails only in the step after it.
        if sigma == following:
            return f"the sampler divided by a step of no length. The sigmas repeat {sigma:g}: remove the repeat."
    if fault.name == RESULT and sigmas[-1] == 1:
        return "the sigmas end at 1, and ComfyUI divides the result by 1 minus the last sigma. End them below 1."
    if fault.name == INPUT and step == 0:
        return "the starting latent or the noise, or else the sampler's first step. Check those."
    return "the sampler's own arithmetic on these sigmas, or guidance. Try the sampler euler and the scheduler simple."
