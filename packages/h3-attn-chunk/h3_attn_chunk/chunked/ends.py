"""The embedding and the final layer in chunks of rows. They lie outside the block slots."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._common.host.patches import is_class_method, replaced_on_class
from .._common.model.limits import Span, spans
from .._common.run.layer import Segment
from ..host.modules import RowWise, with_parts
from ..ladder import obstacles
from ..ladder.parts import EMBEDDING, FINAL_LAYER, PartSource
from ..planning.hindrances import Hindrance as H
from .block import narrow
from .setup import BlockSetup

_HEADS = ("video_out", "audio_out")


def with_chunked_ends(setup: BlockSetup, net: Any, forward: Any, casts: ExitStack) -> Callable[..., Any]:
    """The host's own `forward`, on a copy of `net` whose ends are chunked."""
    chunk = setup.cuts().edge_rows
    if not is_class_method(net, "_forward", forward) or replaced_on_class(net, "_forward"):
        setup.findings.note(
            H.WHOLE_ENDS, "embedding and final layer", None, "another pack has replaced the model's forward"
        )
        return forward
    # A model for still images has no audio projection.
    parts = {
        name: with_parts(linear, forward=partial(_embed, name, linear, chunk, setup.parts(EMBEDDING), casts))
        for name, linear in net.named_children()
        if name in ("video_patch_proj", "audio_patch_proj")
    }
    layer, final = net.final_layer, setup.parts(FINAL_LAYER)
    if obstacle := obstacles.of_final_layer(layer):
        final.note_whole(f"it {obstacle}")
    else:
        parts["final_layer"] = with_parts(layer, forward=partial(_finish, layer, chunk, final))
    return type(net)._forward.__get__(with_parts(net, **parts))


def _embed(name: str, linear: Any, chunk: int, source: PartSource, casts: ExitStack, rows: Tensor) -> Tensor:
    part = casts.enter_context(source.hold(name, linear, rows))
    return part.call(rows) if part.whole else deferred(part.call, rows, chunk)


def _finish(
    layer: Any,
    chunk: int,
    source: PartSource,
    x: Tensor,
    t_emb: Tensor,
    video_seg: Segment,
    audio_seg: Segment | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call the host's own final layer on a few rows of each stream at a time."""
    streams = [video_seg] if audio_seg is None else [video_seg, audio_seg]  # the model for images has no audio
    no_audio = [None] * (audio_seg is None)
    with ExitStack() as casts:
        in_fp32 = x.new_empty((), dtype=torch.float32).expand_as(x)
        # The host casts the norm once for each stream, and calls it for one after the other.
        norms = [casts.enter_context(source.hold("norm", layer.norm, x)) for _ in streams]
        names = _HEADS[: len(streams)]
        heads = {name: casts.enter_context(source.hold(name, getattr(layer, name), in_fp32)) for name in names}
        vectors, turns = layer.adaln_proj(t_emb), cycle(norms)
        ready = with_parts(
            layer,
            adaln_proj=lambda asked: vectors if asked is t_emb else layer.adaln_proj(asked),
            norm=lambda rows: next(turns).call(rows),
            **{name: head.call for name, head in heads.items()},
        )
        if any(part.whole for part in (*norms, *heads.values())):
            return ready(x, t_emb, *streams, *no_audio, *args, **kwargs)
        outputs: list[list[Tensor]] = [[] for _ in streams]
        for chunks in zip_longest(*(_chunks(stream, chunk) for stream in streams)):
            # The layer always takes both streams, so one that is finished gets a row whose result is dropped.
            given = (own or narrow(s, (s[0], min(s[0] + 1, s[1]))) for own, s in zip(chunks, streams, strict=True))
            results = ready(x, t_emb, *given, *no_audio, *args, **kwargs)
            for output, own, rows in zip(outputs, chunks, results, strict=True):
                output.append(rows if own else rows[:0])
    return [torch.cat(output) for output in outputs]


def _chunks(segment: Segment, chunk: int) -> list[Segment]:
    first, last, _ = segment
    return [narrow(segment, (first + start, first + stop)) for start, stop in spans(last - first, chunk)]


def deferred(project: RowWise, rows: Tensor, chunk: int) -> "Deferred":
    """`project(rows)`, to be computed `chunk` rows at a time."""
    return Deferred.of(_Embedding(project, rows, chunk, rows.dtype), (0, len(rows)))


class _Embedding:
    """`project(rows)`, not yet computed."""

    def __init__(self, project: RowWise, rows: Tensor, chunk: int, dtype: torch.dtype) -> None:
        self.project, self.rows, self.chunk, self.dtype = project, rows, chunk, dtype
        self.whole: Tensor | None = None

    def write(self, target: Tensor, span: Span) -> None:
        # The chunks are those of all rows, because a reference of a few rows alone would be rounded differently.
        for start, stop in spans(len(self.rows), self.chunk):
            low, high = max(start, span[0]), min(stop, span[1])
            if low < high:
                part = self.project(self.rows[start:stop])[low - start : high - start]
                target[low - span[0] : high - span[0]] = part.to(self.dtype)

    def computed(self) -> Tensor:
        if self.whole is None:
            self.whole = self.project(self.rows).to(self.dtype)
        return self.whole


class Deferred(Tensor):
    """Rows of an embedding that are computed where they are assigned to, and take no memory until then.

    The host converts its embedding, copies slices of it into the hidden state, and keeps it, dead, through all the
    blocks. Those three steps are deferred. Any other use gets the real tensor, so a changed host is still right.
    """

    _source: _Embedding
    _span: Span

    @classmethod
    def of(cls, source: _Embedding, span: Span) -> "Deferred":
        made = source.rows.new_empty(0).as_subclass(cls)
        made._source, made._span = source, span
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = (kwargs or {}).keys() <= {"memory_format"}  # which means nothing for rows
        match func, args:
            case Tensor.to, (Deferred() as rows, torch.dtype() as dtype) if plain and rows._converts():
                source = rows._source
                return cls.of(_Embedding(source.project, source.rows, source.chunk, dtype), rows._span)
            case Tensor.__getitem__, (Deferred() as rows, slice(step=None) as index):
                kept = range(*rows._span)[index]
                return cls.of(rows._source, (kept.start, max(kept.start, kept.stop)))
            case Tensor.__setitem__, (Tensor() as target, slice() as index, Deferred() as rows) if rows._fills(
                target, index
            ):
                return rows._source.write(target[index], rows._span)
        args, kwargs = tree_map_only(cls, lambda rows: rows._source.computed()[slice(*rows._span)], (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _converts(self) -> bool:
        return self._source.whole is None and self._source.dtype == self._source.rows.dtype

    def _fills(self, target: Tensor, index: slice) -> bool:
        pending = self._source.whole is None and type(target) is Tensor
        return pending and target.ndim == 2 and len(target[index]) == self._span[1] - self._span[0]
