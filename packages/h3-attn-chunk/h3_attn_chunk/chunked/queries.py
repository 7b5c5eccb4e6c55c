"""Attention in query chunks, as an `optimized_attention_override`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.host import Options
from .._common.host.attention import replaced_attention
from .._common.memory.limits import ANY_KERNEL, even_spans, spans, within_reach
from .._common.model.attention import OVERRIDE_SLOT, owner
from ..state import State, count_call


class QueryChunks:
    """Every chunk sees all keys and values, so this is full attention. It bounds a kernel's score matrix."""

    def __init__(self, chunk_tokens: int, state: State) -> None:
        self._chunk_tokens, self._state = chunk_tokens, state

    @torch.compiler.disable
    def __call__(
        self, func: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        shaped = kwargs.get("skip_reshape", False)
        rows = q.shape[-2]
        # H3 makes only one form of call: `[1, heads, rows, head_dim]`, unmasked. Any other passes through.
        known = shaped and not args and kwargs.get("mask") is None and q.shape[1] == k.shape[1]
        if not known or rows <= self._chunk_tokens:
            count_call(self._state, rows, 1)
            return func(q, k, v, heads, *args, **kwargs)

        batch, _, keys, head_dim = v.shape
        queries = spans(rows, self._chunk_tokens)
        groups = even_spans(heads, max(1, ANY_KERNEL.most_heads(self._chunk_tokens, keys, head_dim)))
        count_call(self._state, rows, len(queries) * len(groups))
        unmerged = kwargs.get("skip_output_reshape", False)
        out = q.new_empty(batch, rows, heads, head_dim)
        for first, last in groups:
            group_k, group_v = within_reach(k[:, first:last]), within_reach(v[:, first:last])
            for start, stop in queries:
                part = func(q[:, first:last, start:stop], group_k, group_v, last - first, **kwargs)
                out[:, start:stop, first:last] = part.transpose(1, 2) if unmerged else part.unflatten(2, (-1, head_dim))
        return out.transpose(1, 2) if unmerged else out.flatten(2)


def foreign_override(options: Options) -> str | None:
    """Whose override is in the slot, unless it is ours or there is none."""
    override = options.get(OVERRIDE_SLOT)
    return None if isinstance(override, QueryChunks | None) else owner(override)


def foreign_kernel(options: Options) -> Any | None:
    """Another pack's code that the host's attention module would call: an override, or one in the host's place."""
    return options[OVERRIDE_SLOT] if foreign_override(options) else replaced_attention()
