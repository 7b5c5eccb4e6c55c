"""The host's view of memory and of the models in it, its pinned host memory, and its malloc graph."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

CGROUP = Path("/sys/fs/cgroup")
# In versions 2 and 1 of Linux's control groups: the limit, the usage, and the part of that which gives way.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def free_memory(device: torch.device) -> int:
    import comfy.model_management

    return int(comfy.model_management.get_free_memory(device))


def pin(tensor: Tensor) -> bool:
    """Page-lock a CPU tensor within the host's budget. It declines sooner than unpin the running model's weights."""
    import comfy.model_management as management

    has_room = management.ensure_pin_registerable(tensor.nbytes, evict_active=False)
    return bool(has_room and management.pin_memory(tensor))


def unpin(tensor: Tensor) -> None:
    import comfy.model_management

    comfy.model_management.unpin_memory(tensor)


@contextmanager
def without_malloc_graph() -> Iterator[None]:
    """Turn off, with the host's own switch, the recording of allocations that hosts from 0.35 make of a model call.

    A recorded step that allocates differently, or keeps a tensor, can crash the process, and pausing is not enough.
    """
    from comfy.cli_args import args

    if not hasattr(args, "disable_comfy_compiler"):
        yield
        return
    before, args.disable_comfy_compiler = args.disable_comfy_compiler, True
    try:
        yield
    finally:
        args.disable_comfy_compiler = before


def default_device() -> torch.device:
    import comfy.model_management

    return comfy.model_management.get_torch_device()


def total_and_free(device: torch.device) -> tuple[int, int]:
    """In bytes. Raises a RuntimeError that says why, if they cannot be read."""
    import comfy.model_management as management

    if management.directml_enabled:
        raise RuntimeError("DirectML does not report its memory")
    try:
        return int(management.get_total_memory(device)), int(management.get_free_memory(device))
    except RuntimeError as error:
        raise RuntimeError(f"the driver did not answer: {error}") from error


def system_ram() -> tuple[int, int]:
    """The total and the available bytes, within a container's limit."""
    memory = psutil.virtual_memory()
    for limit_file, usage_file, file_cache in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # there is no such file, or its limit is "max"
            limit, used = (int((CGROUP / name).read_text()) for name in (limit_file, usage_file))
            counts = dict(map(str.split, (CGROUP / limit_file).with_name("memory.stat").read_text().splitlines()))
            return min(memory.total, limit), max(0, min(memory.available, limit - used + int(counts[file_cache])))
    return memory.total, memory.available


def unpinnable_bytes() -> int:
    """The RAM that Dynamic VRAM has filled with copies of weights, and gives back when RAM runs short."""
    import comfy.model_management as management

    return max(0, int(management.TOTAL_PINNED_MEMORY) - sum(management.PINNED_MEMORY.values()))


def loaded_models() -> list[Any]:
    import comfy.model_management

    # None stands for a model that was dropped and is not yet swept away.
    return [patcher for patcher in comfy.model_management.loaded_models() if patcher is not None]


def unloadable_bytes(device: torch.device) -> int:
    """What the host would free on `device` by unloading every model."""
    return sum(int(patcher.loaded_size()) for patcher in loaded_models() if patcher.load_device == device)


def unload_others(device: torch.device, model: Any | None) -> None:
    """Unload every model from `device` but `model` and its clones."""
    import comfy.model_management as management

    kept = [entry for entry in management.current_loaded_models if model and model.is_clone(entry.model)]
    management.free_memory(float("inf"), device, keep_loaded=kept)


class Loading(NamedTuple):
    """The host's rules for how many weights it puts on a device."""

    reserve: int  # the user's, or the host's default
    inference_floor: int  # what it keeps free for any model, on top of the reserve
    weight_share: float  # of the free memory, that weights get even against its estimate of a run
    keeps_all: bool  # whether it loads every weight whatever the room, as with --highvram


def loading_rules() -> Loading:
    import comfy.model_management as management

    reserve = int(management.extra_reserved_memory())
    floor = int(management.minimum_inference_memory()) - reserve
    keeps_all = management.vram_state is management.VRAMState.HIGH_VRAM
    return Loading(reserve, floor, management.MIN_WEIGHT_MEMORY_RATIO, keeps_all)
