"""What keeps a model from the lowest peak: foreseen before a run, and noted again during it."""

from collections.abc import Iterator
from enum import Flag, auto
from typing import Any

from .._common.host import patches
from .._common.host.attention import replaced_attention
from .._common.host.layouts import W4A8, kitchen_is_eager, layout_name
from .._common.host.model import uncompiled
from .._common.host.patches import hooks_of, is_class_method
from .._common.memory.sizes import Sizes
from .._common.model.attention import owner
from ..host import adapters, modules, slicing, weights


class Hindrance(Flag):
    NONE = 0
    # Parts that get all rows, or all heads, at once.
    WHOLE_KERNEL = auto()
    WHOLE_PROJECTIONS = auto()  # of attention, or its norm
    WHOLE_ATTENTION = auto()  # the module's own forward runs
    WHOLE_MLP = auto()
    WHOLE_BLOCK = auto()
    WHOLE_ENDS = auto()  # the embedding or the final layer
    # Other packs' code, which is left whole until nothing else fits.
    THEIR_OVERRIDE = auto()
    THEIR_KERNEL = auto()  # in the place of the host's attention function
    THEIR_PROJECTIONS = auto()
    THEIR_MLP = auto()
    THEIR_ENDS = auto()
    # What makes a chunked block hold more.
    THEIR_BLOCK = auto()  # another pack's code runs it, and its attention and MLP are chunked each by itself
    WRAPPED = auto()  # code that we do not know runs on chunks
    UNSLICED_QKV = auto()  # the q, k and v of all heads exist at once
    QUANTISED = auto()  # so a slice of a weight is a copy
    LOHA = auto()  # the adapters that are not LoRAs are the host's LoHa, which we slice and multiply out ahead
    DECODED = auto()  # we decode W4A8 weights, a little at a time
    COPIED_WEIGHTS = auto()  # weights are copied out of the buffer that they arrive in
    MERGED_WEIGHTS = auto()  # the host merges a LoRA into each weight as it casts it


H = Hindrance
THEIRS = H.THEIR_OVERRIDE | H.THEIR_KERNEL | H.THEIR_PROJECTIONS | H.THEIR_MLP | H.THEIR_ENDS
# What other packs' code comes to while it is left whole, and once it is cut.
_OUTCOMES = {
    H.THEIR_OVERRIDE: (H.WHOLE_KERNEL, H.NONE),
    H.THEIR_KERNEL: (H.WHOLE_ATTENTION, H.NONE),
    H.THEIR_PROJECTIONS: (H.WHOLE_PROJECTIONS, H.WRAPPED | H.UNSLICED_QKV),
    H.THEIR_MLP: (H.WHOLE_MLP, H.WRAPPED),
    H.THEIR_ENDS: (H.WHOLE_ENDS, H.NONE),
}
# What another pack's forward or hook means, by the name of the module that it is on.
_OF_PATCHED = {
    "block": H.THEIR_BLOCK,
    "attn": H.WHOLE_ATTENTION,
    **dict.fromkeys(("norm1", "qkv_proj", "out_proj"), H.THEIR_PROJECTIONS),
    **dict.fromkeys(("norm2", "mlp", "fc1", "fc2"), H.THEIR_MLP),
    **dict.fromkeys(("video_patch_proj", "audio_patch_proj", "video_out", "audio_out"), H.THEIR_ENDS),
    "final_layer": H.WHOLE_ENDS,
}


def in_force(s: Sizes, found: Hindrance, cuts_theirs: bool) -> Hindrance:
    """`found`, with the patches that `s` shows, and with what other packs' code then comes to."""
    follow = {
        H.UNSLICED_QKV: "qkv_proj" in s.bypassed and not s.plain_bypass and H.LOHA not in found,
        H.WHOLE_ATTENTION: s.own_attention,
        H.THEIR_BLOCK: s.own_block or s.control,
        H.COPIED_WEIGHTS: s.control and not s.on_cpu,  # the host prefetches only its own blocks
    }
    for theirs, outcomes in _OUTCOMES.items() if found & THEIRS else ():
        found |= outcomes[cuts_theirs] if theirs in found else H.NONE
    return found | _those_that_apply(follow)


def foreseen(model: Any, model_options: dict[str, Any]) -> Hindrance:
    """Of a MODEL that need not be loaded yet."""
    net = model.get_model_object("diffusion_model")
    patched = set(patches.replaced_parts(model))
    for name, path, module in _parts_that_matter(net):
        replaced = any(patches.replaced_on_class(module, method) for method in weights.FORWARDS)
        if replaced or hooks_of(module) or f"diffusion_model.{path}.forward" in model.object_patches:
            patched.add(name)
    bypassing, unknown = patches.bypass_adapters(model)
    others = [each.adapter for each in bypassing if each.rank is None]
    found = _those_that_apply(
        {
            H.THEIR_OVERRIDE: modules.their_override(
                model_options["transformer_options"], modules.is_declared(model_options)
            ),
            H.THEIR_KERNEL: replaced_attention(),
            H.WHOLE_ENDS: patches.foreign_methods(model, "_forward"),
            H.LOHA: others and not unknown and all(map(adapters.is_plain_loha, others)),
        }
    )
    for name in patched & _OF_PATCHED.keys():
        found |= _OF_PATCHED[name]
    for half in (part for part in net.blocks.modules() if hasattr(part, "qkv_proj") or hasattr(part, "fc2")):
        found |= _of_formats(half, kitchen_is_eager(model.load_device))
    return found


def left_behind(model: Any) -> str:
    """Whose hook or `_forward` is on a MODEL's network itself. Unlike a patch, that stays when its node is removed."""
    net = uncompiled(model.model.diffusion_model)
    found = [hook for _, _, module in _parts_that_matter(net) for hook in hooks_of(module)]
    forward = model.object_patches_backup.get("diffusion_model._forward", net._forward)
    found += [] if is_class_method(net, "_forward", forward) else [forward]
    return owner(found[0]) if found else ""


def _parts_that_matter(net: Any) -> Iterator[tuple[str, str, Any]]:
    """Each with its name in `_OF_PATCHED`, and its path."""
    for path, module in net.named_modules():
        parent, _, name = path.rpartition(".")
        if (name := "block" if parent == "blocks" else name) in _OF_PATCHED and not path.startswith("token_refiner"):
            yield name, path, module


def _of_formats(half: Any, eager: bool) -> Hindrance:
    """Of the weights of an attention module or an MLP."""
    linears, attends = [child for child in half.children() if weights.path(child)], hasattr(half, "head_dim")
    formats = {layout_name(linear.weight) for linear in linears}
    return _those_that_apply(
        {
            H.WHOLE_PROJECTIONS if attends else H.WHOLE_MLP: any(map(weights.scales_by_all_rows, linears)),
            H.UNSLICED_QKV: attends and not _slices(half.qkv_proj, half.head_dim),
            H.QUANTISED: any(formats),
            H.DECODED: eager and W4A8 in formats,
        }
    )


def _slices(qkv: Any, head_dim: int) -> bool:
    if not weights.is_hosts(qkv):
        return False
    dequantised = weights.path(qkv) is weights.Path.FLOAT and slicing.needs_quantised_input(qkv.weight)
    return dequantised or slicing.can_slice(qkv.weight, head_dim)


def _those_that_apply(conditions: dict[Hindrance, Any]) -> Hindrance:
    return Hindrance(sum(hindrance.value for hindrance, condition in conditions.items() if condition))
