"""Each mode gives the stock result, whatever the weights."""

from collections import Counter
from dataclasses import replace

import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention

from h3_kit import foreign, quantised, weights
from h3_kit.sampling import Shape, blocks_run, keyframes, sample

FORMATS = [(name, False) for name in quantised.FORMATS if quantised.loadable(name)] + [("fp8", True)]


@pytest.fixture
def check(low_vram, job):
    def check(model, mode="low_vram", floor=100, job=job, in_slots=0):
        patched, state = low_vram(model, mode)
        assert min(sample(patched, job).decibels_from(sample(model, job))) >= floor
        assert [part.startswith("another pack's patch") for part in state["stock_parts"]] == [True] * in_slots
        assert state["chunked_calls"] == state["calls"] > 0
        assert state["streamed_blocks"] == (0 if mode == "normal" else state["calls"])
        return state

    return check


def in_bf16(model):
    # On a CPU the host would compute bf16 weights in fp32.
    model.add_object_patch("manual_cast_dtype", torch.bfloat16)
    return model


@pytest.mark.parametrize("mode", ["normal", "low_vram", "ultra_low_vram"])
def test_the_miniature(model, check, job, mode):
    check(model, mode)
    check(
        model, mode, job=replace(job, steps=1, cfg=2.0, conditions=keyframes(job.shape._replace(height=16, width=22)))
    )


@pytest.mark.parametrize("kernel", ["attention_sub_quad", "attention_split", "attention_basic"])
@pytest.mark.parametrize("mode", ["normal", "low_vram"])
def test_kernels_that_build_the_matrix(small, check, monkeypatch, kernel, mode):
    for module in (h3, attention):
        monkeypatch.setattr(module, "optimized_attention", getattr(attention, kernel))
    check(small, mode)


@pytest.mark.parametrize(("name", "native"), FORMATS)
def test_quantised_weights(state_dict, check, name, native):
    check(quantised.model(state_dict, name, native=native))


@pytest.mark.parametrize("name", ["int8 convrot", "fp8"])
def test_quantised_weights_with_a_lora(state_dict, check, name):
    check(foreign.lora(quantised.model(state_dict, name, native=True, input_scale=0.05)))


@pytest.mark.parametrize("name", [None, "int8 convrot", "fp8"])
def test_bf16(state_dict, check, job, name):
    model = (
        quantised.model(state_dict, name, torch.bfloat16) if name else weights.from_state(state_dict, torch.bfloat16)
    )
    check(in_bf16(model), floor=45, job=replace(job, steps=1))


@pytest.mark.parametrize("operations", [comfy.ops.manual_cast, comfy.ops.fp8_ops])
def test_weights_that_the_loader_casts_to_fp8(state_dict, check, operations):
    options = {"dtype": torch.float8_e4m3fn, "custom_operations": operations}
    model = comfy.sd.load_diffusion_model_state_dict(dict(state_dict), model_options=options)
    for block in model.model.diffusion_model.blocks:  # kitchen's rope refuses fp8 scales, in the stock block too
        block.attn.q_norm.float(), block.attn.k_norm.float()
    check(model)


def test_audio_longer_than_a_chunk_and_than_the_video(small, check, job):
    check(small, job=replace(job, steps=1, shape=Shape(1, 4, 4, 200)))


def test_rows_with_a_modulation_each(small, check):
    """As hosts that know denoise masks pass them."""

    def per_row(args, extra):
        *others, (start, stop, _) = args["mod_segments"]
        return extra["original_block"](
            {**args, "mod_segments": [*others, (start, stop, torch.arange(stop - start) % 5)]}
        )

    small.set_model_patch_replace(per_row, "dit", "double_block", 0)
    check(small, in_slots=1)


def test_spilling_to_host_memory(small, check, as_on_a_gpu, shown):
    assert check(small, "ultra_low_vram")["mode"] == "ultra_low_vram"
    assert any("could not pin" in text for text in shown)


@pytest.mark.parametrize("name", [None, "int8", "fp8"])
def test_each_weight_is_cast_once_a_call_and_its_function_applies(state_dict, low_vram, job, name):
    model = quantised.model(state_dict, name) if name else weights.from_state(state_dict)
    casts = Counter()

    def patch(key):
        return lambda weight: (casts.update([key]), weight * 1.01)[1]

    for key, module in model.model.diffusion_model.named_modules():
        if hasattr(module, "weight_function") and "refiner" not in key and "condition" not in key:
            model.add_weight_wrapper(f"diffusion_model.{key}.weight", patch(key))
    stock = sample(model, job)
    expected = casts.copy()
    casts.clear()
    assert min(sample(low_vram(model)[0], job).decibels_from(stock)) >= 100
    assert casts["blocks.1.mlp.fc1"] == job.steps
    assert casts == expected


def test_a_weight_outlives_the_buffer_that_it_arrived_in(small, check, monkeypatch):
    """With async offload, every cast lands in the same buffer of its CUDA stream."""
    real, buffer = comfy.ops.cast_bias_weight, torch.empty(2**18)

    def offloaded(*args, **kwargs):
        weight, bias, _ = real(*args, **kwargs)
        return buffer[: weight.numel()].view(weight.shape).copy_(weight), bias, (torch.cpu.Stream(), None, None)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", offloaded)
    check(small)


@pytest.mark.parametrize("name", ["int8 convrot", "fp8"])
def test_quantised_weights_from_an_offload_cuda_stream(state_dict, check, monkeypatch, name):
    real = comfy.ops.cast_bias_weight
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *a, **k: (*real(*a, **k)[:2], (object(), None, None)))
    check(quantised.model(state_dict, name, native=True))


def test_each_block_is_evaluated_once(small, low_vram, job):
    with blocks_run(small) as ran:
        sample(low_vram(small)[0], job)
    assert ran == [0, 1] * job.steps


@pytest.mark.parametrize("later_host", [False, True])
def test_int8_that_is_marked_as_of_full_precision_follows_the_host(state_dict, check, job, monkeypatch, later_host):
    model = quantised.model(state_dict, "int8 convrot", full_precision=True)
    before = sample(model, job)
    if later_host:  # it dequantises such a weight, and does not fuse it with the activation
        linear = type(model.model.diffusion_model.blocks[0].mlp.fc2)

        def dequantising(_, x, weight, bias):
            return torch.nn.functional.linear(x, weight.dequantize(), bias)

        dequantising.__module__ = "comfy.ops"
        monkeypatch.setattr(linear, "_forward", dequantising)
        monkeypatch.setattr(comfy.ops, "linear_input_act", lambda fc2, x, act: fc2(comfy.ops.INPUT_ACT_EAGER[act](x)))
        assert min(sample(model, job).decibels_from(before)) < 70
    check(model)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["normal", "low_vram", "ultra_low_vram"])
@pytest.mark.parametrize("name", [None, "int8 per channel", "fp8", "nvfp4"])
def test_on_a_gpu(check, job, mode, name):
    state = weights.build(weights.Widths(512, 12, 128, 1024), 2).state_dict()
    bf16 = torch.bfloat16
    model = quantised.model(state, name, bf16, input_scale=0.02) if name else weights.from_state(state, bf16)
    assert check(model, mode, floor=35, job=replace(job, steps=1, shape=Shape(9, 31, 45, 40)))["mode"] == mode
