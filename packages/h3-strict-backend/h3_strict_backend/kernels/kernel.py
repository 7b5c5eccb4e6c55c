"""One backend, called within its limits and with proof that its own kernel answered."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import tuning
from .._common.model.bounds import CallSize, kernel_workspace
from .._common.model.limits import TILE, addressable, attend_in_chunks, padded
from ..watch import KernelWatch
from .backends import Backend


@dataclass(frozen=True, eq=False)
class Kernel:
    backend: Backend
    function: Callable[..., Tensor]

    @property
    def mode(self) -> str:
        return self.backend.mode

    def __call__(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        """As the host's function. Containers stay closed, so that int8 can free its inputs once they are quantised."""
        limit, attend = self.backend.limit, partial(self._padded, args, kwargs)
        if not self.backend.queries_per_score and limit.admits(peeked(q), peeked(k), peeked(v), heads):
            return self._proven(args, kwargs, q, k, v, heads)
        q, k, v = map(taken, (q, k, v))
        if not is_plain(q, k, args, kwargs):
            q, k, v = map(limit.within_reach, (q, k, v))
            if limit.admits(q, k, v, heads):
                return attend(q, k, v, heads)
        elif (chunk := self.largest_chunk(CallSize.of(q, k))).heads:
            return attend_in_chunks(attend, q, k, v, chunk.heads, chunk.queries, limit)
        raise RuntimeError(
            f"A sequence of {k.shape[-2]:,} rows is past the attention kernel's 32-bit limit, and this call cannot be "
            "split by heads. Sample a shorter or smaller clip."
        )

    def workspace(self, size: CallSize) -> int:
        """The bytes that one call takes beyond q, k, v and its output, if those are views of a fused qkv."""
        chunk = self.largest_chunk(size)
        extra = chunk.query_bytes * (chunk != size)  # Each chunk has an output of its own.
        if not addressable(size.keys, 3 * size.heads * size.head_dim):
            extra += chunk.query_bytes + 2 * chunk.key_bytes
        if chunk.queries < self.backend.least_queries:
            chunk = chunk._replace(queries=self.backend.least_queries)
            extra += 2 * chunk.query_bytes
        return kernel_workspace(self.backend.registered_as, chunk) + extra

    def largest_chunk(self, size: CallSize) -> CallSize:
        """The most that the kernel gets in one call. It has no heads if even one is past the limit.

        A score matrix is kept no larger than the keys. Left alone, `split` and `sub_quad` take whatever memory is free,
        and Sage 3 takes 31 GB on the longest usual clip.
        """
        limit, per_score = self.backend.limit, self.backend.queries_per_score
        heads, queries, keys, head_dim = size[:4]
        scores_a_head = -(-queries // per_score) * keys if per_score else 0
        room = min(heads * keys * head_dim, limit.elements)
        if heads * scores_a_head > min(max(room, tuning.WHOLE_SCORES), limit.elements):
            queries = min(queries, max(tuning.LEAST_QUERIES, room // padded(keys) * per_score // TILE * TILE))
            heads = max(1, room // scores_a_head)
        return size._replace(heads=min(heads, limit.most_heads(queries, keys, head_dim)), queries=queries)

    def _padded(self, args: Any, kwargs: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        """Queries of zero make up the number that the host wants for this kernel, and their answers are dropped."""
        queries = q.shape[-2]
        if queries >= self.backend.least_queries:
            return self._proven(args, kwargs, q, k, v, heads)
        q = torch.nn.functional.pad(q, (0, 0, 0, self.backend.least_queries - queries))
        return self._proven(args, kwargs, q, k, v, heads)[..., :queries, :]

    def _proven(self, args: Any, kwargs: dict[str, Any], q: Any, k: Any, v: Any, heads: int) -> Tensor:
        # Without this flag the host's function would look in the slot again.
        attend = partial(self.function, q, k, v, heads, *args, **kwargs | {"_inside_attn_wrapper": True})
        return KernelWatch(self.mode, self.backend.sign).prove(attend) if self.backend.sign else attend()


def peeked(given: Any) -> Tensor:
    """From ComfyUI 0.32, q, k and v come in containers. This leaves the tensor in its own."""
    return given if isinstance(given, Tensor) else given.peek()


def taken(given: Any) -> Tensor:
    return given if isinstance(given, Tensor) else given.take()


def is_plain(q: Tensor, k: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call is as H3's blocks make it: `[1, heads, rows, head_dim]`, with no mask and the usual scale."""
    unusual = any(kwargs.get(name) is not None for name in ("mask", "scale")) or kwargs.get("skip_output_reshape")
    return q.ndim == 4 and q.shape[1] == k.shape[1] and not args and not unusual
