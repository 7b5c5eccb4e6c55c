"""The table's bounds for a GPU, against what comfy-kitchen's CUDA backend allocates around its kernels.

Its Python runs here on the CPU. Only the compiled kernels are stood in for, and they allocate nothing.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from comfy.quant_ops import QuantizedTensor, ck
from comfy_kitchen.backends import cuda

from h3_common.memory import footprint
from h3_common.memory.demand import demand_of
from h3_common.memory.tuning import ALLOWANCE
from h3_kit import memory, quantised, weights

ROWS, WIDTHS, CPU = 2048, weights.Widths(256, 2, 128, 768), torch.device("cpu")


@pytest.fixture(scope="module")
def state():
    return weights.build(WIDTHS, 1).state_dict()


@pytest.fixture
def compile_kernels(monkeypatch):
    def compile_kernels(old_card):
        card = SimpleNamespace(L2_cache_size=2**26, multi_processor_count=128, name="", shared_memory_per_block=2**17)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5) if old_card else (12, 0))
        monkeypatch.setattr(cuda, "_convrot_fused_shared_memory_fits", lambda *_: not old_card)
        monkeypatch.setattr(cuda, "_cuda_device_supports_cutlass_int8_dequant", lambda *_: not old_card)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: SimpleNamespace(cuda_stream=0))
        monkeypatch.setattr(cuda, "_C", MagicMock())
        monkeypatch.setattr(cuda, "_wrap_for_dlpack", lambda _: None)
        monkeypatch.setattr(cuda, "get_cublas_workspace", lambda *_: None)
        for name, cache in vars(cuda).items():
            if name.endswith("_cache") and isinstance(cache, dict):
                monkeypatch.setattr(cuda, name, {})
        monkeypatch.setattr(ck.registry, "get_implementation", lambda name, *_, **__: getattr(cuda, name))

    return compile_kernels


def in_bf16(state, name):
    """On a CPU the host loads for fp32, and would dequantise a weight for an input of another type."""
    model = quantised.model(state, name, torch.bfloat16)
    with torch.inference_mode():
        for module in model.model.diffusion_model.blocks.modules():
            if isinstance(weight := getattr(module, "weight", None), QuantizedTensor):
                params = replace(weight._params, orig_dtype=torch.bfloat16)
                module.weight = torch.nn.Parameter(QuantizedTensor(weight._qdata, weight._layout_cls, params), False)
    return model


def planned_over_taken(model, before=lambda: None, **sizes):
    """Of the MLP."""
    net, x = model.model.diffusion_model, torch.ones(ROWS, WIDTHS.hidden, dtype=torch.bfloat16)
    sizes = replace(demand_of(model, model.model_options).sizes, itemsize=x.itemsize, **sizes).with_weights_of(
        [net.blocks], x.dtype
    )
    before()
    with torch.inference_mode():
        return ALLOWANCE * footprint.mlp_bytes(sizes, ROWS) / memory.peak_bytes(lambda: net.blocks[0].mlp(x), CPU)


@pytest.mark.parametrize("old_card", [False, True], ids=["RTX 50", "RTX 20"])
@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("int8", 0),
        ("int8 per channel", 0),
        *((name, n) for name in ("int8 convrot", "w4a4", "w4a8") for n in (64, 256)),
    ],
)
def test_a_bound_is_never_low_and_is_close_on_new_cards(state, compile_kernels, monkeypatch, name, group, old_card):
    if not quantised.loadable(name):
        pytest.skip("this ComfyUI cannot load the format")
    if group:
        monkeypatch.setitem(quantised.FORMATS[name][1], "convrot_groupsize", group)
    sizes = {"on_cpu": False, "eager": False, "old_card": old_card}
    ratio = planned_over_taken(in_bf16(state, name), partial(compile_kernels, old_card), **sizes)
    assert 1 <= ratio <= (2.5 if old_card else 1.3)
    if name.startswith("int8"):  # both projections reach the card's own kernel
        assert cuda._C.cutlass_int8_dequant.call_count == (0 if old_card else 2)


def test_a_checkpoint_that_leaves_one_projection_plain_is_bounded_by_its_others(state, monkeypatch):
    monkeypatch.setattr(quantised, "PROJECTIONS", quantised.PROJECTIONS[:-1])
    assert planned_over_taken(in_bf16(state, "int8 convrot")) >= 1
