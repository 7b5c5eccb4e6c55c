"""Tell the host's own modules, which we may take apart, from those that another pack has changed.

Each function gives the reason as the end of a sentence about the module, or None if there is no obstacle.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._common.host import layouts
from .._common.host.patches import hooks_of, is_class_method, replaced_on_class
from .._common.model.attention import owner
from .._common.run.layer import BLOCK_ARGUMENTS
from ..host import adapters, modules, slicing, weights


@dataclass(frozen=True)
class LentForward:
    """A forward that we have put on a module for a moment. It is no obstacle, but the one that it hides may be."""

    hidden: Any
    chunked: Any

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.chunked(self.hidden, *args, **kwargs)


def of_kind(module: Any, kind: modules.Kind) -> str | None:
    """Why `module` is not the host's unchanged module of that kind."""
    return _alteration(module) if modules.is_a(module, kind) else _unknown(module)


def of_weighted(module: Any) -> str | None:
    """Why a Linear or a norm is not the host's unchanged one, in a known format. Bypass adapters are no obstacle."""
    if not weights.is_hosts(module):
        return _unknown(module)
    if (layout := layouts.layout_name(module.weight)) not in (None, *slicing.LAYOUTS):
        return f"has weights in {layout}, a format that we do not know"
    return _alteration(module, adapted=bool(adapters.bypass_forwards(module)))


def of_block(block: Any, args: Mapping[str, Any]) -> str | None:
    if obstacle := of_kind(block, "DiTBlock"):
        return obstacle
    if helper := modules.replaced_helper():
        return f"has a part of its forward replaced by {owner(helper)}"
    known = BLOCK_ARGUMENTS | {"attention"} if "attention" in args and modules.takes_attention() else BLOCK_ARGUMENTS
    if unknown := sorted(name for name, value in args.items() if value is not None and name not in known):
        return f"is given an argument that we do not know, {unknown[0]}"
    return None


def of_final_layer(layer: Any) -> str | None:
    if found := of_kind(layer, "FinalLayer"):
        return found
    known = list(inspect.signature(layer.forward).parameters)[:4] == ["x", "t_emb", "video_seg", "audio_seg"]
    return None if known else "takes arguments that we do not know"


def their_code(module: Any) -> str | None:
    """Another pack's code in `module` or in a part of it. A layer that only holds weights its own way is not that."""
    for part in module.modules():
        if hasattr(part, "fc2"):
            found = of_kind(part, "MLP")
        elif hasattr(part, "comfy_cast_weights"):
            found = _alteration(part, adapted=bool(adapters.bypass_forwards(part)))
        else:
            found = _unknown(part)
        if found:
            return found
    return None


def needs_all_rows(module: Any, device: torch.device) -> str | None:
    """What is known beforehand to rule out chunks, in `module` or in a part of it."""
    for part in module.modules():
        if weights.scales_by_all_rows(part):
            return "has nvfp4 weights and no input_scale, so its scale depends on all rows"
        if weights.casts_in_each_call(part, device):
            return f"is a {owner(part)}, which would fetch its weight again for each chunk"
    return None


def _unknown(module: Any) -> str:
    return f"is a {owner(module)}, a kind that we do not know"


def own_forward(module: Any, name: str = "forward") -> Any | None:
    """What another pack has put on this one module, in the place of that method."""
    forward = vars(module).get(name)
    while isinstance(forward, LentForward):
        forward = forward.hidden
    replaced = forward is not None and hasattr(type(module), name)
    return forward if replaced and not is_class_method(module, name, forward) else None


def _alteration(module: Any, adapted: bool = False) -> str | None:
    for name in weights.FORWARDS:
        on_module = None if adapted and name == "forward" else own_forward(module, name)
        if forward := on_module or replaced_on_class(module, name):
            return f"has its forward replaced by {owner(forward)}"
    return "has a forward hook" if hooks_of(module) else None
