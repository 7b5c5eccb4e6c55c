"""Keep a kernel's score matrix no larger than its keys, by giving it some heads and queries at a time.

Left alone, `split` and `sub_quad` take whatever memory is free, and Sage 3 takes 31 GB on the longest usual clip.
Heads and queries are independent of each other, so the attention stays the same.
"""

from typing import NamedTuple

from torch import Tensor

from .. import tuning
from .._common.memory.limits import TILE, Attend, Limit, even_spans, padded, spans, within_reach


class ScoreChunks(NamedTuple):
    """The most that the kernel gets in one call."""

    heads: int
    queries: int

    @classmethod
    def of(
        cls, limit: Limit, queries_per_score: int, heads: int, queries: int, keys: int, head_dim: int
    ) -> "ScoreChunks | None":
        """None if the call is to stay whole."""
        if not queries_per_score:
            return None
        of_a_head = -(-queries // queries_per_score) * keys
        room = min(heads * keys * head_dim, limit.elements)
        if heads * of_a_head <= min(max(room, tuning.WHOLE_SCORES), limit.elements):
            return None
        most_queries = min(queries, max(tuning.LEAST_QUERIES, room // padded(keys) * queries_per_score // TILE * TILE))
        return cls(max(1, min(room // of_a_head, limit.most_heads(most_queries, keys, head_dim))), most_queries)

    def attend(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From `[1, heads, rows, head_dim]` to `[1, rows, heads × head_dim]`."""
        batch, heads, queries, head_dim = q.shape
        result = q.new_empty(batch, queries, heads * head_dim)
        for first, last in even_spans(heads, self.heads):
            keys, values = within_reach(k[:, first:last]), within_reach(v[:, first:last])
            for start, stop in spans(queries, self.queries):
                chunk = q[:, first:last, start:stop]
                result[:, start:stop, first * head_dim : last * head_dim] = attend(chunk, keys, values, last - first)
        return result
