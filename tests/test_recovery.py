"""Work that runs out of memory is done again in a leaner way, and the clip is that of an undisturbed run."""

import inspect
import linecache
import re
import sys
import traceback
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import comfy.hooks
import comfy.model_management as management
import comfy_kitchen
import pytest
import torch
from comfy.cli_args import args
from torch.overrides import handle_torch_function, has_torch_function

from h3_common.node.report import Reporter
from h3_common.run.declarations import Saving
from h3_common.run.layer import Layer
from h3_common.run.patch import patch_model
from h3_common.run.recovery import SecondTries
from h3_common.run.stages import SavingRank, Stage
from h3_kit import foreign, host, memory, prefetch, quantised, stack, weights
from h3_kit.sampling import Job, Shape, blocks_run, sample, sample_counted
from h3_kit.summaries import collected_facts

SHORT = Job(steps=2, sampler="euler", shape=Shape(1, 4, 4, 2))
LONG = replace(SHORT, shape=Shape(2, 40, 40, 4))
WIDE = weights.Widths(448, 14, 32, 1024)  # on which the blocks, and not the latents, are the peak
HOMES = str(host.locate()), str(Path(__file__).parents[1] / "packages")
READ_FAILED = "HostBuffer.read_file_slice failed"


def fit(model):
    host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    return host.pack_node("h3-residency", "H3PacksFit").execute(model).result[0]


def low_vram(model, mode="auto"):
    return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, mode).result[0]


def small(blocks=1):
    return weights.random_model(weights.SMALL, blocks)


class Failures(Layer):
    """Counts the tries of model calls, and has the card refuse what `chosen(call, allocation)` picks in them."""

    def __init__(self, card, chosen=lambda *_: False):
        self.card, self.chosen, self.calls, self.count, self.refusing = card, chosen, 0, 0, ExitStack()

    def on(self, model):
        @contextmanager
        def scope(run):
            run.add_layer(Stage.MEASURE, self, steady=True)
            yield

        return patch_model(model, "failures", Reporter("Failures"), scope)

    def savepoint(self):
        return lambda: None

    def watches_blocks(self, call):
        return False

    def before_call(self, call):
        self.calls, self.allocations = self.calls + 1, 0
        self.refusing.enter_context(self.card.having(refuses=self.refuses))

    def end_call(self, call):
        self.refusing.close()

    def refuses(self, _size):
        self.allocations += 1
        refused = self.chosen(self.calls, self.allocations)
        self.count += refused
        return refused


def savings(shown):
    """What the log says was done, in order. It then forgets what was shown."""
    done = [text.partition(", so h3-packs ")[2] for text in shown if ", so h3-packs " in text]
    shown.clear()
    return done


def kind(saving):
    return next((word for word in ("cache", "other models", "weights") if word in saving), "chunks")


def is_inside(function):
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


def pinned_beside_weights(model):
    addresses = {weight.data_ptr() for weight in model.model.parameters()}
    return {address for address in management.PINNED_MEMORY if address not in addresses}


def too_little(card, model):
    """The undisturbed clip, and the bytes in which its model call just fails."""
    card.peak = 0
    expected = sample(model, LONG)
    return expected, int(card.used + 0.75 * (card.peak - card.used))


@pytest.mark.parametrize("node", [fit, low_vram])
def test_on_a_card_that_has_less_than_it_says_the_run_goes_on_and_each_failure_costs_at_most_a_block(card, shown, node):
    model, tries = weights.random_model(WIDE, 2), Failures(card)
    expected, usable = too_little(card, model)
    with card.having(usable=usable), blocks_run(model) as ran:
        assert min(sample(node(tries.on(model)), LONG).decibels_from(expected)) >= 100
    assert "It ran out of memory in step 1, so it " in shown[-1]
    assert tries.calls > LONG.steps >= sum(index == 1 for index in ran)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("node", [fit, low_vram])
