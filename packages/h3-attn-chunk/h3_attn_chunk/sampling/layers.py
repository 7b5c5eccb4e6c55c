"""The pack's layers in the block loop."""

from contextlib import ExitStack
from typing import Any

from .._common.host.model import uncompiled
from .._common.host.patches import modules_held
from .._common.run.layer import BlockArgs, Call, Layer
from ..host import blocks
from ..planning.costs import Cost
from .router import BlockRouter


class _LendingLayer(Layer):
    """Takes back, after each block and after any error, the forwards that it has lent."""

    def __init__(self, router: BlockRouter) -> None:
        self._router = router
        self._key = f"h3_attn_chunk.{type(self).__name__}"  # in a call's options, as several GPUs may call at once

    def before_call(self, call: Call) -> None:
        call["options"][self._key] = ExitStack()

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        call["options"][self._key].close()

    def end_call(self, call: Call) -> None:
        call["options"].pop(self._key).close()

    def _lend(self, call: Call, found: list[Any], index: int, args: BlockArgs) -> None:
        call["options"][self._key].enter_context(self._router.lend_to(found, index, args))


class ReplacementLayer(_LendingLayer):
    """Outside another pack's replacement. Chunks the blocks that it runs by itself, such as a control network's."""

    def __init__(self, router: BlockRouter, model: Any) -> None:
        super().__init__(router)
        self._model = model
        self._held: dict[int, tuple[Any, list[Any]]] = {}  # each slot's replacement, and the blocks that it refers to

    def watches_blocks(self, call: Call) -> bool:
        return bool(call["foreign"])

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        if (replacement := call["foreign"].get(index)) is None:
            return
        if index not in self._held or self._held[index][0] is not replacement:
            held = modules_held([replacement], self._model)
            self._held[index] = replacement, [block for module in held for block in blocks.blocks_in(module)]
        own = blocks.blocks_in(call["net"].blocks[index])
        self._lend(call, list(dict.fromkeys([*own, *self._held[index][1]])), index, args)


class InnermostLayer(_LendingLayer):
    """Computes each block in the host's place, or else chunks its parts while the host runs it."""

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        block = uncompiled(call["net"].blocks[index])
        if (output := self._router.run(block, index, args)) is not None:
            return {"img": output}
        found = blocks.blocks_in(block)
        self._router.notes.findings.costs |= Cost.NONE if found else Cost.WHOLE_BLOCK
        self._lend(call, found, index, args)
        return None
