"""What the chunked code is given for one block, and rows that are computed only when they are asked for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._common.host import Options
from .._common.memory.limits import Span, spans
from .._common.memory.sizes import UNKNOWN, Sizes
from ..ladder.parts import PartSource
from ..planning.cuts import Cuts, cut
from .heads import FinishedHeads


class LazyRows(NamedTuple):
    like: Tensor  # has their count, width, type and device
    at: Callable[[Span], Tensor]
    whole: bool = False  # whether they can only be asked for all at once


@dataclass(frozen=True)
class BlockSetup:
    sizes: Sizes
    chunk_tokens: int
    attention_parts: PartSource
    mlp_parts: PartSource
    count_attention: Callable[[int, int], None]  # is told an attention's rows, and how many kernel calls it took
    attention_obstacle: Callable[[Any, Tensor, Options], str | None]  # why an attention must run whole in this call
    offloaded_heads: Callable[[Tensor, int], FinishedHeads] | None = None  # from the hidden state and the inner width

    def cuts(self, x: Tensor, attn: Any = None, overridden: bool = False) -> Cuts:
        """A replacement may run a block on other rows, or with another override, and its own blocks have own widths."""
        sizes = replace(self.sizes, rows=len(x), override=(self.sizes.override or UNKNOWN) * overridden)
        if attn is not None:
            sizes = replace(sizes, heads=attn.heads, head_dim=attn.head_dim)
        return cut(sizes, self.chunk_tokens, self.offloaded_heads is not None)

    def chunks(self, x: Tensor, whole: bool = False) -> list[Span]:
        return spans(len(x), max(1, len(x)) if whole else self.cuts(x).rows)

    def finished_heads(self, x: Tensor, attn: Any) -> FinishedHeads:
        return self.offloaded_heads(x, attn.heads * attn.head_dim) if self.offloaded_heads else FinishedHeads()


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
