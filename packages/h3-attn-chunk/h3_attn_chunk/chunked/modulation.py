"""A block's shift, scale and gate, applied to a chunk of rows with the same operations as in the host's block."""

from collections.abc import Iterator, Sequence
from functools import cache

from torch import Tensor

from .._common.model.limits import Span
from .._common.run.layer import Segment


class Modulation:
    """Of one half of a block. Its methods take a chunk of rows, and where that starts in the sequence."""

    def __init__(self, segments: Sequence[Segment], shift: Tensor, scale: Tensor, gate: Tensor) -> None:
        self._segments = segments
        self._vectors = cache(lambda dtype: (shift.to(dtype), 1.0 + scale.to(dtype), gate.to(dtype)))

    def modulate_(self, normed: Tensor, start: int) -> Tensor:
        shift, factor, _ = self._vectors(normed.dtype)
        for part, row in self._parts(start, len(normed)):
            normed[part].mul_(factor[row]).add_(shift[row])
        return normed

    def add_gated_(self, x: Tensor, update: Tensor, start: int) -> None:
        _, _, gate = self._vectors(x.dtype)
        for part, row in self._parts(start, len(x)):
            x[part].addcmul_(update[part], gate[row])

    def _parts(self, start: int, count: int) -> Iterator[tuple[slice, int | Tensor]]:
        for segment in self._segments:
            low, high = max(segment[0], start), min(segment[1], start + count)
            if low < high:
                yield slice(low - start, high - start), narrow(segment, (low, high))[2]


def narrow(segment: Segment, span: Span) -> Segment:
    """The part of `segment` that is `span`."""
    first, _, row = segment
    return *span, row[span[0] - first : span[1] - first] if isinstance(row, Tensor) else row
