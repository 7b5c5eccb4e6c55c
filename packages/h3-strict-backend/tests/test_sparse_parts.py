"""The parts of mode `sparse`: the order of the rows, the choice of a form, the dense start, and the kit's stand-in."""

import math

import comfy.samplers
import comfy_kitchen
import pytest
import torch
from comfy.ldm.minimax.model import PackedLayout
from hypothesis import given
from hypothesis import strategies as st

from h3_common.model.bounds import CallSize
from h3_common.model.schedule import Schedule
from h3_kit import plain_sol
from h3_strict_backend import tuning
from h3_strict_backend.reference import PICTURE, REFERENCE_VIDEO, SOUND
from h3_strict_backend.sparse import sol
from h3_strict_backend.sparse.call import checked_queries
from h3_strict_backend.sparse.choice import choose, dense_steps, roughness
from h3_strict_backend.sparse.order import Order, in_cubes, pieces_of
from h3_strict_backend.sparse.sol import TILE

CPU = torch.device("cpu")
GRIDS = st.tuples(st.integers(1, 9), st.integers(1, 11), st.integers(1, 11))


def layout_of(grid, references=(), text=7, ticks=5):
    """A reference of one frame is a still."""
    refs = [
        {"kind": "video" if t > 1 else "image", "latent_t": t, "latent_h": 2 * h, "latent_w": 2 * w, "ref_audio_t": 3}
        for t, h, w in references
    ]
    return PackedLayout(text, grid[0], 2 * grid[1], 2 * grid[2], ticks, refs=refs)


