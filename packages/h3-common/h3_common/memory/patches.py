"""Other packs' patches on a model: which of them the memory formula counts, and which it can only name."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..host import layouts
from ..host import patches as found
from ..host.attention import replaced_attention
from ..model.attention import OVERRIDE_SLOT, attention_of, owner
from ..run.declarations import Declaration, declared

PROJECTIONS = tuple(name for names in found.PROJECTIONS.values() for name in names)


class Patches(NamedTuple):
    sizes: dict[str, Any]  # the fields of `Sizes` that follow from them alone
    adapter_bytes: int
    control_blocks: tuple[Any, ...]  # blocks beside the model's, which replacements in the slots hold
    in_slots: bool  # whether any block has a replacement in its slot, other than the host's sparse attention
    foreign_override: bool
    strict: Declaration | None  # of the pack that declares the workspace of the override in the slot
    uncounted: tuple[str, ...]
    owners: dict[str, str]  # who has replaced each kind of part, as in `host.patches.replaced_parts`

    @classmethod
    def of(cls, model: Any, model_options: dict[str, Any]) -> "Patches":
        net, options = model.get_model_object("diffusion_model"), model_options["transformer_options"]
        adapters, injections = found.bypass_adapters(model)
        parts, slots = found.replaced_parts(model), found.slot_replacements(options)
        names = {id(module): path.rpartition(".")[2] for path, module in net.blocks.named_modules()}
        held = found.modules_held(slots, model)
        adapted = {names.get(id(adapter.module)) for adapter in adapters} | set(parts)
        odd_adapters = any(adapter.rank is None for adapter in adapters)
        strict = next((pack for pack in declared(model_options).values() if "attention_workspace" in pack), None)
        override = None if strict else _foreign_override(model, model_options)
        if sparse := found.has_sparse_node(model):  # whose replacements hold their own block, and nothing else
            holds = [(slot, found.modules_held([slot], model)) for slot in slots]
            slots = [slot for slot, own in holds if not own or any(id(module) not in names for module in own)]
        uncounted = [*_named(model, parts, slots, None if sparse else override, adapters, injections)]
        uncounted += ["the workspace of ComfyUI's sparse attention"] * sparse
        if not (strict or override or "attn" in parts) and found.has_own_kernel(model):
            uncounted.append("the workspace of the attention kernel")
        controls = tuple(module for module in held if hasattr(module, "attn") and id(module) not in names)
        gated = getattr(attention_of(net), "to_gate_compress", None) is not None
        sizes = {
            "bypassed": tuple(name for name in PROJECTIONS if injections or name in adapted),
            "plain_bypass": int(not (injections or odd_adapters or set(parts) & set(PROJECTIONS))),
            "bypass_rank": max((adapter.rank or 0 for adapter in adapters), default=0),
            "own_attention": int("attn" in parts or any(names.get(id(module)) == "attn" for module in held)),
            "own_mlp": int("mlp" in parts),
            "own_block": int(bool("block" in parts or found.replaced_forward(model))),
            "control": int(bool(controls)),
            "held": int(bool(controls)),
            "sparse": 1 + gated if sparse and "attn" not in parts else 0,
        }
        return cls(
            sizes,
            adapter_bytes=sum(adapter.weight_bytes for adapter in adapters),
            control_blocks=controls,
            in_slots=bool(slots),
            foreign_override=override is not None,
            strict=strict,
            uncounted=tuple(dict.fromkeys(uncounted)),
            owners={kind: owner(patch) for kind, patch in parts.items()},
        )


def packed_weights(model: Any) -> list[Any]:
    """The blocks' weights in a format that is not kitchen's, such as GGUF."""
    weights = model.get_model_object("diffusion_model").blocks.parameters()
    return [weight for weight in weights if not weight.is_floating_point() and not layouts.layout_name(weight)]


def _foreign_override(model: Any, model_options: dict[str, Any]) -> Any | None:
    """A guider node that chunks attention fills the slot only where it is free, so the model's own holder decides."""
    chunks = any("memory_mode" in pack for pack in declared(model_options).values())
    return (model.model_options if chunks else model_options)["transformer_options"].get(OVERRIDE_SLOT)


def _named(
    model: Any,
    parts: dict[str, Any],
    slots: list[Any],
    override: Any | None,
    adapters: list[found.Adapter],
    injections: list[str],
) -> Iterator[str]:
    forwards = found.foreign_methods(model, "forward", "_forward")
    patches = {
        "another pack's attention": (parts.get("attn"), override, replaced_attention()),
        "another pack's patch of the blocks": (*(patch for kind, patch in parts.items() if kind != "attn"), *slots),
        "another node's patch of the model": (*forwards, *found.call_wrappers(model)),
        "another pack's placement of the weights": (found.foreign_placement(model),),
    }
    yield from (f"{kind} ({owner(patch)})" for kind, each in patches.items() for patch in each if patch is not None)
    if not all(adapter.exact for adapter in adapters):
        yield "a bypass adapter that is not ComfyUI's own LoRA"
    yield from (f"another pack's injection ({key})" for key in injections)
    formats = [layouts.layout_name(weight) for weight in model.get_model_object("diffusion_model").blocks.parameters()]
    formats += [type(weight).__name__ for weight in packed_weights(model)]
    yield from (f"the kernel for weights in {name}" for name in formats if name and name not in layouts.LAYOUTS)
