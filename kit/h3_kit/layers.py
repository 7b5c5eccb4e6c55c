"""Layers of the block loop for tests, each made from one function."""

from collections.abc import Callable

from torch import Tensor

from h3_common.run.layer import BlockArgs, Call, Layer


class BeforeBlocks(Layer):
    """Calls `act(index, args)` before each block. What that returns, if anything, stands in for the block."""

    def __init__(self, act: Callable[[int, BlockArgs], BlockArgs | None]) -> None:
        self._act = act

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        return self._act(index, args)


class BeforeCalls(Layer):
    """Calls `act(call)` before each model call. What that returns, if anything, stands in for the model."""

    def __init__(self, act: Callable[[Call], list[Tensor] | None]) -> None:
        self._act = act

    def before_call(self, call: Call) -> list[Tensor] | None:
        return self._act(call)

    def watches_blocks(self, call: Call) -> bool:
        return False
