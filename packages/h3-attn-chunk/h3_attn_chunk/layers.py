"""The pack's layers in the block loop. They send each block, part by part, to the best rung that is right for it."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ._common.host.attention import replaced_attention
from ._common.host.model import uncompiled
from ._common.host.patches import modules_held
from ._common.model.attention import owner
from ._common.run.layer import BlockArgs, Call, Layer
from .chunked import block_check
from .chunked.block import ChunkedBlock, chunked_adapters, chunked_attention, chunked_mlp
from .chunked.setup import BlockSetup
from .host import modules
from .ladder import obstacles
from .planning.hindrances import Hindrance as H
from .run import ChunkedRun


class _LendingLayer(Layer):
    """Takes back, after each block and after any error, the forwards that it has lent."""

    def __init__(self, run: ChunkedRun) -> None:
        self._run = run
        self._key = f"h3_attn_chunk.{type(self).__name__}"  # in a call's options, as several GPUs may call at once

    def before_call(self, call: Call) -> None:
        call["options"][self._key] = ExitStack()

    def watches_blocks(self, call: Call) -> bool:
        return self._run.grade.chunks_blocks

    def reads_rows(self, call: Call, index: int) -> bool:
        return False

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        call["options"][self._key].close()

    def end_call(self, call: Call) -> None:
        call["options"].pop(self._key).close()

    def _lend(self, call: Call, found: list[Any], index: int, args: BlockArgs) -> None:
        """Chunk the attention and the MLP of these blocks, whoever calls them until the block has run."""
        setup, lent = self._run.setup(index, len(args["img"])), call["options"][self._key]
        for block in found if args["rope_freqs"] is not None else ():
            changes = self._host_changes(setup, block, args)
            chunked = chunked_adapters if _attends_whole(setup, block, changes) else chunked_attention
            lent.enter_context(chunked(setup, block.attn))
            if changes.mlp:
                setup.findings.hindrances |= H.WHOLE_BLOCK
            else:
                lent.enter_context(chunked_mlp(setup, block.mlp))

    def _host_changes(self, setup: BlockSetup, block: Any, args: BlockArgs) -> block_check.HostDifferences:
        known, kind = self._run.host_changes, (block_check.kind_of(block, args["img"]), setup.grade.cuts_theirs)
        if kind not in known:
            known[kind] = block_check.find_changes(setup, block, args)
        return known[kind]


class ReplacementLayer(_LendingLayer):
    """Outside another pack's replacement. Chunks the blocks that it runs by itself, such as a control network's."""

    def __init__(self, run: ChunkedRun, model: Any) -> None:
        super().__init__(run)
        self._model = model
        self._held: dict[int, tuple[Any, list[Any]]] = {}  # each slot's replacement, and the blocks that it refers to

    def watches_blocks(self, call: Call) -> bool:
        return bool(call["foreign"]) and super().watches_blocks(call)

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        if (replacement := call["foreign"].get(index)) is None:
            return
        if index not in self._held or self._held[index][0] is not replacement:
            held = modules_held([replacement], self._model)
            self._held[index] = replacement, [block for module in held for block in modules.blocks_in(module)]
        own = modules.blocks_in(call["net"].blocks[index])
        self._lend(call, list(dict.fromkeys([*own, *self._held[index][1]])), index, args)


class InnermostLayer(_LendingLayer):
    """Computes each block in the host's place, or else chunks its parts while the host runs it."""

    def before_call(self, call: Call) -> None:
        super().before_call(call)
        self._run.computed = True

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        block = uncompiled(call["net"].blocks[index])
        if (output := self._computed(self._run.setup(index, len(args["img"])), block, args)) is not None:
            return {"img": output}
        found = modules.blocks_in(block)
        self._run.findings.hindrances |= H.NONE if found else H.WHOLE_BLOCK
        self._lend(call, found, index, args)
        return None

    def _computed(self, setup: BlockSetup, block: Any, args: BlockArgs) -> Tensor | None:
        """The block's output, or None if only the host or another pack can run this block."""
        findings, index = setup.findings, setup.index
        if args["rope_freqs"] is None:
            findings.note(H.WHOLE_BLOCK, "whole block", index, "it is given no rotation table")
            return None
        obstacle = obstacles.of_block(block, args)
        changes = block_check.HostDifferences(f"it {obstacle}") if obstacle else self._host_changes(setup, block, args)
        if why := changes.block or changes.mlp:
            findings.note(H.THEIR_BLOCK, "whole block", index, why)
            return None
        setup.state["streamed_blocks"] += 1
        chunked = ChunkedBlock(setup, block, args)
        if (given := args.get("attention")) is not None:
            # It is no obstacle to mend: the host's sparse node does this, for checkpoints that may depend on it.
            findings.hindrances |= H.WHOLE_ATTENTION
            findings.note(H.NONE, "attention", index, f"it is given {owner(given)}")
            return chunked.run_with(given)
        return chunked.run_with(block.attn) if _attends_whole(setup, block, changes) else chunked.run()


def _attends_whole(setup: BlockSetup, block: Any, changes: block_check.HostDifferences) -> bool:
    """Whether the attention module's own forward has to run."""
    findings = setup.findings
    if why := findings.note_attention(block, setup.index) or changes.attention:
        findings.note(H.WHOLE_ATTENTION, "attention", setup.index, why)
        return True
    # Our attention could not be checked against the host's without giving that function a sample.
    if (function := replaced_attention()) is None or setup.grade.cuts_theirs:
        return False
    findings.hindrances |= H.THEIR_KERNEL
    findings.note_spared("attention", setup.index, f"its kernel {owner(function)} is another pack's")
    return True
