"""The dicts in which the host passes patches and wrappers down to the model."""

from collections.abc import Callable
from typing import Any, Literal

Options = dict[str, Any]  # the host's `transformer_options`
# What the host lets a wrapper surround, from a whole run down to one model call.
Wrapped = Literal[
    "outer_sample", "sampler_sample", "predict_noise", "calc_cond_batch", "apply_model", "diffusion_model"
]


def clone_model_options(model_options: dict[str, Any]) -> dict[str, Any]:
    """A copy of the nested dicts and lists, which shares the objects in them."""
    from comfy.model_patcher import create_model_options_clone

    return create_model_options_clone(model_options)


def same_options(one: Any, other: Any) -> bool:
    """Whether both have the very same objects in the same places, as a clone has until it is written to."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_options(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_options, one, other))
    return one is other


def add_wrapper(
    options: Options, wrapped: Wrapped, key: str, wrapper: Callable[..., Any], *, outermost: bool = False
) -> None:
    """Put `wrapper` inside all that are there so far, or outside them. It replaces an earlier one of the same key."""
    wrappers = options.setdefault("wrappers", {})
    others = {name: theirs for name, theirs in wrappers.get(wrapped, {}).items() if name != key}
    wrappers[wrapped] = {key: [wrapper], **others} if outermost else {**others, key: [wrapper]}


def is_compiled(model_options: dict[str, Any]) -> bool:
    """Whether a node has put the model, or blocks of it, under `torch.compile` through the host's helper."""
    from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS

    return TORCH_COMPILE_KWARGS in model_options
