"""The same attention from several calls of a kernel. Heads and queries are independent of each other."""

from torch import Tensor

from .limits import ANY_KERNEL, Attend, Limit, even_spans, spans


def attend_in_chunks(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, most_heads: int, most_queries: int, limit: Limit = ANY_KERNEL
) -> Tensor:
    """From `[batch, heads, rows, head_dim]` to `[batch, rows, heads × head_dim]`, as `attend(q, k, v, heads)` does.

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
