"""What the pack declares: each way in which it may run a model, with its memory. The run's one plan picks from them."""

from dataclasses import replace
from functools import partial
from typing import Any

from .. import tuning
from .._common.host.attention import will_prefer_attention
from .._common.memory.sizes import FUSED, Sizes
from .._common.run.declarations import Way, Ways
from ..settings import AUTO, LEAST_TOKENS, LOW, MODES, NORMAL, ULTRA, Settings
from . import costs
from .costs import Cost
from .peak import peak_bytes


def ways_to_run(settings: Settings, *, model: Any, **_: Any) -> Ways:
    return partial(_declared_ways, settings, costs.of_weights(model), will_prefer_attention(model))


def as_run(sizes: Sizes, model: Any) -> Sizes:
    """The sizes for the kernel that the blocks will call."""
    return _with_kernel(sizes, will_prefer_attention(model))


def ways(settings: Settings, sizes: Sizes, known: Cost = Cost.NONE) -> list[Way]:
    """The requested mode, or for `auto` all that it may take, from the fastest to the one that needs least."""
    if settings.mode != AUTO:
        return [_way(sizes, _on_device(settings.mode, sizes), settings.chunk_tokens, known)]
    modes = dict.fromkeys(_on_device(mode, sizes) for mode in MODES[MODES.index(settings.ceiling) :])
    found: list[Way] = []
    for mode in modes:
        if mode == NORMAL and sizes.overflows:
            continue
        for tokens in [settings.chunk_tokens] if mode == NORMAL else halvings(settings.chunk_tokens):
            way = _way(sizes, mode, tokens, known)
            if not found or way["peak_bytes"] <= tuning.WORTHWHILE_SHARE * found[-1]["peak_bytes"]:
                found.append(way)
    return found


def halvings(tokens: int) -> list[int]:
    """`tokens`, and the powers of two below it that the node accepts."""
    return [tokens, *(2**power for power in range(15, 0, -1) if LEAST_TOKENS <= 2**power < tokens)]


def leaner_way(settings: Settings, sizes: Sizes, known: Cost, mode: str, chunk_tokens: int) -> Way | None:
    """What `auto` takes next, when a model call has run out of memory in `mode`."""
    chunked = ways(replace(settings, ceiling=ULTRA if mode == ULTRA else LOW), sizes, known)
    if mode not in (LOW, ULTRA):  # chunks need less, even where another pack's patch makes the formula doubt it
        return chunked[0]
    worthwhile = tuning.WORTHWHILE_SHARE * peak_bytes(sizes, mode, chunk_tokens, known)
    return next((way for way in chunked if way["peak_bytes"] <= worthwhile), None)


def _declared_ways(settings: Settings, known: Cost, own_kernel: bool, **sizes: Any) -> list[Way]:
    return ways(settings, _with_kernel(Sizes.known(**sizes), own_kernel), known)


def _with_kernel(sizes: Sizes, own_kernel: bool) -> Sizes:
    """A kernel that the checkpoint prefers is a fused one, and may be sparse. Like an override, it gets all queries."""
    return replace(sizes, override=FUSED) if own_kernel and not sizes.override else sizes


def _on_device(mode: str, sizes: Sizes) -> str:
    """A model on the CPU has nowhere to offload to."""
    return LOW if mode == ULTRA and sizes.on_cpu else mode


def _way(sizes: Sizes, mode: str, chunk_tokens: int, known: Cost) -> Way:
    return Way(
        mode=mode,
        chunk_tokens=chunk_tokens,
        peak_bytes=peak_bytes(sizes, mode, chunk_tokens, known),
        host_bytes=sizes.rows * sizes.inner * sizes.itemsize * (mode == ULTRA),
        uncounted=[],  # the plan itself names other packs' patches and unknown formats
    )
