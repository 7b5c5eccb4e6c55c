"""What to try after running out of memory."""

from dataclasses import replace

from .. import tuning
from .._common.memory.sizes import Sizes
from .._common.node.advice import Advice
from .._common.node.report import size
from ..settings import LEAST_TOKENS, MODES, ULTRA, Settings
from .costs import Cost
from .peak import peak_bytes
from .ways import halvings


def advice(
    mode: str, chunk_tokens: int, sizes: Sizes, free: float, costs: Cost = Cost.NONE, settings: Settings | None = None
) -> str:
    """A setting that needs less than the one that failed, though `free` bytes seemed to be there, or that none does."""
    settings = settings or Settings()
    failed = peak_bytes(sizes, mode, chunk_tokens, costs)
    room = max(0, min(free, failed))
    happened = f"MiniMax H3 ran out of memory in {mode} with chunk_tokens {chunk_tokens}, at {sizes.rows:,} rows."
    modes = [other for other in MODES[MODES.index(mode) :] if other != ULTRA or not sizes.on_cpu]
    peaks = {(other, n): peak_bytes(sizes, other, n, costs) for other in modes for n in halvings(chunk_tokens)}
    better = {setting: peak for setting, peak in peaks.items() if peak <= tuning.WORTHWHILE_SHARE * failed}
    if not settings.node:
        return f"{happened} {_shorter(sizes, mode, chunk_tokens, costs, room)}"
    if not better:
        return f"{happened} No other setting would need less. {_shorter(sizes, mode, chunk_tokens, costs, room)}"
    fitting = [setting for setting, peak in better.items() if tuning.ADVICE_MARGIN * peak < room]
    best = fitting[0] if fitting else min(better, key=better.__getitem__)
    changes = Advice(settings.node, "lower peak", {settings.mode_input: best[0], "chunk_tokens": best[1]}, better[best])
    named, how = f"Mode {best[0]} with chunk_tokens {best[1]}", f"On {settings.node}, {changes.give()}."
    if fitting:
        return f"{happened} {named} would fit: it needs about {size(better[best])}. {how}"
    return (
        f"{happened} {named} needs the least, about {size(better[best])}, which may still be too much. {how} "
        f"{_shorter(sizes, *best, costs, room)}"
    )


def _shorter(sizes: Sizes, mode: str, chunk_tokens: int, costs: Cost, room: float) -> str:
    rows = sizes.rows
    while tuning.ADVICE_MARGIN * peak_bytes(replace(sizes, rows=rows), mode, chunk_tokens, costs) >= room:
        rows = rows * 19 // 20
        if rows < LEAST_TOKENS:
            return "Close other programs that use the GPU's memory."
    share = f"{rows / sizes.rows:.0%} of this one"
    return f"Free some memory, or make a shorter or smaller clip, of up to {rows:,} rows ({share})."
