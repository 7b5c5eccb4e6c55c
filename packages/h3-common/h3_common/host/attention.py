"""The host's attention functions."""

from typing import Any

import torch
from torch import Tensor

from .options import Options


def attention_function(name: str) -> Any | None:
    """One of the host's attention functions, or None if this host lacks it."""
    from comfy.ldm.modules import attention

    return vars(attention).get(name)


def registered_attention(name: str) -> Any | None:
    """The function that the host registered under `name`. It registers a backend only if its package loaded."""
    from comfy.ldm.modules import attention

    return attention.get_attention_function(name, None)


def default_attention() -> Any:
    """The function that H3's blocks call. It hands over to an override, if their options hold one."""
    from comfy.ldm.minimax import model

    return model.optimized_attention


def replaced_attention() -> Any | None:
    """What another pack has put in the place of the function that H3's blocks call."""
    from comfy.ldm.modules import attention

    function = default_attention()
    return None if getattr(function, "__globals__", None) is vars(attention) else function


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Call the host's attention on `[1, heads, rows, head_dim]` as the module `attn` does, for any number of heads."""
    from comfy.ldm.minimax import model

    inputs = [q, k, v]
    if hasattr(model, "AttentionTensorContainer"):
        inputs = [model.AttentionTensorContainer(tensor) for tensor in inputs]
    preferred = {"preferred_attention": attn.comfy_attention} if hasattr(attn, "comfy_attention") else {}
    return model.optimized_attention(
        *inputs, q.shape[1], mask=None, skip_reshape=True, transformer_options=options, **preferred
    )


def prefers_attention(module: Any) -> bool:
    """Whether the checkpoint names an attention kernel for a part of `module`. Any override turns that kernel off."""
    hints = (part.comfy_attention for part in module.modules() if hasattr(part, "comfy_attention"))
    return any(hint.function is not None for hint in hints)


def will_prefer_attention(model: Any) -> bool:
    """The same for a MODEL that is not loaded yet, where a LoRA's preference is still a patch."""
    hints = (patch for path, patch in model.object_patches.items() if path.endswith(".comfy_attention"))
    return any(hint.function is not None for hint in hints) or prefers_attention(model.model.diffusion_model.blocks)


def attention_builds_scores(device: torch.device) -> bool:
    """Whether the host's chosen attention holds a `[queries, keys]` matrix for each head, as no fused kernel does."""
    from comfy.ldm.modules import attention

    unfused = (attention.attention_basic, attention.attention_split, attention.attention_sub_quad)
    return attention.optimized_attention in unfused or device.type == "mps"


def attention_is_sub_quadratic() -> bool:
    from comfy.ldm.modules import attention

    return attention.optimized_attention is attention.attention_sub_quad
