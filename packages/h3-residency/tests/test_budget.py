"""The verdict, at real H3's widths on cards that are only numbers."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3_residency._common.memory.card import Card
from h3_residency._common.memory.demand import DeclaredCache, Demand
from h3_residency._common.memory.footprint import lasting_bytes, stock_way
from h3_residency._common.memory.plan import Scenario
from h3_residency._common.memory.sizes import Clip, Sizes
from h3_residency._common.memory.tuning import SLACK
from h3_residency.job import summary
from h3_residency.job.lengths import LENGTHS, lasting, longest_sampled
from h3_residency.job.stages import SAMPLING, WholeJob
from h3_residency.policies.policy import GIB, MIB
from h3_residency.strategy import STRATEGIES, under

REAL = Demand(Sizes(0, 5376, 56, 128, 14336, itemsize=2))
CLIP = Clip(37, 24 * 42, 414, text=100)  # 1344×768, 124 frames
# As a pack might declare them: hidden widths at the peak, and those that a block moves beyond the host's.
GRADES = {"few cuts": (8, 0), "low_vram": (2.7, 30), "ultra_low_vram": (1.7, 40), "foreign": (1.2, 40)}


def ways(*modes):
    def way(mode, sizes):
        if mode == "stock":
            return stock_way(sizes)
        peak, extra = (int(widths * sizes.width_bytes) for widths in GRADES[mode])
        changes = {"peak_bytes": peak, "lasting_bytes": lasting_bytes(sizes), "extra_bytes": extra}
        changes |= {"host_bytes": sizes.width_bytes * (mode == "ultra_low_vram"), "last_resort": mode == "foreign"}
        return stock_way(sizes) | changes | {"mode": mode, "chunked": True}

    return lambda sizes, **_: [way(mode, sizes) for mode in modes]


MODES = {mode: ways(mode) for mode in ("low_vram", "ultra_low_vram")}
AUTO = replace(REAL, ways=ways("stock", "few cuts", *MODES))


def card(gib, **changes):
    made = Card(int(gib * GIB), int(gib * GIB), 20 * GIB, 50, 400 * MIB, 800 * MIB, host_estimate=lambda clip: 0)
    return replace(made, **changes)


def planned(device, demand, clip, strategy):
    return under(strategy, Scenario(device, demand, clip))


def cached(demand, place, gib, working=0, skipping=0):
    memory = {"kept_bytes": gib * GIB, "working_bytes": working, "skipping_bytes": skipping}
    smaller = DeclaredCache("cpu", lambda _: dict.fromkeys(memory, 0))
    return replace(demand, caches=(smaller, DeclaredCache(place, lambda _: memory)))


CARDS = st.builds(
    card,
    st.integers(2, 96),
    dynamic=st.booleans(),
    host_estimate=st.sampled_from([lambda clip: 0, lambda clip: 229_000 * clip.video]),
    weight_share=st.sampled_from([0.0, 0.4]),
)
DEMANDS = st.sampled_from([REAL, AUTO, *(replace(REAL, ways=MODES[mode]) for mode in MODES)])
CLIPS = st.builds(
    replace, st.sampled_from(LENGTHS[:60]).map(partial(lasting, CLIP)), reference_video=st.integers(0, 40_000)
)
PLANS = st.builds(planned, CARDS, DEMANDS, CLIPS, st.sampled_from(STRATEGIES))


def test_weights_get_what_the_reserve_leaves():
    budget = planned(card(16), REAL, CLIP, "minimum_memory").budget()
    assert (budget.resident, budget.room) == (10 * GIB - 800 * MIB, 6 * GIB + 800 * MIB)
    assert budget.need == budget.activations + budget.sampler + 2 * 20 * GIB // 50 + SLACK
    assert budget.fits


def test_the_users_reserve_and_the_hosts_estimate_count():
    roomy = card(24, own_reserve=5 * GIB, host_estimate=lambda clip: 3 * GIB)
    assert planned(roomy, REAL, CLIP, "faster").budget().resident == 16 * GIB


def test_under_dynamic_vram_weights_give_way():
    budget = planned(card(16, dynamic=True), REAL, CLIP, "faster").budget()
    assert budget.fits
    assert budget.resident == 14 * GIB - budget.activations - budget.sampler


@given(PLANS)
def test_the_longest_fits_and_no_longer_one_does(plan):
    def fits(frames):
        return replace(plan, clip=lasting(plan.clip, frames)).budget().fits

    assert longest_sampled(plan) == next(filter(fits, reversed(LENGTHS)), None)


@given(CARDS, DEMANDS, CLIPS)
def test_without_a_limit_only_what_is_certain_stops_a_run(device, demand, clip):
    scenario = Scenario(device, demand, clip, adjusts=True)
    job = WholeJob(scenario, SimpleNamespace(is_dynamic=lambda: True), {}, (), (), names=[SAMPLING])
    least = job.budget.way["peak_bytes"]
    assert job.stages[0].fits is not None
    assert least > device.total if job.certain else least < 1.1 * device.total
    assert not job.demanding(uncounted=("another pack's attention",)).certain


@given(CARDS, DEMANDS, CLIPS)
def test_auto_fits_whatever_the_card_can_hold_and_its_policy_gives_the_run_that_was_planned(device, demand, clip):
    budget = planned(device, demand, clip, "auto").budget()
    assert budget.reserve <= device.available
    assert budget.fits == (budget.need <= device.available) or budget.need > 64 * GIB
    assert Scenario(device, demand, clip, budget.reserve).budget() == budget


@given(CARDS, CLIPS)
def test_a_larger_reserve_never_makes_a_clip_fail(device, clip):
    own, larger = (Scenario(device, AUTO, clip, reserve).budget() for reserve in (0, 6 * GIB))
    assert larger.fits or not own.fits


@pytest.mark.parametrize(
    ("device", "demand", "mode"),
    [
        (card(48, dynamic=True), AUTO, "stock"),
        (card(24, dynamic=True), AUTO, "stock"),  # it pushes weights out, but they arrive while the blocks compute
        (card(8, dynamic=True), AUTO, "stock"),
        (card(8, dynamic=True, free_ram=2 * GIB), AUTO, "low_vram"),  # they would come from the disk in every step
        (card(12, dynamic=True), cached(AUTO, "model", 6), "few cuts"),
        (card(16, host_estimate=lambda clip: 9 * GIB), AUTO, "stock"),  # the host leaves that room in any case
        (card(5.5, dynamic=True), AUTO, "few cuts"),
        (card(4, dynamic=True), AUTO, "low_vram"),
        (card(2.4, dynamic=True), AUTO, "ultra_low_vram"),
    ],
)
def test_auto_takes_the_fastest_way(device, demand, mode):
    budget = Scenario(device, demand, CLIP, adjusts=True).budget()
    assert (budget.way["mode"], budget.fits, budget.reserve) == (mode, True, device.own_reserve)


@given(CARDS, CLIPS)
def test_with_the_weights_in_ram_the_fewest_cuts_that_fit_are_taken(device, clip):
    scenario = Scenario(device, AUTO, clip, adjusts=True)
    fitting = [budget for budget in scenario.budgets() if budget.fits]
    assert scenario.budget() == (fitting[0] if fitting else scenario.budgets()[-1])


@pytest.mark.parametrize(("gib", "mode"), [(8, "stock"), (4, "foreign")])
def test_another_packs_code_is_never_cut_for_the_sake_of_the_weights(gib, mode):
    device, demand = card(gib, dynamic=True, free_ram=0), replace(REAL, ways=ways("stock", "foreign"))
    assert Scenario(device, demand, CLIP).budget().way["mode"] == mode


@pytest.mark.parametrize(
    ("device", "override", "first"),
    [
        (card(4, dynamic=True), 0, "stock"),
        (card(4, dynamic=True), 1, "stock"),
        (card(2.6, dynamic=True), 1, "foreign"),  # too small for what an override is given
        (card(24, dynamic=True).within(4 * GIB), 0, "foreign"),
        (card(22, shared=True, offloads=False), 0, "foreign"),
    ],
)
def test_another_packs_code_is_first_tried_whole_wherever_a_failure_would_show(device, override, first):
    demand = replace(REAL, sizes=replace(REAL.sizes, override=override), ways=ways("stock", "foreign"))
    scenario = Scenario(device, demand, CLIP, adjusts=True)
    assert (scenario.budget().way["mode"], scenario.first_try(scenario.budget()).way["mode"]) == ("foreign", first)


def test_no_first_try_takes_more_ram_than_there_is():
    demand = replace(REAL, ways=ways("low_vram", "ultra_low_vram", "foreign"))
    scenarios = [Scenario(card(2.05, dynamic=True, free_ram=ram), demand, CLIP) for ram in (GIB, MIB)]
    assert [each.first_try(each.budget()).way["mode"] for each in scenarios] == ["ultra_low_vram", "low_vram"]


def test_with_a_lora_cuts_go_before_moving_weights_to_ram():
    device, adapted = card(16, inference_floor=3 * GIB), replace(AUTO, merging_bytes=GIB // 8)
    plain, with_lora = (Scenario(device, each, CLIP, adjusts=True) for each in (AUTO, adapted))
    assert (plain.budget().way["mode"], plain.budget().reserve > 400 * MIB) == ("stock", True)
    assert (with_lora.budget().way["mode"], with_lora.budget().reserve) == ("low_vram", 400 * MIB)


def test_references_count_towards_the_mode():
    modes = [Scenario(card(10, dynamic=True), AUTO, replace(CLIP, reference_video=n)).budget().way for n in (0, 40_000)]
    assert [way["mode"] for way in modes] == ["stock", "few cuts"]


def test_a_way_that_offloads_needs_the_ram_for_it():
    assert not Scenario(card(2.4, dynamic=True, free_ram=MIB), AUTO, CLIP).budget().fits


@given(CARDS, DEMANDS, CLIPS, st.integers(2, 40))
def test_under_a_limit_the_host_loads_no_more_than_leaves_room(device, demand, clip, gib):
    limited = device.within(gib * GIB)
    budget = Scenario(limited, demand, clip, adjusts=True).budget()
    working = budget.activations + budget.sampler
    # On the real card, under the reserve that H3 Fit sets.
    weights = device.resident(clip, budget.reserve + limited.withheld, working)
    assert weights + working <= gib * GIB or not budget.fits


@pytest.mark.parametrize(
    ("place", "gib", "needed", "on_device"),
    [("model", 1, 1, 1), ("cpu", 1, 0, 0), ("auto", 1, 0, 1), ("auto", 70, 0, 0)],
)
def test_a_cache_is_needed_on_the_device_only_if_it_must_lie_there(place, gib, needed, on_device):
    demands = REAL, cached(REAL, place, gib)
    plain, budget = (planned(card(80), demand, CLIP, "balanced").budget() for demand in demands)
    assert budget.activations == plain.activations
    assert (budget.need - plain.need, budget.cache) == (needed * GIB, on_device * GIB)
    assert budget.cache_offloaded == (gib - on_device) * GIB


def test_a_cache_stays_on_the_device_with_the_room_that_a_chunked_run_leaves():
    """Fourteen hidden widths, which a stock block would need, are not free here."""
    assert (
        Scenario(card(25, dynamic=True), cached(replace(REAL, ways=MODES["low_vram"]), "auto", 1), CLIP).budget().cache
        == GIB
    )


def test_what_a_cache_holds_while_it_works_is_counted():
    low, width = replace(REAL, ways=MODES["low_vram"]), REAL.sized(CLIP).width_bytes
    plain, busy = (Scenario(card(80), each, CLIP).budget() for each in (low, cached(low, "cpu", 1, MIB, 3 * width)))
    assert plain.activations < 4 * width < busy.activations
    assert busy.need - plain.need == busy.activations - plain.activations + MIB


@given(st.lists(st.integers(0, 100 * GIB), min_size=5, max_size=5).filter(any))
def test_the_bar_has_one_length_and_hides_nothing(counts):
    drawn = summary.bar(list(zip(("weights", "work", "cache", "others", "free"), counts, strict=True)))
    assert len(drawn) == summary.BAR_CELLS
    assert [shade in drawn for shade in "█▓▒▚░"] == [count > 0 for count in counts]
