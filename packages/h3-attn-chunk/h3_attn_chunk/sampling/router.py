"""Sends each block of a run, part by part, to the best rung that is right for it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.host import Options
from .._common.memory.offload import PinnedOffload
from .._common.memory.sizes import Sizes
from .._common.model.attention import owner
from .._common.node.report import Reporter
from .._common.run.layer import BlockArgs
from ..chunked import block_check, lending
from ..chunked.block import ChunkedBlock
from ..chunked.heads import OffloadedHeads
from ..chunked.queries import foreign_kernel
from ..chunked.setup import BlockSetup
from ..ladder import obstacles
from ..ladder.kernel_check import KernelCheck
from ..planning.costs import Cost
from ..planning.cuts import cut
from ..settings import ULTRA
from ..state import State, count_call
from .notes import Notes


@dataclass
class BlockRouter:
    sizes: Sizes
    state: State
    notes: Notes
    reporter: Reporter
    kernels: KernelCheck
    _changes: dict[Hashable, block_check.Changes] = field(default_factory=dict)
    _offloads: dict[torch.device, PinnedOffload] = field(default_factory=dict)

    def close(self) -> None:
        while self._offloads:
            self._offloads.popitem()[1].close()

    def run(self, block: Any, index: int, args: BlockArgs) -> Tensor | None:
        """The block's output, or None if only the host or another pack can run this block. Then see `lend_to`."""
        if args["rope_freqs"] is None:
            self.notes.add(Cost.WHOLE_BLOCK, "whole block", index, "it is given no rotation table")
            return None
        obstacle = obstacles.of_block(block, args)
        changes = block_check.Changes(f"it {obstacle}") if obstacle else self._changes_to(block, index, args)
        if why := changes.block or changes.mlp:
            self.notes.add(Cost.OWN_BLOCK, "whole block", index, why)
            return None
        self.state["streamed_blocks"] += 1
        chunked = ChunkedBlock(self._setup(index, args), block, args)
        if (given := args.get("attention")) is not None:
            # It is no obstacle to mend: the host's sparse node does this, for checkpoints that may depend on it.
            self.notes.findings.costs |= Cost.OWN_ATTENTION
            self.notes.add(Cost.NONE, "attention", index, f"it is given {owner(given)}")
            return chunked.run_with(given)
        x, options = args["img"], args["transformer_options"]
        if self._attention_obstacle(block, index, changes) or self._kernel_obstacle(index, block.attn, x, options):
            return chunked.run_with(block.attn)
        return chunked.run()

    @contextmanager
    def lend_to(self, found: Sequence[Any], index: int, args: BlockArgs) -> Iterator[None]:
        """Chunk the attention and the MLP of these blocks, whoever calls them while the context lasts."""
        setup = replace(self._setup(index, args), count_attention=self._count_lent_block)
        with ExitStack() as lent:
            for block in found if args["rope_freqs"] is not None else ():
                changes = self._changes_to(block, index, args)
                if self._attention_obstacle(block, index, changes):
                    lent.enter_context(lending.chunked_adapters(setup, block.attn))
                else:
                    lent.enter_context(lending.chunked_attention(setup, block.attn))
                if changes.mlp:
                    self.notes.findings.costs |= Cost.WHOLE_BLOCK
                else:
                    lent.enter_context(lending.chunked_mlp(setup, block.mlp))
            yield

    def _count_lent_block(self, rows: int, kernel_calls: int) -> None:
        self.notes.findings.costs |= Cost.OWN_BLOCK
        self.state["streamed_blocks"] += 1
        count_call(self.state, rows, kernel_calls)

    def _setup(self, index: int, args: BlockArgs) -> BlockSetup:
        tokens, offloads = self.state["chunk_tokens"], self.state["mode"] == ULTRA
        rows = cut(replace(self.sizes, rows=len(args["img"])), tokens, offloads).rows
        return BlockSetup(
            self.sizes,
            tokens,
            self.notes.source(Cost.WHOLE_ATTENTION, "attention", index, chunk_rows=rows),
            self.notes.source(Cost.WHOLE_MLP, "MLP", index, chunk_rows=rows),
            partial(count_call, self.state),
            partial(self._kernel_obstacle, index),
            self._offloaded_heads if offloads else None,
        )

    def _changes_to(self, block: Any, index: int, args: BlockArgs) -> block_check.Changes:
        kind = block_check.kind_of(block, args["img"])
        if kind not in self._changes:
            self._changes[kind] = block_check.find_changes(self._setup(index, args), block, args)
        return self._changes[kind]

    def _offloaded_heads(self, x: Tensor, inner: int) -> OffloadedHeads:
        """Pinning is slow, so the same pages serve the whole run."""
        if x.device in self._offloads and not self._offloads[x.device].holds(x.dtype, len(x) * inner):
            self._offloads.pop(x.device).close()
        if x.device not in self._offloads:
            self._offloads[x.device] = offload = PinnedOffload(x.device, x.dtype, len(x) * inner)
            if not offload.pinned:
                self.reporter.warn("ComfyUI could not pin host memory, so the copies will not overlap: slower.")
        return OffloadedHeads(self._offloads[x.device])

    def _attention_obstacle(self, block: Any, index: int, changes: block_check.Changes) -> str | None:
        if why := self.notes.note_attention(block, index) or changes.attention:
            self.notes.add(Cost.OWN_ATTENTION, "attention", index, why)
        return why

    def _kernel_obstacle(self, index: int, attn: Any, x: Tensor, options: Options) -> str | None:
        kernel = foreign_kernel(options)
        if why := None if kernel is None else self.kernels.fault(attn, x, options, kernel):
            self.notes.add(Cost.OWN_ATTENTION, "attention", index, why)
        return why
