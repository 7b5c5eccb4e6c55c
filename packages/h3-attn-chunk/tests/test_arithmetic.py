"""Cuts, limits and the choice of mode at the real widths. Nothing is allocated."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from h3_attn_chunk.chunked.attention import attend_group
from h3_attn_chunk.chunked.queries import QueryChunks
from h3_attn_chunk.planning.advice import advice
from h3_attn_chunk.planning.costs import Cost
from h3_attn_chunk.planning.cuts import cut
from h3_attn_chunk.planning.peak import peak_bytes
from h3_attn_chunk.planning.ways import ways
from h3_attn_chunk.settings import MODES, Settings
from h3_attn_chunk.state import fresh
from h3_common.memory import limits
from h3_common.memory.sizes import Sizes

REAL = Sizes(37_710, 5376, 56, 128, 14336, itemsize=2)
GIB = 2**30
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


@given(st.integers(1, 2 * 10**6), st.integers(1, 96), TOKENS, st.booleans(), st.booleans())
def test_any_cut_covers_the_heads_within_the_limits(rows, heads, tokens, offloads, scores):
    both = cut(replace(REAL, rows=rows, heads=heads, scores=scores), tokens, offloads)
    for cuts in (both.sliced, both.unsliced):
        assert sum(cuts.groups) == heads
        assert min(*cuts.groups, cuts.heads, cuts.queries) >= 1
        assert cuts.rows <= both.rows <= tokens
        assert both.rows * max(2 * 14336, 3 * heads * 128) < 2**31
        assert (rows + 127) // 128 * 128 * max(cuts.groups) * 128 < 2**31


@pytest.mark.parametrize("rows", [73_774, 74_899, 99_865, 199_729, 299_521, 1_200_000])
def test_no_attention_call_crosses_32_bits(rows):
    both = cut(replace(REAL, rows=rows), 65536, offloads=False)
    x = torch.empty(rows, 5376, device="meta")
    for cuts in (both.sliced, both.unsliced):
        for heads in set(cuts.groups):

            def project(span, heads=heads):
                return x.new_empty(3, span[1] - span[0], heads * 128)

            attend_group(x, (heads, 128), cuts, project, lambda *_: None, checked_kernel)

    fused = (part.view(1, rows, 56, 128).transpose(1, 2) for part in x.new_empty(rows, 21504).split(7168, dim=1))
    QueryChunks(65536, fresh("normal", 65536))(checked_kernel, *fused, 56, skip_reshape=True)


@pytest.mark.parametrize("rows", [37_710, 109_062])
def test_the_cuts_are_sized_for_the_gpu_targets(rows):
    widths = [peak_bytes(replace(REAL, rows=rows), mode) / (rows * 10_752) for mode in MODES]
    assert widths[0] > 12
    assert widths[1] <= 3.3
    assert widths[2] <= 1.8


@pytest.mark.parametrize("rows", [37_710, 109_062])
def test_bypass_adapters_are_within_their_targets_at_full_width(rows):
    plain = replace(REAL, rows=rows, bypassed=("qkv_proj", "out_proj", "fc1", "fc2"), bypass_rank=128)
    assert peak_bytes(plain, "low_vram") / plain.width_bytes <= 3.3
    assert peak_bytes(plain, "low_vram", costs=Cost.UNSLICED_QKV) / plain.width_bytes <= 5.5


def test_the_copy_of_a_weight_that_is_cast_is_counted():
    assert peak_bytes(replace(REAL, cast=2), "low_vram") >= peak_bytes(REAL, "low_vram") + 3 * 7168 * 5376 * 2


@given(st.sampled_from(MODES), st.integers(1, 300_000), TOKENS)
def test_auto_offers_ever_smaller_ways_under_its_ceiling(ceiling, rows, tokens):
    offered = ways(Settings(chunk_tokens=tokens, ceiling=ceiling), replace(REAL, rows=rows))
    assert all(MODES.index(way["mode"]) >= MODES.index(ceiling) and way["chunk_tokens"] <= tokens for way in offered)
    assert all(later["peak_bytes"] < earlier["peak_bytes"] for earlier, later in pairwise(offered))


def test_auto_chunks_where_the_stock_block_would_overflow():
    assert [ways(Settings(), replace(REAL, rows=rows))[0]["mode"] for rows in (74_898, 74_899)] == list(MODES[:2])


@given(
    st.sampled_from(MODES),
    TOKENS,
    st.integers(300, 300_000),
    st.integers(-GIB, 20 * GIB),
    st.booleans(),
    st.sampled_from(Cost),
)
def test_advice_names_a_setting_that_needs_less_or_says_that_none_does(mode, tokens, rows, free, on_cpu, costs):
    sizes, mode = replace(REAL, rows=rows, on_cpu=on_cpu), mode.removeprefix("ultra_" * on_cpu)
    text = advice(mode, tokens, sizes, free, costs).partition(" rows. ")[2]
    if named := re.findall(r"(\w+) with chunk_tokens (\d+)", text):
        ((better, fewer),) = named
        assert peak_bytes(sizes, better, int(fewer), costs) < peak_bytes(sizes, mode, tokens, costs)
    else:
        assert text.startswith("No other setting would need less")


@pytest.mark.parametrize(
    ("failed", "sizes", "free", "advised"),
    [
        ("normal", REAL, 3, "low_vram"),
        ("normal", REAL, 100, "low_vram"),
        ("normal", replace(REAL, scores=1), 12, "normal"),
        ("low_vram", REAL, 1, "ultra_low_vram"),
    ],
)
def test_advice_fits_and_needs_less_than_what_failed(failed, sizes, free, advised):
    mode, tokens = re.search(r"Mode (\w+) with chunk_tokens (\d+)", advice(failed, 8192, sizes, free * GIB)).groups()
    assert mode == advised
    assert peak_bytes(sizes, mode, int(tokens)) < min(free * GIB, peak_bytes(sizes, failed, 8192))


def test_advice_when_no_mode_fits():
    text = advice("ultra_low_vram", 8192, REAL, GIB / 4)
    rows = int(re.search(r"up to ([\d,]+) rows", text)[1].replace(",", ""))
    assert GIB / 5 < peak_bytes(replace(REAL, rows=rows), "ultra_low_vram", 256) < GIB / 4
