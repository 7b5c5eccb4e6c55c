"""What the chunked code is given for one block, and rows that are computed only when they are asked for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._common.memory.sizes import UNKNOWN, Sizes
from .._common.model.limits import Span
from ..ladder.findings import Findings
from ..ladder.parts import PartKind, PartSource
from ..planning.cuts import Cuts, Grade, cut
from ..planning.hindrances import Hindrance as H
from ..settings import ULTRA
from ..state import ChunkState
from .heads import FinishedHeads, OffloadedHeads, PinnedPages


class LazyRows(NamedTuple):
    like: Tensor  # has their count, width, type and device
    at: Callable[[Span], Tensor]
    whole: bool = False  # whether they can only be asked for all at once


@dataclass(frozen=True)
class BlockSetup:
    sizes: Sizes  # with the rows of this block's input
    grade: Grade
    findings: Findings
    state: ChunkState  # counts the attention calls
    pages: PinnedPages
    index: int | None  # None for the model's ends

    def parts(self, place: PartKind) -> PartSource:
        return PartSource(self.findings, place, self.index, self.cuts().mlp_rows, self.grade.cuts_theirs)

    def cuts(self, x: Tensor | None = None, attn: Any = None, met: H = H.NONE, overridden: bool = False) -> Cuts:
        """A replacement may run a block on other rows, or with another override, and its own blocks have own widths."""
        rows = self.sizes.rows if x is None else len(x)
        sizes = replace(self.sizes, rows=rows, override=(self.sizes.override or UNKNOWN) * overridden)
        if attn is not None:
            sizes = replace(sizes, heads=attn.heads, head_dim=attn.head_dim)
        return cut(sizes, self.grade, met | self.findings.hindrances & (H.QUANTISED | H.WRAPPED))

    def finished_heads(self, x: Tensor, attn: Any) -> FinishedHeads:
        if self.grade.mode != ULTRA:
            return FinishedHeads()
        return OffloadedHeads(self.pages.for_values(x, len(x) * attn.heads * attn.head_dim))


def assembled(chunks: Sequence[Span], results: Iterable[Tensor]) -> Tensor:
    """One tensor from the results of `chunks`, of which only one exists at a time."""
    pending = iter(results)
    first = next(pending)
    if len(chunks) == 1:
        return first
    whole = first.new_empty(chunks[-1][1], *first.shape[1:])
    whole[: len(first)] = first
    del first
    for start, stop in chunks[1:]:
        whole[start:stop] = next(pending)
    return whole
