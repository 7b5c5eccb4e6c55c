"""What a run could not chunk or count. Each entry goes to the log once, and to the state's `stock_parts`."""

from functools import partial
from typing import Any, NamedTuple

from .._common.model.attention import owner
from .._common.node.report import Reporter
from ..ladder import obstacles
from ..ladder.parts import Findings, PartSource
from ..planning.costs import Cost
from ..state import State

_MOST_LISTED = 4  # blocks by their numbers. More are only counted.


class Replaced(NamedTuple):
    """A forward that a node has put on the attention modules."""

    owner: str
    with_block: bool  # whether the same pack has replaced the block's forward too


class Notes:
    def __init__(self, state: State, reporter: Reporter) -> None:
        self._state, self._reporter = state, reporter
        self._blocks: dict[tuple[str, str], set[int]] = {}
        self.findings = Findings()
        self.first_obstacle: str | None = None
        self.replaced_attention: Replaced | None = None

    def add(self, cost: Cost, part: str, index: int | None, why: str) -> None:
        """With no `cost`, it is only named."""
        self.findings.costs |= cost
        if cost and self.first_obstacle is None:
            self.first_obstacle = f"{part}: {why}"
        if (part, why) not in self._blocks:
            self._reporter.warn(f"Running stock, which may need more memory: {part}: {why}.")
        elif index is None or index in self._blocks[part, why]:
            return
        self._blocks.setdefault((part, why), set()).update(() if index is None else [index])
        self._state["stock_parts"] = [f"{name}{_where(at)}: {cause}" for (name, cause), at in self._blocks.items()]

    def note_attention(self, block: Any, index: int) -> str | None:
        """Why the block's attention module is not the host's own, if it is not."""
        if not (obstacle := obstacles.of_kind(block.attn, "Attention")):
            return None
        self.add(Cost.OWN_ATTENTION, "attention", index, f"attn {obstacle}")
        if forward := obstacles.own_forward(block.attn):
            name, block_forward = owner(forward), obstacles.own_forward(block)
            same_pack = block_forward is not None and owner(block_forward).partition(".")[0] == name.partition(".")[0]
            self.replaced_attention = Replaced(name, with_block=same_pack)
        return f"attn {obstacle}"

    def source(self, cost: Cost, part: str, index: int | None = None, *, chunk_rows: int) -> PartSource:
        """One that notes `cost` if something that it holds needs all rows."""
        return PartSource(self.findings, partial(self.add, cost, part, index), chunk_rows)


def _where(blocks: set[int]) -> str:
    if len(blocks) > _MOST_LISTED:
        return f" ({len(blocks)} blocks)"
    return f" (block {', '.join(map(str, sorted(blocks)))})" if blocks else ""
