"""What keeps a model from the lowest peak: foreseen before a run, and noted again during it."""

from enum import Flag, auto
from typing import Any

from .._common.host import layouts
from .._common.host.patches import replaced_on_class
from .._common.memory.sizes import Sizes
from ..host import weights


class Cost(Flag):
    NONE = 0
    UNSLICED_QKV = auto()  # the q, k and v of all heads exist at once
    WRAPPED = auto()  # another pack's code runs around a projection, on chunks
    OWN_ATTENTION = auto()  # attention is another pack's, and gets all rows
    WHOLE_ATTENTION = auto()  # a norm or projection of attention needs all rows
    WHOLE_MLP = auto()
    OWN_BLOCK = auto()  # another pack's code runs a block, whose attention and MLP are chunked each by itself
    WHOLE_BLOCK = auto()
    WHOLE_ENDS = auto()  # the embedding or the final layer
    COPIED_WEIGHTS = auto()  # weights are copied out of the buffer that they arrive in
    MERGED_WEIGHTS = auto()  # the host merges a LoRA into each weight as it casts it


def of_patches(s: Sizes) -> Cost:
    """Another pack's wrapper is taken to work row by row: only the run can tell."""
    foreseen = {
        Cost.UNSLICED_QKV: "qkv_proj" in s.bypassed and not s.plain_bypass,
        Cost.WRAPPED: s.own_mlp,
        Cost.OWN_ATTENTION: s.own_attention,
        Cost.OWN_BLOCK: s.own_block or s.control,
        Cost.COPIED_WEIGHTS: s.control and not s.on_cpu,  # the host prefetches only its own blocks
    }
    return _together(foreseen)


def of_weights(model: Any) -> Cost:
    """Of a MODEL's formats and classes, which are known before it is loaded."""
    found = Cost.NONE
    for part in model.get_model_object("diffusion_model").blocks.modules():
        if replaced_on_class(part, "forward"):
            found |= Cost.OWN_BLOCK if hasattr(part, "attn") else _of_replaced_half(part)
        linears = [child for child in part.children() if weights.path(child)]
        whole = any(map(weights.scales_by_all_rows, linears))
        if hasattr(part, "qkv_proj") and hasattr(part, "head_dim"):
            found |= _together({Cost.WHOLE_ATTENTION: whole, Cost.UNSLICED_QKV: not _slices(part)})
        elif whole:
            found |= Cost.WHOLE_MLP
    return found


def _of_replaced_half(part: Any) -> Cost:
    return Cost.OWN_ATTENTION if hasattr(part, "qkv_proj") else Cost.WRAPPED


def _slices(attn: Any) -> bool:
    qkv = attn.qkv_proj
    if not weights.is_hosts(qkv):
        return False
    dequantised = weights.path(qkv) is weights.Path.FLOAT and layouts.needs_quantised_input(qkv.weight)
    return dequantised or layouts.can_slice(qkv.weight, attn.head_dim)


def _together(applies: dict[Cost, Any]) -> Cost:
    return Cost(sum(cost.value for cost, condition in applies.items() if condition))
