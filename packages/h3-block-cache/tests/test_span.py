import pytest
import torch

from h3_block_cache._common.caching.cache import usual_plan
from h3_block_cache._common.model.rows import Rows
from h3_block_cache._common.model.schedule import Schedule
from h3_block_cache._common.run.storage import Store
from h3_block_cache.cache import SpanResiduals
from h3_block_cache.profiles import PROFILES, choose


def part(steps, first=0, last=None):
    return Schedule(Schedule.even(steps).sigmas[first:last])


@pytest.mark.parametrize(
    ("asked", "schedule", "chosen", "why"),
    [
        ("auto", part(4), "4-step LoRA", "a whole run of 4 steps"),
        ("auto", part(8), "8-step LoRA", "a whole run of 8 steps"),
        ("auto", part(8, last=5), "standard", "any run"),
        ("auto", part(6), "standard", "any run"),
        ("4-step LoRA", part(4), "4-step LoRA", "as you asked"),
        ("8-step LoRA", part(8), "8-step LoRA", "as you asked"),
        ("standard", part(8), "standard", "as you asked"),
        ("8-step LoRA", part(9), "standard", "9 steps"),
        ("4-step LoRA", part(8, last=5), "standard", "needs a whole run"),
        ("4-step LoRA", part(8, first=4), "standard", "needs a whole run"),
        ("4-step LoRA", Schedule((1, 0.9, 0.9, 0.5, 0)), "standard", "needs a whole run"),
        ("4-step LoRA", part(8), "standard", "does not apply"),
    ],
)
def test_a_few_step_profile_needs_its_exact_schedule(asked, schedule, chosen, why):
    profile, reason = choose(asked, schedule)
    assert profile.name == chosen
    assert why in reason


@pytest.mark.parametrize(
    ("name", "steps", "planned"),
    [("4-step LoRA", 4, [2]), ("8-step LoRA", 8, [2, 4]), ("standard", 20, [*range(2, 17, 2)]), ("standard", 4, [])],
)
def test_what_each_profile_plans(name, steps, planned):
    assert usual_plan(PROFILES[name].limits, steps).steps == planned


@pytest.mark.parametrize(
    ("depth", "expected"), [(50, range(3, 47)), (12, range(1, 11)), (3, range(1, 2)), (2, range(0))]
)
def test_bounds_are_fractions_of_the_depth(depth, expected):
    assert PROFILES["standard"].span(depth) == expected


@pytest.mark.parametrize(("trend", "sound"), [(1.0, 6.0), (0.5, 6.5)])
def test_a_residual_that_is_a_line_in_time_is_forecast_exactly_from_blocks_that_write_in_place(trend, sound):
    schedule, store = part(8), Store("auto")
    residuals = SpanResiduals("condition", store)
    for step in (0, 1, 3):
        hidden = torch.full((5, 4), float(step))
        residuals.enter(hidden)
        residuals.leave(step, hidden.add_(2 + 8 * schedule.time(step)), Rows(3, 2))
    residuals.add_forecast(forecast := torch.zeros(5, 4), Rows(3, 2), schedule, 4, trend)
    torch.testing.assert_close(forecast, torch.tensor([sound, sound, 6, 6, 6])[:, None].expand(5, 4))
    assert store.peak_bytes == 2 * hidden.nbytes


def test_a_residual_that_is_not_finite_ends_the_residuals():
    residuals = SpanResiduals("condition", Store("auto"))
    for step, value in enumerate((1.0, torch.inf)):
        residuals.enter(torch.zeros(2, 2))
        residuals.leave(step, torch.full((2, 2), value), Rows(1, 1))
    assert residuals.steps == []
