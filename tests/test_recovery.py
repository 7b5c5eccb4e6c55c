"""A model call that runs out of memory is made again in a leaner way, and the clip is that of an undisturbed run."""

import gc
import inspect
import re
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import comfy.hooks
import comfy.model_management as management
import comfy_kitchen
import pytest
import torch
from comfy.cli_args import args

from h3_common.node.report import Reporter
from h3_common.run.declarations import Saving
from h3_common.run.patch import patch_model
from h3_common.run.stages import SavingRank
from h3_kit import foreign, host, memory, prefetch, stack, weights
from h3_kit.sampling import Job, Shape, sample, sample_counted

SHORT = Job(steps=2, sampler="euler", shape=Shape(1, 4, 4, 2))
LONG = replace(SHORT, shape=Shape(2, 40, 40, 4))
WIDE = weights.Widths(448, 14, 32, 1024)  # on which the blocks, and not the latents, are the peak


@pytest.fixture(autouse=True)
def forget():
    """As a restart of ComfyUI does. Each pack has its own copy of the library."""

    def forget():
        for name, module in list(sys.modules.items()):
            if name.endswith(".memory.recovery"):
                module.CEILINGS.clear()

    gc.freeze()  # each recovery collects garbage, which is slow among all the objects of the host
    yield forget
    gc.unfreeze()
    forget()


def fit(model):
    host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    return host.pack_node("h3-residency", "H3PacksFit").execute(model).result[0]


def low_vram(model, mode="auto"):
    return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, mode).result[0]


def small(blocks=1):
    return weights.random_model(weights.SMALL, blocks)


class Failures:
    """Wraps a model's calls, and has the card refuse the allocations that `chosen(call, allocation)` picks in them."""

    def __init__(self, card, chosen):
        self.card, self.chosen, self.calls, self.count = card, chosen, 0, 0

    def on(self, model):
        clone = model.clone()
        clone.add_wrapper_with_key("apply_model", "failures", self)
        return clone

    def __call__(self, executor, *arguments, **keywords):
        self.calls, self.allocations = self.calls + 1, 0
        with self.card.having(refuses=self.refuses):
            return executor(*arguments, **keywords)

    def refuses(self, _size):
        self.allocations += 1
        refused = self.chosen(self.calls, self.allocations)
        self.count += refused
        return refused


def in_a_block():
    return any(frame.f_code.co_name == "block_wrap" for frame, _ in traceback.walk_stack(None))


def pinned_beside_weights(model):
    addresses = {weight.data_ptr() for weight in model.model.parameters()}
    return {address for address in management.PINNED_MEMORY if address not in addresses}


@pytest.mark.parametrize("node", [fit, low_vram])
def test_on_a_card_that_has_less_than_it_says_the_run_goes_on_and_the_next_starts_lean(card, shown, node):
    model, card.peak = weights.random_model(WIDE, 1), 0
    expected = sample(model, LONG)
    usable = card.used + 0.75 * (card.peak - card.used)
    counted = Failures(card, lambda *_: False)
    with card.having(usable=usable):
        assert min(sample(node(counted.on(model)), LONG).decibels_from(expected)) >= 100
        assert shown[-1].splitlines()[1].startswith("It ran out of memory in step 1, so it took mode low_vram.")
        assert counted.calls == LONG.steps + 1
        sample(node(counted.on(model)), LONG)
        assert shown[-1].splitlines()[1].startswith("An earlier run ran out of memory, so it took mode low_vram.")
        assert counted.calls == 2 * LONG.steps + 1
        sample(node(model), SHORT)
        assert "ran out" not in shown[-1]


@pytest.mark.parametrize("node", [fit, low_vram])
def test_the_savings_come_in_order_and_only_when_all_are_used_up_does_the_run_stop(card, shown, node):
    model = CACHES["hold"](weights.random_model(WIDE, 1))
    long = replace(LONG, shape=Shape(6, 64, 64, 4))  # on which smaller chunks save something
    with pytest.raises(torch.OutOfMemoryError, match="shorter or smaller clip"):
        # The first try gets as far as the cache's first tensor.
        sample(node(Failures(card, lambda call, _: call > 1 or in_a_block()).on(model)), long)
    taken = [
        text.partition("h3-packs ")[2] for text in shown if text.startswith("It ran out of memory in step 1, so h3")
    ]
    kinds = list(dict.fromkeys("weights" if "weights" in what else what for what in taken if "chunks" not in what))
    assert kinds == ["moved the cache to RAM.", "took mode low_vram.", "took mode ultra_low_vram.", "weights"]
    assert any(what.startswith("made chunks of") for what in taken)
    assert model.loaded_size() < model.model_size() / 10


def test_a_mode_that_the_user_set_stays(card, shown):
    model = small()
    with pytest.raises(torch.OutOfMemoryError, match="set memory_mode to"):
        sample(low_vram(Failures(card, lambda call, _: call == 1).on(model), "normal"), LONG)
    clip = sample(fit(low_vram(Failures(card, lambda call, _: call == 1).on(model), "normal")), SHORT)
    assert clip.equals(sample(model, SHORT))
    assert "of weights to RAM" in next(text for text in reversed(shown) if text.startswith("[H3 Fit]"))
    assert not any("took mode" in text for text in shown)


