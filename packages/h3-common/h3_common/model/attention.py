"""The attention override is one slot: find out who holds it."""

import functools
import inspect
from typing import Any

from .. import host
from ..host import Options, patches

OVERRIDE_SLOT = "optimized_attention_override"
SPARSE_FROM_ROWS = 12_288  # Below about this length, kitchen finds dense attention faster than its sparse kernel.


def owner(patch: Any) -> str:
    """`module.name` of a callable, for a message about a clash."""
    while isinstance(patch, functools.partial):
        patch = patch.func
    named = patch if inspect.isroutine(patch) else type(patch)
    # The host names a custom node's module after its full path.
    module = str(named.__module__).replace("\\", "/").rsplit("/", 1)[-1]
    return f"{module}.{named.__qualname__}"


def override_owner(options: Options) -> str | None:
    """Who holds the override slot, or None if it is empty."""
    return owner(options[OVERRIDE_SLOT]) if OVERRIDE_SLOT in options else None


def sparse_would_gain(model: Any, rows: int) -> bool:
    """Whether kitchen's sparse kernel is there, pays at this length, and would displace no other attention."""
    import comfy_kitchen

    if rows < SPARSE_FROM_ROWS:
        return False
    net = host.model.uncompiled(model.get_model_object("diffusion_model"))
    chosen = (
        OVERRIDE_SLOT in model.model_options["transformer_options"]
        or patches.replaced_parts(model).keys() & {"block", "attn"}
        or patches.has_sparse_node(model)
        or host.attention.replaced_attention()
        or host.attention.will_prefer_attention(model)
    )
    return not chosen and type(net) is host.model.h3_class() and hasattr(comfy_kitchen, "sol_attn")


def attention_of(net: Any) -> Any:
    """A module that tells the heads and their size. Another pack may have wrapped or replaced any block."""
    return next(part for parts in (net.blocks, net.token_refiner) for part in parts.modules() if hasattr(part, "heads"))
