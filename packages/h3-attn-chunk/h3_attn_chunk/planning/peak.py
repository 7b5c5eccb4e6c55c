"""The memory of one model call in each mode, by arithmetic, from the library's terms for the stock model.

A call is a sequence of phases, and its peak is that of the largest. Nothing here is fitted.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from .._common.host.layouts import DECODED_AT_ONCE, W4A8
from .._common.memory import footprint as stock
from .._common.memory.attention import FP32
from .._common.memory.limits import even_spans
from .._common.memory.patches import PROJECTIONS
from .._common.memory.projection import is_eager, module_bytes, projection_bytes
from .._common.memory.sizes import Sizes
from .._common.memory.tuning import MERGING_COPIES
from ..settings import NORMAL, ULTRA
from ..tuning import CHECK_ROWS, DEFAULT_TOKENS
from .costs import Cost, of_patches
from .cuts import Cuts, HeadCuts, cut

_DECODING_BYTES = 24  # a value, in kitchen's plain W4A8 decoder: int32 codes, an int64 index and two fp32 copies


@lru_cache(maxsize=512)  # a planner asks about the same clip under several reserves
def peak_bytes(s: Sizes, mode: str, chunk_tokens: int = DEFAULT_TOKENS, costs: Cost = Cost.NONE) -> int:
    """The most that one model call holds at once, beyond weights and inputs. `costs` adds to those that `s` shows."""
    costs |= of_patches(s)
    if Cost.WRAPPED in costs:  # it is taken to hold as much as a bypass adapter does
        s = replace(s, bypassed=PROJECTIONS)
    merging = MERGING_COPIES * FP32 * max(3 * s.inner, 2 * s.ffn) * s.hidden * (Cost.MERGED_WEIGHTS in costs)
    if mode == NORMAL:
        block, chunk = _whole_block(s, chunk_tokens) + merging, s.rows
    else:
        offloads = mode == ULTRA and not s.on_cpu
        cuts = cut(s, chunk_tokens, offloads)
        block = _BlockPhases(s, cuts, offloads, costs, merging).peak()
        chunk = s.rows if Cost.WHOLE_ENDS in costs else cuts.rows
    embedding = stock.dead_embedding_bytes(s) * (mode == NORMAL or Cost.WHOLE_ENDS in costs)
    return int(stock.lasting_bytes(s) + embedding + max(stock.modulated_bytes(s, block), stock.ending_bytes(s, chunk)))


def _whole_block(s: Sizes, chunk_tokens: int) -> float:
    """The host's block, with its attention in chunks of queries if we have the override slot."""
    queries = s.rows if s.override or s.own_attention else stock.first_chunk(s.rows, chunk_tokens)
    attention = stock.attention_bytes(s, s.heads, queries)
    if queries < s.rows:  # the joined output, and the last chunk's while the next is computed
        row = s.inner * s.itemsize
        following = queries * row + stock.attention_bytes(s, s.heads, min(queries, s.rows - queries))
        attention = s.rows * row + max(attention, following)
    return stock.whole_block_bytes(s, s.rows, attention)


