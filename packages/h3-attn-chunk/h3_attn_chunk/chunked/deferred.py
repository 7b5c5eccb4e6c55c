"""An embedding that takes no memory: its rows are computed in chunks, where the host assigns them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._common.model.limits import Span, spans
from ..host.modules import RowWise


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
