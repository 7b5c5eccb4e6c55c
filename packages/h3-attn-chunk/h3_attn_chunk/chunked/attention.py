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
from .._common.memory.limits import Span, even_spans, spans
from .._common.model.attention import OVERRIDE_SLOT
from ..host import blocks
from ..planning.cuts import HeadCuts
from .heads import FinishedHeads
from .queries import foreign_kernel, foreign_override
from .setup import BlockSetup, LazyRows

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # `[1, heads, rows, head_dim]` each, to `[1, rows, inner]`


def attend(
    setup: BlockSetup, attn: Any, inputs: LazyRows, rope: Tensor, options: host.Options, finished: FinishedHeads
) -> None:
    """Put the output of every head in `finished`. Each group reads `inputs` again: keeping them costs a width."""
    x = inputs.like
    if not foreign_override(options):  # our own override would only cut the queries once more
        options = {key: value for key, value in options.items() if key != OVERRIDE_SLOT}
    kernel = partial(host.attention.attend, attn, options=options)
    rotate_ = blocks.rotation(attn, rope)
    both = setup.cuts(x, attn, overridden=bool(foreign_kernel(options)) or host.attention.prefers_attention(attn))
    with setup.attention_parts.hold_qkv(attn.qkv_proj, x, attn.head_dim, both.unsliced.rows) as qkv:
        cuts = both.sliced if qkv.slices else both.unsliced
        if qkv.whole or inputs.whole:
            cuts = replace(both.unsliced, rows=len(x))

        def group(first: int, last: int) -> Tensor:
            thirds = (0, attn.heads, 2 * attn.heads)
            onto = qkv.onto([((third + first) * attn.head_dim, (third + last) * attn.head_dim) for third in thirds])
            shape = last - first, attn.head_dim
            return attend_group(x, shape, cuts, lambda span: onto(inputs.at(span)), rotate_, kernel)

        for first, last in pairwise(accumulate(cuts.groups, initial=0)):
            finished.put(group(first, last))
    calls = sum(len(even_spans(size, cuts.heads)) for size in cuts.groups) * len(spans(len(x), cuts.queries))
    setup.count_attention(len(x), calls)


def attend_group(
    x: Tensor,
    shape: tuple[int, int],
    cuts: HeadCuts,
    project: Callable[[Span], Sequence[Tensor]],
    rotate_: Callable[[Tensor, Tensor, Span], None],
    kernel: Attend,
) -> Tensor:
    """The attention output `[rows, heads × head_dim]` of one group, whose `shape` is (heads, head_dim).

    `project` gives the group's q, k and v for a span of rows.
    """
    # These are three buffers, so that k and v can be freed alone, and so that the stride is only this group's.
    q, k, v = (x.new_empty(1, len(x), *shape) for _ in range(3))
    for span in cuts.chunks(len(x)):
        rows = slice(*span)
        _fill([buffer[0, rows].flatten(1) for buffer in (q, k, v)], project(span))
        rotate_(q[:, rows], k[:, rows], span)
    for first, last in even_spans(shape[0], cuts.heads):
        keys, values = k[:, :, first:last].transpose(1, 2), v[:, :, first:last].transpose(1, 2)
        for start, stop in spans(len(x), cuts.queries):
            queries = q[:, start:stop, first:last]
            # These queries are dead once answered, so the answer takes their place.
            queries.copy_(kernel(queries.transpose(1, 2), keys, values).unflatten(2, (-1, shape[1])))
    return q[0].flatten(1)


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
