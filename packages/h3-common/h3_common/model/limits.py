"""Keep work within what GPU kernels can address. Past 32-bit offsets, most give noise and no error."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

OFFSET_LIMIT = 2**31  # kernels index with int32
TILE = 128  # kernels pad rows to this, and quantise in blocks of it
LEAST_TAIL = 64  # for fewer rows, matrix products switch to kernels that round differently
SAGE3_SCORES = 56 * 70_000**2  # heads × queries × keys: Sage 3 overflows at 56 heads of 73,774 rows

Span = tuple[int, int]
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # (q, k, v, heads)
View = tuple[torch.Size, tuple[int, ...]]  # shape and strides


def spans(count: int, most: int) -> list[Span]:
    """`count` rows in the fewest chunks of up to `most`. A very short last chunk takes rows from the one before."""
    edges = [*range(0, count, most), count]
    if len(edges) > 2 and count - edges[-2] < LEAST_TAIL <= most // 2:
        edges[-2] -= LEAST_TAIL
    return list(pairwise(edges))


def even_spans(count: int, most: int) -> list[Span]:
    """The fewest spans of up to `most`, of about one size."""
    parts = -(-count // most)
    return [(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def padded(rows: int, tile: int = TILE) -> int:
    return -(-rows // tile) * tile


def addressable(rows: int, stride: int) -> bool:
    """Whether a kernel can walk `rows` rows that lie `stride` elements apart. A view keeps its parent's stride."""
    return padded(rows) * stride < OFFSET_LIMIT


def stock_addressable(rows: int, inner: int, ffn: int) -> bool:
    """The same for the host's own block, whose widest tensors are the fused qkv and fc1's output."""
    return rows * max(3 * inner, 2 * ffn) < OFFSET_LIMIT


@dataclass(frozen=True)
class Limit:
    """What one call of an attention kernel can take.

    q, k and v are `[1, heads, rows, head_dim]`, or `[1, rows, heads × head_dim]`.
    """

    elements: int = OFFSET_LIMIT - 1
    row_tile: int = 1  # the kernel's own buffers are padded to whole tiles
    head_tile: int = 1
    scores: int | None = None  # the most heads × queries × keys, for a kernel that indexes its scores

    def most_heads(self, queries: int, keys: int, head_dim: int) -> int:
        """How many heads of this length the kernel can take in one call: 0 if not even one."""
        queries, keys = (padded(max(rows, 1), self.row_tile) for rows in (queries, keys))
        by_offsets = self.elements // (max(queries, keys) * padded(head_dim, self.head_tile))
        return by_offsets if self.scores is None else min(by_offsets, self.scores // (queries * keys))

    def admits(self, q: Tensor, k: Tensor, v: Tensor, heads: int) -> bool:
        return self._admits(heads, (q.shape, q.stride()), (k.shape, k.stride()), (v.shape, v.stride()))

    def within_reach(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or a contiguous copy if its strides lead past the limit."""
        return tensor if self._reaches(tensor.shape, tensor.stride()) else tensor.contiguous()

    @functools.lru_cache(maxsize=16)  # noqa: B019  (limits are constants, and every block asks the same)
    def _admits(self, heads: int, q: View, k: View, v: View) -> bool:
        return self._most_heads(q[0], k[0], heads) >= heads and all(self._reaches(*view) for view in (q, k, v))

    def _most_heads(self, q: torch.Size, k: torch.Size, heads: int) -> int:
        return self.most_heads(q[-2], k[-2], q[-1] if len(q) == 4 else q[-1] // heads)

    def _reaches(self, shape: torch.Size, strides: tuple[int, ...]) -> bool:
        # A view of the fused qkv spans three times its own size, and a slice of its heads no less.
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        # Kernels compute the offsets of a whole tile of rows before they mask those past the end.
        return max(last, padded(shape[-2]) * strides[-2]) <= self.elements


ANY_KERNEL = Limit(row_tile=TILE, scores=SAGE3_SCORES)
within_reach = ANY_KERNEL.within_reach


def attend_in_chunks(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, most_heads: int, most_queries: int, limit: Limit = ANY_KERNEL
) -> Tensor:
    """From `[batch, heads, rows, head_dim]` to `[batch, rows, heads × head_dim]`, as `attend(q, k, v, heads)` does.

    Heads and queries are independent of each other, so this is the same attention from several calls.
    Each call gets all the keys of its heads. An input is copied only if its strides lead past `limit`.
    """
    batch, heads, queries, head_dim = q.shape
    if heads <= most_heads and queries <= most_queries:
        return attend(limit.within_reach(q), limit.within_reach(k), limit.within_reach(v), heads)
    result = q.new_empty(batch, queries, heads * head_dim)
    for first, last in even_spans(heads, most_heads):
        keys, values = limit.within_reach(k[:, first:last]), limit.within_reach(v[:, first:last])
        for start, stop in spans(queries, most_queries):
            chunk = limit.within_reach(q[:, first:last, start:stop])
            result[:, start:stop, first * head_dim : last * head_dim] = attend(chunk, keys, values, last - first)
        del keys, values, chunk  # Otherwise two groups' copies would be held at once.
    return result
