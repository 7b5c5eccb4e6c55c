"""Read what a run has left on the device, once for each model call and each step. Stop it if that is noise or NaN."""

import itertools
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from . import tuning
from .override import CallRecord, SparseAnswer
from .reference import root_mean, worst

INPUT, DENOISED, RESULT = "model's input", "denoised latent", "sampler's result"


def conclude(record: CallRecord, dense_mode: str, inner: int) -> None:
    """Turn what the call left on the device into plain values in `record.found`. A row of q has `inner` values."""
    for block, (streams, groups) in record.dense_checks.items():
        errors = root_mean(streams, torch.cat(groups).tolist())
        first = not record.run.dense_errors and not record.found.dense_errors
        _require_no_dense_noise(dense_mode, block, worst(errors), first)
        record.found.dense_errors[str(block)] = errors
    _conclude_sparse(record, inner)


def _conclude_sparse(record: CallRecord, inner: int) -> None:
    sparse, found = record.sparse, record.found
    if sparse is None:
        return
    for index, name, block in sparse.blocks:
        found.roughness[name], errors = block.outcome(sparse.roughness_of(name))
        if not block.choice:
            continue
        if math.isinf(worst(errors)):
            raise RuntimeError(
                f"On this clip the sparse kernel gives noise: in step {sparse.step + 1}, block {index}, its answer is "
                "not finite or is far from what it should be. Update comfy-kitchen, or choose mode fastest."
            )
        share = block.order.left_out(block.choice.kept) * (block.heads_seen - block.dense_heads) / sparse.heads
        found.left_out += share * block.order.length * inner
        found.answers.append(
            SparseAnswer(
                step=sparse.step, block=index, form=block.choice.form, dense_heads=block.dense_heads, errors=errors
            )
        )
    found.why_dense = sparse.why_dense
    if frames := sparse.frames_to_be_sparse():
        found.frames_to_be_sparse.append(frames)
    times = [(end.seconds_since(start), is_sparse, queries) for start, end, is_sparse, queries in record.times]
    found.sparse_seconds = sum(seconds for seconds, is_sparse, _ in times if is_sparse)
    found.sparse_queries = sum(queries for _, is_sparse, queries in times if is_sparse)
    if paces := [seconds / queries for seconds, is_sparse, queries in times if queries and not is_sparse]:
        found.dense_paces.append(statistics.median(paces))  # The median leaves out any warming up.


def _require_no_dense_noise(mode: str, block: int, error: float, first: bool) -> None:
    if math.isinf(error):
        raise RuntimeError(
            f"On this clip the {mode} kernel gives noise: its answer in block {block} is not finite (NaN or inf), "
            "though its input is. Likely cause: a float16 overflow in the kernel. Choose mode pytorch."
        )
    # A broken kernel shows in the first block. Later ones are harder, and a working but coarse one may be far off.
    if first and error > tuning.NOISE_ERROR:
        raise RuntimeError(
            f"On this clip the {mode} kernel gives noise: its answer in the first block is {error:.0%} from the "
            "reference. The clip may be too long for it. Sample a shorter or smaller clip, or choose mode pytorch."
        )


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