def test_what_another_program_takes_for_one_clip_costs_later_clips_nothing(card, shown, node, step):
    model, whole = weights.random_model(WIDE, 1), card.capacity
    expected, left = too_little(card, model)

    def another_program_starts(call, _):
        card.capacity = left if call >= step else whole
        return False

    with card.having(capacity=whole):
        clip = sample(node(Failures(card, another_program_starts).on(model)), LONG)
    assert min(clip.decibels_from(expected)) >= 100 and savings(shown)
    assert sample(node(model), LONG).equals(expected)
    assert not any("ran out" in text for text in shown)


def test_nor_does_a_shortage_that_the_free_memory_never_showed(card, shown):
    model = small()
    sample(low_vram(Failures(card, lambda call, _: call == 1).on(model)), SHORT)
    assert len(savings(shown)) == 1
    idle = weights.random_model(WIDE, 1)
    sample(low_vram(Failures(card).on(model)), SHORT)
    sample(idle, SHORT)
    sample(low_vram(model), SHORT)
    assert (savings(shown), idle.loaded_size()) == ([], idle.model_size())


@pytest.mark.parametrize("node", [fit, low_vram])
def test_the_savings_come_in_order_and_only_when_all_are_used_up_does_the_run_stop(card, shown, node):
    model, idle = CACHES["hold"](weights.random_model(WIDE, 1)), small()
    sample(idle, SHORT)
    with pytest.raises(torch.OutOfMemoryError, match="shorter or smaller clip"):
        # The first try gets as far as the cache's first tensor.
        sample(node(Failures(card, lambda call, _: call > 1 or is_inside("block_wrap")).on(model)), LONG)
    assert [each for each, _ in groupby(savings(shown), kind)] == ["cache", "other models", "chunks", "weights"]
    assert model.loaded_size() < model.model_size() / 10 > idle.loaded_size()


@pytest.mark.parametrize("node", [fit, low_vram])
def test_the_leanest_way_keeps_a_part_of_the_work_in_ram_and_gives_the_same_clip(card, shown, node):
    in_ram = "kept a part of its work in system RAM"
    many_heads = weights.Widths(64, 56, 16, 64)  # Their answers are the peak, and only those can wait in RAM.
    model, job = weights.random_model(many_heads, 1), replace(LONG, steps=1)
    failures = Failures(card, lambda *_: not any(in_ram in text for text in shown))
    with collected_facts() as facts:
        clip = sample(node(failures.on(model)), job)
    assert min(clip.decibels_from(sample(model, job))) >= 100
    assert facts[-1].get("mode") == ("ultra_low_vram" if node is low_vram else None)  # H3 Fit names only a planned one
    assert in_ram in shown[-1]
    assert savings(shown)[-1] == f"{in_ram}."


def test_a_mode_that_the_user_set_stays(card, shown):
    model = small()
    with pytest.raises(torch.OutOfMemoryError, match="set memory_mode to"):
        sample(low_vram(Failures(card, lambda call, _: call == 1).on(model), "normal"), LONG)
    clip = sample(fit(low_vram(Failures(card, lambda call, _: call == 1).on(model), "normal")), SHORT)
    assert clip.equals(sample(model, SHORT))
    assert "weights to RAM" in said_by_fit(shown) and "LoRA" not in said_by_fit(shown)
    assert [kind(saving) for saving in savings(shown)] == ["weights"]


def said_by_fit(shown):
    return next(text for text in reversed(shown) if text.startswith("[H3 Fit]"))


