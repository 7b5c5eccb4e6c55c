"""Packs of release 0.1.0 declare less than today's. These functions answer for them in today's form."""

from collections.abc import Callable
from typing import Any

from ..run.declarations import CacheMemory, Declaration, Way
from . import footprint
from .sizes import Sizes

_SKIP_WIDTHS = 3  # that their caches hold in a skipped step


def ways(pack: Declaration, **values: Any) -> list[Way]:
    """`activation_bytes` is the peak of a bare model, and its pack leaves a patched part of a block to the host."""
    s = Sizes.known(**values)
    stock, peak = footprint.peak_bytes(s), pack["activation_bytes"](**values) + s.held * s.width_bytes
    if s.bypassed or s.own_attention or s.own_mlp or s.own_block or s.control or s.layout.startswith("Asym"):
        peak = max(peak, stock)
    mode = pack["memory_mode"]
    if mode == "auto":
        mode = "normal" if peak >= pack["activation_bytes"](**values | {"free_bytes": 2**62}) else "low_vram"
    heads = s.rows * s.inner * s.itemsize * (mode == "ultra_low_vram" and not s.on_cpu)
    return [Way(mode=mode, chunk_tokens=pack["chunk_tokens"], peak_bytes=peak, host_bytes=heads, uncounted=[])]


def cache_memory(
    count: Callable[..., int], *, rows: int, target_rows: int, row_bytes: int, conditions: int, **_: int
) -> CacheMemory:
    kept = int(count(rows=rows, target_rows=target_rows, row_bytes=row_bytes))
    skipping = _SKIP_WIDTHS * rows * row_bytes if kept >= target_rows * row_bytes else 0
    return CacheMemory(kept_bytes=conditions * kept, working_bytes=0, skipping_bytes=skipping)
