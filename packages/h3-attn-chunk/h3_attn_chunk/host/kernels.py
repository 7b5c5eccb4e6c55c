"""Whose attention kernel is in the override slot."""

import inspect
from typing import Any

from .._common.host import Options
from .._common.host.patches import is_written_in
from .._common.model.attention import OVERRIDE_SLOT
from .._common.run.declarations import declared


class OwnOverride:
    """The base of the override that this pack itself puts in the slot."""


def chosen_override(options: Options) -> Any | None:
    """What another node has put in the slot."""
    override = options.get(OVERRIDE_SLOT)
    return None if isinstance(override, OwnOverride) else override


def their_override(options: Options, trusted: bool) -> Any | None:
    """The same, unless it is known to work head by head, as a `trusted` one and the host's own kernels do."""
    override = chosen_override(options)
    return None if override is None or trusted or _is_hosts(override) else override


def is_declared(model_options: dict[str, Any]) -> bool:
    """Whether the override is that of one of our packs, and so can be trusted."""
    return any("attention_workspace" in pack for pack in declared(model_options).values())


def _is_hosts(override: Any) -> bool:
    """Whether it is what `ModelPatcher.set_model_optimized_attention` makes of one of the host's own functions."""
    from comfy import model_patcher
    from comfy.ldm.modules import attention

    if not inspect.isfunction(override) or not is_written_in(override, model_patcher):
        return False
    chosen = inspect.getclosurevars(override).nonlocals.values()
    layers = (layer for function in chosen for layer in (function, inspect.unwrap(function)))
    return all(getattr(layer, "__globals__", None) is vars(attention) for layer in layers)