@pytest.mark.parametrize("lora", [False, True])
def test_fp8_weights_with_a_lora_move_last_and_the_summary_says_that_the_clip_changes(card, shown, lora):
    def last_resort(run):
        """As H3 Low VRAM's for another pack's code."""
        run.offer_saving(Saving(rank=SavingRank.FOREIGN_CUTS, take=partial(next, iter(["cut their code"]), None)))
        return nullcontext()

    model = quantised.model(weights.build(weights.SMALL, 1).state_dict(), "fp8")
    model = foreign.lora(model) if lora else model
    expected, failures = sample(model, SHORT), Failures(card, lambda *_: model.loaded_size() == model.model_size())
    clip = sample(fit(patch_model(failures.on(model), "last resort", Reporter("Last resort"), last_resort)), SHORT)
    assert (min(clip.decibels_from(expected)) < 80) == ("applies a LoRA in another way" in said_by_fit(shown)) == lora
    assert not lora or "same" not in said_by_fit(shown)
    *before, last = savings(shown)
    assert (kind(last), "cut their code." in before) == ("weights", lora)


def test_weights_that_leave_under_a_compile_node_keep_their_lora_once(shown, card):
    from comfy_api.torch_helpers.torch_compile import apply_torch_compile_factory

    model = foreign.lora(small())
    expected, swapping = sample(model, SHORT), model.clone()
    # The node's swap, without the compiler, which would ask the real driver.
    swapped = {"diffusion_model": torch.compiler.disable(model.model.diffusion_model)}
    swapping.add_wrapper_with_key("apply_model", "compile", apply_torch_compile_factory(swapped))
    for sampled in (fit(low_vram(Failures(card, lambda call, _: call == 2).on(swapping), "normal")), model):
        assert min(sample(sampled, SHORT).decibels_from(expected)) >= 60
    assert [kind(saving) for saving in savings(shown)] == ["weights"]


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


def test_under_dynamic_vram_which_has_evicted_weights_itself_a_reserve_gets_one_try(card):
    before, reserves = management.EXTRA_RESERVED_VRAM, []

    def run(dynamic, failing):
        reserves.clear()
        noting = Failures(
            card, lambda call, n: n == 1 and (reserves.append(management.EXTRA_RESERVED_VRAM) or failing(call))
        )
        sample(fit(low_vram(noting.on(dynamic), "normal")), SHORT)
        return reserves

    with prefetch.dynamic_vram(small()) as (dynamic, _):
        assert run(dynamic, lambda call: call == 1) == [before, card.capacity, card.capacity]
        assert run(dynamic, lambda _: False) == [before, before]
        with pytest.raises(torch.OutOfMemoryError):
            run(dynamic, lambda _: True)
    assert (reserves, management.EXTRA_RESERVED_VRAM) == ([before, card.capacity], before)


@pytest.mark.parametrize(
    ("resident", "message"),
    [(True, "VRAM grow failed: 4096 bytes"), (False, "VRAM grow failed: 4096 bytes"), (True, READ_FAILED)],
)
def test_dynamic_vrams_own_errors_for_a_full_card_are_recovered_from(card, shown, monkeypatch, resident, message):
    """The host does not take them for running out of memory. They come between pinning a weight and noting that."""
    with prefetch.dynamic_vram(foreign.lora(small()), resident) as (dynamic, trace):
        expected, pages = sample(dynamic, SHORT), type(management.get_offload_stream(None).buffer)
        failures, get = [RuntimeError(message)], pages.get

        def grow(buffer, size, offset):
            if failures and in_a_call.calls and type(buffer) is pages:
                raise failures.pop()
            return get(buffer, size, offset)

        dynamic.partially_unload(dynamic.offload_device, 1)
        monkeypatch.setattr(pages, "get", grow)
        in_a_call = Failures(card)
        assert min(sample(low_vram(in_a_call.on(dynamic)), SHORT).decibels_from(expected)) >= 100
        assert (failures, trace.pins) == ([], 0)
    assert any(text.startswith("It ran out of memory in step 1") for text in shown)


def test_a_file_that_can_never_be_read_is_not_blamed_on_memory(card):
    def fail(*_):
        raise RuntimeError(READ_FAILED)

    with pytest.raises(RuntimeError, match=f"^{READ_FAILED}$"):
        sample(fit(Failures(card, fail).on(small())), SHORT)


