"""How a block is cut into chunks of rows and groups of heads. The memory formula uses the same cuts as the run."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from .. import tuning
from .._common.memory.footprint import attention_bytes, module_bytes
from .._common.memory.sizes import Sizes
from .._common.model.limits import ANY_KERNEL, OFFSET_LIMIT, SAGE3_SCORES, TILE, Span, even_spans, padded, spans
from ..settings import LOW, ULTRA
from .hindrances import Hindrance as H

AS_THE_MODE_SAYS = 0  # of `Grade.groups`
Group = tuple[int, ...]  # heads whose q, k and v are made at one time: how many of them each attention call gets


class Grade(NamedTuple):
    """How far a run cuts, whatever the sizes of a block and the hindrances in it."""

    mode: str
    chunk_tokens: int
    groups: int = AS_THE_MODE_SAYS  # of heads, where there is room for fewer cuts than the mode's. 1 is no cut.
    cuts_theirs: bool = False  # whether other packs' code is cut too

    @property
    def chunks_blocks(self) -> bool:
        return self.mode in (LOW, ULTRA)


@dataclass(frozen=True)
class Cuts:
    """Each count of rows is the most in one chunk."""

    mlp_rows: int
    edge_rows: int  # of the output projection, and of the model's ends
    qkv_rows: int
    rotated_rows: int
    groups: tuple[Group, ...]
    queries: int  # the most in one attention call

    def qkv_chunks(self, rows: int) -> list[Span]:
        """A chunk of less than a tile has no rows to spare for a very short last one, so those are all of one size."""
        return spans(rows, self.qkv_rows) if self.qkv_rows >= TILE else even_spans(rows, self.qkv_rows)

    def keeps_input(self, rows: int) -> bool:
        """Whether the normalised input is kept for all groups. That costs a width, and saves computing it for each."""
        return self.qkv_rows >= rows and len(self.groups) > 1

    def kernel_calls(self, rows: int) -> int:
        return _count(self.groups) * -(-rows // self.queries)


@lru_cache(maxsize=256)  # every block of a run asks the same
def cut(s: Sizes, grade: Grade, hindrances: H = H.NONE) -> Cuts:
    """`hindrances` are those in force."""
    rows, (mlp_rows, lean_rows) = max(s.rows, 1), _chunk_rows(s, grade, hindrances)
    most_heads, queries = _largest_call(s, grade.chunk_tokens)
    largest_buffer = max(1, (OFFSET_LIMIT - 1) // (padded(rows) * s.head_dim))  # in heads
    # Beside a kernel that gets all heads, a plain projection on all rows is not the peak, so cutting it gains nothing.
    no_gain = H.WHOLE_KERNEL in hindrances and H.UNSLICED_QKV not in hindrances and _is_plain(s, hindrances)
    uncut = (grade.groups == 1 or no_gain) and not s.overflows

    groups: Sequence[Group]
    if uncut or H.WHOLE_PROJECTIONS in hindrances:
        qkv_rows, groups = rows, [_even(s.heads, most_heads)]
    elif hindrances & (H.UNSLICED_QKV | H.WHOLE_KERNEL):
        # All heads exist at once, so what is left to save is the size of a chunk and of a call.
        least = min(lean_rows, max(_tiles(rows // tuning.UNSLICED_CHUNK_SHARE), tuning.LEAST_UNSLICED_CHUNK))
        qkv_rows = least if H.UNSLICED_QKV in hindrances else lean_rows
        heads = max(1, min(most_heads, s.heads // tuning.UNSLICED_HEAD_SHARE))
        groups = [_even(size, heads) for size in _even(s.heads, largest_buffer)]
    elif grade.groups != AS_THE_MODE_SAYS:
        largest = min(-(-s.heads // grade.groups), largest_buffer // 3, s.heads if s.scores else most_heads)
        qkv_rows, groups = rows, [_even(size, most_heads) for size in _even(s.heads, max(1, largest))]
    else:
        qkv_rows = min(lean_rows, tuning.ENOUGH_QKV_ROWS)
        groups = _lean_groups(s, grade, lean_rows, qkv_rows, largest_buffer)

    if uncut or H.WHOLE_KERNEL in hindrances:
        groups, queries = [(sum(group),) for group in groups], rows
    if uncut and H.WHOLE_KERNEL not in hindrances and rows > tuning.FEW_PARTS * mlp_rows:
        groups = [_few_calls(s)]
    rotated_rows = min(mlp_rows, qkv_rows) if s.eager else rows  # the fused kernel needs no workspace
    return Cuts(mlp_rows, rows if uncut else mlp_rows, qkv_rows, rotated_rows, tuple(groups), queries)


def _chunk_rows(s: Sizes, grade: Grade, hindrances: H) -> tuple[int, int]:
    """Those of the MLP, and those of a chunk that is small enough to lie beside a lean attention."""
    most = min(grade.chunk_tokens, _tiles((OFFSET_LIMIT - 1) // max(3 * s.inner, 2 * s.ffn)))
    share = tuning.OFFLOADED_CHUNK_SHARE if grade.mode == ULTRA else tuning.CHUNK_SHARE
    share = tuning.EAGER_CHUNK_SHARE if s.eager and H.QUANTISED in hindrances else share
    lean = min(most, max(_tiles(s.rows // share), tuning.LEAST_CHUNK))
    if grade.groups != AS_THE_MODE_SAYS:
        return most, lean
    return min(most, tuning.PLAIN_MLP_CHUNKS * lean) if grade.mode == LOW and _is_plain(s, hindrances) else lean, lean


def _is_plain(s: Sizes, hindrances: H) -> bool:
    """Whether a projection holds little more than its output."""
    return not (s.bypassed or s.eager or H.WRAPPED in hindrances)


def _lean_groups(s: Sizes, grade: Grade, lean_rows: int, qkv_rows: int, largest: int) -> list[Group]:
    """The groups of a mode's own cuts: as few as its peak allows, and then in as few calls."""
    rows, usual = max(s.rows, 1), max(2, int(s.heads * tuning.SPARE_HEADS))
    # A small chunk_tokens asks for less memory, and so for smaller groups too.
    spare = max(2, min(3 * s.heads * grade.chunk_tokens // (2 * rows), usual))
    most_heads, queries = _largest_call(s, grade.chunk_tokens)
    if grade.mode == ULTRA:
        size, heads = min(largest, max(1, s.heads // tuning.OFFLOADED_GROUPS)), min(spare // 2, most_heads)
        return [_even(min(size, s.heads - done), heads) for done in range(0, s.heads, size)]

    costs = _call_costs(s, min(s.heads, most_heads), queries)
    # H3 Strict Attention's kernel may be a sparse one, which leaves the card idle on a few heads.
    most_calls = tuning.MOST_CALLS if s.workspace and grade.chunk_tokens >= tuning.DEFAULT_TOKENS else s.heads
    for heads in range(spare // 2, usual // 2 + 1):
        # Beside the q, k and v of a group there is room for a call of so many heads, or for a chunk.
        room = spare + max(costs[:heads][-1], _chunk_cost(s, lean_rows, spare))
        wider = range(spare + 1, min(int(room), 2 * s.heads + 1))  # more than that makes no group larger
        spares = [n for n in wider if n + max(costs[0], _chunk_cost(s, qkv_rows, n)) <= room]
        ways = [_in_calls(_shrinking(s.heads, n, largest), s.heads + room, costs) for n in (spare, *spares)]
        if few := [way for way in ways if _count(way) <= most_calls]:
            return min(few, key=lambda way: (len(way), _count(way)))
    return min(ways, key=_count)


def _few_calls(s: Sizes) -> Group:
    """Of all heads, where a quantising kernel's workspace is the peak. The answers pile up, so the calls shrink."""
    costs = _call_costs(s, s.heads, s.rows)
    if costs[-1] < 2 * s.heads or s.scores:
        return (s.heads,)
    ways = (_calls(s.heads, room, costs, freed=0) for room in range(s.heads, int(costs[-1]) + 2))
    return next(calls for calls in ways if len(calls) <= tuning.FEW_CALLS)


def _in_calls(sizes: Sequence[int], room: float, costs: Sequence[float]) -> list[Group]:
    """Each call frees its q, k and v, so the next one may be larger."""
    return [_calls(size, room - sum(sizes[:at]) - 3 * size, costs, freed=3) for at, size in enumerate(sizes)]


def _calls(heads: int, room: float, costs: Sequence[float], freed: int) -> Group:
    """Each as large as the room allows. An answered head takes one head's room, and gives `freed` back."""
    calls: list[int] = []
    while (done := sum(calls)) < heads:
        calls.append(min(max(1, bisect(costs, room + (freed - 1) * done)), heads - done))
    return tuple(calls)


def _call_costs(s: Sizes, most_heads: int, queries: int) -> list[float]:
    """What a call of 1, 2 and more heads holds, in units of one head's output."""
    gathered = queries < s.rows
    return [attention_bytes(s, n, queries) / _head_bytes(s) + n * gathered for n in range(1, most_heads + 1)]


def _chunk_cost(s: Sizes, rows: int, spare: int) -> float:
    """The same of the input and output of one chunk, in the first and largest group."""
    rows, group = min(rows, s.rows), replace(s.cast_ahead(), heads=(s.heads + spare) // 3)
    return (rows * s.hidden * s.itemsize + module_bytes(group, rows, "qkv_proj")) / _head_bytes(s)


def _head_bytes(s: Sizes) -> int:
    return max(s.rows, 1) * s.head_dim * s.itemsize


def _count(groups: Sequence[Group]) -> int:
    return sum(map(len, groups))


def _shrinking(heads: int, spare: int, largest: int) -> tuple[int, ...]:
    """A group needs three times its output. The outputs pile up, so later groups are smaller."""
    groups: list[int] = []
    while (done := sum(groups)) < heads:
        groups.append(min((heads + spare - done) // 3, largest, heads - done))
    return tuple(groups)


def _even(heads: int, largest: int) -> tuple[int, ...]:
    return tuple(last - first for first, last in even_spans(heads, largest))


def _largest_call(s: Sizes, chunk_tokens: int) -> tuple[int, int]:
    """The most heads, and the most queries."""
    rows = max(s.rows, 1)
    if s.override:  # another node's kernel may be sparse or windowed, and need all queries in their places
        queries = rows
    elif s.scores:
        queries = min(chunk_tokens, max(TILE, _tiles(s.hidden // tuning.SCORE_QUERY_SHARE)))
    else:  # a fused kernel gains nothing from fewer queries, and an int8 one would quantise K and V for each chunk
        queries = min(rows, max(tuning.LEAST_CHUNK, _tiles(SAGE3_SCORES // padded(rows))))
    return 1 if s.scores else max(1, ANY_KERNEL.most_heads(queries, rows, s.head_dim)), queries


def _tiles(rows: int) -> int:
    """Rounded down to whole tiles."""
    return rows // TILE * TILE
