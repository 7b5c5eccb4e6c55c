"""Under the host's own Dynamic VRAM code, blocks are chunked, each module is cast as often as in a stock run, and the
result is stock's."""

from dataclasses import replace

import pytest

from h3_kit import foreign, prefetch, quantised, weights
from h3_kit.sampling import sample


def two_runs(model, patch, job, resident):
    """The first run brings the weights in, and the second finds those that stayed."""
    with prefetch.dynamic_vram(model, resident) as (dynamic, trace):
        patched = patch(dynamic)
        return [sample(patched, job) for _ in range(2)], trace


def assert_as_stock(model, low_vram, job, resident):
    job, states = replace(job, steps=1), []

    def patch(dynamic):
        patched, state = low_vram(dynamic)
        states.append(state)
        return patched

    expected, stock = two_runs(model, lambda dynamic: dynamic, job, resident)
    clips, ours = two_runs(model, patch, job, resident)
    assert all(min(clip.decibels_from(other)) >= 100 for clip, other in zip(clips, expected, strict=True))
    assert ours.casts == stock.casts
    assert stock.casts["blocks.0.attn.qkv_proj"] == 2
    assert (ours, ours.pins) == (stock, 0)
    return states[0]


@pytest.mark.parametrize("resident", [True, False], ids=["resident", "not resident"])
@pytest.mark.parametrize("lora", [False, True], ids=["bare", "lora"])
@pytest.mark.parametrize("form", [None, "int8 convrot", "fp8", "native fp8", "nvfp4", "w4a8"])
def test_each_format(state_dict, low_vram, job, form, lora, resident):
    name = form and form.removeprefix("native ")
    if name and not quantised.loadable(name):
        pytest.skip(f"this host cannot open {name}")
    model = quantised.model(state_dict, name, native=name != form) if name else weights.from_state(state_dict)
    state = assert_as_stock(foreign.lora(model) if lora else model, low_vram, job, resident)
    assert (state["stock_parts"], state["streamed_blocks"]) == ([], 2)


def test_the_reported_peak_counts_a_lora_that_is_merged_in_each_cast(state_dict, low_vram, job):
    model = weights.from_state(state_dict)
    bare, merged = (assert_as_stock(each, low_vram, job, resident=False) for each in (model, foreign.lora(model)))
    assert merged["peak_bytes"] >= bare["peak_bytes"] + state_dict["blocks.0.mlp.fc1.weight"].nbytes


@pytest.mark.parametrize("form", [None, "int8 convrot"])
@pytest.mark.parametrize("patch", [foreign.bypass_lora, foreign.replaced_attention, foreign.control_block])
def test_a_merged_lora_beside_another_patch(state_dict, low_vram, job, patch, form):
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    assert assert_as_stock(patch(foreign.lora(model)), low_vram, job, resident=False)["streamed_blocks"] >= 2


@pytest.mark.parametrize("form", [None, "fp8"])
def test_a_wrapper_that_calls_the_module_itself(state_dict, low_vram, job, form, cutting_theirs):
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    original = model.model.diffusion_model.blocks[0].mlp.forward
    model.add_object_patch("diffusion_model.blocks.0.mlp.forward", lambda x: original(x).tanh())
    assert assert_as_stock(foreign.lora(model), low_vram, job, resident=False)["stock_parts"] == []


def test_int8_of_full_precision_with_a_lora(state_dict, low_vram, job):
    model = foreign.lora(quantised.model(state_dict, "int8 per channel", full_precision=True))
    assert_as_stock(model, low_vram, job, resident=False)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("form", [None, "int8 convrot", "fp8"])
def test_fewer_cuts_with_a_lora_and_a_control_block(state_dict, low_vram, job, take, form, groups):
    take(256, groups)
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    state = assert_as_stock(foreign.control_block(foreign.lora(model)), low_vram, job, resident=False)
    assert (state["max_chunks_per_call"], state["streamed_blocks"]) == (groups, 3)
