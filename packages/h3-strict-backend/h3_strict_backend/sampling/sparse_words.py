"""The receipt's lines for mode `sparse`."""

import math
from collections import Counter
from collections.abc import Iterator

from .._common.node.advice import Advice
from ..kernels.override import TITLE
from ..sparse.ledger import Ledger
from ..sparse.override import SparseOverride

# Up to this error, a stream's attention differs from exact by no more than the rounding of a 16-bit type.
_ROUNDING = 0.01


def what_happened(ledger: Ledger, on_cpu: bool) -> str:
    saved = ledger.seconds_saved()
    if on_cpu:  # There the kernel is kitchen's reference, whose time says nothing of a GPU's.
        time = ", which saves no time on a CPU"
    elif saved is None:
        time = ", with no dense step to measure the time saved against"
    else:
        time = f", which {'saved' if saved > 0 else 'cost'} {abs(saved):.1f} s against this run's dense steps"
    sound = max(sound for _, sound in ledger.block_errors().values())
    exact = "exact" if sound <= _ROUNDING else f"exact, but for the kernel's rounding ({sound:.0%} at worst)"
    return f"Left out {ledger.left_out / ledger.queries:.0%} of the attention{time}. The sound's attention was {exact}."


def why_dense(override: SparseOverride, ledger: Ledger) -> str:
    if ledger.rows < override.from_rows:
        return f"the clip is short: {ledger.rows:,} rows, where sparse_from_rows is {override.from_rows:,}"
    if ledger.heads or not override.max_sparse_error:
        return f"max_sparse_error {override.max_sparse_error:g} allows nothing on this clip"
    return "the start of a clip is always dense, and this run went no further"


def what_to_do(override: SparseOverride, ledger: Ledger, on_cpu: bool) -> str:
    if not on_cpu and (ledger.seconds_saved() or 0) < 0:
        return f"On this GPU and clip, dense attention is faster: {Advice(TITLE, 'runs', {'mode': 'fastest'}).give()}."
    half = math.floor(round(50 * override.max_sparse_error, 6)) / 100
    closer = Advice(TITLE, "leaves out less", {"max_sparse_error": half})
    return f"The clip differs from the dense one. If you see ripples or flicker, {closer.give()}."


def details(override: SparseOverride, ledger: Ledger, dense_mode: str, on_cpu: bool) -> Iterator[str]:
    blocks, head = ledger.block_errors(), max(ledger.heads, key=lambda head: head.picture_error)
    (step, block), (error, _) = max(blocks.items(), key=lambda entry: entry[1])
    steps = sorted({step + 1 for step, _ in blocks})
    queries = sum(timing.queries for timing in ledger.sparse_timings)
    yield (
        f"Sparse from step {steps[0]}: {1 - ledger.left_out / queries:.0%} of those steps' attention was computed. "
        f"Dense attention ran on {dense_mode}"
    )
    above = ", above max_sparse_error through the kernels' rounding" * (error > override.max_sparse_error + _ROUNDING)
    yield f"Worst block: {block}, in step {step + 1}, with an error of {error:.2g} in the picture{above}"
    yield f"Worst head: {head.head} of block {head.block}, in step {head.step + 1}, with {head.picture_error**0.5:.2g}"
    counts = Counter(head.threshold for head in ledger.heads)
    dense = counts.pop(None, 0)
    shares = (f"{threshold:g}: {count / len(ledger.heads):.0%}" for threshold, count in sorted(counts.items()))
    yield ", ".join([f"Heads by threshold. Dense: {dense / len(ledger.heads):.0%}", *shares])
    if not on_cpu:
        yield f"Sparse attention took {sum(timing.seconds for timing in ledger.sparse_timings):.1f} s, with its checks"
