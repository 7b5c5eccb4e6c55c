"""Patches as other packs make them, to wire beside ours. Each returns a clone that samples a different clip."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def lora(model: Any) -> Any:
    """A seeded rank-4 LoRA on every projection of every block, through the host's loader."""
    import comfy.sd

    rng = torch.Generator().manual_seed(3)
    state = {}
    for name, module in model.model.diffusion_model.blocks.named_modules():
        if name.endswith(("qkv_proj", "out_proj", "fc1", "fc2")):
            key, rank = f"diffusion_model.blocks.{name}", 4
            state[f"{key}.lora_down.weight"] = (
                torch.randn(rank, module.in_features, generator=rng) / module.in_features**0.5
            )
            state[f"{key}.lora_up.weight"] = 0.15 * torch.randn(module.out_features, rank, generator=rng)
    return comfy.sd.load_lora_for_models(model, None, state, 1.0, 0.0)[0]


def block_replacement(model: Any) -> Any:
    """Steers the hidden state after the first, a middle and the last block."""

    def steer(args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
        hidden = extra["original_block"](args)["img"]
        return {"img": hidden + 0.05 * torch.arange(hidden.shape[1]).sin().to(hidden)}

    clone = model.clone()
    depth = len(model.model.diffusion_model.blocks)
    for index in (0, depth // 2, depth - 1):
        clone.set_model_patch_replace(steer, "dit", "double_block", index)
    return clone


def attention_override(model: Any) -> Any:
    """Softens every attention."""

    def soften(func: Any, q: Any, *args: Any, **kwargs: Any) -> Any:
        return func(q * 0.5, *args, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = soften
    return clone


def disturbed(model: Any, index: int, change: Callable[[int, Tensor], Tensor]) -> Any:
    """Passes block `index`'s output through `change(step, hidden)`."""

    def disturb(args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
        options = args["transformer_options"]
        step = int((options["sample_sigmas"] - options["sigmas"][0]).abs().argmin())
        return {"img": change(step, extra["original_block"](args)["img"])}

    clone = model.clone()
    clone.set_model_patch_replace(disturb, "dit", "double_block", index)
    return clone
