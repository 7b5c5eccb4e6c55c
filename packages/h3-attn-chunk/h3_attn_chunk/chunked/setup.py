"""What the parts of one block share: its sizes and cuts, and the place where finished heads wait."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._common.memory.sizes import UNKNOWN, Sizes
from .._common.model.limits import Span
from .._common.node.report import Reporter
from .._common.run.storage import PinnedOffload
from ..ladder.findings import Findings
from ..ladder.parts import PartKind, PartSource
from ..planning.cuts import Cuts, Grade, cut
from ..planning.hindrances import Hindrance as H
from ..settings import ULTRA
from ..state import ChunkState


class PinnedPages:
    """Pinning is slow, so the same pages serve a whole run."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._offloads: dict[torch.device, PinnedOffload] = {}

    def for_values(self, like: Tensor, count: int) -> PinnedOffload:
        if like.device in self._offloads and not self._offloads[like.device].holds(like.dtype, count):
            self._offloads.pop(like.device).close()
        if like.device not in self._offloads:
            self._offloads[like.device] = offload = PinnedOffload(like.device, like.dtype, count)
            if not offload.pinned:
                self._reporter.warn("ComfyUI could not pin host memory, so the copies will not overlap: slower.")
        return self._offloads[like.device]

    def close(self) -> None:
        while self._offloads:
            self._offloads.popitem()[1].close()


class FinishedHeads:
    """They wait here for the output projection. Groups `[rows, width]` go in, and come out joined, span by span."""

    def __init__(self) -> None:
        self._groups: list[Tensor] = []

    def put(self, group: Tensor) -> None:
        self._groups.append(group)

    def joined(self, spans: Sequence[Span]) -> Iterator[Tensor]:
        for start, stop in spans:
            parts = [group[start:stop] for group in self._groups]
            yield parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def clear(self) -> None:
        self._groups.clear()


class OffloadedHeads(FinishedHeads):
    """A group leaves while the next one is computed, and a span returns while the one before it is used.

    Tensors are kept here until their copy has been waited for. If the allocator kept them instead, the CPU, which runs
    far ahead of the GPU, would allocate anew for each group, and nothing would be saved.
    """

    def __init__(self, offload: PinnedOffload) -> None:
        super().__init__()
        self._offload = offload
        self._in_flight: list[Tensor] = []

    def put(self, group: Tensor) -> None:
        used = sum(kept.numel() for kept in self._groups)
        self._groups.append(self._offload.pages[used : used + group.numel()].view(group.shape))
        self._wait()
        self._in_flight = [group]
        self._offload.copy(self._groups[-1:], self._in_flight)

    def joined(self, spans: Sequence[Span]) -> Iterator[Tensor]:
        self._wait()
        self._fetch(spans[0])
        for following in (*spans[1:], None):
            yield self._exchange(following)

    def clear(self) -> None:
        self._wait()
        super().clear()

    def _exchange(self, following: Span | None) -> Tensor:
        arrived = torch.cat(self._wait(), dim=1)
        if following is not None:
            self._fetch(following)
        return arrived

    def _fetch(self, span: Span) -> None:
        sources = [group[span[0] : span[1]] for group in self._groups]
        self._in_flight = [torch.empty_like(source, device=self._offload.device) for source in sources]
        self._offload.copy(self._in_flight, sources)

    def _wait(self) -> list[Tensor]:
        self._offload.wait()
        arrived, self._in_flight = self._in_flight, []
        return arrived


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
