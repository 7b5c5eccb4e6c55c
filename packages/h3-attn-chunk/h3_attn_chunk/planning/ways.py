"""Each way in which the pack may run a model, with an upper bound on its memory. The run's one plan picks from them.

A model call is a sequence of phases, and its peak is that of the largest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from .. import tuning
from .._common.memory import footprint as stock
from .._common.memory.sizes import PROJECTIONS, Sizes
from .._common.memory.tuning import MERGING_COPIES
from .._common.model.bounds import FP32
from .._common.model.limits import padded
from .._common.run.declarations import Way, WayFinder
from ..host.slicing import DECODED_AT_ONCE
from ..settings import AUTO, LEAST_TOKENS, LOW, MODES, NORMAL, ULTRA, ChunkSettings
from ..tuning import BLOCK_CHECK_BYTES, CHECK_ROWS
from .cuts import Cuts, Grade, cut
from .hindrances import THEIRS, foreseen, in_force
from .hindrances import Hindrance as H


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


@lru_cache(maxsize=2048)  # a planner asks about the same clip under several reserves
def peak_bytes(s: Sizes, grade: Grade, found: H = H.NONE) -> int:
    """The most that one model call holds at once, beyond weights and inputs."""
    hindrances = in_force(s, found, grade.cuts_theirs)
    if H.WRAPPED in hindrances:  # it is taken to hold as much as a bypass adapter does
        s = replace(s, bypassed=PROJECTIONS)
    phases = _BlockPhases(s, cut(s, grade, hindrances), grade.mode == ULTRA, hindrances)
    if grade.chunks_blocks:
        block, end_rows = phases.peak(), s.rows if H.WHOLE_ENDS in hindrances else phases.cuts.edge_rows
    else:
        whole = grade.groups == 1 or s.override or H.WHOLE_ATTENTION in hindrances
        block, end_rows = phases.whole_block(s.rows if whole else grade.chunk_tokens), s.rows
    return lasting_bytes(s, grade, found) + int(max(stock.modulated_bytes(s, block), stock.ending_bytes(s, end_rows)))


def lasting_bytes(s: Sizes, grade: Grade, found: H) -> int:
    """What a call holds between two blocks."""
    deferred = grade.chunks_blocks and H.WHOLE_ENDS not in in_force(s, found, grade.cuts_theirs)
    return stock.lasting_bytes(s) + (0 if deferred else stock.dead_embedding_bytes(s))


@dataclass(frozen=True)
class _BlockPhases:
    """The phases of a block, each beside the hidden state. A weight is named by its side that is not `hidden`."""

    s: Sizes
    cuts: Cuts
    offloads: bool
    hindrances: H

    def whole_block(self, queries: int) -> float:
        """The host's block, with its attention in chunks of so many queries."""
        s = self.s
        attention = stock.attention_bytes(s, s.heads, min(queries, s.rows))
        joined = s.rows * s.inner * s.itemsize * (queries < s.rows)
        return stock.whole_block_bytes(s, s.rows, joined + attention) + self._merging

    def peak(self) -> float:
        s, hindrances = self.s, self.hindrances
        mlp_rows = self._rows(self.cuts.mlp_rows, H.WHOLE_MLP)
        mlp = self._mlp(mlp_rows)
        attention = max(self._casting(3 * s.inner), *self._groups(), self._projecting_out())
        phases = [mlp, attention, BLOCK_CHECK_BYTES * s.head_dim * (2 + (s.itemsize < FP32))]
        if self.offloads:  # the output projection and the MLP take turns, while the next chunk of heads arrives
            phases.append(self._held(s.inner) + mlp_rows * s.inner * s.itemsize + mlp)
        if s.bypassed:  # their check on a sample, compared in float64, is the peak only of a very short clip
            phases.append(CHECK_ROWS * 3 * s.inner * (4 * s.itemsize + 24) + self._mlp(2 * CHECK_ROWS))
        if H.WHOLE_ATTENTION in hindrances:
            phases.append(s.width_bytes + self._whole_attention())
        if H.THEIR_BLOCK in hindrances:  # it keeps its normalised input, and takes each half's output whole
            output = s.width_bytes + max(self._projecting_out(), mlp)
            phases.append(s.width_bytes + max(stock.norm_bytes(s, s.rows), output, attention))
        if H.WHOLE_BLOCK in hindrances:
            phases.append(self.whole_block(s.rows))
        return max(phases)

    def _groups(self) -> list[float]:
        s, cuts = self.s, self.cuts
        rows, head = self._rows(cuts.qkv_rows), s.rows * s.head_dim * s.itemsize
        sliced = len(cuts.groups) > 1 and not self.hindrances & (H.UNSLICED_QKV | H.WHOLE_KERNEL)
        normed, kept_input = rows * s.hidden * s.itemsize, s.width_bytes * cuts.keeps_input(s.rows)
        phases, finished = [], 0
        for number, calls in enumerate(cuts.groups, start=1):
            group = sum(calls)
            projected = replace(self._ready, heads=group) if sliced else self._ready
            slice_copy = 3 * projected.inner * s.hidden * (sliced and H.QUANTISED in self.hindrances)
            held, kept = self._held(3 * s.inner) + slice_copy, kept_input * (number < len(cuts.groups))
            # On all rows the projection's output is the group's q, k and v. Chunks are copied into each call's own.
            qkv, copied = 3 * group * head, rows < s.rows
            projecting = max(stock.norm_bytes(s, rows), normed + stock.module_bytes(projected, rows, "qkv_proj"))
            phases.append(held + finished * head + qkv * copied + projecting)
            for heads in calls:
                phases.append(held + finished * head + kept + qkv + self._calling(heads))
                qkv -= 3 * heads * head * copied
                finished = heads if self.offloads else finished + heads
        return phases

    def _calling(self, heads: int) -> float:
        """The rotation and the attention of so many heads, beside their q, k and v."""
        s, cuts = self.s, self.cuts
        output = heads * s.rows * s.head_dim * s.itemsize
        rotating = stock.rope_bytes(s, self._rows(cuts.rotated_rows), heads * s.head_dim)
        attending = stock.attention_bytes(s, heads, self._rows(cuts.queries)) + output * (cuts.queries < s.rows)
        # Another pack's kernel may well copy one of its inputs.
        return max(rotating, attending, 2 * output * (H.WHOLE_KERNEL in self.hindrances))

    def _projecting_out(self) -> float:
        s, rows = self.s, self._rows(self.cuts.edge_rows, H.WHOLE_PROJECTIONS)
        chunk = rows * s.inner * s.itemsize
        heads = chunk if self.offloads else s.rows * s.inner * s.itemsize
        joined = chunk * (self.offloads or sum(map(len, self.cuts.groups)) > 1)
        projecting = self._held(s.inner) + joined + stock.module_bytes(self._ready, rows, "out_proj")
        return heads + max(self._casting(s.inner), projecting)

    def _mlp(self, rows: int) -> float:
        s = self.s
        working = max(stock.norm_bytes(s, rows), rows * s.hidden * s.itemsize + stock.mlp_bytes(self._ready, rows))
        casting = max(self._casting(2 * s.ffn), self._held(2 * s.ffn) + self._casting(s.ffn))
        return max(casting, self._held(3 * s.ffn) + working)

    def _whole_attention(self) -> float:
        """It is taken to allocate what the host's does. Bypass adapters on its projections are run in chunks."""
        s, rows = self.s, self._rows(self.cuts.mlp_rows)
        adapted = {"qkv_proj", "out_proj"} & set(s.bypassed)
        chunks = max((stock.module_bytes(s, rows, name) for name in adapted), default=0)
        return stock.stock_attention_bytes(replace(s, bypassed=())) + chunks + self._merging

    def _rows(self, most: int, unless: H = H.NONE) -> int:
        return self.s.rows if unless & self.hindrances else min(self.s.rows, most)

    def _held(self, width: int) -> float:
        """What is made of a weight once for all its chunks: a cast or decoded copy, and an adapter's matrix."""
        s, copied = self.s, bool(self.hindrances & (H.COPIED_WEIGHTS | H.MERGED_WEIGHTS))
        stored = 1 if H.QUANTISED in self.hindrances else s.itemsize
        built = s.itemsize * (bool(s.bypassed) and not s.plain_bypass)
        return width * s.hidden * (max(s.weights.kept, copied * stored) + built)

    def _casting(self, width: int) -> float:
        values, unpacking = width * self.s.hidden, self.s.weights.unpacking
        if H.DECODED in self.hindrances:  # a piece at a time, whose own packed and int8 codes come on top
            values, unpacking = min(values, DECODED_AT_ONCE), unpacking + 2
        building = width * self.s.hidden * self.s.itemsize * (H.LOHA in self.hindrances)  # the second of two products
        return self._held(width) + max(values * unpacking, building) + self._merging

    @property
    def _ready(self) -> Sizes:
        """For projections that have what `_held` counts. A LoHa is then as cheap as a LoRA."""
        whole = self.hindrances & (H.WHOLE_PROJECTIONS | H.WHOLE_MLP | H.WRAPPED)
        return replace(
            self.s.cast_ahead(), plain_bypass=self.s.plain_bypass or (H.LOHA in self.hindrances and not whole)
        )

    @property
    def _merging(self) -> int:
        """What the host holds while it merges a LoRA into a weight."""
        s = self.s
        return MERGING_COPIES * FP32 * max(3 * s.inner, 2 * s.ffn) * s.hidden * (H.MERGED_WEIGHTS in self.hindrances)
