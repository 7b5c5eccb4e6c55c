"""Patches as other packs make them, to wire beside ours. Each returns a clone with that patch."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from .control import ControlPatch

Attention = Callable[..., Tensor]  # (the block's attn module, its input, rope_freqs=, transformer_options=)
_OWN_ATTENTION = "h3_kit.attention"


def lora(model: Any, strength: float = 1.0) -> Any:
    """A seeded rank-4 LoRA on every projection of every block, through the host's loader."""
    import comfy.sd

    return comfy.sd.load_lora_for_models(model, None, adapter_state(model, "plain"), strength, 0.0)[0]


def bypass_lora(model: Any, kind: str = "plain") -> Any:
    """The same in bypass mode, in which it replaces the forward of each projection while the model is loaded.

    `kind` is "plain", "lokr", "loha", or "in place": a subclass of the host's LoRA, as the popular Turbo loader has.
    """
    import comfy.lora
    import comfy.sd
    from comfy.weight_adapter import BypassInjectionManager, LoRAAdapter

    if kind != "in place":
        return comfy.sd.load_bypass_lora_for_models(model, None, adapter_state(model, kind), 1.0, 0.0)[0]

    class InPlaceLoRA(LoRAAdapter):
        def bypass_forward(self, base: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            up, down = (factor.to(x.dtype) for factor in self.weights[:2])
            return base(x).add_(x @ down.T @ up.T, alpha=self.multiplier)

    manager, clone = BypassInjectionManager(), model.clone()
    keys = comfy.lora.model_lora_keys_unet(model.model, {})
    for key, adapter in comfy.lora.load_lora(adapter_state(model, "plain"), keys).items():
        manager.add_adapter(key, InPlaceLoRA(adapter.loaded_keys, adapter.weights))
    clone.set_injections("bypass_lora", manager.create_injections(model.model))
    return clone


def adapter_state(model: Any, kind: str = "plain") -> dict[str, Tensor]:
    """What a LoRA file of that kind would hold."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(3))
    state: dict[str, Tensor] = {}
    rank = 4
    for name, module in model.model.diffusion_model.blocks.named_modules():
        if name.endswith(("qkv_proj", "out_proj", "fc1", "fc2")):
            inputs, outputs = module.in_features, module.out_features
            down, up = draw(rank, inputs) / inputs**0.5, 0.15 * draw(outputs, rank)
            if kind == "lokr":
                factors = {"lokr_w1": 0.15 * draw(4, 4), "lokr_w2": draw(outputs // 4, inputs // 4) / inputs**0.5}
            elif kind == "loha":
                factors = {"hada_w1_a": up, "hada_w1_b": down}
                factors |= {"hada_w2_a": draw(outputs, rank), "hada_w2_b": draw(rank, inputs) / rank**0.5}
            else:
                factors = {"lora_down.weight": down, "lora_up.weight": up}
            state |= {f"diffusion_model.blocks.{name}.{key}": factor for key, factor in factors.items()}
    return state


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


def soft_attention(attn: Any, x: Tensor, rope_freqs: Tensor, **_: Any) -> Tensor:
    """A lean forward for the module `attn` that calls a kernel of its own, past any override, as Sage patches do."""
    from comfy.quant_ops import ck

    q, k, v = attn.qkv_proj(x).view(1, len(x), 3, attn.heads, attn.head_dim).unbind(2)
    scales = [norm.weight.to(x.device) for norm in (attn.q_norm, attn.k_norm)]
    for start in range(0, len(x), 256):  # in chunks, because kitchen's reference kernel takes much memory
        rows = (part[:, start : start + 256] for part in (q, k, rope_freqs))
        ck.rms_rope_split_half_(*rows, *scales, epsilon=attn.q_norm.eps, rot_dim=2 * rope_freqs.shape[-3])
    heads = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=0.5 * attn.head_dim**-0.5
    )
    del q, k, v, rows
    return attn.out_proj(heads[0].transpose(0, 1).flatten(1))


def replaced_attention(model: Any, attention: Attention = soft_attention) -> Any:
    """Replaces each block's `attn.forward`, as KJNodes' Sage patch does."""
    clone = model.clone()
    for index, block in enumerate(model.model.diffusion_model.blocks):
        clone.add_object_patch(f"diffusion_model.blocks.{index}.attn.forward", partial(attention, block.attn))
    return clone


def own_attention(model: Any, attention: Attention = soft_attention) -> Any:
    """Gives each block an `attention=` from its slot, as the sparse attention node of later hosts does."""
    from comfy.ldm.minimax.model import DiTBlock

    def give(attn: Any, args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
        own = partial(attention, attn)
        options = {**args["transformer_options"], _OWN_ATTENTION: own}
        return extra["original_block"]({**args, "attention": own, "transformer_options": options})

    clone = model.clone()
    for index, block in enumerate(model.model.diffusion_model.blocks):
        clone.set_model_patch_replace(partial(give, block.attn), "dit", "double_block", index)
    if "attention" not in inspect.signature(DiTBlock.forward).parameters:
        clone.add_wrapper_with_key("outer_sample", _OWN_ATTENTION, _with_blocks_that_take_attention)
    return clone


def _with_blocks_that_take_attention(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Lend an earlier host's blocks that argument for one run. Its loop drops it, so the options carry it too."""
    from comfy.ldm.minimax.model import DiTBlock

    stock = DiTBlock.forward

    def forward(block: Any, *inputs: Any, transformer_options: dict[str, Any], attention: Any = None) -> Tensor:
        if own := attention or transformer_options.get(_OWN_ATTENTION):
            block = copy.copy(block)
            block._modules = {**block._modules, "attn": own}
        return stock(block, *inputs, transformer_options=transformer_options)

    with patch.object(DiTBlock, "forward", as_a_host_update(forward)):
        return executor(*args, **kwargs)


def as_a_host_update(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` pass for one from the host's own file of H3, as opposed to another pack's."""
    function.__module__ = "comfy.ldm.minimax.model"
    return function


def control_block(model: Any) -> Any:
    """A control network of one block, beside the model's first, in the shape of the host's Fun ControlNet."""
    clone = model.clone()
    clone.set_model_patch_replace(ControlPatch(model), "dit", "double_block", 0)
    return clone


def compiled(model: Any) -> Any:
    """The host's TorchCompileModel. The eager backend traces as the others do, and needs no compiler."""
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    return TorchCompileModel.execute(model, "eager").result[0]


def compiled_blocks(model: Any) -> Any:
    """Each block compiled by itself, as other packs' compile nodes do it."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    clone = model.clone()
    keys = [f"diffusion_model.blocks.{index}" for index in range(len(model.model.diffusion_model.blocks))]
    set_torch_compile_wrapper(clone, "eager", keys=keys)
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