def test_a_cache_that_holds_nothing_is_not_said_to_have_moved(card, shown):
    sample(low_vram(Failures(card, lambda call, _: call == 1).on(stack.wired(small(), ["cache"]))), SHORT)
    assert [kind(saving) for saving in savings(shown)] == ["chunks"]


def test_beside_the_hosts_easycache_one_failure_anywhere_gives_the_same_clip(card):
    from comfy_extras.nodes_easycache import EasyCacheNode

    job, theirs = replace(SHORT, steps=10), EasyCacheNode.execute(small(), 0.5, 0.15, 0.95, False).result[0]
    expected, evaluations = sample_counted(theirs, job)
    assert 3 < evaluations < job.steps
    for call in range(2, int(evaluations) + 1):
        failures = Failures(card, lambda *at, call=call: at == (call, 20))
        assert min(sample(fit(failures.on(theirs)), job).decibels_from(expected)) >= 100, call
        assert (failures.count, failures.calls) == (1, evaluations + 1)
    failures = FirstAllocations(lambda path: path.name == "nodes_easycache.py")
    with card.having(refuses=failures):
        assert sample(fit(theirs), job).equals(expected)
    assert len(failures.places) > 5


def test_a_wrapper_that_another_pack_adds_within_the_run_sees_each_call_once(card):
    seen, failures = [], Failures(card, lambda call, _: call == 1)

    def add_late(executor, guider, sigmas, extra_args, *rest):
        wrappers = extra_args["model_options"]["transformer_options"]["wrappers"]["diffusion_model"]
        wrappers["late"] = [lambda inner, *arguments, **keywords: seen.append(1) or inner(*arguments, **keywords)]
        return executor(guider, sigmas, extra_args, *rest)

    model = fit(failures.on(small()))
    model.add_wrapper_with_key("sampler_sample", "late", add_late)
    sample(model, SHORT)
    assert (len(seen), failures.calls) == (SHORT.steps, SHORT.steps + 1)


class FirstAllocations:
    """Refuses the first allocation of each line, in the files that `chosen` picks."""

    def __init__(self, chosen):
        self.chosen, self.places = chosen, set()

    def __call__(self, _size):
        frame = allocating_frame()
        place = frame.f_code.co_filename, frame.f_lineno
        if place in self.places or not self.chosen(Path(place[0])):
            return False
        self.places.add(place)
        return True


def test_a_patch_that_draws_noise_draws_the_same_in_the_second_try(card):
    def noisy(block, extra):
        return extra["original_block"]({**block, "img": block["img"] + torch.randn(block["img"].shape).to("cuda")})

    model = small()
    model.set_model_patch_replace(noisy, "dit", "double_block", 0)
    clips = []
    for sampled in (model, low_vram(Failures(card, lambda call, _: call == 1 and is_inside("block_wrap")).on(model))):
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
        ending = Failures(None)
        ending.before_call, ending.after_call = lambda _: None, partial(then_fail, lambda *_: None)
        model = ending.on(model)
    expected, figures = run()
    calls, failing = 0, calls - 1
    clip, again = run()
    assert "ran out of memory" in shown[-1]
    assert figures and again == figures
    assert min(clip.decibels_from(expected)) >= 90


def allocating_frame():
    """The innermost one of the host or of a pack."""
    frame = inspect.currentframe()
    while not frame.f_code.co_filename.startswith(HOMES) or frame.f_code.co_name in ("__torch_function__", "_tried"):
        frame = frame.f_back
    return frame


