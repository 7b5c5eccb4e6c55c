"""What the pack declares: each way in which it may run a model, with its memory. The run's one plan picks from them."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from .. import tuning
from .._common.memory.sizes import Sizes
from .._common.model.limits import padded
from .._common.run.declarations import Way, WayFinder
from ..settings import AUTO, LEAST_TOKENS, LOW, MODES, NORMAL, ULTRA, ChunkSettings
from .cuts import Grade, cut
from .hindrances import THEIRS, foreseen, in_force
from .hindrances import Hindrance as H
from .peak import lasting_bytes, peak_bytes


def ways_to_run(settings: ChunkSettings, model: Any, model_options: dict[str, Any]) -> WayFinder:
    return partial(_ways, settings, foreseen(model, model_options))


def grade_of(way: Way) -> Grade:
    return Grade(way["mode"], way["chunk_tokens"], way["cuts"], way["last_resort"])


@lru_cache(maxsize=256)
def grades(settings: ChunkSettings, s: Sizes, found: H = H.NONE) -> dict[Grade, int]:
    """All that a run may take, with their peaks, from the fewest cuts to the most. Each chunked one needs less."""
    peaks: dict[Grade, int] = {}
    least = float("inf")
    # Past the kernels' limits, their projections would spoil the clip on all rows.
    spoils = s.overflows and found & (H.THEIR_PROJECTIONS | H.THEIR_MLP)
    for cuts_theirs in (True,) if spoils else (False, True) if found & THEIRS else (False,):
        for grade in _candidates(settings, s):
            grade = grade._replace(cuts_theirs=cuts_theirs and grade.chunks_blocks)
            if (peak := peak_bytes(s, grade, found)) <= tuning.WORTHWHILE_SHARE * least:
                peaks[grade], least = peak, peak if grade.chunks_blocks else least
    return peaks


def _candidates(settings: ChunkSettings, s: Sizes) -> Iterator[Grade]:
    tokens = settings.chunk_tokens
    if settings.mode != AUTO:
        yield Grade(_on_device(settings.mode, s), tokens)
        return
    if settings.ceiling == NORMAL:
        if not s.overflows:
            # Splitting the queries costs time, and saves memory only where the kernel builds their scores.
            splits = s.scores or settings.on_guider or settings.asks_for_small_parts
            yield Grade(NORMAL, tokens) if splits else Grade(NORMAL, tokens, groups=1)
        for groups, some_parts in tuning.PARTS_BY_GROUPS.items():
            for parts in some_parts:
                rows = max(padded(-(-s.rows // parts)), tuning.LEAST_CHUNK)
                yield Grade(LOW, min(rows, tokens) if settings.asks_for_small_parts else rows, groups)
    halvings = [2**power for power in range(15, 0, -1) if LEAST_TOKENS <= 2**power < tokens]
    for mode in dict.fromkeys(_on_device(mode, s) for mode in MODES[max(1, MODES.index(settings.ceiling)) :]):
        yield from (Grade(mode, fewer) for fewer in (tokens, *halvings))


def _on_device(mode: str, s: Sizes) -> str:
    """A model on the CPU has nowhere to offload to."""
    return LOW if mode == ULTRA and s.on_cpu else mode


def _ways(settings: ChunkSettings, found: H, sizes: Sizes) -> list[Way]:
    return [
        Way(
            mode=grade.mode,
            chunk_tokens=grade.chunk_tokens,
            cuts=grade.groups,
            chunked=grade.chunks_blocks,
            last_resort=grade.cuts_theirs,
            peak_bytes=peak,
            lasting_bytes=lasting_bytes(sizes, grade, found),
            host_bytes=sizes.rows * sizes.inner * sizes.itemsize * (grade.mode == ULTRA),
            extra_bytes=_extra_traffic(sizes, grade, found) if grade.chunks_blocks else 0,
        )
        for grade, peak in grades(settings, sizes, found).items()
    ]


def _extra_traffic(s: Sizes, grade: Grade, found: H) -> int:
    """The bytes that a chunked block reads and writes beyond those of a stock one."""
    cuts, all_heads = cut(s, grade, in_force(s, found, grade.cuts_theirs)), s.rows * s.inner * s.itemsize
    chunked, more_groups = cuts.qkv_rows < s.rows, len(cuts.groups) - 1
    # Each further group has its input quantised again. Unless that is kept, it is normalised, scaled and shifted too.
    inputs = more_groups * (8 if chunked else 2) * s.width_bytes
    # Chunks are copied into q, k and v, and the answers of several calls side by side.
    copies = 3 * chunked + (cuts.kernel_calls(s.rows) > 1)
    copies += tuning.BUS_SLOWNESS * (grade.mode == ULTRA)
    return inputs + 2 * copies * all_heads
