"""What the host leaves undone when a model call runs out of memory, and how it makes room for another try."""

import gc
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .memory import loaded_models
from .model import uncompiled
from .patches import second_models


def is_out_of_memory(error: BaseException) -> bool:
    """Under Dynamic VRAM the buffer through which weights arrive fails with an error that the host does not know."""
    import comfy.model_management

    return bool(comfy.model_management.is_oom(error)) or str(error).startswith("VRAM grow failed")


def may_be_out_of_memory(error: BaseException) -> bool:
    """A full card can also fail Dynamic VRAM's read of a weight. So can a bad file, so that error keeps its words."""
    return is_out_of_memory(error) or str(error).startswith("HostBuffer.read_file_slice failed")


def abandon_call(net: Any, error: BaseException) -> None:
    """Let go of the failed call's tensors and weights. On later hosts this also aborts the malloc graph."""
    import comfy.model_management
    import comfy.model_prefetch

    comfy.model_management.synchronize()  # weights may still be on their way
    _end_open_casts(error)
    dynamic = [module for module in net.modules() if hasattr(module, "_v")]
    # The host cleans up only the modules in its queues, and one that failed as it was fetched is in none.
    comfy.model_prefetch.PREFETCH_QUEUES.append([(None, (net, dynamic))])
    comfy.model_prefetch.cleanup_prefetch_queues()
    for module in dynamic:
        # A weight counts as resident before its LoRA is merged, so the merge may be missing or half done.
        if any(getattr(module, f"{name}_lowvram_function", None) for name in ("weight", "bias")):
            module._v_signature = None
    traceback.clear_frames(error.__traceback__)


def drop_malloc_graph() -> None:
    """Hosts from 0.35 have one. It holds a model call's memory between calls, and within one it allows no other try."""
    import comfy.model_prefetch

    if hasattr(comfy.model_prefetch, "cleanup_malloc_graph"):
        comfy.model_prefetch.cleanup_malloc_graph()


@torch.compiler.disable
def return_freed_memory() -> None:
    import comfy.model_management

    gc.collect()
    comfy.model_management.soft_empty_cache()


@contextmanager
def raised_from_loras() -> Iterator[None]:
    """The host's adapters log any error as they merge, and go on without the LoRA. Running out of memory must show."""
    import comfy.weight_adapter

    adapters = Path(comfy.weight_adapter.__file__).parent

    def raise_again(record: logging.LogRecord) -> bool:
        error = sys.exc_info()[1]
        if error is not None and Path(record.pathname).parent == adapters and is_out_of_memory(error):
            raise error
        return True

    logging.root.addFilter(raise_again)
    try:
        yield
    finally:
        logging.root.removeFilter(raise_again)


def has_lora(patcher: Any) -> bool:
    """The host merges it once into a weight on the device, and at each use into one in RAM, with other rounding."""
    return bool(patcher.patches or patcher.hook_patches)


class ResidentWeights:
    """The weights on a run's device. They can move to RAM, from where the host casts them. A move gives its bytes."""

    def __init__(self, guider: Any) -> None:
        self._guider = guider
        self._children: list[tuple[torch.nn.Module, dict[str, Any]]] = []

    def note_modules(self) -> None:
        """Within a model call a compile node swaps modules, and the host then finds no weight by its name."""
        self._children = [(module, dict(module._modules)) for module in self._guider.model_patcher.model.modules()]

    def may_be_in_use(self) -> bool:
        """Whether the caller is inside a layer, another model such as a preview's decoder, or a LoRA's merge."""
        from comfy.model_patcher import ModelPatcher

        model = self._guider.model_patcher.model
        around_wrappers = model, uncompiled(model.diffusion_model)
        owners = (uncompiled(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None))
        return any(isinstance(each, torch.nn.Module | ModelPatcher) and each not in around_wrappers for each in owners)

    def move_idle(self) -> int:
        return self._move([patcher for patcher in self._movable() if not self._is_used(patcher)], 1.0)

    def move(self, share: float, with_lora: bool) -> int:
        used = filter(self._is_used, self._movable())
        return self._move([patcher for patcher in used if has_lora(patcher) == with_lora], share)

    def _move(self, patchers: list[Any], share: float) -> int:
        moved = 0
        with self._modules_as_noted():
            for patcher in patchers:
                hooks = patcher.current_hooks  # a LoRA on the conditioning, which the host takes off to move a weight
                moved += int(patcher.partially_unload(patcher.offload_device, share * patcher.loaded_size()))
                patcher.apply_hooks(hooks)
        return moved

    @contextmanager
    def _modules_as_noted(self) -> Iterator[None]:
        swapped = [(module, noted, module._modules) for module, noted in self._children if module._modules != noted]
        for module, noted, _ in swapped:
            module._modules = noted
        try:
            yield
        finally:
            for module, _, present in swapped:
                module._modules = present

    def _is_used(self, patcher: Any) -> bool:
        guider = self._guider
        used = guider.model_patcher, *getattr(guider, "loaded_models", ()), *second_models(guider)
        return any(patcher.model is each.model for each in used)

    def _movable(self) -> list[Any]:
        """Under Dynamic VRAM, unloading would take the LoRA off weights that are in use."""
        device = self._guider.model_patcher.load_device
        loaded = (patcher for patcher in loaded_models() if patcher.load_device == device != patcher.offload_device)
        return [patcher for patcher in loaded if patcher.loaded_size() and not patcher.is_dynamic()]


def _end_open_casts(error: BaseException) -> None:
    """A fetch that fails, or a layer of 0.30, leaves a weight pinned on the device. Only its frame knows of that."""
    import comfy.ops

    for frame, _ in traceback.walk_tb(error.__traceback__):
        names = frame.f_locals if frame.f_globals is vars(comfy.ops) else {}
        if hasattr(names.get("self"), "_v") and isinstance(lease := names.get("offload_stream"), tuple):
            comfy.ops.uncast_bias_weight(names["self"], None, None, lease)
        elif names.keys() >= {"comfy_modules", "s", "prefetch"}:
            noted = (getattr(module, "_prefetch", None) for module in names["comfy_modules"])
            if all(fetch is not names["prefetch"] for fetch in noted):
                names["s"]._prefetch = names["prefetch"]  # by which the host's cleanup unpins it
