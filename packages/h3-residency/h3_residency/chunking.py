"""h3-attn-chunk, reached through the host's list of nodes, as packs never import each other."""

from functools import partial
from typing import Any

from ._common.host.guider import make_guider
from ._common.memory.demand import chunks_blocks, stock_way, ways_of
from ._common.memory.sizes import Sizes
from ._common.run.declarations import PACKS_KEY, PLAN_KEY, ChunkingOffer, Way, Ways, declared
from .tuning import CHUNKED_SHARE

PACK = "h3-attn-chunk"
LOW, ULTRA = MODES = ("low_vram", "ultra_low_vram")
AUTO = "auto"
_WHOLE_PARTS_KEY = "h3_residency.whole_parts"  # of a run's own options


def installed() -> bool:
    return _node() is not None


def ways_in(mode: str, model: Any, model_options: dict[str, Any]) -> Ways:
    """How the model would run under H3 Low VRAM in `mode`. Without that pack it is a rough guess, good for advice."""
    if not installed():
        return _guessed
    wired = declared(model_options).get(PACK)  # whose size of chunk stays when its mode is changed
    chunk = {"chunk_tokens": wired["chunk_tokens"]} if wired else {}
    return ways_of(_offer(model, mode, **chunk)["declaration"], model, model_options)


def every_way(*, model: Any, model_options: dict[str, Any], **_: Any) -> Ways:
    """What H3 Fit may take: the stock model, and then whatever h3-attn-chunk offers."""
    if not installed():
        return partial(_after_stock, [])
    pack = _offer(model, AUTO)["declaration"]
    if "ways_to_run" in pack:
        return partial(_after_stock, [ways_of(pack, model, model_options)])
    # The `auto` of release 0.1.0 does not read the plan, so each of its modes is asked for by name.
    return partial(_after_stock, [ways_in(mode, model, model_options) for mode in MODES])


def as_planned(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """An OUTER_SAMPLE wrapper. Where no node on the model chunks, it puts the run inside that pack's wrapper."""
    guider = executor.class_obj
    plan, packs = guider.model_options[PLAN_KEY], declared(guider.model_options)
    if PACK in packs or not installed():
        return executor(*args, **kwargs)
    if _offers_directly():
        offer = _offer(guider.model_patcher, AUTO)  # it follows the plan, and goes leaner if memory runs out
    elif plan["mode"] in MODES:
        offer = _released_offer(guider.model_patcher, plan["mode"], chunk_tokens=plan["chunk_tokens"])
    else:
        return executor(*args, **kwargs)
    packs[PACK], guider.model_options[_WHOLE_PARTS_KEY] = offer["declaration"], offer["whole_parts"]
    return offer["run_wrapper"](executor, *args, **kwargs)


def whole_parts(model_options: dict[str, Any]) -> tuple[str, ...]:
    """After a run in which `as_planned` switched chunking on: the parts of the model that it could not chunk."""
    return tuple(model_options.get(_WHOLE_PARTS_KEY, list)())


def _node(node_id: str = "H3PacksLowVRAM") -> Any:
    from ._common.host.nodes import installed_node  # which needs ComfyUI, as the rest of this module does not

    return installed_node(node_id)


def _offers_directly() -> bool:
    return hasattr(_node(), "chunking_offer")


def _offer(model: Any, mode: str, **chunk: int) -> ChunkingOffer:
    return _node().chunking_offer(mode=mode, **chunk) if _offers_directly() else _released_offer(model, mode, **chunk)


def _released_offer(model: Any, mode: str, **chunk: int) -> ChunkingOffer:
    """Up to release 0.2.0 the pack has only its nodes. One patches a spare guider, and the patch is taken from that."""
    # Not a clone of the model: dropping a clone ejects its LoRAs from the shared modules.
    guider = make_guider(model, [], None, 1.0)
    guider.model_options = {"transformer_options": {}}
    patched, state = _node("H3PacksAttentionChunking").execute(guider, "normal", mode, *chunk.values()).result
    (wrapper,) = patched.model_options["transformer_options"]["wrappers"]["outer_sample"][f"{PACKS_KEY}.{PACK}"]
    return ChunkingOffer(
        declaration=declared(patched.model_options)[PACK],
        run_wrapper=wrapper,
        whole_parts=lambda: state["stock_parts"],
    )


def _after_stock(offers: list[Ways], **values: Any) -> list[Way]:
    sizes = Sizes.known(**values)
    chunked = [way for ways in offers for way in ways(**values) if chunks_blocks(way)]
    return chunked if chunked and sizes.overflows else [stock_way(sizes), *chunked]


def _guessed(**values: Any) -> list[Way]:
    sizes = Sizes.known(**values)
    peak = stock_way(sizes)["peak_bytes"]
    if not (sizes.own_attention or sizes.control):
        peak = int(CHUNKED_SHARE * peak)
    return [Way(mode=LOW, chunk_tokens=0, peak_bytes=peak, host_bytes=0, uncounted=[])]
