"""The parts of mode `sparse`: the order of the rows, the survey against kitchen's kernel, and the allocation."""

import itertools

import comfy_kitchen
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from h3_common.model.schedule import Schedule
from h3_kit.given_attention import kept_tiles
from h3_strict_backend import tuning
from h3_strict_backend.kernels.workspace import CallSize
from h3_strict_backend.sparse import sol, survey
from h3_strict_backend.sparse.allocation import DENSE, Allocation
from h3_strict_backend.sparse.ledger import Ledger, Timing
from h3_strict_backend.sparse.order import TILE, Order, in_strips
from h3_strict_backend.sparse.steps import dense_steps

CPU = torch.device("cpu")


def drifting(rows, heads, seed=0, head_dim=16):
    """q, k and v as `[heads, rows, head_dim]`, in which neighbouring rows are alike and the keys have a large mean."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(3 * heads, head_dim, rows // 40 + 2, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, rows, mode="linear").mT.reshape(3, heads, rows, head_dim)
    q, k, v = 2 * smooth + torch.randn(smooth.shape, generator=generator)
    return q, k + 3, v


class TestOrder:
    @given(st.tuples(st.integers(1, 9), st.integers(1, 19), st.integers(1, 19)), st.integers(0, 70), st.integers(0, 70))
    def test_only_the_picture_moves_and_all_before_it_is_exact(self, grid, text, sound):
        rows = text + sound + grid[0] * grid[1] * grid[2]
        order = Order.of(grid, sound, rows, CPU)
        assert order.rows.sort().values.tolist() == list(range(rows))
        assert order.rows[: text + sound].tolist() == list(range(text + sound))
        assert text + sound <= order.exact_tiles * TILE < text + sound + TILE

    def test_a_tile_is_a_square_that_touches_the_next(self):
        grid, tile = (3, 24, 32), (1, 8, 8)
        places = torch.stack(torch.unravel_index(in_strips(grid, CPU), grid), 1).view(-1, TILE, 3)
        assert (places.amax(1) - places.amin(1) + 1).unique(dim=0).tolist() == [list(tile)]
        assert ((places.amin(1).diff(dim=0) / torch.tensor(tile)).abs().sum(1) == 1).all()


@pytest.mark.parametrize("dtype, within", [(torch.float32, 0.001), (torch.bfloat16, 0.02), (torch.float16, 0.02)])
def test_the_survey_foretells_kitchens_error_and_work_at_every_threshold(dtype, within):
    order = Order.of((3, 13, 15), 30, 655, CPU)
    q, k, v = (x.to(dtype) for x in drifting(655, 2))
    picture, sound = survey.sample(order, 2, seed=0)
    assert picture[0].tolist() == list(range(70, 655))  # With so few heads, the sample is the whole picture.
    found = survey.Survey(q, k, v, order, picture, sound)
    exact = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())[:, order.rows]
    copies = [x[:, order.rows].transpose(0, 1)[None].contiguous() for x in (q, k, v)]
    lengths = torch.tensor([TILE] * 10 + [15.0])
    for option, threshold in enumerate(tuning.THRESHOLDS, 1):
        answer = sol.attend(*copies, threshold, order.exact_tiles)[0]
        true = (answer.transpose(0, 1) - exact)[:, 70:].norm(dim=(1, 2)) / exact[:, 70:].norm(dim=(1, 2))
        assert found.options.squared_errors[:, option].sqrt() == pytest.approx(true, abs=within)
        picture_error, sound_error = found.squared_errors(answer[order.rows.argsort()]).sqrt()
        assert picture_error == pytest.approx(true, abs=within)
        assert sound_error.max() < within
        kept = kept_tiles(*copies[:2], threshold, [0, 2], [0, 2]).float() @ lengths / 655
        assert found.options.shares[:, option] == pytest.approx(kept[:, torch.arange(70, 655) // TILE].mean(1))
    assert true.min() > 0.1


def test_the_judges_count_of_tiles_is_kitchens():
    q, k, _ = (x.transpose(0, 1)[None] for x in drifting(655, 2, head_dim=128))
    marks = torch.nn.functional.one_hot(torch.arange(655) // TILE, 128).float()[None, :, None].expand_as(q)
    reached = comfy_kitchen.sol_attn(q, k, marks, 0.5, 0.01, [0, 1], [0, 2], tail=False)[0, ::TILE, :, :11] > 0
    assert torch.equal(reached.transpose(0, 1), kept_tiles(q, k, 0.5, [0, 1], [0, 2]))
    assert 0.3 < reached.float().mean() < 0.8


def test_the_sample_reaches_every_frame_line_and_column_of_a_real_clip():
    grid = 107, 24, 42
    order = Order.of(grid, 1206, 109_062, CPU)
    picture, sound = survey.sample(order, 56, seed=3)
    reached = torch.unravel_index(order.rows[picture] - 1206, grid)
    assert tuple(len(axis.unique()) for axis in reached) == grid
    assert 0 <= sound.min() <= sound.max() < 1206


def curves(heads, seed):
    """Heads whose errors differ a hundredfold."""
    generator = torch.Generator().manual_seed(seed)
    shares = torch.tensor([1, 0.6, 0.4, 0.25, 0.1]) ** (0.7 + 0.6 * torch.rand(heads, 1, generator=generator))
    return survey.Options((10 ** (-2 * torch.rand(heads, 1, generator=generator)) * (1 - shares)) ** 2, shares)


def allocated(options, bound, groups=None, earlier=None, neighbour=None):
    heads = len(options.shares)
    allocation = Allocation(heads, bound, earlier, neighbour)
    parts = zip(*(table.split(groups or heads) for table in options), strict=True)
    chosen = [option for part in parts for option in allocation.choose(survey.Options(*part))]
    error, share = (float(table[range(heads), chosen].mean()) for table in options)
    return allocation, chosen, error**0.5, share


class TestAllocation:
    @settings(max_examples=30)
    @given(st.integers(1, 56), st.floats(0.001, 1), st.integers(1, 9), st.sampled_from(["earlier", "neighbour", None]))
    def test_the_bound_holds_whatever_the_forecast_and_the_groups_change_nothing(self, heads, bound, groups, known):
        misleading = {known: allocated(curves(heads, 1), bound)[0]} if known else {}
        _, chosen, error, _ = allocated(curves(heads, 0), bound, **misleading)
        assert error <= bound * 1.0001
        assert allocated(curves(heads, 0), bound, groups, **misleading)[1] == chosen

    @pytest.mark.parametrize("seed", range(3))
    def test_once_the_heads_are_known_it_is_close_to_the_least_work(self, seed):
        options = curves(6, seed)
        every = torch.tensor(list(itertools.product(range(5), repeat=6)))
        errors, shares = (table[range(6), every].mean(1) for table in options)
        share = allocated(options, 0.1, earlier=allocated(options, 0.1)[0])[3]
        assert share <= shares[errors <= 0.1**2].min() + 0.05

    def test_a_head_that_cannot_be_sparse_runs_dense(self):
        options = curves(8, 0)
        options.squared_errors[2, 1:], options.squared_errors[5, 1:] = 0.9, torch.inf
        chosen = allocated(options, 0.17)[1]
        assert [head for head, option in enumerate(chosen) if option == DENSE] == [2, 5]

    def test_the_kernels_own_rounding_comes_out_of_the_next_allowance(self):
        options = curves(56, 0)
        first, chosen, _, _ = allocated(options, 0.17)
        first.learn(chosen, torch.full((56,), 0.12**2))
        for known in ("earlier", "neighbour"):
            _, then, error, _ = allocated(options, 0.17, **{known: first})
            sparse = sum(option != DENSE for option in then) / 56
            assert 0.15**2 < error**2 + sparse * 0.12**2 * (sum(map(bool, chosen)) / 56) <= 0.17**2


@pytest.mark.parametrize(
    "steps, part, dense",
    [(1, None, 1), (4, None, 1), (5, None, 1), (8, None, 2), (20, None, 4), (20, (0, 11), 4), (8, (4, 9), 0)],
)
def test_the_dense_start(steps, part, dense):
    whole = Schedule.even(steps)
    assert dense_steps(Schedule(whole.sigmas[slice(*part)]) if part else whole) == dense


def test_the_time_saved_is_at_the_usual_pace_of_the_dense_calls():
    warming_up, usual, half_the_heads = Timing(9.0, 100), Timing(2.0, 100), Timing(1.0, 50)
    ledger = Ledger(dense_timings=[warming_up, usual, half_the_heads], sparse_timings=[Timing(0.75, 100)] * 4)
    assert ledger.seconds_saved() == pytest.approx(4 * 1.25)
    assert Ledger(sparse_timings=ledger.sparse_timings).seconds_saved() is None


@pytest.mark.parametrize("rows", [1000, 15_399, 37_710, 109_062, 299_521])
@pytest.mark.parametrize("heads", [1, 6])
def test_the_declared_workspace_is_what_the_cuda_kernel_plans(rows, heads):
    from comfy_kitchen.backends import cuda

    if not hasattr(cuda._C, "sol_attn_plan"):
        pytest.skip("needs kitchen's CUDA extension, though no GPU")
    size = CallSize(heads, rows, rows, 128, 2)
    planned = cuda._C.sol_attn_plan(1, rows, heads)["total"] + 4 * size.key_bytes
    assert planned <= sol.workspace(size) <= 1.1 * planned
