"""A layer: what one pack does around a model call, and around each of its blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

from torch import Tensor

from ..host import Options


class Call(TypedDict):
    """One model call. A plain dict, because it passes between packs."""

    net: Any  # the MiniMaxH3Model
    latents: list[Tensor]  # video and audio
    timestep: Tensor  # 1000 × sigma, on the model's device: reading it waits for the device
    options: Options  # this call's own copy: a layer may set keys before the model runs, and keep its state there
    payload: dict[str, Any]  # the host's `minimax_payload`
    foreign: dict[int, Any]  # other packs' replacements, by block index


BlockArgs = dict[str, Any]  # the host's: "img" is the hidden state `[rows, hidden]`. Pass unknown keys on.
Block = Callable[[BlockArgs], BlockArgs]
Around = Callable[[int, BlockArgs, Block], BlockArgs]  # (index, args, inner). Not calling `inner` skips the block.
Proceed = Callable[[Around | None], list[Tensor]]  # runs the model, with this function around each block
# The form in which packs exchange layers. Any such function is a layer too, at the price of a deeper call stack.
LayerFunction = Callable[[Call, Proceed], list[Tensor]]


def snapshot(*objects: Any) -> Callable[[], None]:
    """A function that puts back the objects' attributes, and what was in their own lists, dicts and sets."""
    homes = [vars(each) for each in objects]
    homes += [value for home in homes for value in home.values() if isinstance(value, list | dict | set)]
    contents = [(home, home.copy()) for home in homes]

    def rewind() -> None:
        for home, content in contents:
            home.clear()
            (home.extend if isinstance(home, list) else home.update)(content)

    return rewind


class Layer:
    """Override the methods that you need. None of them is traced by `torch.compile`."""

    def savepoint(self) -> Callable[[], None]:
        """Asked before a model call that may run out of memory and be made again. The result rewinds to this moment.

        If some of the layer's state lies in other objects, give those to `snapshot` too. No tensor is copied.
        """
        return snapshot(self)

    def before_call(self, call: Call) -> list[Tensor] | None:
        """Return the model's output to answer the call. Then neither the inner layers nor the model run."""
        return None

    def watches_blocks(self, call: Call) -> bool:
        """Whether this call needs `before_block` and `after_block`. It is asked after `before_call`."""
        return True

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        """Return the block's result to stand in for it. Then neither the inner layers nor the block run."""
        return None

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        """Follows each `before_block` that returned None. The block has written over `args["img"]` by now."""

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        """Follows each `before_call` that returned None."""

    def end_call(self, call: Call) -> None:
        """Follows each `before_call`, even after an error or a cancel."""

    def __call__(self, call: Call, proceed: Proceed) -> list[Tensor]:
        """The same as a `LayerFunction`, for when a pack of release 0.1.0 provides the loop."""
        try:
            output = self.before_call(call)
            if output is None:
                output = proceed(partial(self._around, call) if self.watches_blocks(call) else None)
                self.after_call(call, output)
            return output
        finally:
            self.end_call(call)

    def _around(self, call: Call, index: int, args: BlockArgs, inner: Block) -> BlockArgs:
        result = self.before_block(call, index, args)
        if result is None:
            result = inner(args)
            self.after_block(call, index, args, result)
        return result