@dataclass(frozen=True)
class _BlockPhases:
    """The phases of a block, each beside the hidden state."""

    s: Sizes
    cuts: Cuts
    offloads: bool
    costs: Cost
    merging: int  # what the host holds while it merges a LoRA into a weight

    def peak(self) -> float:
        s, costs = self.s, self.costs
        chunk = stock.first_chunk(s.rows, self.cuts.rows)
        mlp = self._mlp(s.rows if Cost.WHOLE_MLP in costs else chunk)
        phases = [mlp, self._attention(chunk), self._checking()]
        if self.offloads:  # the output projection and the MLP take turns, while the next chunk of heads arrives
            phases.append(self._held(s.inner) + chunk * s.inner * s.itemsize + mlp)
        if Cost.OWN_ATTENTION in costs:
            phases.append(s.width_bytes + self._own_attention(chunk))
        if Cost.OWN_BLOCK in costs:  # the host's block keeps its normalised input, and takes each half's output whole
            halves = s.width_bytes + max(self._projecting_out(chunk), mlp), self._attention(chunk)
            phases.append(s.width_bytes + max(stock.norm_bytes(s, s.rows), *halves))
        if Cost.WHOLE_BLOCK in costs:
            phases.append(_whole_block(s, s.rows) + self.merging)
        return max(phases)

    def _attention(self, chunk: int) -> float:
        s, whole = self.s, Cost.WHOLE_ATTENTION in self.costs
        cuts = self.cuts.unsliced if whole or Cost.UNSLICED_QKV in self.costs else self.cuts.sliced
        cuts = replace(cuts, rows=s.rows) if whole else cuts
        phases, kept = [self._casting(3 * s.inner)], 0
        for group in cuts.groups:
            phases.append((kept + 3 * group) * s.rows * s.head_dim * s.itemsize + self._group(cuts, group))
            kept = group if self.offloads else kept + group
        return max(*phases, self._projecting_out(s.rows if whole else chunk))

    def _group(self, cuts: HeadCuts, group: int) -> float:
        """What a group of heads needs beside its q, k and v."""
        s, chunk = self.s, stock.first_chunk(self.s.rows, cuts.rows)
        sliced = replace(self._ready, heads=group) if cuts is self.cuts.sliced else self._ready
        # A group's part of a quantised weight is a copy, of at most a byte for each value.
        taken = 3 * sliced.inner * s.hidden * (bool(s.layout) and not s.dequantised) * (cuts is self.cuts.sliced)
        projecting = chunk * s.hidden * s.itemsize + module_bytes(sliced, chunk, "qkv_proj")
        heads = max(last - first for first, last in even_spans(group, cuts.heads))
        attending = stock.attention_bytes(s, heads, stock.first_chunk(s.rows, cuts.queries))
        working = max(stock.norm_bytes(s, chunk), projecting, stock.rope_bytes(s, chunk, group * s.head_dim), attending)
        decoded = self._decodes * 3 * sliced.inner * s.hidden
        return self._cast(3 * s.inner) + taken + decoded + max(working, self._decoding(3 * sliced.inner * s.hidden))

    def _projecting_out(self, chunk: int) -> float:
        s = self.s
        heads = (chunk if self.offloads else s.rows) * s.inner * s.itemsize
        projecting = self._held(s.inner) + chunk * s.inner * s.itemsize + module_bytes(self._ready, chunk, "out_proj")
        return heads + max(self._casting(s.inner), projecting)

    def _mlp(self, chunk: int) -> float:
        s = self.s
        working = chunk * s.hidden * s.itemsize + stock.mlp_bytes(self._ready, chunk)
        casting = max(self._casting(2 * s.ffn), self._held(2 * s.ffn) + self._casting(s.ffn))
        return max(casting, self._held(3 * s.ffn) + max(stock.norm_bytes(s, chunk), working))

    def _own_attention(self, chunk: int) -> float:
        """It is taken to allocate what the host's does. Bypass adapters on its projections are run in chunks."""
        s = self.s
        adapted = {"qkv_proj", "out_proj"} & set(s.bypassed)
        chunks = max((module_bytes(s, chunk, name) for name in adapted), default=0)
        return stock.stock_attention_bytes(replace(s, bypassed=())) + chunks + self.merging

    def _checking(self) -> float:
        """The check of a module of another pack on a sample, which is the peak only of a very short clip."""
        s, rows = self.s, 2 * CHECK_ROWS
        if not s.bypassed:
            return 0
        results = 2 * rows * 3 * s.inner * s.itemsize + 3 * CHECK_ROWS * 3 * s.inner * 8  # compared in float64
        return results + self._mlp(rows)

    @property
    def _decodes(self) -> bool:
        return self.s.layout == W4A8 and is_eager(self.s) and bool(self.s.int8)

    @property
    def _ready(self) -> Sizes:
        """The sizes for modules whose weights are already cast, and decoded to int8 if they are W4A8."""
        return replace(self.s, cast=0, layout="" if self._decodes else self.s.layout)

    def _cast(self, width: int) -> int:
        """The copy of a weight `[width, hidden]` that is kept while its chunks run."""
        s, copied = self.s, bool(self.costs & (Cost.COPIED_WEIGHTS | Cost.MERGED_WEIGHTS))
        return width * s.hidden * max(s.cast, copied * (1 if s.layout else s.itemsize))

    def _held(self, width: int) -> int:
        """That copy, and what is built from the weight once for all chunks: its decoding, or an adapter's matrix."""
        s = self.s
        built = self._decodes + s.itemsize * (bool(s.bypassed) and not s.plain_bypass)
        return self._cast(width) + width * s.hidden * built

    def _casting(self, width: int) -> float:
        s = self.s
        dequantising = projection_bytes(s, 0, s.hidden, width) if s.dequantised else 0
        return max(dequantising, self._held(width) + self._decoding(width * s.hidden)) + self.merging

    def _decoding(self, values: int) -> int:
        return self._decodes * _DECODING_BYTES * min(values, DECODED_AT_ONCE)
