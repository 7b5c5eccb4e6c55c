"""The host's attention module, a group of heads at a time.

The output projection waits for all heads and then runs by rows. Summing it group by group would round differently,
and with int8 weights would quantise each group's output on a scale of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT
from .._common.model.limits import Attend, Span, attend_in_chunks, spans
from ..host import modules
from ..ladder.parts import ATTENTION, Projection
from ..planning.cuts import Cuts, Group
from ..planning.hindrances import Hindrance as H
from ..planning.hindrances import in_force
from ..state import count_call
from .setup import BlockSetup, FinishedHeads


class LazyRows(NamedTuple):
    like: Tensor  # has their count, width, type and device
    at: Callable[[Span], Tensor]
    whole: bool = False  # whether they can only be asked for all at once


def assembled(chunks: Sequence[Span], results: Iterable[Tensor]) -> Tensor:
    """One tensor from the results of `chunks`, of which only one exists at a time."""
    pending = iter(results)
    first = next(pending)
    if len(chunks) == 1:
        return first
    whole = first.new_empty(chunks[-1][1], *first.shape[1:])
    whole[: len(first)] = first
    del first
    for start, stop in chunks[1:]:
        whole[start:stop] = next(pending)
    return whole


def attend(
    setup: BlockSetup, attn: Any, inputs: LazyRows, rope: Tensor, options: host.Options, finished: FinishedHeads
) -> None:
    """Put the output of every head in `finished`."""
    x, source = inputs.like, setup.parts(ATTENTION)
    if not (chosen := modules.chosen_override(options)):  # our own override would only cut the queries once more
        options = {key: value for key, value in options.items() if key != OVERRIDE_SLOT}
    overridden = bool(chosen or host.attention.replaced_attention()) or host.attention.prefers_attention(attn)
    cuts_for = partial(setup.cuts, x, attn, overridden=overridden)
    met = H.WHOLE_KERNEL if source.kernel_needs_all_heads(attn, x, options) else H.NONE
    met |= H.WHOLE_PROJECTIONS if inputs.whole else H.NONE
    if setup.grade.groups:  # Few groups may need more than the one that the plan has counted on.
        met |= in_force(setup.sizes, setup.findings.hindrances, setup.grade.cuts_theirs) & H.UNSLICED_QKV
    in_groups = len(cuts_for(met).groups) > 1
    source = replace(source, chunk_rows=cuts_for(met | H.UNSLICED_QKV).qkv_rows)
    holding = partial(source.hold_qkv, head_dim=attn.head_dim) if in_groups else partial(source.hold, "qkv_proj")
    with holding(attn.qkv_proj, x) as qkv:
        met |= H.WHOLE_PROJECTIONS if qkv.whole else H.NONE
        cuts = cuts_for(met if qkv.slices else met | setup.findings.hindrances & H.UNSLICED_QKV)
        # The list has the kept input once for each group, so the last group's projection lets go of it.
        kept = [inputs.at((0, len(x)))] * len(cuts.groups) if cuts.keeps_input(len(x)) else []
        rotate_ = modules.rotation(attn, rope)

        def kernel(q: Tensor, k: Tensor, v: Tensor, _heads: int) -> Tensor:
            return host.attention.attend(attn, q, k, v, options)

        def project(onto: Projection, span: Span) -> Sequence[Tensor]:
            return onto(kept.pop() if kept else inputs.at(span))

        edges = pairwise(accumulate(map(sum, cuts.groups), initial=0))
        for calls, (first, last) in zip(cuts.groups, edges, strict=True):
            thirds = (0, attn.heads, 2 * attn.heads)
            outputs = [((third + first) * attn.head_dim, (third + last) * attn.head_dim) for third in thirds]
            pending = projected(x, calls, attn.head_dim, cuts, partial(project, qkv.onto(outputs)))
            while pending:
                finished.put(answer(pending.pop(0), cuts, rotate_, kernel))
    count_call(setup.state, len(x), cuts.kernel_calls(len(x)))


def projected(
    x: Tensor, calls: Group, head_dim: int, cuts: Cuts, project: Callable[[Span], Sequence[Tensor]]
) -> list[Sequence[Tensor]]:
    """The q, k and v `[rows, heads, head_dim]` of each call of a group. `project` gives the group's for some rows."""

    def by_call(span: Span) -> Iterator[Sequence[Tensor]]:
        """Each tensor is `[thirds, rows, heads, head_dim]`, with one of q, k and v, or with all three."""
        parts = (part.unflatten(1, (-1, sum(calls), head_dim)).transpose(0, 1) for part in project(span))
        return zip(*(part.split(calls, dim=2) for part in parts), strict=True)

    def fill(start: int, stop: int) -> None:
        for buffer, parts in zip(buffers, by_call((start, stop)), strict=True):
            for target, part in zip(buffer[:, start:stop].chunk(len(parts)), parts, strict=True):
                target.copy_(part)

    chunks = cuts.qkv_chunks(len(x))
    if len(chunks) == 1:
        return [[third for part in parts for third in part] for parts in by_call(chunks[0])]
    # Each call has a buffer of its own, which is freed as soon as it is answered.
    buffers = [x.new_empty(3, len(x), heads, head_dim) for heads in calls]
    for chunk in chunks:
        fill(*chunk)
    return [list(buffer) for buffer in buffers]


def answer(
    qkv: Sequence[Tensor], cuts: Cuts, rotate_: Callable[[Tensor, Tensor, Span], None], kernel: Attend
) -> Tensor:
    """The attention output `[rows, heads × head_dim]` of one call."""
    q, k, v = (part[None] for part in qkv)
    for start, stop in spans(q.shape[1], cuts.rotated_rows):
        rotate_(q[:, start:stop], k[:, start:stop], (start, stop))
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return attend_in_chunks(kernel, q, k, v, q.shape[1], cuts.queries)[0]