@pytest.mark.parametrize(
    ("patch", "resident", "attempt"),
    [
        (lambda model: stack.wired(foreign.bypass_lora(model), ["strict"]), None, 1),
        (foreign.lora, True, 1),
        (foreign.lora, False, 2),
    ],
    ids=["Strict Attention and a bypass LoRA", "Dynamic VRAM and a LoRA", "the same, not resident and chunked"],
)
def test_an_error_in_each_function_that_allocates(card, patch, resident, attempt):
    model, job, places = patch(small()), replace(SHORT, steps=1), {}

    def run(chosen):
        """The attempts before `attempt` fail at once."""
        loading = nullcontext((model, None)) if resident is None else prefetch.dynamic_vram(model, resident)
        with loading as (loaded, trace):
            failures = Failures(card, lambda call, n: call < attempt or (call == attempt and chosen(n)))
            clip = sample(low_vram(failures.on(loaded)), job)
            assert not any(hasattr(module, "_prefetch") for module in model.model.modules())
        return clip, failures.count, trace.pins if trace else 0

    expected, *_ = run(lambda allocation: not places.setdefault(allocating_frame().f_code, allocation))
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
def test_beside_a_cache_an_error_in_any_step_changes_no_decision(card, cache):
    """One model call fails in each run: early, in a block, or when all layers have finished."""
    model, job = CACHES[cache](small(4)), replace(SHORT, steps=10)
    sizes = {}
    expected, evaluations = sample_counted(
        fit(Failures(card, lambda call, n: sizes.update({call: n}) is True).on(model)), job
    )
    assert evaluations < job.steps
    for call, share in zip(range(2, len(sizes) + 1), (1, 0.5, 1, 0.9, 0.1, 1), strict=False):
        failures = Failures(card, lambda *at, chosen=(call, int(share * sizes[call])): at == chosen)
        clip = sample(fit(failures.on(model)), job)
        assert failures.count == 1 and min(clip.decibels_from(expected)) >= 100, call


@pytest.mark.parametrize("cache", ["forecast", "blocks"])
def test_an_error_in_each_line_of_a_cache_and_the_sampler_leaves_the_clip_as_it_is(card, cache):
    """Outside the model, and so also in the rehearsal."""
    model, job = CACHES[cache](small(4)), replace(SHORT, steps=8)
    expected, evaluations = sample_counted(model, job)
    failures = FirstAllocations(lambda _: is_inside("_sample") and not is_inside("model_call"))
    with card.having(refuses=failures):
        clip, again = sample_counted(model, job)
    assert clip.equals(expected) and again == evaluations < job.steps
    assert {"rehearsal.py", "answers.py", "sampling.py"} <= {Path(file).name for file, _ in failures.places}


def test_a_rehearsal_for_which_there_is_never_room_does_not_blame_the_sampler(card, shown):
    model, job = small(), replace(SHORT, steps=8)
    with card.having(refuses=lambda _: is_inside("rehearse") and is_inside("sample_euler")):
        clip = sample(CACHES["forecast"](model), job)
    assert re.search("switched itself off: .*memory", shown[-1]) and "way of its own" not in shown[-1]
    assert clip.equals(sample(model, job))


def test_a_cache_that_outgrows_the_card_between_two_model_calls_moves_to_ram(card, shown):
    model, job = CACHES["forecast"](small()), replace(SHORT, steps=8)
    expected = sample(model, job)

    def is_full(_size):
        return len(ran) == 3 and not is_inside("model_call") and not any(", so h3-packs" in text for text in shown)

    with blocks_run(model) as ran, card.having(refuses=is_full):
        assert sample(model, job).equals(expected)
    assert re.search(r"It ran out of memory in step \d, so it moved the cache to RAM\.", shown[-1])
    assert [kind(saving) for saving in savings(shown)] == ["cache"]


def test_a_sampler_that_draws_noise_draws_the_same_in_the_second_try(card):
    model, job = small(), replace(SHORT, sampler="er_sde", steps=3)
    failures = FirstAllocations(lambda path: path.match("k_diffusion/*") and is_inside("sample_er_sde"))
    expected = sample(model, job)
    with card.having(refuses=failures):
        assert sample(fit(model), job).equals(expected)
    assert any("randn" in linecache.getline(*place) for place in failures.places)


