"""Which steps are skipped, and the audits behind that: numbers in, verdict out."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from h3_common.caching.cache import widest_plan
from h3_common.caching.forecast import best_bend, combine, expected_error, extrapolation, interpolation, rms
from h3_common.caching.rehearsal import SamplerTraits
from h3_common.caching.skip_plan import NOT_FINITE, TOO_FAST, TOO_FEW, TOO_NOISY, SkipLimits, SkipPlan, skipped_in_a_row
from h3_common.model.schedule import Schedule
from h3_common.node.report import duration

EULER, SECOND_ORDER, HIGHER_ORDER = {"leverage": 1.0}, {"leverage": 1.6}, {"leverage": 2.3}
ER_SDE, ANCESTRAL = {"leverage": 1.9, "fresh_noise": 0.4}, {"leverage": 1.7, "fresh_noise": 0.9}
DEFAULTS = SkipLimits(0.05, (0.1, 0.9), 2)


def plan(steps, traits=EULER, limits=DEFAULTS):
    schedule = Schedule.even(steps)
    return SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1], **traits), limits)


def skipped_under(chosen, risk):
    skipped = []
    for step in range(chosen.schedule.steps):
        if chosen.decide(step, skipped, risk(step)).skip:
            skipped.append(step)
    return skipped


@pytest.mark.parametrize(
    ("steps", "traits", "planned"),
    [
        (20, SECOND_ORDER, [2, 4, 6, 8, 10, 12, 14, 16]),
        (20, HIGHER_ORDER, [2, 4, 6, 8, 10, 12, 14, 16]),
        (20, ER_SDE, [6, 8, 10, 12, 14]),
        (20, ANCESTRAL, []),
        (8, EULER, [2, 4]),
        (8, SECOND_ORDER, [2, 4]),
        (10, EULER | {"guided": True}, [2, 4, 6]),
        (8, EULER | {"guided": True}, []),
        (7, EULER, []),
        (6, EULER, []),
        (5, EULER, []),
        (4, EULER, []),
    ],
)
def test_the_plan_at_the_defaults(steps, traits, planned):
    assert plan(steps, traits).steps == planned


def test_the_default_of_release_0_1_0_still_skips_eight_of_twenty_and_none_before_step_3():
    assert plan(20, SECOND_ORDER, SkipLimits(0.05, (0.15, 0.9), 2)).steps == [3, 4, 6, 8, 10, 12, 14, 16]


def test_a_rough_start_puts_the_skips_off():
    assert skipped_under(plan(20, SECOND_ORDER), lambda step: 0.1 if step < 4 else 0.01) == [4, 5, 7, 8, 10, 12, 14, 16]


def test_under_fresh_noise_a_refused_skip_is_put_off_and_makes_no_later_one_harder():
    assert skipped_under(plan(20, ER_SDE), lambda step: 0.06 if step < 8 else 0.045) == [8, 10, 12, 14, 16]
    assert skipped_under(plan(20, ER_SDE), lambda step: 0.06 if step < 12 else 0.045) == [12, 14, 16]


def test_a_single_skip_is_not_taken_and_the_plan_says_why():
    assert skipped_under(plan(8, EULER), lambda step: 0.2 if step < 3 else 0.01) == [3, 5]
    assert skipped_under(plan(8, EULER), lambda step: 0.2 if step < 4 else 0.01) == []
    assert (plan(6).why_none(), plan(20, ANCESTRAL).why_none()) == (TOO_FEW, TOO_NOISY)


def test_nothing_is_skipped_without_an_audit_whatever_is_allowed():
    assert skipped_under(plan(20, EULER, SkipLimits(1.0, most_in_a_row=10)), lambda step: None) == []


@pytest.mark.parametrize(("risk", "verdict"), [(0.2, TOO_FAST), (math.inf, NOT_FINITE), (math.nan, NOT_FINITE)])
def test_a_high_risk_stops_the_next_skip(risk, verdict):
    assert plan(20).decide(6, [2, 4], 0.02).skip
    assert plan(20).decide(6, [2, 4], risk)[:2] == verdict[:2]


@given(
    st.integers(1, 60),
    st.sampled_from([EULER, SECOND_ORDER, HIGHER_ORDER, ER_SDE]),
    st.lists(st.floats(0.001, 1), min_size=2, max_size=2).map(sorted),
    st.lists(st.floats(0, 1), min_size=2, max_size=2).map(sorted),
    st.integers(1, 10),
)
def test_limits_hold_and_a_higher_threshold_never_plans_less(steps, traits, thresholds, window, most):
    lower, higher = (plan(steps, traits, SkipLimits(value, tuple(window), most)).steps for value in thresholds)
    assert len(lower) <= len(higher)
    for step in higher:
        assert window[0] - 1e-8 <= step / steps <= window[1] + 1e-8
        assert skipped_in_a_row(step, higher) < most
        assert 2 <= step < steps - 1


def curve(schedule, steps, power):
    return {
        step: torch.tensor([1.0, -2.0]) * (3 * schedule.time(step) ** power - schedule.time(step)) for step in steps
    }


def test_a_parabola_in_time_is_forecast_exactly_once_an_audit_has_seen_it():
    schedule = Schedule.even(10)
    values = curve(schedule, [0, 1, 2, 4, 6], 2)
    bend = best_bend(schedule, {step: values[step] for step in (0, 1, 2, 4)})
    weights = extrapolation(schedule, [0, 1, 2, 4], 6, bend)
    torch.testing.assert_close(combine(weights.values(), map(values.get, weights)), values[6], rtol=1e-4, atol=0)


def test_a_cubic_is_interpolated_exactly():
    schedule = Schedule.even(20)
    values, weights = curve(schedule, range(9), 3), interpolation(schedule, [1, 3, 5, 7], 6)
    torch.testing.assert_close(combine(weights.values(), map(values.get, weights)), values[6])


def test_the_first_audit_takes_the_whole_change_for_an_error_and_later_ones_what_a_line_missed():
    schedule = Schedule.even(10)
    line, parabola = curve(schedule, range(6), 1), curve(schedule, range(6), 2)
    first = expected_error(schedule, {step: line[step] for step in (0, 1)}, 3, schedule.time)
    assert first == pytest.approx(rms(line[3] - line[1]), rel=1e-3)
    missed = parabola[5] - (4 * parabola[2] - 3 * parabola[1])
    later = expected_error(schedule, {step: parabola[step] for step in (0, 1, 2)}, 5, schedule.time)
    assert later == pytest.approx(rms(missed), rel=1e-3)


def test_a_forecast_does_not_bend_with_noise():
    assert best_bend(Schedule.even(10), {step: torch.full((2,), 5.0 + step % 2) for step in range(4)}) == 0


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.2604, "260 ms"),
        (0.9996, "1 s"),
        (12.34, "12.3 s"),
        (59.7, "1 min 0 s"),
        (190.2, "3 min 10 s"),
        (740, "12 min"),
    ],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


@given(
    st.lists(st.floats(0.01, 0.3), min_size=1, max_size=30),
    st.sampled_from([EULER, SECOND_ORDER, HIGHER_ORDER, ER_SDE]),
    st.floats(0.01, 1),
)
def test_memory_is_planned_for_the_last_step_that_any_sampler_could_skip(shares, traits, threshold):
    schedule = Schedule(tuple(itertools.accumulate(shares, lambda sigma, share: sigma * (1 - share), initial=1.0)))
    limits = SkipLimits(threshold, (0.1, 0.9), 2)
    real, widest = (
        SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1], **traits), limits),
        widest_plan(limits, schedule),
    )
    assert real.last_open_step <= widest.last_open_step
    assert widest.steps or not real.steps
