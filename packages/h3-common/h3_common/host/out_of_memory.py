"""What the host leaves undone when a model call runs out of memory, and how it makes room for another try."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .memory import loaded_models


def is_out_of_memory(error: BaseException) -> bool:
    """Under Dynamic VRAM the buffer through which weights arrive fails with an error that the host does not know."""
    import comfy.model_management

    return bool(comfy.model_management.is_oom(error)) or str(error).startswith("VRAM grow failed")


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


def return_freed_memory() -> None:
    import comfy.model_management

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


def offloadable_bytes(device: torch.device) -> int:
    return sum(int(patcher.loaded_size()) for patcher in _offloadable(device))


def offload(device: torch.device, share: float) -> int:
    """Move that share of the weights on `device` to RAM, from where the host casts them. Gives the bytes moved."""
    wanted, moved = share * offloadable_bytes(device), 0
    for patcher in _offloadable(device):
        if moved < wanted:
            hooks = patcher.current_hooks  # a LoRA on the conditioning, which the host takes off to move a weight
            moved += int(patcher.partially_unload(patcher.offload_device, wanted - moved))
            patcher.apply_hooks(hooks)
    return moved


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


def _offloadable(device: torch.device) -> list[Any]:
    """The longest unused first. Under Dynamic VRAM, unloading would take the LoRA off weights that are in use."""
    loaded = (patcher for patcher in reversed(loaded_models()) if patcher.load_device == device)
    return [patcher for patcher in loaded if patcher.offload_device != device and not patcher.is_dynamic()]
