"""Models whose blocks have quantised weights, made with comfy-kitchen and opened by the host's own loader."""

import json
from typing import Any

import torch
from torch import Tensor

from . import host, weights

# name: the checkpoint's format, and how kitchen is asked to quantise
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8": ("int8_tensorwise", {}),
    "int8 per channel": ("int8_tensorwise", {"per_channel": True}),
    "int8 convrot": ("int8_tensorwise", {"per_channel": True, "convrot": True, "convrot_groupsize": 64}),
    "w4a4": ("convrot_w4a4", {"convrot_groupsize": 64}),
    "w4a8": ("asym_w4a8_int8", {"convrot_groupsize": 64}),
    "w6a8": ("asym_w4a8_int8", {"convrot_groupsize": 64, "bits": 6}),
    "fp8": ("float8_e4m3fn", {"scale": "recalculate"}),
    "mxfp8": ("mxfp8", {}),
    "nvfp4": ("nvfp4", {}),
}
PROJECTIONS = ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")


def loadable(name: str) -> bool:
    """Whether this host can open one of FORMATS. ComfyUI 0.30 has neither W4A8 nor W6A8."""
    host.boot()
    from comfy.quant_ops import QUANT_ALGOS

    return FORMATS[name][0] in QUANT_ALGOS


@torch.inference_mode()  # as under the server: the host cannot move quantised weights that were made outside it
def model(
    state: dict[str, Tensor],
    name: str,
    dtype: torch.dtype = torch.float32,
    *,
    native: bool = False,
    input_scale: float | None = None,
    full_precision: bool = False,
) -> Any:
    """A MODEL from a float `state`, in one of FORMATS.

    On a device without fp8 or fp4 kernels the host dequantises such weights. `native` has it quantise the inputs as on
    a new GPU instead, through kitchen's reference kernels. `full_precision` marks each layer as one whose input must
    not be quantised.
    """
    host.boot()
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    form, how = FORMATS[name]
    config: dict[str, Any] = {"format": form} | {key: value for key, value in how.items() if key.startswith("convrot")}
    config["full_precision_matrix_mult"] = full_precision
    stored = dict(state)
    for key, weight in state.items():
        layer = key.removesuffix(".weight")
        if layer.startswith("blocks.") and layer.endswith(PROJECTIONS):
            quantised = QuantizedTensor.from_float(weight.detach(), QUANT_ALGOS[form]["comfy_tensor_layout"], **how)
            stored |= quantised.state_dict(key)
            stored[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)
            if input_scale is not None:
                stored[f"{layer}.input_scale"] = torch.tensor(input_scale)
    loaded = weights.from_state(stored, dtype)
    if native:
        for module in loaded.model.diffusion_model.blocks.modules():
            if hasattr(module, "layout_type"):
                module._full_precision_mm = False
    return loaded
