"""Our model patches by a short name, to wire in any order."""

from collections.abc import Callable, Iterable
from typing import Any

from .host import pack_node

CACHES = ("cache", "block cache")


def _policy(model: Any) -> Any:
    policy = pack_node("h3-residency", "H3PacksResidencyStrategy").execute("faster").result[0]
    return pack_node("h3-residency", "H3PacksApplyPolicy").execute(model, policy)


def _fit(model: Any) -> Any:
    pack_node("h3-attn-chunk", "H3PacksLowVRAM")  # which it switches on, if it is installed
    return pack_node("h3-residency", "H3PacksFit").execute(model)


PATCHES: dict[str, Callable[[Any], Any]] = {
    "cache": lambda model: pack_node("h3-cache", "H3PacksCache").execute(model),
    "block cache": lambda model: pack_node("h3-block-cache", "H3PacksBlockCache").execute(model),
    "low VRAM": lambda model: pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram", 256),
    "strict": lambda model: pack_node("h3-strict-backend", "H3PacksStrictAttention").execute(model),
    "policy": _policy,
    "fit": _fit,
}


def wired(model: Any, names: Iterable[str]) -> Any:
    for name in names:
        model = PATCHES[name](model).result[0]
    return model
