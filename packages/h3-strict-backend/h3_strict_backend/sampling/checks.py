"""The end of a model call: read its errors and times from the device, and stop a run that is noise."""

import math
import statistics

import torch

from .. import tuning
from ..evidence.reference import root_mean, worst
from ..records import CallRecord, SparseAnswer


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
