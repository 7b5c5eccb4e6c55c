"""What other packs have put on a model, read from its patcher.

A plan is made before the model is loaded. Object patches and injections are then not on the modules yet, or are those
of another clone, so the modules alone cannot be believed.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .options import Options

PROJECTIONS = {"attn": ("qkv_proj", "out_proj"), "mlp": ("fc1", "fc2")}
_SEARCH_DEPTH = 5  # the host's control patch keeps its blocks four references away from the slot


class Adapter(NamedTuple):
    """A bypass adapter, which runs beside a projection."""

    module: Any
    adapter: Any
    rank: int | None  # None unless it is a LoRA
    exact: bool  # whether it is the host's own LoRA, whose allocations are known
    weight_bytes: int


def is_written_in(function: Any, home: Any) -> bool:
    """Whether `function` is from the same file as `home`. A wrapper takes on the file of what it wraps."""
    return inspect.getmodule(function) is inspect.getmodule(home) and not hasattr(function, "__wrapped__")


def replaced_on_class(module: Any, name: str) -> Any | None:
    """What another pack has put in the place of this method on the module's class, or in a subclass of one of H3's."""
    from comfy.ldm.minimax import model

    homes = [kind for kind in type(module).__mro__ if name in vars(kind)]
    if not homes:
        return None
    method, home = vars(homes[0])[name], next((kind for kind in homes if is_written_in(kind, model)), homes[0])
    return None if is_written_in(method, home) else method


def bypass_adapters(model: Any) -> tuple[list[Adapter], list[str]]:
    """The adapters that the model's injections will put in place, and the keys of injections of any other kind."""
    from comfy.weight_adapter.bypass import BypassInjectionManager
    from comfy.weight_adapter.lora import LoRAAdapter

    adapters, unknown = [], []
    for key, injections in model.injections.items():
        for injection in injections:
            managers = [found for found in _references(injection.inject) if isinstance(found, BypassInjectionManager)]
            if not managers:
                unknown.append(key)
            for hook in (hook for manager in managers for hook in manager.hooks):
                weights = [
                    found for found in _references(getattr(hook.adapter, "weights", ())) if torch.is_tensor(found)
                ]
                rank = len(hook.adapter.weights[1]) if isinstance(hook.adapter, LoRAAdapter) else None
                exact = type(hook.adapter) is LoRAAdapter
                adapters.append(Adapter(hook.module, hook.adapter, rank, exact, sum(each.nbytes for each in weights)))
    return adapters, unknown


def replaced_parts(model: Any) -> dict[str, Any]:
    """Each kind of part that is not the host's own in some block, with the first thing that takes its place.

    The kinds are "block", "attn", "mlp" and the names of the projections.
    """
    from comfy.ldm.minimax.model import MLP, Attention, DiTBlock

    found: dict[str, Any] = {}

    def examine(kind: str, path: str, present: Any, expected: type | None) -> Any:
        """The module that will be at `path`, or None if it is of a kind whose parts are not known."""
        module = model.object_patches.get(path, model.object_patches_backup.get(path, present))
        known = type(module) is expected if expected else hasattr(module, "comfy_cast_weights")
        replacement = _forward_patch(model, path, module) if known else module
        if (replacement := replaced_on_class(module, "forward") if replacement is None else replacement) is not None:
            found.setdefault(kind, replacement)
        return module if known else None

    for index, present in enumerate(model.get_model_object("diffusion_model").blocks):
        path = f"diffusion_model.blocks.{index}"
        block = examine("block", path, present, DiTBlock)
        for name, expected in (("attn", Attention), ("mlp", MLP)) if block is not None else ():
            half = examine(name, f"{path}.{name}", getattr(block, name), expected)
            for projection in PROJECTIONS[name] if half is not None else ():
                examine(projection, f"{path}.{name}.{projection}", getattr(half, projection), None)
    return found


def replaced_forward(model: Any) -> Any | None:
    """What takes the place of the whole network's forward pass, if anything does."""
    patches = (model.object_patches.get(f"diffusion_model.{name}") for name in ("forward", "_forward"))
    return next((patch for patch in patches if patch is not None), None)


def foreign_methods(model: Any, *names: str) -> list[Any]:
    """Those of the network's methods that are not the host's, be they in a patch, on the module or on its class."""
    from comfy.ldm.minimax import model as h3

    methods = (model.get_model_object(f"diffusion_model.{name}") for name in names)
    return [method for method in methods if not is_written_in(method, h3)]


def text_widths(model: Any) -> tuple[int, ...]:
    """The widths of conditioning that the model takes, the encoder's first. Empty if another pack projects the text."""
    import comfy.model_base

    path = "diffusion_model.condition_proj"
    projection: Any = None
    with suppress(AttributeError):
        hosts = is_written_in(model.get_model_object("extra_conds"), comfy.model_base)
        if hosts and not foreign_methods(model, "preprocess_text_embeds"):
            projection = model.get_model_object(path)
    if not hasattr(projection, "comfy_cast_weights") or _forward_patch(model, path, projection) is not None:
        return ()
    return projection.in_features, model.model.diffusion_model.hidden_size


def has_sparse_node(model: Any) -> bool:
    """Whether the host's BlockSparseAttention is on the model. Some checkpoints are trained for it."""
    return any("block_sparse_attention" in keyed for keyed in model.callbacks.values())


