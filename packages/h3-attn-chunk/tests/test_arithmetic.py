"""Cuts, limits and the choice of mode at the real widths. Nothing is allocated."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from h3_attn_chunk.chunked.attention import answer, projected
from h3_attn_chunk.chunked.queries import QueryChunks
from h3_attn_chunk.planning.cuts import Grade, cut
from h3_attn_chunk.planning.hindrances import Hindrance as H
from h3_attn_chunk.planning.ways import grades, peak_bytes
from h3_attn_chunk.settings import MODES, ChunkSettings
from h3_attn_chunk.state import fresh
from h3_common.memory.sizes import FUSED, Sizes
from h3_common.model import limits
from h3_common.model.bounds import SAGE, SOL, kernel_workspace

REAL = Sizes(37_710, 5376, 56, 128, 14336, itemsize=2)
LEAN = Grade("low_vram", 8192)
TOKENS = st.integers(256, 65536)


def reach(tensor):
    """One past the largest offset that a kernel computes, with rows padded to its tile."""
    return -(-tensor.shape[2] // 128) * 128 * tensor.stride(2)


def checked_kernel(q, k, v, *_, **__):
    assert max(map(reach, (q, k, v))) < 2**31
    assert q.shape[1] * q.shape[2] * k.shape[2] < 56 * 73_774**2
    return q.new_empty(1, q.shape[2], q.shape[1] * q.shape[3])


@given(st.integers(1, 10**6), TOKENS)
@example(257, 256)
def test_spans_cover_the_rows_in_the_fewest_chunks(count, most):
    found = limits.spans(count, most)
    assert [start for start, _ in found] == [0, *(stop for _, stop in found[:-1])]
    assert (found[-1][1], len(found)) == (count, -(-count // most))
    assert all(min(count, 64) <= stop - start <= most for start, stop in found)


@given(
    st.integers(1, 2 * 10**6),
    st.integers(1, 96),
    st.builds(Grade, st.sampled_from(MODES[1:]), TOKENS, st.integers(0, 5)),
    st.sampled_from(["pytorch", "split"]),
    st.sampled_from([H.NONE, H.UNSLICED_QKV]),
)
def test_any_cut_covers_the_heads_within_the_limits(rows, heads, grade, kernel, hindrance):
    cuts = cut(replace(REAL, rows=rows, heads=heads, kernel=kernel), grade, hindrance)
    assert sum(map(sum, cuts.groups)) == heads
    assert min(*map(min, cuts.groups), cuts.queries) >= 1
    assert cuts.mlp_rows <= grade.chunk_tokens
    assert cuts.mlp_rows * 2 * 14336 < 2**31
    assert min(rows, cuts.qkv_rows) * 3 * max(map(sum, cuts.groups)) * 128 < 2**31
    assert (rows + 127) // 128 * 128 * max(map(sum, cuts.groups)) * 128 < 2**31


@pytest.mark.parametrize("rows", [74_899, 99_865, 199_729, 299_521, 1_200_000])
def test_no_attention_call_crosses_32_bits(rows):
    sizes, x = replace(REAL, rows=rows), torch.empty(rows, 5376, device="meta")
    offered = [grade for grade in grades(ChunkSettings(), sizes) if grade.groups]
    for cuts in [cut(sizes, LEAN, H.UNSLICED_QKV), *(cut(sizes, grade) for grade in (LEAN, offered[0], offered[-1]))]:
        calls = max(cuts.groups, key=max)

        def project(span, calls=calls):
            return [x.new_empty(span[1] - span[0], 3 * sum(calls) * 128)]

        for qkv in projected(x, calls, 128, replace(cuts, qkv_rows=max(cuts.qkv_rows, rows // 2)), project):
            answer(qkv, cuts, nothing, checked_kernel)

    fused = (part.view(1, rows, 56, 128).transpose(1, 2) for part in x.new_empty(rows, 21504).split(7168, dim=1))
    QueryChunks(65536, fresh("normal", 65536))(checked_kernel, *fused, 56, skip_reshape=True)


def nothing(*_):
    pass


@pytest.mark.parametrize("rows", [37_710, 109_062])
def test_the_cuts_are_sized_for_the_gpu_targets(rows):
    widths = [peak_bytes(replace(REAL, rows=rows), Grade(mode, 8192)) / (rows * 10_752) for mode in MODES]
    assert widths[0] > 12
    assert widths[1] <= 3.3
    assert widths[2] <= 1.8


@pytest.mark.parametrize("rows", [37_710, 109_062])
def test_bypass_adapters_are_within_their_targets_at_full_width(rows):
    plain = replace(REAL, rows=rows, bypassed=("qkv_proj", "out_proj", "fc1", "fc2"), bypass_rank=128)
    assert peak_bytes(plain, LEAN) / plain.width_bytes <= 3.3
    assert peak_bytes(plain, LEAN, H.UNSLICED_QKV) / plain.width_bytes <= 5.5


def test_the_copy_of_a_weight_that_is_cast_is_counted():
    cast = replace(REAL, format=REAL.weights._replace(kept=2))
    assert peak_bytes(cast, LEAN) >= peak_bytes(REAL, LEAN) + 3 * 7168 * 5376 * 2


def fewest_cuts(sizes, widths, found=H.NONE):
    return next(g for g, peak in grades(ChunkSettings(), sizes, found).items() if peak <= widths * sizes.width_bytes)


@pytest.mark.parametrize("rows", [4_000, 15_399, 37_710, 70_000])
@pytest.mark.parametrize("widths", [7, 8, 10.5, 12])
def test_a_clip_that_is_a_little_too_large_gets_only_its_mlp_cut(rows, widths):
    sizes = replace(REAL, rows=rows)
    cuts = cut(sizes, fewest_cuts(sizes, widths))
    assert len(limits.spans(rows, cuts.mlp_rows)) in (2, 3)
    assert (cuts.groups, cuts.kernel_calls(rows), cuts.qkv_rows, cuts.edge_rows) == (((56,),), 1, rows, rows)


def test_beside_a_quantising_kernel_the_heads_get_a_few_calls_before_they_get_groups():
    sizes = replace(REAL, rows=15_399, kernel=SAGE)
    cuts = cut(sizes, fewest_cuts(sizes, 7.6))
    assert (len(cuts.groups), cuts.kernel_calls(sizes.rows), len(limits.spans(sizes.rows, cuts.mlp_rows))) == (1, 4, 3)


def test_heads_are_in_as_few_groups_as_fit():
    counts = [len(cut(REAL, fewest_cuts(REAL, tenths / 10)).groups) for tenths in range(70, 39, -1)]
    assert counts == sorted(counts)
    assert set(counts) == {1, 2, 3, 5}


@pytest.mark.parametrize("rows", [15_399, 37_710, 63_192, 109_062])
def test_the_kernel_of_strict_attention_gets_at_most_nine_calls_a_block_so_that_its_trials_fit_in_ten(rows):
    sizes = replace(REAL, rows=rows, override=FUSED, workspace=partial(kernel_workspace, SOL))
    for grade in {LEAN, *(grade for grade in grades(ChunkSettings(), sizes) if grade.groups)}:
        assert cut(sizes, grade).kernel_calls(rows) <= 9


@given(st.sampled_from(MODES), st.integers(1, 300_000), TOKENS, st.sampled_from(H))
def test_auto_offers_ever_smaller_ways_under_its_ceiling_and_cuts_theirs_last(ceiling, rows, tokens, found):
    offered = grades(ChunkSettings(chunk_tokens=tokens, ceiling=ceiling), replace(REAL, rows=rows), found)
    chunked = [grade for grade in offered if grade.chunks_blocks]
    assert chunked
    assert all(MODES.index(grade.mode) >= MODES.index(ceiling) for grade in offered)
    assert all(grade.chunk_tokens <= tokens or (tokens >= 8192 and ceiling == "normal") for grade in offered)
    assert all(offered[b] < offered[a] and a.cuts_theirs <= b.cuts_theirs for a, b in pairwise(chunked))


def test_auto_chunks_where_the_stock_block_would_overflow():
    assert [fewest_cuts(replace(REAL, rows=rows), 99).mode for rows in (74_898, 74_899)] == list(MODES[:2])
    long = replace(REAL, rows=109_062)
    assert fewest_cuts(long, 99, H.THEIR_MLP).cuts_theirs
    assert not fewest_cuts(long, 99, H.THEIR_OVERRIDE).cuts_theirs