def drifting(rows, heads, head_dim=128):
    """q, k and v as `[1, rows, heads, head_dim]`. Neighbouring rows are alike, and the keys have a large mean."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(3 * heads, head_dim, rows // 40 + 2, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, rows, mode="linear").view(3, 1, heads, head_dim, rows)
    q, k, v = (smooth + torch.randn(smooth.shape, generator=generator) / 2).permute(0, 1, 4, 2, 3).contiguous()
    return q, k + 3, v


class TestOrder:
    @given(GRIDS, st.lists(GRIDS, max_size=3), st.booleans())
    def test_only_videos_are_sparse_and_each_row_keeps_its_modulation(self, grid, references, sparse_references):
        layout = layout_of(grid, references)
        pieces = pieces_of(layout, sparse_references)
        order, videos = Order.of(pieces, CPU), [each for each in references if each[0] > 1 and sparse_references]
        assert [piece.grid for piece in pieces if piece.grid] == [*videos, grid]
        assert order.rows[order.places].tolist() == list(range(layout.seq_len))
        exact = layout.seq_len - sum(map(math.prod, [*videos, grid]))
        assert exact <= order.exact_tiles * TILE < exact + TILE
        for stream, (start, stop) in order.streams.items():
            rows = [row for piece in pieces if piece.stream == stream for row in range(*piece[:2])]
            assert sorted(order.rows[start:stop].tolist()) == rows
            assert stop <= exact if stream == SOUND else start >= exact
        moved = order.moved([(start, stop, torch.arange(start, stop)) for start, stop, _ in layout.segments])
        assert torch.equal(torch.cat([rows for *_, rows in moved]), order.rows)
        assert [start for start, *_ in moved] == [0, *(stop for _, stop, _ in moved[:-1])]

    def test_a_modulation_that_splits_a_video_is_not_moved(self):
        layout = layout_of((4, 4, 4))
        start, stop, _ = layout.segments[-1]
        assert Order.of(pieces_of(layout, True), CPU).moved([(start, start + 9, 0), (start + 9, stop, 1)]) is None

    def test_a_tile_is_a_cube_that_touches_the_next(self):
        grid = 8, 12, 16
        places = torch.stack(torch.unravel_index(in_cubes(grid, CPU), grid), 1).view(-1, TILE, 3)
        assert (places.amax(1) - places.amin(1) + 1).unique(dim=0).tolist() == [[4, 4, 4]]
        assert (places.amin(1).diff(dim=0).abs().sum(1) == 4).all()

    @pytest.mark.parametrize("text", [1, 54, 100])
    def test_cubes_start_where_the_kernels_tiles_do(self, text):
        layout = layout_of((8, 8, 8), [(4, 8, 4)], text)
        order = Order.of(pieces_of(layout, True), CPU)
        tiles = order.rows[order.exact_tiles * TILE :].split(TILE)
        cubes = [[len(axis.unique()) for axis in layout.position_ids[tile].T] == [4, 4, 4] for tile in tiles]
        assert cubes.count(False) <= 2  # Each video's last cube is spread over the tiles at its ends.

    def test_the_check_reaches_every_frame_line_and_column_of_a_real_clip(self):
        layout = layout_of((107, 24, 42), [(37, 15, 27)], ticks=603)
        order = Order.of(pieces_of(layout, True), CPU)
        sample = checked_queries(order, 56)
        assert sample.rows.shape == (56, 128)
        checked = dict(zip(sample.counts, order.rows[sample.rows].split(list(sample.counts.values()), 1), strict=True))
        for stream, grid in ((PICTURE, [107, 24, 42]), (REFERENCE_VIDEO, [37, 15, 27])):
            assert [len(axis.unique()) for axis in layout.position_ids[checked[stream].flatten()].T] == grid


class TestChoice:
    ROUGHNESS = st.dictionaries(st.sampled_from(list(tuning.FORMS)), st.floats(1e-3, 2), min_size=1)

    @given(ROUGHNESS, st.floats(0.001, 1), st.integers(12_288, 300_000), st.floats(0, 1))
    def test_it_keeps_the_ceiling_and_is_faster_than_dense(self, block, ceiling, rows, pairs):
        if choice := choose(block, ceiling, rows, pairs):
            assert -math.log(choice.kept) * block[choice.form] <= ceiling * 1.0001
            assert 1.26 * (1 - pairs * (1 - choice.kept)) + 2500 / rows < 1  # as published for an RTX 4090

    def test_an_accurate_block_is_not_pushed_up_to_the_ceiling(self):
        block = {tuning.PLAIN: roughness(0.04, 0.13)}
        assert choose(block, 0.17, 37_710, 1) == choose(block, 1, 37_710, 1)
        assert choose(block, 0.17, 37_710, 1).error < 0.06

    def test_regrouping_must_earn_its_time_which_a_longer_clip_does(self):
        block = {tuning.EXTRA_KEYS: 0.07, tuning.REGROUPED: 0.055}
        forms = [choose(block, 0.17, rows, 1).form for rows in (15_399, 109_062)]
        assert forms == [tuning.EXTRA_KEYS, tuning.REGROUPED]

    def test_a_rough_block_or_one_with_no_form_is_dense(self):
        assert [choose(block, 0.17, 109_062, 1) for block in ({tuning.PLAIN: 0.5}, {})] == [None, None]


@pytest.mark.parametrize(
    "scheduler, steps, part, adds_noise, dense",
    [
        *(("simple", steps, (0, None), True, dense) for steps, dense in ((1, 1), (4, 1), (5, 1), (8, 2), (20, 4))),
        *((name, 8, (0, 5), True, 2) for name in ("simple", "kl_optimal", "beta", "normal")),
        *((name, 20, (0, 11), True, 4) for name in ("simple", "kl_optimal")),
        ("ddim_uniform", 4, (0, None), True, 1),
        ("simple", 8, (4, None), True, 0),  # an upscale
        ("simple", 20, (4, None), False, 0),
        ("simple", 20, (2, None), False, 2),
    ],
)
def test_the_dense_start(model, scheduler, steps, part, adds_noise, dense):
    sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), scheduler, steps)
    assert dense_steps(Schedule(tuple(sigmas[slice(*part)].tolist())), adds_noise) == dense


class TestTheStandIn:
    @pytest.mark.parametrize("routing", [{"tau": 0.5}, {"topk_ratio": 0.2}])
    def test_in_its_plain_form_it_is_kitchens_reference(self, routing):
        inputs, settings = drifting(655, 2), {"sink_blocks": [0, 2], "sink_q": [1, 2], **routing}
        answer, share = plain_sol.attend(*inputs, **settings)
        assert torch.allclose(answer, comfy_kitchen.sol_attn(*inputs, **settings), atol=1e-4)
        assert 0.3 < share < 0.8

    @pytest.mark.parametrize("form", [{"token_aug": 64}, {"key_order_from": 128}])
    def test_its_other_forms_keep_the_exact_rows_and_lower_the_error_of_scattered_ones(self, form):
        q, k, v = drifting(1280, 1)
        scattered = torch.randperm(1280, generator=torch.Generator().manual_seed(0))
        inputs = [x[:, scattered] for x in ((k - 3) / 2 + q / 4, k, v)]
        exact = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)
        settings = {"sink_blocks": [0, 2], "sink_q": [0, 2], "topk_ratio": 0.1}
        plain, better = (plain_sol.attend(*inputs, **settings, **more)[0] - exact for more in ({}, form))
        assert better[:, :128].abs().max() < 1e-4
        assert better.norm() < plain.norm()

    @pytest.mark.parametrize("kept", [0.03, 0.2, 0.5])
    def test_the_receipts_share_is_no_more_than_is_left_out(self, kept):
        order = Order.of(pieces_of(layout_of((8, 16, 17)), True), CPU)
        exact = [0, order.exact_tiles]
        _, share = plain_sol.attend(*drifting(order.length, 1, 16), topk_ratio=kept, sink_blocks=exact, sink_q=exact)
        assert 1 - share - 0.1 < order.left_out(kept) <= 1 - share


@pytest.mark.parametrize("rows", [15_399, 37_710, 109_062, 299_000])
@pytest.mark.parametrize("heads", [7, 56])
def test_the_declared_workspace_covers_what_the_cuda_kernel_plans(rows, heads):
    from comfy_kitchen.backends import cuda

    if not hasattr(cuda._C, "sol_attn_plan"):
        pytest.skip("needs kitchen's CUDA extension, though no GPU")
    planned = cuda._C.sol_attn_plan(1, rows, heads, token_aug=64)["total"]
    assert planned <= sol.workspace(CallSize(heads, rows, rows, 128, 2)) <= 1.2 * planned
