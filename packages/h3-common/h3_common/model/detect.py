"""Is this MODEL a MiniMax H3, and is this conditioning meant for it?"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import host
from ..host.patches import text_widths


def require_h3(model: Any, title: str) -> Any:
    """The H3 network inside `model`, or an error that names what was connected instead."""
    base = getattr(model, "model", model)
    net = getattr(base, "diffusion_model", base)
    if not isinstance(net, host.model.h3_class()) or net is model:
        found = type(net).__name__ if net is base else f"{type(base).__name__} ({type(net).__name__})"
        if net is not model:  # another pack's copy of the host's class may have the very same name
            found += f", another kind of model or a look-alike from {type(net).__module__}"
        raise TypeError(
            f"{title} needs a MiniMax H3 MODEL, but got {found}. "
            "Connect a model loaded from an H3 checkpoint, or remove this node."
        )
    return net


def require_h3_text(model: Any, texts: Iterable[Tensor], name: str = "conditioning") -> None:
    """`texts` are the embeddings in the node's input `name`."""
    taken = text_widths(model)
    if taken and (wrong := {text.shape[-1] for text in texts} - set(taken)):
        raise ValueError(
            f"{name} comes from another model's text encoder: it has a width of {min(wrong)}, and this MiniMax H3 "
            f"model takes a width of {taken[0]}. Encode the prompt with H3's (Load CLIP, type minimax)."
        )


def compute_dtype(model: Any) -> Any:
    """The type that `model` will compute in, with any node's change that is not yet applied."""
    return model.get_model_object("manual_cast_dtype") or model.model.get_dtype()
