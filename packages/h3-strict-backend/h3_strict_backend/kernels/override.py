"""The callable in the host's attention slot. It outlives runs, so it keeps nothing: it reports to the call's tally."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import tuning
from .._common.host import Options
from .._common.memory.limits import addressable
from .._common.model.attention import OVERRIDE_SLOT, override_owner
from .._common.node.advice import Advice
from ..evidence.reference import Reference, root_mean, stream_spans, worst
from ..evidence.tally import Layout, Tally
from ..evidence.watch import KernelWatch, SdpaWatch
from .backends import Backend
from .score_chunks import ScoreChunks
from .workspace import CallSize

TITLE = "H3 Strict Attention"


@dataclass(frozen=True, eq=False)
class StrictOverride:
    """One named backend. `torch.compile` must not trace it, because compiled code would run none of its checks."""

    backend: Backend
    function: Callable[..., Tensor]

    @property
    def mode(self) -> str:
        return self.backend.mode

    @torch.compiler.disable
    def __call__(self, default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        """`default`, the host's own choice, is never called."""
        tally, plain = Tally.of_call(kwargs), is_plain(q, k, args, kwargs)
        layout = Layout.of(q, v, past_limit=not self.backend.limit.admits(q, k, v, heads))
        attend = partial(self._within_limit, args, kwargs)
        chunks = self._chunks(heads, q.shape[-2], k.shape[-2], q.shape[-1]) if plain else None
        whole = partial(chunks.attend, attend, q, k, v) if chunks else partial(attend, q, k, v, heads)
        return self._verified(whole, layout, tally, self._reference(tally, q, k, v) if plain else None)

    @torch.compiler.disable
    def container_function(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        """What hosts from 0.32 call. The containers stay closed, so that int8 can free them once it has quantised."""
        if self.backend.queries_per_score or not self.backend.limit.admits(q.peek(), k.peek(), v.peek(), heads):
            return self(None, q.take(), k.take(), v.take(), heads, *args, **kwargs)
        tally, plain = Tally.of_call(kwargs), is_plain(q.peek(), k.peek(), args, kwargs)
        reference = self._reference(tally, q.peek(), k.peek(), v.peek()) if plain else None
        layout = Layout.of(q.peek(), v.peek())
        return self._verified(partial(self._kernel, args, kwargs, q, k, v, heads), layout, tally, reference)

    def workspace(self, size: CallSize) -> int:
        """The bytes that one call takes beyond q, k, v and its output, if those are views of a fused qkv."""
        backend, part = self.backend, size
        if chunks := self._chunks(*size[:4]):
            part = size._replace(heads=chunks.heads, queries=chunks.queries)
        elif (most := backend.limit.most_heads(size.queries, size.keys, size.head_dim)) < size.heads:
            part = size._replace(heads=max(1, most))
        copied = (part.heads < size.heads and not chunks) or not addressable(size.keys, 3 * size.heads * size.head_dim)
        extra = (part.query_bytes + 2 * part.key_bytes) * copied
        if part != size:  # Each part has an output of its own. Groups of heads keep theirs until they are joined.
            extra += part.query_bytes if chunks else size.query_bytes
        if part.queries < backend.least_queries:
            part = part._replace(queries=backend.least_queries)
            extra += 2 * part.query_bytes
        return math.ceil(backend.workspace(part) + extra)

    def _chunks(self, heads: int, queries: int, keys: int, head_dim: int) -> ScoreChunks | None:
        return ScoreChunks.of(self.backend.limit, self.backend.queries_per_score, heads, queries, keys, head_dim)

    def _verified(
        self, attend: Callable[[], Tensor], layout: Layout, tally: Tally, reference: Reference | None
    ) -> Tensor:
        kernels = tally.findings.kernels
        with tally.timer(layout):
            if layout in kernels:
                result = attend()
            elif self.backend.sign:
                result, kernels[layout] = attend(), self.backend.kernel_name()
            else:
                with SdpaWatch() as watch:
                    result = attend()
                kernels[layout] = watch.kernel
        if reference:
            squared = reference.squared_errors(result)
            self._require_no_noise(tally, worst(root_mean(squared)))
            tally.note_errors(squared)
        # The call counts only now, because a caller may catch the backend's error and fall back to another.
        tally.count(layout)
        return result

    def _within_limit(self, args: Any, kwargs: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        attend = partial(self._padded, args, kwargs)
        if self.backend.limit.admits(q, k, v, heads):
            return attend(q, k, v, heads)
        return self.backend.limit.attend_within(attend, q, k, v, heads)

    def _padded(self, args: Any, kwargs: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        """Queries of zero make up the number that the host wants for this kernel, and their answers are dropped."""
        queries = q.shape[-2]
        if queries >= self.backend.least_queries:
            return self._kernel(args, kwargs, q, k, v, heads)
        q = torch.nn.functional.pad(q, (0, 0, 0, self.backend.least_queries - queries))
        return self._kernel(args, kwargs, q, k, v, heads)[..., :queries, :]

    def _kernel(self, args: Any, kwargs: dict[str, Any], q: Any, k: Any, v: Any, heads: int) -> Tensor:
        # Without this flag the host's function would look in the slot again.
        attend = partial(self.function, q, k, v, heads, *args, **kwargs | {"_inside_attn_wrapper": True})
        return KernelWatch(self.mode, self.backend.sign).prove(attend) if self.backend.sign else attend()

    def _reference(self, tally: Tally, q: Tensor, k: Tensor, v: Tensor) -> Reference | None:
        """It is made before the kernel runs. PyTorch attention, which ComfyUI runs unasked, needs none."""
        if not tally.error_is_due or self.backend.sign is None:
            return None
        reference = Reference(q, k, v, stream_spans(tally.rows, q.shape[-2], k.shape[-2]))
        return reference if reference.finite else None  # Inputs that are not finite are no fault of the kernel's.

    def _require_no_noise(self, tally: Tally, error: float) -> None:
        if math.isinf(error):
            raise RuntimeError(
                f"On this clip the {self.mode} kernel gives noise: its answer in block {tally.block} is not finite "
                "(NaN or inf), though its input is. Likely cause: a float16 overflow in the kernel. "
                "Choose mode pytorch."
            )
        # A broken kernel shows in the first call. Later blocks are harder, and a sound but coarse one may be far off.
        if error > tuning.NOISE_ERROR and not tally.squared_errors and not tally.findings.errors:
            raise RuntimeError(
                f"On this clip the {self.mode} kernel gives noise: its answer in the first block is {error:.0%} from "
                "the reference. The clip may be too long for it. Sample a shorter or smaller clip, or choose mode "
                "pytorch."
            )


def one_must_go(title: str = TITLE) -> str:
    """The other patch may be what the checkpoint needs, so only this node's removal is advised."""
    return (
        "Only one of the two can set the attention. If your checkpoint was trained for the other, or that prevents an "
        f"overflow, {Advice(title, 'runs', action='remove').give()}. Otherwise either can go."
    )


def require_slot(override: Any, options: Options, block: int | None = None) -> None:
    if options.get(OVERRIDE_SLOT) is not override:
        other = override_owner(options)
        raise RuntimeError(
            f"The {override.mode} attention override of {TITLE} was "
            f"{f'replaced by {other}' if other else 'removed by another node'}"
            f"{'' if block is None else f' in block {block}'}. {one_must_go()}"
        )


def is_plain(q: Tensor, k: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call is as H3's blocks make it: `[1, heads, rows, head_dim]`, with no mask and the usual scale."""
    unusual = any(kwargs.get(name) is not None for name in ("mask", "scale")) or kwargs.get("skip_output_reshape")
    return q.ndim == 4 and q.shape[1] == k.shape[1] and not args and not unusual
