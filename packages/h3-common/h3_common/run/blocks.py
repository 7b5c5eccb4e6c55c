"""The second half of the block loop: the layers that watch blocks, chained in the host's block slots.

The host keeps one replacement for each block and the last writer wins, so nothing is written to the slots when a
node runs. They are chained at each model call, on a copy of the options, around whatever is in them by then.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from .. import host
from .layer import BlockArgs, Call, Layer
from .stages import Stage


class WeightPrefetch(Layer):
    """Brings a block's weights to the device in the host's place, so that those of a skipped block never move."""

    def __init__(self) -> None:
        self._fetched = ExitStack()

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        self._fetched.enter_context(host.memory.prefetched(call["net"].blocks[index], args["img"].device))

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        self._fetched.close()

    def end_call(self, call: Call) -> None:
        self._fetched.close()


def fill_slots(call: Call, layers: list[tuple[int, Layer]], call_ends: ExitStack) -> None:
    """Put `layers`, which are in the order of their stages, around each block of this call."""
    options = call["options"]
    outer = [layer for stage, layer in layers if stage <= Stage.FOREIGN]
    inner = [layer for stage, layer in layers if stage > Stage.FOREIGN]
    if options.get(host.memory.PREFETCH_FLAG) and any(stage <= Stage.SPAN_CACHE for stage, _ in layers):
        options[host.memory.PREFETCH_FLAG] = False
        outer.append(prefetch := WeightPrefetch())
        call_ends.callback(prefetch.end_call, call)
    replacements = options.get("patches_replace", {})
    slots = dict(replacements.get("dit", {}))
    for index in range(len(call["net"].blocks)):
        theirs = call["foreign"].get(index)
        if theirs is None:
            slots["double_block", index] = partial(_run_block, call, index, [*outer, *inner], None)
        else:
            slots["double_block", index] = partial(_run_block, call, index, outer, (theirs, inner))
    options["patches_replace"] = {**replacements, "dit": slots}
    # The slots refer to the options that hold them. Left so, this call's tensors would wait for the collector.
    call_ends.callback(options.pop, "patches_replace", None)


@torch.compiler.disable(recursive=False)  # the block that it calls is still compiled, if the user asked for that
def _run_block(
    call: Call,
    index: int,
    layers: list[Layer],
    foreign: tuple[Any, list[Layer]] | None,
    args: BlockArgs,
    extra: dict[str, Any],
) -> BlockArgs:
    """The block inside `layers`. `foreign` is another pack's replacement of it, and the layers that lie inside that."""
    entered, result = _enter_block(call, layers, index, args)
    if result is None:
        if foreign is None:
            result = extra["original_block"](args)
        else:
            replacement, inner = foreign
            block = partial(_run_block, call, index, inner, None, extra=extra)
            result = replacement(args, {**extra, "original_block": block})
    _leave_block(call, layers[:entered], index, args, result)
    return result


@torch.compiler.disable
def _enter_block(call: Call, layers: list[Layer], index: int, args: BlockArgs) -> tuple[int, BlockArgs | None]:
    """How many layers let the block pass. If the next one stood in for it, also the result that it gave."""
    for entered, layer in enumerate(layers):
        if (result := layer.before_block(call, index, args)) is not None:
            return entered, result
    return len(layers), None


@torch.compiler.disable
def _leave_block(call: Call, layers: list[Layer], index: int, args: BlockArgs, result: BlockArgs) -> None:
    for layer in reversed(layers):
        layer.after_block(call, index, args, result)
