"""How a block is cut into chunks of rows and groups of heads. The memory formula uses the same cuts as the run."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .. import tuning
from .._common.memory.footprint import attention_bytes
from .._common.memory.sizes import Sizes
from .._common.model.limits import ANY_KERNEL, OFFSET_LIMIT, SAGE3_SCORES, TILE, Span, even_spans, padded, spans
from ..settings import LOW, ULTRA
from .hindrances import Hindrance as H

AS_THE_MODE_SAYS = 0  # of `Grade.groups`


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
    groups: tuple[int, ...]  # heads whose q, k and v exist at one time
    heads: int  # the most in one attention call
    queries: int  # the most in one attention call

    def qkv_chunks(self, rows: int) -> list[Span]:
        """A chunk of less than a tile has no rows to spare for a very short last one, so those are all of one size."""
        return spans(rows, self.qkv_rows) if self.qkv_rows >= TILE else even_spans(rows, self.qkv_rows)

    def keeps_input(self, rows: int) -> bool:
        """Whether the normalised input is kept for all groups. That costs a width, and saves computing it for each."""
        return self.qkv_rows >= rows and len(self.groups) > 1

    def kernel_calls(self, rows: int, group: int) -> int:
        return -(-group // self.heads) * -(-rows // self.queries)


@lru_cache(maxsize=256)  # every block of a run asks the same
def cut(s: Sizes, grade: Grade, hindrances: H = H.NONE) -> Cuts:
    """`hindrances` are those in force."""
    rows, (mlp_rows, lean_rows) = max(s.rows, 1), _chunk_rows(s, grade, hindrances)
    most_heads, queries = _largest_call(s, grade.chunk_tokens)
    largest_buffer = max(1, (OFFSET_LIMIT - 1) // (padded(rows) * s.head_dim))  # in heads
    # Beside a kernel that gets all heads, a plain projection on all rows is not the peak, so cutting it gains nothing.
    no_gain = H.WHOLE_KERNEL in hindrances and H.UNSLICED_QKV not in hindrances and _is_plain(s, hindrances)
    uncut = (grade.groups == 1 or no_gain) and not s.overflows

    groups: tuple[int, ...]
    if uncut or H.WHOLE_PROJECTIONS in hindrances:
        qkv_rows, groups, heads = rows, (s.heads,), most_heads
    elif hindrances & (H.UNSLICED_QKV | H.WHOLE_KERNEL):
        # All heads exist at once, so what is left to save is the size of a chunk and of a call.
        least = min(lean_rows, max(_tiles(rows // tuning.UNSLICED_CHUNK_SHARE), tuning.LEAST_UNSLICED_CHUNK))
        qkv_rows, groups = least if H.UNSLICED_QKV in hindrances else lean_rows, _even(s.heads, largest_buffer)
        heads = max(1, min(most_heads, s.heads // tuning.UNSLICED_HEAD_SHARE))
    elif grade.groups != AS_THE_MODE_SAYS:
        largest = min(-(-s.heads // grade.groups), largest_buffer // 3, s.heads if s.scores else most_heads)
        qkv_rows, groups, heads = rows, _even(s.heads, max(1, largest)), most_heads
    else:
        qkv_rows, (groups, heads) = lean_rows, _lean_groups(s, grade, largest_buffer, most_heads)

    if uncut or H.WHOLE_KERNEL in hindrances:
        heads, queries = s.heads, rows
    rotated_rows = min(mlp_rows, qkv_rows) if s.eager else rows  # the fused kernel needs no workspace
    return Cuts(mlp_rows, rows if uncut else mlp_rows, qkv_rows, rotated_rows, groups, heads, queries)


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


def _lean_groups(s: Sizes, grade: Grade, largest: int, most_heads: int) -> tuple[tuple[int, ...], int]:
    """The groups of a mode's own cuts, and the most heads in one call."""
    rows, usual = max(s.rows, 1), max(2, int(s.heads * tuning.SPARE_HEADS))
    # A small chunk_tokens asks for less memory, and so for smaller groups too.
    spare = max(2, min(3 * s.heads * grade.chunk_tokens // (2 * rows), usual))
    heads = min(spare // 2, most_heads)
    if grade.mode == ULTRA:
        size = min(largest, max(1, s.heads // tuning.OFFLOADED_GROUPS))
        return tuple(min(size, s.heads - done) for done in range(0, s.heads, size)), heads
    groups = _shrinking(s.heads, spare, largest)
    if s.workspace:  # H3 Strict Attention's kernel may be a sparse one, which leaves the card idle on a few heads
        wider = range(heads, min(usual // 2, most_heads) + 1) if grade.chunk_tokens >= tuning.DEFAULT_TOKENS else ()
        return groups, next((n for n in wider if sum(-(-size // n) for size in groups) <= tuning.MOST_CALLS), heads)
    # A quantising kernel holds several times its output. Calls that are a quarter smaller may pay for a group less.
    freed = attention_bytes(s, heads // 4, rows) // (rows * s.head_dim * s.itemsize) if heads >= 4 else 0
    fewer = _shrinking(s.heads, spare + int(freed), largest)
    return (fewer, heads - heads // 4) if len(fewer) < len(groups) and not s.on_cpu else (groups, heads)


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
