"""The runs of one comparison."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT
from .._common.model.fidelity import decibels
from .._common.node.report import Reporter
from .host import progress_bar
from .inputs import check_inputs
from .trial import Task, Trial, run_trial
from .verdict import Result


@dataclass(frozen=True)
class Comparison:
    stock: Trial
    patched: Trial
    fewer: Trial | None  # the stock model at the patched run's cost
    same_cost: int  # the number of plain steps that cost what the patched run did

    def result(self, trial: Trial) -> Result:
        streams, reference, reading = trial.streams, self.stock.streams, trial.reading
        closeness = [decibels(reference[i], stream) if reference else -math.inf for i, stream in enumerate(streams)]
        finite = [bool(stream.isfinite().all()) for stream in streams]
        memory = reading.planned_bytes, reading.peak_bytes
        return Result(trial.steps, reading.seconds, closeness, finite, trial.evaluations, *memory)


def resample(sigmas: Tensor, steps: int, shift: float) -> Tensor:
    """The same schedule in `steps` steps. Interpolated before the shift, where the usual schedule is a line."""
    base = sigmas.double() / (shift + sigmas.double() * (1 - shift))
    base = torch.nn.functional.interpolate(base[None, None], steps + 1, mode="linear", align_corners=True)[0, 0]
    return (shift * base / (1 + (shift - 1) * base)).to(sigmas.dtype)


def compare(stock: Any, patched: Any, task: Task, sigmas: Tensor, fewer_steps: bool, reporter: Reporter) -> Comparison:
    check_inputs(reporter.title, stock, patched, task, sigmas, fewer_steps)
    steps = len(sigmas) - 1
    progress = progress_bar(1 + steps * (3 if fewer_steps else 2))

    def trial(model: Any, schedule: Tensor, may_not_fit: bool = False) -> Trial:
        return run_trial(model, task, schedule, reporter, lambda: progress.update(1), may_not_fit)

    # Dynamic VRAM loads weights during the first step, which must not count against stock.
    warm_up = trial(stock, sigmas[:2], may_not_fit=True)
    plain = trial(stock, sigmas, may_not_fit=True) if warm_up.latent else warm_up
    judged = trial(patched, sigmas)
    same_cost = max(1, round(steps * _share_of_cost(plain, judged, _attention(stock) != _attention(patched))))
    shift, _ = host.model.sigma_shifts(stock.model.diffusion_model, stock.model_options["transformer_options"])
    fewer = trial(stock, resample(sigmas, same_cost, shift)) if fewer_steps and same_cost < steps else None
    progress.update_absolute(progress.total)
    return Comparison(plain, judged, fewer, same_cost)


def _share_of_cost(stock: Trial, patched: Trial, other_attention: bool) -> float:
    """By the blocks that ran, which is free of a clock's noise. Only the clock shows what cheaper attention saves."""
    if stock.latent is None:
        return 1.0
    if other_attention and not all(map(torch.equal, stock.streams, patched.streams)):
        return min(1.0, patched.reading.seconds / stock.reading.seconds)
    return patched.blocks / stock.blocks if stock.blocks and patched.blocks else 1.0


def _attention(model: Any) -> tuple[Any, bool]:
    return model.model_options["transformer_options"].get(OVERRIDE_SLOT), host.patches.has_sparse_node(model)
