"""The callable in the host's attention slot in mode `sparse`. What it cannot make sparse goes to `fastest`."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import tuning
from .._common.memory.limits import even_spans
from ..choosing.fastest import FastestOverride
from ..evidence.tally import TALLY_KEY, Layout, Tally
from ..kernels.override import StrictOverride, is_plain
from ..kernels.workspace import CallSize
from . import sol, survey
from .allocation import DENSE
from .ledger import Head, timed
from .order import TILE, Order
from .steps import SparseCall

_THRESHOLD_OF_OPTION = (None, *tuning.THRESHOLDS)


@dataclass(frozen=True, eq=False)
class SparseOverride:
    dense: FastestOverride
    max_sparse_error: float
    from_rows: int
    mode = sol.SPARSE

    @torch.compiler.disable
    def __call__(self, default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        if call := self._sparse_call(q, k, args, kwargs):
            return self._attend(call, q, k, v, kwargs)
        return self.dense(default, q, k, v, heads, *args, **kwargs)

    @torch.compiler.disable
    def container_function(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        if call := self._sparse_call(q.peek(), k.peek(), args, kwargs):
            return self._attend(call, q.take(), k.take(), v.take(), kwargs)
        return self.dense.container_function(q, k, v, heads, *args, **kwargs)

    def workspace(self, size: CallSize) -> int:
        whole = self.dense.workspace(size)
        if not self._is_for(size.keys):
            return whole
        all_heads = self.dense.heads
        part = size._replace(heads=sol.most_heads(size, all_heads))
        surveying = survey.workspace(part, all_heads) - size.query_bytes  # The output is not there yet.
        attending = max(self.dense.workspace(part) + 4 * part.key_bytes, sol.workspace(part))
        return max(whole, survey.kept_bytes(size, all_heads) + max(surveying, attending))

    def _is_for(self, rows: int) -> bool:
        return rows >= self.from_rows and self.max_sparse_error > 0

    def _sparse_call(self, q: Tensor, k: Tensor, args: Any, kwargs: dict[str, Any]) -> SparseCall | None:
        """The model call, if this attention of it is to be sparse: a block's own, over the whole sequence."""
        call, rows = SparseCall.of(kwargs), k.shape[-2]
        if call is None:
            return None
        call.ledger.rows = max(call.ledger.rows, rows)
        whole = q.shape == k.shape and len(q) == 1 and rows >= math.prod(call.grid) + call.sound_rows
        in_a_block = Tally.of_call(kwargs).block is not None and q.shape[1] <= self.dense.heads
        usual = is_plain(q, k, args, kwargs) and whole and in_a_block
        return call if usual and call.past_dense_start and self._is_for(rows) else None

    def _attend(self, call: SparseCall, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """From `[1, heads, rows, head_dim]` to `[1, rows, heads × head_dim]`."""
        tally, layout, order, heads = Tally.of_call(kwargs), Layout.of(q, v), call.order(q), q.shape[1]
        assert tally.block is not None
        dense = self.dense.chosen([q, k, v], heads, kwargs)
        if not tally.findings.kernels:  # The fingerprint names the dense kernel, whether or not this clip needs it.
            uncounted = kwargs | {"transformer_options": {TALLY_KEY: Tally(tally.findings)}}
            dense(None, q[:, :1, :TILE], k[:, :1].clone(), v[:, :1], 1, **uncounted)
        allocation = call.allocation(tally.block, heads, self.dense.heads, self.max_sparse_error, dense.backend.exact)
        these = range(allocation.taken, allocation.taken + heads)
        most_heads = sol.most_heads(CallSize.of(q, k), self.dense.heads)
        with timed(call.ledger.sparse_timings, layout):
            places = survey.sample(order, self.dense.heads, seed=call.step << 16 | tally.block)
            of_picture, of_sound = (stream[these.start : these.stop] for stream in places)
            found = survey.Survey(q[0], k[0], v[0], order, of_picture, of_sound, most_heads)
            chosen = allocation.choose(found.options)
            result = _run(_groups(chosen, most_heads), dense, order, (q, k, v), kwargs)
            picture, sound = found.squared_errors(result)
        expected, shares = (table[range(heads), chosen] for table in found.options)
        allocation.learn(chosen, picture - expected)
        if set(chosen) != {DENSE}:  # Without strides, the call's layout is told from that of a dense one.
            tally.findings.kernels[layout._replace(strides=())] = sol.kernel_name(q.device)
        call.ledger.left_out += float((1 - shares).sum()) * math.prod(call.grid) * q.shape[-1]
        errors = torch.stack([picture, sound, torch.maximum(picture - expected, sound)], dim=1).tolist()
        for head, option, own in zip(these, chosen, errors, strict=True):
            call.ledger.heads.append(Head(call.step, tally.block, head, _THRESHOLD_OF_OPTION[option], *own))
        if not allocation.free:
            _require_no_noise(call.ledger.heads[-self.dense.heads :])
        return result.flatten(1)[None]


def _run(
    groups: Iterator[tuple[int, list[int]]],
    dense: StrictOverride,
    order: Order,
    inputs: tuple[Tensor, ...],
    kwargs: dict[str, Any],
) -> Tensor:
    """The result, as `[rows, heads, head_dim]`. The kernels get copies, which stay within their 32-bit limits."""
    _, count, rows, head_dim = inputs[0].shape
    result, tally = inputs[0].new_empty(rows, count, head_dim), Tally.of_call(kwargs)

    def run_sparse(heads: Tensor, threshold: float) -> None:
        where = order.rows[:, None], heads
        q, k, v = (tensor[0].transpose(0, 1)[where][None] for tensor in inputs)
        result[where] = sol.attend(q, k, v, threshold, order.exact_tiles)[0]
        tally.count(Layout.of(q, v))

    def run_dense(heads: Tensor) -> None:
        q, k, v = (tensor[:, heads] for tensor in inputs)
        result[:, heads] = dense(None, q, k, v, len(heads), **kwargs)[0].unflatten(1, (len(heads), -1))

    for option, numbers in groups:
        heads, threshold = torch.tensor(numbers, device=result.device), _THRESHOLD_OF_OPTION[option]
        if threshold is None:
            run_dense(heads)
        else:
            run_sparse(heads, threshold)
    return result


def _groups(chosen: list[int], most: int) -> Iterator[tuple[int, list[int]]]:
    """Heads with the same option share a call, up to `most` of them."""
    for option in sorted(set(chosen)):
        heads = [head for head, own in enumerate(chosen) if own == option]
        yield from ((option, heads[first:last]) for first, last in even_spans(len(heads), most))


def _require_no_noise(block: list[Head]) -> None:
    """Judged over a whole block, as a sound int8 kernel can be far off in a single head."""
    if statistics.fmean(head.unexplained_error for head in block) > tuning.NOISE_ERROR**2:
        raise RuntimeError(
            f"On this clip the sparse kernel gives noise: in step {block[0].step + 1}, block {block[0].block}, its "
            "answer is not finite or is far from what it should be. Update comfy-kitchen, or choose mode fastest."
        )
