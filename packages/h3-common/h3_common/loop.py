"""The block loop: every pack's layer around the host's blocks, in one order whatever the wiring.

The host keeps one replacement for each block and the last writer wins, so nothing is written to the slots when a
node runs. They are chained at each model call, on a copy of the options, around whatever is in them by then.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypedDict

from torch import Tensor

from . import host

# Ranks, outermost first. A foreign replacement sits at FOREIGN, and the host's block below them all.
STACK_CACHE, SPAN_CACHE, VERIFY, FOREIGN, COUNT, LOW_MEMORY = 10, 20, 30, 40, 50, 60

LAYERS_KEY = "h3_packs.layers.v1"


class Call(TypedDict):
    """One model call. A plain dict, because it passes between packs."""

    net: Any  # the MiniMaxH3Model
    latents: list[Tensor]  # video and audio
    timestep: Tensor  # 1000 × sigma, on the model's device: reading it waits for the device
    options: host.Options  # this call's own copy: a layer may set keys before it proceeds
    payload: dict[str, Any]  # the host's `minimax_payload`
    foreign: dict[int, Any]  # other packs' replacements, by block index


BlockArgs = dict[str, Any]  # the host's: "img" is the hidden state `[rows, hidden]`. Pass unknown keys on.
Block = Callable[[BlockArgs], BlockArgs]
Around = Callable[[int, BlockArgs, Block], BlockArgs]  # (index, args, inner). Not calling `inner` skips the block.
Proceed = Callable[[Around | None], list[Tensor]]  # runs the model, with this hook around each block
Layer = Callable[[Call, Proceed], list[Tensor]]  # returns the model's output


def install(options: host.Options, rank: int, layer: Layer) -> None:
    """Add a layer to a run's own options. Whichever pack comes last provides the one loop that runs them all."""
    options[LAYERS_KEY] = (*options.get(LAYERS_KEY, ()), (rank, layer))
    wrappers = options.setdefault("wrappers", {}).setdefault("diffusion_model", {})
    # Ours goes last, and so innermost, to see the slots as foreign wrappers leave them.
    wrappers.pop(LAYERS_KEY, None)
    wrappers[LAYERS_KEY] = [_model_call]


def _model_call(
    executor: Any,
    x: Any,
    timestep: Tensor,
    context: Tensor,
    transformer_options: host.Options,
    *rest: Any,
    **kwargs: Any,
) -> list[Tensor]:
    options = dict(transformer_options)
    replacements = options.get("patches_replace", {})
    slots = replacements.get("dit", {})
    net = executor.class_obj
    call = Call(
        net=net,
        latents=x,
        timestep=timestep,
        options=options,
        payload=kwargs.get("minimax_payload") or {},
        foreign={i: slots["double_block", i] for i in range(len(net.blocks)) if ("double_block", i) in slots},
    )

    def run_model(hooks: list[tuple[int, Around]]) -> list[Tensor]:
        if hooks:
            # The host would stream the weights of skipped blocks too, so under a cache the loop does it.
            prefetch = options.get(host.PREFETCH_FLAG, False) and any(rank <= SPAN_CACHE for rank, _ in hooks)
            if prefetch:
                options[host.PREFETCH_FLAG] = False
            ours = {("double_block", i): partial(_slot, call, hooks, prefetch, i) for i in range(len(net.blocks))}
            options["patches_replace"] = {**replacements, "dit": {**slots, **ours}}
        return executor(x, timestep, context, options, *rest, **kwargs)

    try:
        return _descend(call, sorted(options[LAYERS_KEY], key=lambda entry: entry[0]), run_model, [])
    finally:
        # The slots refer to the options that hold them: left so, this call's tensors would wait for the collector.
        options.pop("patches_replace", None)


def _descend(
    call: Call,
    layers: list[tuple[int, Layer]],
    run_model: Callable[[list[tuple[int, Around]]], list[Tensor]],
    hooks: list[tuple[int, Around]],
) -> list[Tensor]:
    if not layers:
        return run_model(hooks)
    (rank, layer), *inner = layers
    return layer(call, lambda around: _descend(call, inner, run_model, [*hooks, (rank, around)] if around else hooks))


def _nest(index: int, hooks: list[Around], block: Block) -> Block:
    for around in reversed(hooks):
        block = partial(_apply, around, index, block)
    return block


def _apply(around: Around, index: int, inner: Block, args: BlockArgs) -> BlockArgs:
    return around(index, args, inner)


def _slot(
    call: Call, hooks: list[tuple[int, Around]], prefetch: bool, index: int, args: BlockArgs, extra: dict[str, Any]
) -> BlockArgs:
    block = _nest(index, [around for rank, around in hooks if rank > FOREIGN], extra["original_block"])
    foreign = call["foreign"].get(index)

    def execute(args: BlockArgs) -> BlockArgs:
        with host.prefetched(call["net"].blocks[index], args["img"].device) if prefetch else nullcontext():
            return block(args) if foreign is None else foreign(args, {**extra, "original_block": block})

    return _nest(index, [around for rank, around in hooks if rank < FOREIGN], execute)(args)
