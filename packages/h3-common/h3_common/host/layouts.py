"""comfy-kitchen's layouts of quantised weights, and whether its compiled kernels are there."""

from typing import Any

import torch

INT8, W4A8, NVFP4 = "TensorWiseINT8Layout", "AsymW4A8Int8Layout", "TensorCoreNVFP4Layout"
W4A4, MXFP8 = "TensorCoreConvRotW4A4Layout", "TensorCoreMXFP8Layout"


def layout_name(weight: Any) -> str | None:
    """None for a weight that is not quantised."""
    return getattr(weight, "_layout_cls", None)


def kitchen_is_eager(device: torch.device) -> bool:
    """Whether kitchen falls back on plain torch. The host disables its CUDA kernels under a torch older than cu130."""
    from comfy.quant_ops import ck

    return device.type != "cuda" or not any(map(ck.registry.is_available, ("cuda", "hip", "triton")))


def lacks_fused_products(device: torch.device) -> bool:
    """Whether the card is older than RTX 30. There kitchen fuses neither the activation nor the scaling of the sums."""
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
