"""The block loop: one wrapper of the model runs every pack's layers, in the order of their stages.

Layers are entered one after another and left in reverse, around the model call and then around each block. So a
traceback from a block shows none of them, and one from a layer shows only that one.

The host keeps one replacement for each block and the last writer wins, so nothing is written to the slots when a
node runs. They are chained at each model call, on a copy of the options, around whatever is in them by then.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import host
from .declarations import CHUNKED_CALL_KEY, LAYERS_KEY, RECOVERY_KEY
from .layer import BlockArgs, Call, Layer
from .stages import Stage

Staged = list[tuple[int, Layer]]
# From the outermost in. The loop is the last, or the slots that it fills would pass for another pack's.
_OWN_KEYS = (RECOVERY_KEY, CHUNKED_CALL_KEY, LAYERS_KEY)
_HIDING_KEY = "h3_packs.hide_ours.v1"


def install(options: host.Options, rank: int, layer: Layer) -> None:
    """Add a layer at the stage `rank` to a run's own options. Whichever pack comes last provides the loop for all."""
    options[LAYERS_KEY] = (*options.get(LAYERS_KEY, ()), (int(rank), layer))
    wrap_model(options, LAYERS_KEY, _model_call)


def wrap_model(options: host.Options, key: str, wrapper: Callable[..., Any]) -> None:
    """Add our wrapper of the model under one of `_OWN_KEYS`. It sees the options as other packs leave them."""
    host.options.add_wrapper(options, "diffusion_model", key, wrapper)
    host.options.add_wrapper(options, "diffusion_model", _HIDING_KEY, _hide_ours, outermost=True)


@torch.compiler.disable(recursive=False)
def _hide_ours(
    executor: Any, x: Any, t: Tensor, context: Tensor, options: host.Options, *rest: Any, **kwargs: Any
) -> Any:
    """Runs ours in their order inside all others, even those added later, to which they look like part of the model.

    Some packs refuse to run unless theirs is the only wrapper that they see.
    """
    ours = [wrapper for key in _OWN_KEYS for wrapper in options["wrappers"]["diffusion_model"].get(key, ())]
    theirs = [wrapper for wrapper in executor.wrappers[executor.idx + 1 :] if wrapper not in ours]
    model = executor.new_class_executor(executor.original, executor.class_obj, ours)
    outer = executor.new_class_executor(model.execute, executor.class_obj, theirs)
    return outer.execute(x, t, context, options, *rest, **kwargs)


@torch.compiler.disable(recursive=False)  # the model that it calls is still compiled, if the user asked for that
def _model_call(
    executor: Any,
    x: Any,
    timestep: Tensor,
    context: Tensor,
    transformer_options: host.Options,
    *rest: Any,
    **kwargs: Any,
) -> list[Tensor]:
    passage = _Passage(executor.class_obj, x, timestep, kwargs.get("minimax_payload") or {}, transformer_options)
    try:
        output = passage.enter()
        if output is None:
            output = executor(x, timestep, context, passage.call["options"], *rest, **kwargs)
        return passage.leave(output)
    finally:
        passage.end()


class _Passage:
    """One model call's way in through the layers, and out again."""

    @torch.compiler.disable
    def __init__(
        self, net: Any, latents: Any, timestep: Tensor, payload: dict[str, Any], options: host.Options
    ) -> None:
        slots = options.get("patches_replace", {}).get("dit", {})
        self.call = Call(
            net=net,
            latents=latents,
            timestep=timestep,
            payload=payload,
            options=dict(options),
            foreign={i: slots["double_block", i] for i in range(len(net.blocks)) if ("double_block", i) in slots},
        )
        self._layers: Staged = sorted(options[LAYERS_KEY], key=lambda entry: entry[0])
        self._entered: list[Layer] = []
        self._call_ends = ExitStack()

    @torch.compiler.disable
    def enter(self) -> list[Tensor] | None:
        """The output if a layer gave it, or else None: then the block slots are filled, and the model is to run."""
        watching: Staged = []
        for stage, layer in self._layers:
            self._call_ends.callback(layer.end_call, self.call)
            if (output := layer.before_call(self.call)) is not None:
                return output
            self._entered.append(layer)
            if layer.watches_blocks(self.call):
                watching.append((stage, layer))
        if watching:
            fill_slots(self.call, watching, self._call_ends)
        return None

    @torch.compiler.disable
    def leave(self, output: list[Tensor]) -> list[Tensor]:
        for layer in reversed(self._entered):
            layer.after_call(self.call, output)
        return output

    @torch.compiler.disable
    def end(self) -> None:
        self._call_ends.close()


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
