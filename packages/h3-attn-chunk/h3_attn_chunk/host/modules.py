"""The host's H3 block and its modules: how to tell them and their kernel, and how to run one with other parts."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from .._common.host import Options
from .._common.host.patches import is_written_in
from .._common.model.attention import OVERRIDE_SLOT
from .._common.run.declarations import declared

RowWise = Callable[[Tensor], Tensor]  # from `[rows, inputs]` to `[rows, outputs]`
ABSENT = object()  # as the value of an attribute: the module does not have it

Kind = Literal["DiTBlock", "Attention", "MLP", "FinalLayer"]
# The parts that we need of each kind of module.
_PARTS: dict[Kind, tuple[str, ...]] = {
    "DiTBlock": ("adaln_proj", "norm1", "attn", "norm2", "mlp"),
    "Attention": ("qkv_proj", "q_norm", "k_norm", "out_proj", "heads", "head_dim"),
    "MLP": ("fc1", "fc2"),
    "FinalLayer": ("adaln_proj", "norm", "video_out", "audio_out"),
}


def without_hooks() -> dict[str, Any]:
    """The attributes of a module that has no forward hook."""
    return {"_forward_hooks": {}, "_forward_pre_hooks": {}}


def with_parts(module: Any, **parts: Any) -> Any:
    """A shallow copy of `module` with other children or attributes. It has its class's forward, and no hooks."""
    made = copy.copy(module)
    made._modules = {name: parts.pop(name, child) for name, child in module._modules.items()}
    _assign(made, {"forward": ABSENT, **without_hooks(), **parts})
    return made


@contextmanager
def shadowed(module: Any, **attributes: Any) -> Iterator[None]:
    """Give `module` itself other attributes, until the context ends. They hide its parameters, which stay as they are.

    This is for code of other packs that holds on to the module, and so cannot be handed a copy.
    """
    before = {name: vars(module).get(name, ABSENT) for name in attributes}
    _assign(module, attributes)
    try:
        yield
    finally:
        _assign(module, before)


def _assign(module: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if value is ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value


def host_class(kind: Kind) -> Any:
    """Another pack may have put a subclass of its own under that name."""
    from comfy.ldm.minimax import model

    named = getattr(model, kind)
    return next((base for base in named.__mro__ if is_written_in(base, model)), named)


def is_a(module: Any, kind: Kind) -> bool:
    """Whether `module` has the parts of the host's class, and its forward. A subclass may add to it."""
    from comfy.ldm.minimax import model

    own = host_class(kind)
    inherits = is_written_in(own, model) and isinstance(module, own) and type(module).forward is own.forward
    return inherits and all(hasattr(module, part) for part in _PARTS[kind])


def replaced_helper() -> Any | None:
    """What another pack has put in the place of a function with which the host's block modulates or adds."""
    from comfy.ldm.minimax import model

    helpers = (vars(model)[name] for name in ("_mod_scale_shift", "_mod_gate") if name in vars(model))
    return next((helper for helper in helpers if not is_written_in(helper, model)), None)


def blocks_in(module: Any) -> list[Any]:
    """The H3 blocks in a module of another pack, those of a subclass with a forward of its own too."""
    found = (part for part in module.modules() if isinstance(part, host_class("DiTBlock")))
    return [block for block in found if all(hasattr(block, part) for part in _PARTS["DiTBlock"])]


def takes_attention() -> bool:
    """Whether a block can be given an attention in the place of its own, as on later hosts."""
    return _calls_given_attention(host_class("DiTBlock").forward)


@lru_cache(maxsize=1)  # by the function, which another pack may wrap at any time
def _calls_given_attention(forward: Callable[..., Tensor]) -> bool:
    called = False

    def attention(x: Tensor, **_: Any) -> Tensor:
        nonlocal called
        called = True
        return x

    block, x = tiny_block(2, 1, 2, 2, torch.Generator()), torch.ones(1, 2, device="cpu")
    # An earlier host refuses the argument. A wrapper that drops it runs the block's own attention, which fails here.
    with suppress(TypeError, ValueError, AttributeError, LookupError, RuntimeError):
        forward(block, x, x.clone(), [], None, transformer_options={}, attention=attention)
    return called


def rotation(attn: Any, table: Tensor) -> Callable[[Tensor, Tensor, tuple[int, int]], None]:
    """The norm and rope of q and k `[1, rows, heads, head_dim]`, in place, for a span of rows."""
    from comfy.model_management import cast_to
    from comfy.quant_ops import ck

    scales = [cast_to(norm.weight, device=table.device) for norm in (attn.q_norm, attn.k_norm)]

    def rotate_(q: Tensor, k: Tensor, span: tuple[int, int]) -> None:
        angles = table[:, span[0] : span[1]]
        ck.rms_rope_split_half_(q, k, angles, *scales, epsilon=attn.q_norm.eps, rot_dim=2 * table.shape[-3])

    return rotate_


def tiny_block(hidden: int, heads: int, head_dim: int, time_dim: int, rng: torch.Generator) -> Any:
    """A block of the host's class with random fp32 weights, on the CPU."""
    from comfy.ops import disable_weight_init

    kind = host_class("DiTBlock")
    block = kind(hidden, heads, head_dim, hidden, time_dim, 1e-5, 1e-5, device="cpu", operations=disable_weight_init)
    for module in block.modules():
        # Under Dynamic VRAM a new Linear has no weight until one is loaded.
        if isinstance(module, torch.nn.Linear):
            drawn = torch.randn(module.out_features, module.in_features, generator=rng) / module.in_features**0.5
            module.weight = torch.nn.Parameter(drawn, requires_grad=False)
            vars(module)["bias"] = None
        elif isinstance(module, torch.nn.RMSNorm):
            drawn = 0.5 + torch.rand(module.normalized_shape, generator=rng)
            module.weight = torch.nn.Parameter(drawn, requires_grad=False)
    return block


def with_tiny_weights(block: Any, tiny: Any) -> Any:
    """A copy of `block` with its classes, attributes and further parts, but with the layers of a `tiny_block`."""
    parts = dict(tiny.named_children())
    if is_a(block.attn, "Attention"):
        parts["attn"] = with_parts(block.attn, heads=tiny.attn.heads, **dict(tiny.attn.named_children()))
    if is_a(block.mlp, "MLP"):
        parts["mlp"] = with_parts(block.mlp, **dict(tiny.mlp.named_children()))
    return with_parts(block, **parts)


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