def slot_replacements(options: Options) -> list[Any]:
    return list(options.get("patches_replace", {}).get("dit", {}).values())


def call_wrappers(model: Any) -> list[Any]:
    """What other nodes have put around a model call. Ours add their wrappers only to a run's own options."""
    options = model.model_options
    names = ["model_function_wrapper", "sampler_calc_cond_batch_function"]
    names += ["context_handler"] * (not window_frames(options))
    wrappers = keyed_wrappers(model, "calc_cond_batch", "apply_model", "diffusion_model")
    return [options[name] for name in names if name in options] + [wrapper for _, wrapper in wrappers]


def keyed_wrappers(model: Any, *kinds: str) -> Iterator[tuple[str | None, Any]]:
    for wrappers in (model.wrappers, model.model_options["transformer_options"].get("wrappers", {})):
        for kind in kinds:
            yield from ((key, wrapper) for key, listed in wrappers.get(kind, {}).items() for wrapper in listed)


def window_frames(model_options: dict[str, Any]) -> int:
    """The most latent frames of one model call under the host's context windows, or 0 without them."""
    from comfy.context_windows import IndexListContextHandler

    handler = model_options.get("context_handler")
    if not isinstance(handler, IndexListContextHandler) or handler.dim != 2:
        return 0
    return int(handler.context_length + handler.causal_window_fix)


def foreign_placement(model: Any) -> Any | None:
    """What decides in the host's place which weights go on the device, as DisTorch does. It may ignore any reserve."""
    import comfy.model_patcher

    return None if inspect.getmodule(model.partially_load) is comfy.model_patcher else model.partially_load


def second_models(guider: Any) -> list[Any]:
    """The models that a guider loads beside its own, as DualModelGuider does for the negative prompt."""
    from comfy.model_patcher import ModelPatcher

    held = [found for found in vars(guider).values() if isinstance(found, ModelPatcher)]
    return (
        []
        if getattr(guider, "cfg", None) == 1
        else [found for found in held if found.model is not guider.model_patcher.model]
    )


def modules_held(replacements: Iterable[Any], model: Any) -> list[torch.nn.Module]:
    """The H3 blocks and attention modules that these callables refer to, and so may run.

    A reference to the whole of `model` does not count: most patches have one, and only read it.
    """
    from comfy.ldm.minimax.model import Attention, DiTBlock

    net = model.model.diffusion_model
    seen = {id(model.model), id(net), id(net.blocks)}
    held: list[torch.nn.Module] = []
    level = list(replacements)
    level += [patcher for patch in level if hasattr(patch, "models") for patcher in patch.models()]
    for _ in range(_SEARCH_DEPTH):
        fresh = {id(found): found for found in level if id(found) not in seen}
        seen.update(fresh)
        modules = [found for found in fresh.values() if isinstance(found, torch.nn.Module)]
        held += [part for module in modules for part in module.modules() if isinstance(part, DiTBlock | Attention)]
        level = [further for found in fresh.values() for further in _references(found)]
    return held


def extra_models(model: Any) -> list[Any]:
    """The patchers that the host loads beside `model`, such as a control network's."""
    return list(dict.fromkeys([*model.model_patches_models(), *model.get_nested_additional_models()]))


def merged_weights(model: Any) -> list[torch.Tensor]:
    """The weights into which the host merges a LoRA or another patch."""
    from comfy.model_patcher import get_key_weight

    weights = (get_key_weight(model.model, key)[0] for key in model.patches)
    return [weight for weight in weights if weight is not None]


def hooks_of(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_class_method(module: Any, name: str, method: Any) -> bool:
    """Whether `method` is the module's own. Undoing an object patch leaves that bound on the instance."""
    return method == getattr(type(module), name).__get__(module)


def _forward_patch(model: Any, path: str, module: Any) -> Any | None:
    from comfy.weight_adapter.bypass import BypassForwardHook

    key = f"{path}.forward"
    forward = model.object_patches.get(key, model.object_patches_backup.get(key, module.forward))
    # An adapter that is in place now may be another clone's. This model's own are read from its injections.
    passed = []
    while isinstance(hook := getattr(forward, "__self__", None), BypassForwardHook) and hook not in passed:
        passed.append(hook)  # where two adapters shared a module, the host can leave one as its own original
        forward = hook.original_forward or forward
    return next(iter(hooks_of(module)), None) if is_class_method(module, "forward", forward) else forward


def _references(holder: Any) -> Iterator[Any]:
    """What a function has captured, a container holds, or an object has as attributes. Tensors and code are ends."""
    from comfy.model_patcher import ModelPatcher

    if isinstance(holder, ModelPatcher):  # whose other attributes are patches, and the backups of what they replaced
        yield holder.model
    elif isinstance(holder, functools.partial):
        yield from (holder.func, *holder.args, *holder.keywords.values())
    elif inspect.ismethod(holder):
        yield holder.__self__
    elif inspect.isfunction(holder):
        yield from holder.__defaults__ or ()
        for cell in holder.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # the variable was never assigned
                continue
    elif isinstance(holder, dict):
        yield from holder.values()
    elif isinstance(holder, list | tuple):
        yield from holder
    elif not (inspect.ismodule(holder) or isinstance(holder, type | torch.Tensor | torch.nn.Module)):
        yield from getattr(holder, "__dict__", {}).values()
