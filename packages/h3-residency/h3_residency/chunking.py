"""h3-attn-chunk, reached through the host's list of nodes, as packs never import each other."""

from functools import partial
from typing import Any

from ._common.memory.footprint import stock_way
from ._common.memory.sizes import Sizes
from ._common.run.declarations import PROTOCOL, STOCK, ChunkingOffer, Way, WayFinder, declared, require_protocol
from .tuning import CHUNKED_SHARE

PACK, OWN_PACK = "h3-attn-chunk", "h3-residency"
LOW, ULTRA, AUTO = _MODES = ("low_vram", "ultra_low_vram", "auto")  # the last also takes smaller chunks
MODEL_INPUT, GUIDER_INPUT = ("H3 Low VRAM", "memory_mode"), ("H3 Attention Chunking", "requested_memory_mode")
_OFFER_KEY = "h3_residency.chunking_offer"  # of a run's own options


def installed() -> bool:
    return _node() is not None


def mode_set(model_options: dict[str, Any]) -> str:
    return declared(model_options).get(PACK, {}).get("memory_mode", STOCK)


def leaner_modes(model_options: dict[str, Any]) -> tuple[str, ...]:
    """Those that may need less than the one that is set."""
    mode = mode_set(model_options)
    return _MODES[_MODES.index(mode) + 1 :] if mode in _MODES and installed() else _MODES


def ways_in(mode: str, model: Any, model_options: dict[str, Any]) -> WayFinder:
    """How the model would run under H3 Low VRAM in `mode`. Without that pack it is a rough guess, good for advice."""
    if not installed():
        return _guessed
    wired = declared(model_options).get(PACK)  # whose size of chunk stays when its mode is changed
    chunk = {"chunk_tokens": wired["chunk_tokens"]} if wired else {}
    return _offer(mode, **chunk)["declaration"]["ways_to_run"](model, model_options)


def every_way(model: Any, model_options: dict[str, Any]) -> WayFinder:
    """What H3 Fit may take: the stock model, and then whatever h3-attn-chunk offers."""
    return partial(_after_stock, ways_in(AUTO, model, model_options) if installed() else None)


def as_planned(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """An OUTER_SAMPLE wrapper. Where no node on the model chunks, it puts the run inside that pack's wrapper."""
    options = executor.class_obj.model_options
    if PACK in declared(options) or not installed():
        return executor(*args, **kwargs)
    offer = options[_OFFER_KEY] = _offer(AUTO)  # it follows the plan, and goes leaner if memory runs out
    declared(options)[PACK] = offer["declaration"]
    return offer["run_wrapper"](executor, *args, **kwargs)


def outcome(model_options: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Of a run in which `as_planned` switched chunking on: what stayed whole, and that pack's own sentences."""
    offer = model_options.get(_OFFER_KEY)
    return (offer["whole_parts"](), offer["remarks"]()) if offer else ([], [])


def require_same_protocol() -> None:
    """Refuse an installed h3-attn-chunk that this pack cannot work with, before any plan counts on it."""
    if installed():
        _offer(AUTO)


def _node() -> Any:
    from ._common.host.nodes import installed_node  # which needs ComfyUI, as the rest of this module does not

    return installed_node("H3PacksLowVRAM")


def _offer(mode: str, **chunk: int) -> ChunkingOffer:
    ask = getattr(_node(), "chunking_offer", None)
    offer = ask(asker=OWN_PACK, protocol=PROTOCOL, mode=mode, **chunk) if ask else None
    require_protocol(PACK, offer["declaration"]["protocol"] if offer else 0, OWN_PACK)
    return offer  # type: ignore[return-value]  # None was refused


def _after_stock(offered: WayFinder | None, sizes: Sizes) -> list[Way]:
    chunked = [way for way in (offered(sizes) if offered else ()) if way["chunked"]]
    return chunked if chunked and sizes.overflows else [stock_way(sizes), *chunked]


def _guessed(sizes: Sizes) -> list[Way]:
    way = stock_way(sizes)
    share = 1 if sizes.own_attention or sizes.control else CHUNKED_SHARE
    return [{**way, "mode": LOW, "chunked": True, "peak_bytes": int(share * way["peak_bytes"])}]
