"""What a chunked model call holds. The targets themselves are met in the benchmark."""

from functools import partial

import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention

from h3_attn_chunk.chunked.setup import OffloadedHeads
from h3_common.model.limits import spans
from h3_common.run.storage import PinnedOffload
from h3_kit import foreign, quantised, weights
from h3_kit.bench.model_call import peak, widths
from h3_kit.sampling import Shape

NARROW = weights.Widths(336, 28, 16, 896)  # the real proportions


def test_the_peak_is_a_fraction_of_stock_and_close_to_the_computed_one(low_vram):
    model, shape = weights.random_model(NARROW, 1), Shape(7, 40, 40, 40)
    patched, state = low_vram(model)
    measured = peak(patched, shape)
    assert measured < 0.3 * peak(model, shape)
    assert measured <= state["peak_bytes"] <= 1.3 * measured


@pytest.mark.parametrize("shape", [Shape(1, 4, 4, 4), Shape(4, 40, 40, 20)])
def test_a_model_so_narrow_that_its_blocks_are_not_the_peak_is_not_planned_low(low_vram, shape):
    model = weights.random_model(weights.Widths(128, 2, 64, 192), 1, torch.bfloat16)
    model.set_model_compute_dtype(torch.bfloat16)
    patched, state = low_vram(model)
    measured = peak(patched, shape)
    assert measured <= state["peak_bytes"] <= 1.3 * measured


def _wrapped_mlp(model):
    original = model.model.diffusion_model.blocks[0].mlp.forward
    model.add_object_patch("diffusion_model.blocks.0.mlp.forward", lambda x: 0.5 * original(x))
    return model


def _hooked_projections(model, change=torch.tanh):
    block = model.model.diffusion_model.blocks[0]
    for linear in (block.attn.qkv_proj, block.attn.out_proj, block.mlp.fc1):
        linear.register_forward_hook(lambda _module, _x, y: change(y))
    return model


def _hooked_block(model):
    model.model.diffusion_model.blocks[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("patch", "form", "most"),
    [
        (foreign.bypass_lora, None, 3.8),
        (partial(foreign.bypass_lora, kind="in place"), "fp8", 4.3),
        (partial(foreign.bypass_lora, kind="lokr"), None, 6.9),
        (foreign.control_block, None, 6.3),
        (foreign.own_attention, None, 9),
        (lambda model: foreign.replaced_attention(foreign.bypass_lora(model)), None, 9),
        (_wrapped_mlp, None, 3.5),
        (_hooked_projections, None, 6.9),
        (partial(_hooked_projections, change=lambda y: y - y.mean(0)), None, 15),
        (_hooked_block, None, 5.3),
        (foreign.compiled_blocks, None, 3.5),
        (foreign.compiled, "fp8", 4.1),
    ],
)
def test_the_peak_under_a_patch_is_low_and_never_above_the_reported_one(low_vram, cutting_theirs, patch, form, most):
    """At this width the latents alone take 0.7 widths, and a chunk is a ninth of the clip. Stock takes 13 to 20."""
    state_dict, shape = weights.build(NARROW, 1).state_dict(), Shape(6, 40, 40, 30)
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    patched, state = low_vram(patch(model))
    measured = peak(patched, shape)
    assert measured <= state["peak_bytes"]
    assert widths(model, shape, measured) <= most


def test_query_chunks_bound_a_kernel_that_builds_the_matrix(small, low_vram, monkeypatch):
    for module in (h3, attention):
        monkeypatch.setattr(module, "optimized_attention", attention.attention_basic)
    shape = Shape(4, 40, 40, 4)
    stock, normal, low = (peak(model, shape) for model in (small, low_vram(small, "normal")[0], low_vram(small)[0]))
    assert low < 0.3 * normal < 0.3 * 0.3 * stock


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def test_offloaded_heads_come_back_as_they_were_given_block_after_block(device):
    offload = PinnedOffload(torch.device(device), torch.float32, 700 * 12)
    heads = OffloadedHeads(offload)
    for seed in range(3):
        whole = torch.randn(700, 12, generator=torch.Generator().manual_seed(seed)).to(device)
        for group in whole.split([5, 5, 2], dim=1):
            heads.put(group.contiguous())
        assert torch.equal(torch.cat(list(heads.joined(spans(700, 256)))), whole)
        heads.clear()
    offload.close()


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "most"), [("low_vram", 3.3), ("ultra_low_vram", 1.8)])
def test_the_peak_at_full_width(low_vram, mode, most):
    model, shape = weights.random_model(weights.FULL, 1, torch.bfloat16), Shape(37, 48, 84, 207)
    patched, state = low_vram(model, mode, 8192)
    measured = peak(patched, shape)
    assert widths(model, shape, measured) <= most
    assert state["peak_measured"]
    assert state["peak_bytes"] == pytest.approx(measured, rel=0.1)