def test_an_operation_that_may_have_written_is_not_repeated():
    counted, weight = torch.zeros(2), torch.zeros(2, requires_grad=True)

    def fails_late(tensor):
        if has_torch_function((tensor,)) and not is_inside("_tried"):
            return handle_torch_function(fails_late, (tensor,), tensor)
        tensor.numpy()[:] += 1
        raise torch.AcceleratorError("CUDA error: out of memory")

    def refuse(_weight):
        raise torch.OutOfMemoryError

    weight.register_post_accumulate_grad_hook(refuse)
    with SecondTries(counted.device, lambda failures: failures == 1).given():
        with pytest.raises(torch.AcceleratorError):
            fails_late(counted)
        with pytest.raises(torch.OutOfMemoryError):
            weight.sum().backward()
    assert counted.tolist() == weight.grad.tolist() == [1, 1]


def test_another_packs_compiled_code_gives_the_graphs_that_it_gives_alone():
    graphs = []
    compiled = partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph)

    @torch.compiler.disable(recursive=False)  # as the compiler leaves a function that it gives up on
    def left_out(x):
        return x.cos()

    whole, broken = compiled(lambda x: x.sin() + 1, fullgraph=True), compiled(lambda x: left_out(x + 1))
    sample(fit(small()), SHORT, lambda _: broken(whole(torch.ones(2))))
    assert len(graphs) == 2


def test_weights_give_way_to_the_sampler_but_not_to_a_model_that_has_its_own_remedy(card, shown):
    class Decoder(torch.nn.Module):
        """As the host's VAE, which falls back to tiles. Its weights would pass for an idle model's."""

        def forward(self):
            with suppress(torch.OutOfMemoryError), card.having(capacity=card.used):
                torch.ones(8, device="cuda")

    model, other = small(), small()
    expected = sample(model, SHORT)
    sample(other, SHORT)
    assert sample(fit(model), SHORT, lambda _: Decoder()()).equals(expected)
    assert (savings(shown), other.loaded_size()) == ([], other.model_size())
    with card.having(refuses=lambda _: is_inside("to_d") and model.loaded_size() == model.model_size()):
        assert sample(fit(model), SHORT).equals(expected)
    assert [kind(saving) for saving in savings(shown)] == ["other models", "weights"]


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
def test_the_malloc_graph_is_on_until_memory_runs_out_and_is_then_aborted(card, monkeypatch, node):
    import comfy.model_prefetch

    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)  # the flag of hosts from 0.35
    events, cleanup = [], comfy.model_prefetch.cleanup_prefetch_queues  # which aborts the graph there
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_prefetch_queues", lambda: events.append("abort") or cleanup())

    def read_the_flag(executor, *arguments, **keywords):
        """The host reads it before any wrapper of the model."""
        events.append("off" if args.disable_comfy_compiler else "on")
        return executor(*arguments, **keywords)

    model = small()
    model.add_wrapper_with_key("diffusion_model", "flag", read_the_flag)
    sample(node(Failures(card, lambda call, _: call == 2).on(model)), replace(SHORT, steps=3))
    assert (events, args.disable_comfy_compiler) == (["on", "on", "abort", "off"], False)


def test_so_it_is_when_another_packs_wrapper_runs_out_inside_it(card, monkeypatch):
    """No allocation succeeds in a graph in which one has failed."""
    import comfy.model_prefetch

    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)
    recording, flags = [], []
    monkeypatch.setattr(comfy.model_prefetch, "cleanup_malloc_graph", recording.clear, raising=False)

    def theirs(executor, *arguments, **keywords):
        flags.append(args.disable_comfy_compiler)
        recording.extend([True] * (not args.disable_comfy_compiler))
        with card.having(refuses=lambda _: bool(recording)):
            torch.ones(8, device="cuda")
        return executor(*arguments, **keywords)

    model = small()
    expected = sample(model, SHORT)
    model.add_wrapper_with_key("diffusion_model", "theirs", theirs)
    assert sample(fit(model), SHORT).equals(expected)
    assert flags == [False, True]