def with_a_hook_lora(model):
    """On the conditioning. The host merges it for each model call."""
    hooks = comfy.hooks.create_hook_lora(foreign.adapter_state(model, "loha"), 1.0, 0.0)
    return replace(SHORT, conditions={"hooks": hooks})


@pytest.mark.parametrize("patch", [foreign.lora, foreign.bypass_lora])
def test_weights_that_leave_in_mid_run_keep_each_lora_once(card, shown, patch):
    model = patch(small())
    job = with_a_hook_lora(model)
    expected = sample(model, job)
    failures = Failures(card, lambda call, _: call == 2)
    for sampled in (fit(low_vram(failures.on(model), "normal")), model):
        assert min(sample(sampled, job).decibels_from(expected)) >= 60  # the host merges a LoRA in fp16 on a card
    assert any("step 2, so h3-packs moved" in text for text in shown)


def test_under_dynamic_vram_weights_give_way_to_a_reserve_that_ends_with_the_run(card):
    before, reserves = management.EXTRA_RESERVED_VRAM, []
    failures = Failures(card, lambda call, n: n == 1 and (reserves.append(management.EXTRA_RESERVED_VRAM) or call < 3))
    with prefetch.dynamic_vram(small()) as (dynamic, _):
        sample(fit(low_vram(failures.on(dynamic), "normal")), SHORT)
    assert reserves == [before, card.capacity // 2, card.capacity, card.capacity]
    assert before == management.EXTRA_RESERVED_VRAM


@pytest.mark.parametrize("resident", [True, False])
def test_dynamic_vrams_own_error_for_a_full_card_is_recovered_from(card, shown, monkeypatch, resident):
    """The host does not take it for running out of memory. It comes between pinning a weight and noting that."""
    with prefetch.dynamic_vram(foreign.lora(small()), resident) as (dynamic, trace):
        expected, pages = sample(dynamic, SHORT), type(management.get_offload_stream(None).buffer)
        failures, get = [RuntimeError("VRAM grow failed: 4096 bytes")], pages.get

        def grow(buffer, size, offset):
            if failures and in_a_call.calls and type(buffer) is pages:
                raise failures.pop()
            return get(buffer, size, offset)

        dynamic.partially_unload(dynamic.offload_device, 1)
        monkeypatch.setattr(pages, "get", grow)
        in_a_call = Failures(card, lambda *_: False)
        assert min(sample(low_vram(in_a_call.on(dynamic)), SHORT).decibels_from(expected)) >= 100
        assert (failures, trace.pins) == ([], 0)
    assert any(text.startswith("It ran out of memory in step 1") for text in shown)


def test_a_cache_that_holds_nothing_is_not_said_to_have_moved(card, shown):
    failures = Failures(card, lambda call, _: call == 1)
    sample(low_vram(failures.on(stack.wired(small(), ["cache"]))), SHORT)
    assert [text for text in shown if ", so h3-packs" in text] == [
        "It ran out of memory in step 1, so h3-packs took mode low_vram."
    ]


def test_what_a_run_has_just_learnt_is_not_put_down_to_an_earlier_one(card, shown):
    failures = Failures(card, lambda call, _: call == 1)

    def growing(run):
        """As a cache that stays where the user put it."""
        run.offer_saving(Saving(rank=SavingRank.CACHE, held=lambda: 2**30 * (failures.calls > 1), take=lambda: None))
        return nullcontext()

    sample(low_vram(patch_model(failures.on(small()), "cache", Reporter("Cache"), growing)), SHORT)
    assert "of weights to RAM" in shown[-1] and "An earlier run" not in shown[-1]


def test_a_patch_that_draws_noise_draws_the_same_in_the_second_try(card):
    def noisy(executor, x, *arguments, **keywords):
        return executor(x + torch.randn(x.shape).to(x), *arguments, **keywords)

    model = small()
    model.add_wrapper_with_key("apply_model", "noisy", noisy)
    clips = []
    for sampled in (model, low_vram(Failures(card, lambda call, _: call == 1).on(model))):
        torch.manual_seed(0)
        clips.append(sample(sampled, SHORT))
    assert min(clips[1].decibels_from(clips[0])) >= 100


@pytest.mark.parametrize("where", ["kernel", "end of the call"])
def test_beside_sparse_attention_an_error_changes_neither_clip_nor_receipt(shown, monkeypatch, where):
    node = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
    backends = sys.modules[node.__module__.replace(".nodes", ".kernels.backends")].BACKENDS
    for mode in set(backends) - {"pytorch"}:  # so that no timing decides
        monkeypatch.delitem(backends, mode)
    model = weights.random_model(weights.Widths(128, 4, 32, 192), 2)
    model = node.execute(model, "sparse", sparse_from_rows=0, max_sparse_error=0.5).result[0]
    job, calls, failing = replace(SHORT, steps=3, shape=Shape(4, 16, 16, 20)), 0, None

    def then_fail(function, *arguments, **keywords):
        nonlocal calls
        result, calls = function(*arguments, **keywords), calls + 1
        if calls == failing:
            raise torch.OutOfMemoryError
        return result

    def run():
        clip = sample(fit(model), job)
        return clip, re.findall(r"[\d.]+%|\d+ blocks", next(t for t in reversed(shown) if t.startswith("[H3 Strict")))

    if where == "kernel":
        monkeypatch.setattr(comfy_kitchen, "sol_attn", partial(then_fail, comfy_kitchen.sol_attn))
    else:
        model.add_wrapper_with_key("apply_model", "fail", then_fail)
    expected, figures = run()
    calls, failing = 0, calls - 1
    clip, again = run()
    assert "ran out of memory" in shown[-1]
    assert figures and again == figures
    assert min(clip.decibels_from(expected)) >= 90


def place_of_the_allocation():
    """The innermost line of the host or of a pack."""
    frame, homes = inspect.currentframe(), (str(host.locate()), str(Path(__file__).parents[1] / "packages"))
    while not frame.f_code.co_filename.startswith(homes):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_code.co_name


@pytest.mark.parametrize(
    ("patch", "resident", "attempt"),
    [
        (lambda model: stack.wired(foreign.bypass_lora(model), ["strict"]), None, 1),
        (foreign.lora, True, 1),
        (foreign.lora, False, 2),
    ],
    ids=["Strict Attention and a bypass LoRA", "Dynamic VRAM and a LoRA", "the same, not resident and chunked"],
)
def test_an_error_in_each_function_that_allocates(card, forget, patch, resident, attempt):
    model, job, places = patch(small()), replace(SHORT, steps=1), {}

    def run(chosen):
        """The attempts before `attempt` fail at once."""
        forget()
        loading = nullcontext((model, None)) if resident is None else prefetch.dynamic_vram(model, resident)
        with loading as (loaded, trace):
            failures = Failures(card, lambda call, n: call < attempt or (call == attempt and chosen(n)))
            clip = sample(low_vram(failures.on(loaded)), job)
            assert not any(hasattr(module, "_prefetch") for module in model.model.modules())
        return clip, failures.count, trace.pins if trace else 0

    expected, *_ = run(lambda allocation: not places.setdefault(place_of_the_allocation(), allocation))
    assert len(places) > 10
    for place, failing in places.items():
        clip, count, pins = run(failing.__eq__)
        assert (count, pins, min(clip.decibels_from(expected)) >= 100) == (attempt, 0, True), place


CACHES = {
    "forecast": lambda model: stack.wired(model, ["cache"]),
    "hold": lambda model: host.pack_node("h3-cache", "H3PacksCache").execute(model, 1.0, reuse="hold").result[0],
    "blocks": lambda model: stack.wired(model, ["block cache"]),
}


@pytest.mark.parametrize("cache", CACHES)
def test_beside_a_cache_an_error_in_any_step_changes_no_decision(card, forget, cache):
    """One model call fails in each run: early, in a block, or when all layers have finished."""
    model, job = CACHES[cache](small(4)), replace(SHORT, steps=10)
    sizes = {}
    expected, evaluations = sample_counted(
        fit(Failures(card, lambda call, n: sizes.update({call: n}) is True).on(model)), job
    )
    assert evaluations < job.steps
    for call, share in zip(range(2, len(sizes) + 1), (1, 0.5, 1, 0.9, 0.1, 1), strict=False):
        forget()
        failures = Failures(card, lambda *at, chosen=(call, int(share * sizes[call])): at == chosen)
        clip = sample(fit(failures.on(model)), job)
        assert failures.count == 1 and min(clip.decibels_from(expected)) >= 100, call


def test_a_recovered_run_leaves_no_tensor_and_no_pin(card):
    model, job = stack.wired(small(3), ["block cache"]), replace(SHORT, steps=8)
    sample(model, job)
    pinned, failures = pinned_beside_weights(model), Failures(card, lambda call, n: call in (3, 4, 5) and n == 60)
    patched = fit(failures.on(model))

    def run():
        sample(patched, job)
        management.STREAM_CAST_BUFFERS.clear()  # the host's own, through which offloaded weights arrive

    assert memory.survivors(run, collect=True) == []
    assert failures.count == 3
    assert pinned_beside_weights(model) == pinned


@pytest.mark.parametrize("node", [fit, low_vram])
def test_the_malloc_graph_is_on_until_memory_runs_out_and_is_then_aborted(monkeypatch, node):
    import comfy.model_prefetch

    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)  # the flag of hosts from 0.35
    events, cleanup = [], comfy.model_prefetch.cleanup_prefetch_queues  # which aborts the graph there
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_prefetch_queues", lambda: events.append("abort") or cleanup())

    def fail_in_step_2(executor, *arguments, **keywords):
        events.append("off" if args.disable_comfy_compiler else "on")
        if len(events) == 2:
            raise torch.OutOfMemoryError
        return executor(*arguments, **keywords)

    model = small()
    model.add_wrapper_with_key("diffusion_model", "fail", fail_in_step_2)
    sample(node(model), replace(SHORT, steps=3))
    assert (events, args.disable_comfy_compiler) == (["on", "on", "abort", "off", "off"], False)
