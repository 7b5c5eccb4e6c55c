"""The host's attention module, a group of heads at a time.

The output projection waits for all heads and then runs by rows. Summing it group by group would round differently,
and with int8 weights would quantise each group's output on a scale of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT
from .._common.model.attention_chunks import attend_in_chunks
from .._common.model.limits import Attend, Span, even_spans, spans
from ..host import blocks, kernels
from ..ladder.parts import ATTENTION
from ..planning.cuts import Cuts
from ..planning.hindrances import Hindrance as H
from ..planning.hindrances import in_force
from ..state import count_call
from .heads import FinishedHeads
from .setup import BlockSetup, LazyRows


def attend(
    setup: BlockSetup, attn: Any, inputs: LazyRows, rope: Tensor, options: host.Options, finished: FinishedHeads
) -> None:
    """Put the output of every head in `finished`."""
    x, source = inputs.like, setup.parts(ATTENTION)
    if not (chosen := kernels.chosen_override(options)):  # our own override would only cut the queries once more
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
        rotate_ = blocks.rotation(attn, rope)

        def kernel(q: Tensor, k: Tensor, v: Tensor, _heads: int) -> Tensor:
            return host.attention.attend(attn, q, k, v, options)

        def group(first: int, last: int) -> Tensor:
            thirds = (0, attn.heads, 2 * attn.heads)
            onto = qkv.onto([((third + first) * attn.head_dim, (third + last) * attn.head_dim) for third in thirds])
            shape = last - first, attn.head_dim
            return attend_group(
                x, shape, cuts, lambda span: onto(kept.pop() if kept else inputs.at(span)), rotate_, kernel
            )

        for first, last in pairwise(accumulate(cuts.groups, initial=0)):
            finished.put(group(first, last))
    count_call(setup.state, len(x), sum(cuts.kernel_calls(len(x), size) for size in cuts.groups))


def attend_group(
    x: Tensor,
    shape: tuple[int, int],
    cuts: Cuts,
    project: Callable[[Span], Sequence[Tensor]],
    rotate_: Callable[[Tensor, Tensor, Span], None],
    kernel: Attend,
) -> Tensor:
    """The attention output `[rows, heads × head_dim]` of one group, whose `shape` is (heads, head_dim).

    `project` gives the group's q, k and v for a span of rows.
    """
    chunks = cuts.qkv_chunks(len(x))
    if len(chunks) == 1:
        q, k, v = (part.view(1, len(x), *shape) for part in project(chunks[0]))
    else:
        # These are three buffers, so that k and v can be freed alone, and so that the stride is only this group's.
        q, k, v = (x.new_empty(1, len(x), *shape) for _ in range(3))
        for start, stop in chunks:
            _fill([buffer[0, start:stop].flatten(1) for buffer in (q, k, v)], project((start, stop)))
    for start, stop in spans(len(x), cuts.rotated_rows):
        rotate_(q[:, start:stop], k[:, start:stop], (start, stop))

    def answer(first: int, last: int) -> Tensor:
        queries, keys, values = (part[:, :, first:last].transpose(1, 2) for part in (q, k, v))
        return attend_in_chunks(kernel, queries, keys, values, cuts.heads, cuts.queries)[0]

    if len(chunks) == 1 or shape[0] <= cuts.heads:
        return answer(0, shape[0])
    for first, last in even_spans(shape[0], cuts.heads):
        # These queries are dead once answered, so the answer takes their place.
        q[0, :, first:last].flatten(1).copy_(answer(first, last))
    return q[0].flatten(1)


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
