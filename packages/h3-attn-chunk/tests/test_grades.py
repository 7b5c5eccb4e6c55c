"""With any room, a run takes the fewest cuts that fit, and cuts other packs' code only when nothing else does."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

import comfy.model_management
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention

from h3_common.model.attention import OVERRIDE_SLOT
from h3_kit import foreign, gpu_time, host, quantised, weights
from h3_kit.bench.attn_chunk import with_room
from h3_kit.bench.model_call import peak
from h3_kit.sampling import REAL_CLIPS, Job, Shape, sample
from h3_kit.summaries import collected_facts

WIDTHS = weights.Widths(168, 14, 16, 448)  # the real proportions
JOB = Job(steps=1, shape=Shape(4, 40, 40, 20))


@pytest.fixture
def narrow():
    return weights.random_model(WIDTHS, 2)


@pytest.fixture
def leave_room(monkeypatch):
    def leave(free):
        monkeypatch.setattr(
            comfy.model_management, "get_free_memory", lambda _=None, both=False: (free, 0) if both else free
        )

    return leave


def a_little_too_little(state):
    """Of a run that was not chunked. The sampler's own tensors are half as large as a model call's on this model."""
    return int(1.4 * state["peak_bytes"])


def fit(model, limit_gib):
    return host.pack_node("h3-residency", "H3PacksFit").execute(model, limit_gib, "try anyway").result[0]


@pytest.mark.parametrize(("form", "patch"), [(None, None), ("fp8", None), (None, foreign.bypass_lora)])
def test_each_count_of_groups_gives_the_stock_clip_within_its_plan(low_vram, take, form, patch):
    state_dict = weights.build(WIDTHS, 1).state_dict()
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    model = patch(model) if patch else model
    expected, peaks = sample(model, JOB), []
    for groups, tokens in (1, 896), (2, 640), (5, 256):
        take(tokens, groups)
        patched, state = low_vram(model)
        assert min(sample(patched, JOB).decibels_from(expected)) >= 100
        assert state["max_chunks_per_call"] == groups
        peaks.append(peak(patched, JOB.shape))
        assert peaks[-1] <= state["peak_bytes"] <= 1.3 * peaks[-1]
    assert peaks == sorted(peaks, reverse=True)


@pytest.mark.parametrize(("tokens", "groups"), [(640, 2), (256, 0)])
def test_a_loha_is_planned_as_an_adapter_that_slices(narrow, low_vram, take, tokens, groups):
    take(tokens, groups)
    patched, state = low_vram(foreign.bypass_lora(narrow, "loha"))
    measured = peak(patched, JOB.shape)
    assert measured <= state["peak_bytes"] <= 1.3 * measured


def test_a_clip_that_is_a_little_too_large_gets_its_mlp_in_parts_and_nothing_else(
    narrow, low_vram, leave_room, monkeypatch, shown
):
    def products(model):
        counts, linear = Counter(), torch.nn.functional.linear
        with monkeypatch.context() as watch:
            watch.setattr(
                torch.nn.functional, "linear", lambda x, w, b=None: counts.update([w.shape]) or linear(x, w, b)
            )
            sample(model, JOB)
        return Counter({shape: n for shape, n in counts.items() if 168 in shape})  # not those of the tiny check

    patched, state = low_vram(narrow, "auto", 8192)
    stock = products(narrow)
    assert (products(patched), state["calls"], state["chunked_calls"]) == (stock, 2, 0)
    leave_room(a_little_too_little(state))
    more = {shape: calls - stock[shape] for shape, calls in products(patched).items() if calls != stock[shape]}
    assert more == {(2 * 448, 168): 2, (168, 448): 2}
    assert "attention ran whole, and the layers after it ran in 2 parts" in shown[-1]


def counting_override(model, seen):
    """It tells the blocks apart by counting its calls."""
    calls = count()

    def override(func, q, k, v, heads, **how):
        seen.append(q.shape)
        return func(q, k, v, heads, **how).mul_(1 + next(calls) % 2)

    model.model_options["transformer_options"][OVERRIDE_SLOT] = override
    return model


def counting_mlp(model, seen, name="mlp"):
    module, calls = model.get_model_object(f"diffusion_model.blocks.0.{name}"), count()

    def forward(x):
        seen.append(x.shape)
        return type(module).forward(module, x) * (1 + next(calls) % 2)

    model.add_object_patch(f"diffusion_model.blocks.0.{name}.forward", forward)
    return model


def counting_projection(model, seen):
    return counting_mlp(model, seen, "attn.qkv_proj")


def hooked_norm(model, seen):
    model.model.diffusion_model.blocks[1].norm2.register_forward_hook(lambda _m, _x, y: seen.append(y.shape))
    return model


def hooked_embedding(model, seen):
    model.model.diffusion_model.video_patch_proj.register_forward_hook(lambda _m, _x, y: seen.append(y.shape))
    return model


@pytest.mark.parametrize("patch", [counting_override, counting_mlp, counting_projection, hooked_norm, hooked_embedding])
def test_with_room_other_packs_code_is_called_as_stock_calls_it(low_vram, shown, patch):
    stock, ours, job = [], [], replace(JOB, shape=Shape(2, 36, 36, 20))  # three chunks
    expected = sample(patch(weights.random_model(WIDTHS, 2), stock), job)
    patched, state = low_vram(patch(weights.random_model(WIDTHS, 2), ours))
    assert min(sample(patched, job).decibels_from(expected)) >= 100
    assert (ours, state["streamed_blocks"], state["unproved"]) == (stock, 2, [])
    assert "cannot be proved" not in shown[-1]
    assert peak(patched, job.shape) <= state["peak_bytes"]


def test_with_room_a_kernel_in_the_place_of_the_hosts_is_called_as_stock_calls_it(narrow, low_vram, monkeypatch):
    seen, kernel = [], h3.optimized_attention
    monkeypatch.setattr(h3, "optimized_attention", lambda *args, **how: seen.append(args[3]) or kernel(*args, **how))
    sample(narrow, JOB)
    stock = seen.copy()
    sample(low_vram(narrow)[0], JOB)
    assert seen == 2 * stock


def test_h3_fit_leaves_an_override_whole_until_nothing_else_fits(narrow, low_vram, leave_room, shown):
    stock, ours = [], []
    expected = sample(counting_override(narrow.clone(), stock), JOB)
    patched, state = low_vram(narrow, "auto", 8192)
    sample(patched, JOB)
    leave_room(a_little_too_little(state))
    assert min(sample(fit(counting_override(narrow.clone(), ours), 0), JOB).decibels_from(expected)) >= 100
    assert ours == stock
    assert "cannot be proved" not in shown[-1]
    sample(fit(counting_override(narrow.clone(), ours), 0.001), JOB)
    assert len(ours) > 2 * len(stock)
    assert "cannot be proved" in shown[-1]
    assert "same clip in" not in shown[-1]


@pytest.mark.parametrize("mode", ["auto", "low_vram"])
def test_code_that_keeps_state_is_left_whole_where_only_the_plans_margins_speak_against_that(
    narrow, low_vram, leave_room, in_pack, monkeypatch, mode
):
    def blending(model):
        mlp, last = model.get_model_object("diffusion_model.blocks.0.mlp"), []

        def forward(x):
            last[:] = [type(mlp).forward(mlp, x) + 0.2 * sum(last)]
            return last[0]

        model.add_object_patch("diffusion_model.blocks.0.mlp.forward", forward)
        return model

    plans, scope, job = [], in_pack("patch"), replace(JOB, steps=2)
    plan_for, expected = scope.plan_for, sample(blending(narrow.clone()), job)
    monkeypatch.setattr(scope, "plan_for", lambda run: plans.append(plan_for(run)) or plans[-1])
    leave_room(2**32)
    sample(low_vram(blending(narrow.clone()))[0], JOB)
    leave_room(2**32 - plans[-1]["room_bytes"] + plans[-1]["need_bytes"] - plans[-1]["peak_bytes"] // 30)
    patched, state = low_vram(blending(narrow.clone()), mode)
    assert min(sample(patched, job).decibels_from(expected)) >= 100
    assert (plans[-1]["fits"], plans[-1]["way"]["last_resort"], state["unproved"]) == (False, False, [])


@pytest.mark.parametrize("mode", ["auto", "low_vram"])
def test_after_running_out_of_memory_other_packs_code_is_cut_last_and_the_summary_says_so(
    narrow, low_vram, shown, mode
):
    def hungry(func, q, k, v, heads, **how):
        if heads == WIDTHS.heads and q.shape[2] > 1000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return func(q, k, v, heads, **how)

    expected = sample(narrow, JOB)
    narrow.model_options["transformer_options"][OVERRIDE_SLOT] = hungry
    patched, state = low_vram(narrow, mode, 8192)
    with collected_facts() as facts:
        assert min(sample(patched, JOB).decibels_from(expected)) >= 100
    assert state["recovered"][-1].endswith("gave another pack's code the clip in parts.")
    assert ("worked on the clip in parts" in state["recovered"][-1]) == (mode == "auto")
    assert "cannot be proved" in shown[-1].splitlines()[1]
    assert (facts[-1]["mode"], facts[-1]["planned_bytes"]) == ("low_vram", state["peak_bytes"])
    assert facts[-1]["recoveries"] == state["recoveries"] >= 1


def test_a_kernel_of_the_hosts_own_that_a_node_chose_is_cut_like_the_default(narrow, low_vram):
    if not hasattr(narrow, "set_model_optimized_attention"):
        pytest.skip("this host has no way to choose a kernel for one model")
    narrow.set_model_optimized_attention(attention.attention_pytorch)
    patched, state = low_vram(narrow)
    sample(patched, JOB)
    assert (state["chunked_calls"], state["unproved"], state["stock_parts"]) == (2, [], [])


def test_the_text_of_an_error_in_planning_stays_out_of_the_summary(narrow, low_vram, in_pack, monkeypatch, shown):
    def unreadable(*_):
        raise ValueError("/home/someone/private")

    monkeypatch.setattr(in_pack("planning.ways"), "foreseen", unreadable)
    patched, state = low_vram(narrow, "auto")
    sample(patched, replace(JOB, shape=Shape(1, 8, 8, 4)))
    assert "ValueError" in shown[-1]
    assert "private" not in shown[-1] + repr(state)


def idle_hooks(net):
    for block in net.blocks:
        block.register_forward_pre_hook(lambda *_: None)


def passing_forward(net):
    forward = net._forward
    net._forward = lambda *args, **kwargs: forward(*args, **kwargs)


@pytest.mark.parametrize("leave", [idle_hooks, passing_forward])
def test_code_left_on_the_loaded_model_is_planned_for_and_the_way_out_is_named(narrow, low_vram, shown, leave):
    leave(narrow.model.diffusion_model)
    patched, state = low_vram(narrow)
    assert peak(patched, JOB.shape) <= state["peak_bytes"]
    assert leave.__name__ in shown[-1].splitlines()[1]
    assert "loading the model again brings the saving back" in shown[-1].splitlines()[1]


def test_a_patch_of_this_workflow_is_not_called_left_behind(narrow, low_vram, shown):
    forward = narrow.model.diffusion_model._forward
    narrow.add_object_patch("diffusion_model._forward", lambda *args, **kwargs: forward(*args, **kwargs))
    patched = low_vram(narrow)[0]
    for _ in range(2):  # the second run finds the patch in place
        sample(patched, replace(JOB, shape=Shape(1, 8, 8, 4)))
        assert "loading the model again" not in shown[-1]


@pytest.mark.parametrize(("mode", "pauses"), [("auto", 0), ("normal", 0), ("low_vram", 1)])
def test_the_malloc_graph_is_paused_only_for_calls_with_chunks(
    small, low_vram, in_pack, monkeypatch, job, mode, pauses
):
    paused = []

    @contextmanager
    def noted():
        paused.append(None)
        yield

    monkeypatch.setattr(in_pack("_common.host.memory"), "without_malloc_graph", noted)
    sample(low_vram(small, mode, 8192)[0], replace(job, steps=1))
    assert len(paused) == pauses


def test_by_the_model_of_time_a_clip_with_room_for_8_widths_is_within_2_percent_of_stock():
    trace = partial(gpu_time.trace, job=Job(shape=REAL_CLIPS["1344×768, 124 frames"], steps=1), blocks=3)
    stock, roomy, lean = trace(), *(trace(partial(with_room, room=room)) for room in (8, None))
    assert all(roomy.seconds(gpu) <= 1.02 * stock.seconds(gpu) for gpu in gpu_time.GPUS)
    assert roomy.peak_bytes < 7 * 37_710 * 10_752  # the kernel's workspace, which is not traced, takes the rest
    extra = lean.a_block().traffic_outside_attention - stock.a_block().traffic_outside_attention
    assert extra < 16e9
    assert lean.peak_bytes < 0.4 * stock.peak_bytes
