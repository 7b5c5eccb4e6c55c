"""The host's memory: what is free, the models in it, the two reserves, pinning, prefetching and the malloc graph."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

# What an enclosing `reserved` set, for a comfy-aimdo that cannot be asked.
_HEADROOM: ContextVar[int | None] = ContextVar("headroom", default=None)
PREFETCH_FLAG = "prefetch_dynamic_vbars"  # in the options: whether the host's own loop prefetches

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


def aimdo() -> Any | None:
    """comfy-aimdo's `control` module while Dynamic VRAM is on, or else None."""
    import comfy.memory_management
    from comfy_aimdo import control

    return control if comfy.memory_management.aimdo_enabled and control.lib is not None else None


def aimdo_headroom(control: Any) -> int | None:
    """Before 0.5.3 there is no getter, and only the Linux library exports the variable."""
    if hasattr(control, "get_simple_vram_headroom"):
        return int(control.get_simple_vram_headroom())
    if isinstance(control.lib, ctypes.CDLL) and hasattr(control.lib, "simple_vram_headroom"):
        return ctypes.c_int64.in_dll(control.lib, "simple_vram_headroom").value
    return None


def aimdo_headroom_at_launch() -> int:
    """What the host's main.py gave it, or else aimdo's own default."""
    from comfy.cli_args import args

    return 256 * 2**20 if args.reserve_vram is None else int(args.reserve_vram * 2**30)


def set_aimdo_headroom(control: Any, count: int) -> None:
    (control if hasattr(control, "set_simple_vram_headroom") else control.lib).set_simple_vram_headroom(count)


@contextmanager
def reserved(count: int, taken: int = 0) -> Iterator[None]:
    """Raise both reserves to `count` bytes. Neither is lowered, and each gets back the value that it had.

    The host takes its reserve from the free memory, but comfy-aimdo takes its headroom from the card's whole size. For
    both to leave the same amount, pass as `taken` what other programs hold.
    """
    import comfy.model_management as management

    before = management.EXTRA_RESERVED_VRAM
    management.EXTRA_RESERVED_VRAM = max(before, count)
    try:
        with _headroom(count + taken):
            yield
    finally:
        management.EXTRA_RESERVED_VRAM = before


@contextmanager
def _headroom(count: int) -> Iterator[None]:
    control = aimdo()
    if control is None:
        yield
        return
    known = (aimdo_headroom(control), _HEADROOM.get(), aimdo_headroom_at_launch())
    before = next(value for value in known if value is not None)
    set_aimdo_headroom(control, max(before, count))
    token = _HEADROOM.set(max(before, count))
    try:
        yield
    finally:
        _HEADROOM.reset(token)
        set_aimdo_headroom(control, before)


@contextmanager
def prefetched(block: Any, device: torch.device) -> Iterator[None]:
    """Bring one block's weights to the device through the host's Dynamic VRAM queue.

    The host's queue fetches a block when it is popped and never looks further, so a queue for each block
    issues the same transfers in the same order, and nobody has to know ahead which blocks will run.
    """
    from comfy.model_prefetch import make_prefetch_queue, prefetch_queue_pop

    queue = make_prefetch_queue([block], device, {PREFETCH_FLAG: True})
    prefetch_queue_pop(queue, device, block)
    try:
        yield
    finally:
        prefetch_queue_pop(queue, device, None)
