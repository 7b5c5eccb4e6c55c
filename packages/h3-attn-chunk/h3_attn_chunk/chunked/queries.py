"""Attention in query chunks, as an `optimized_attention_override`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.model.limits import ANY_KERNEL, attend_in_chunks
from ..host.modules import OwnOverride
from ..state import ChunkState, count_call


class QueryChunks(OwnOverride):
    """Every chunk sees all keys and values, so this is full attention. It bounds a kernel's score matrix."""

    def __init__(self, chunk_tokens: int | None, state: ChunkState) -> None:
        """With no `chunk_tokens`, it only counts the calls."""
        self._chunk_tokens, self._state = chunk_tokens, state

    @torch.compiler.disable
    def __call__(
        self, func: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        rows, most = q.shape[-2], self._chunk_tokens
        # H3 makes only one form of call: `[1, heads, rows, head_dim]`, unmasked. Any other passes through.
        known = kwargs.get("skip_reshape") and not args and kwargs.get("mask") is None and q.shape[1] == k.shape[1]
        if not known or most is None or rows <= most:
            count_call(self._state, rows, 1)
            return func(q, k, v, heads, *args, **kwargs)
        most_heads = max(1, ANY_KERNEL.most_heads(most, *v.shape[2:]))
        count_call(self._state, rows, -(-rows // most) * -(-heads // most_heads))
        unmerged = kwargs.pop("skip_output_reshape", False)
        output = attend_in_chunks(partial(func, **kwargs), q, k, v, most_heads, most)
        return output.unflatten(2, (heads, -1)).transpose(1, 2) if unmerged else output
