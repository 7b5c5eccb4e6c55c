"""The record of a run: which parts of the model could not be cut, and why."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._common.model.attention import owner
from .._common.node.report import Reporter
from ..planning.hindrances import Hindrance as H
from . import obstacles
from .sample_checks import KEEPS

_MOST_LISTED = 4  # blocks by their numbers. More are only counted.


class ReplacedAttention(NamedTuple):
    """A forward that a node has put on the attention modules."""

    owner: str
    with_block: bool  # whether the same pack has replaced the block's forward too


@dataclass
class Findings:
    """What a run has learnt about the model's parts."""

    reporter: Reporter
    trusts_override: bool = False  # whether the kernel in the override slot is known to work head by head
    builds_scores: bool = False  # whether the host's kernel holds a matrix of all queries and keys
    hindrances: H = H.NONE
    first_obstacle: str | None = None  # that cost memory
    replaced_attention: ReplacedAttention | None = None
    spared: dict[tuple[str, str], set[int]] = field(default_factory=dict)  # other packs' code that is not cut
    sampled: set[str] = field(default_factory=set)  # other packs' code that got samples, so as to be cut
    wrappers: set[str] = field(default_factory=set)  # modules that we do not know, and that ran on chunks
    faults: dict[Any, str | None] = field(default_factory=dict)  # of each module or kernel that was given a sample
    sliceable: dict[Any, bool] = field(default_factory=dict)  # of each qkv projection with bypass adapters
    tried_at_length: set[bool] = field(default_factory=set)  # in this model call, by whether a short sample failed
    _stock: dict[tuple[str, str], set[int]] = field(default_factory=dict)  # by part and reason, its blocks

    def note(self, hindrance: H, part: str, index: int | None, why: str) -> None:
        """A part that runs stock. With no `hindrance`, it is only named."""
        self.hindrances |= hindrance
        if hindrance and self.first_obstacle is None:
            self.first_obstacle = f"{part}: {why}"
        if (part, why) not in self._stock:
            self.reporter.warn(f"Running stock, which may need more memory: {part}: {why}.")
        self._stock.setdefault((part, why), set()).update(() if index is None else [index])

    def note_spared(self, part: str, index: int | None, why: str) -> None:
        """Another pack's code that runs whole, because the clip fits without cutting it."""
        self.spared.setdefault((part, why), set()).update(() if index is None else [index])

    def note_sampled(self, code: str, fault: str | None) -> None:
        """Code that builds on our sample would now give a wrong clip, whether it is cut or not."""
        self.sampled.add(code)
        if fault == KEEPS:
            raise RuntimeError(
                f"This clip is too large unless another pack's code is given it in parts ({code}). But that code "
                f"{KEEPS}, so it needs the whole clip. Make the clip shorter or smaller, or remove that pack's node."
            )

    def note_attention(self, block: Any, index: int | None) -> str | None:
        """Why the block's attention module is not the host's own, if it is not."""
        if not (obstacle := obstacles.of_kind(block.attn, "Attention")):
            return None
        self.note(H.WHOLE_ATTENTION, "attention", index, f"attn {obstacle}")
        if forward := obstacles.own_forward(block.attn):
            name, block_forward = owner(forward), obstacles.own_forward(block)
            same_pack = block_forward is not None and owner(block_forward).partition(".")[0] == name.partition(".")[0]
            self.replaced_attention = ReplacedAttention(name, with_block=same_pack)
        return f"attn {obstacle}"

    def stock_parts(self) -> list[str]:
        return [f"{part}{_where(at)}: {why}" for (part, why), at in (self._stock | self.spared).items()]


def _where(blocks: set[int]) -> str:
    if len(blocks) > _MOST_LISTED:
        return f" ({len(blocks)} blocks)"
    return f" (block {', '.join(map(str, sorted(blocks)))})" if blocks else ""
