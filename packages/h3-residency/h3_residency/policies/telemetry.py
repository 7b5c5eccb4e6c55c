"""Read the machine and the host, and change nothing. What cannot be read is None, with a `reason`."""

import ctypes
import sys
from pathlib import Path
from typing import Any, TypedDict

import torch

from .._common import host


class Memory(TypedDict):
    total_bytes: int | None
    free_bytes: int | None
    reason: str | None


def vram(device: torch.device) -> Memory:
    if device.type == "cpu":
        return _unread("no GPU is in use, as the model runs on the CPU")
    try:
        total, free = host.memory.total_and_free(device)
    except RuntimeError as error:
        return _unread(str(error))
    return Memory(total_bytes=total, free_bytes=free, reason=None)


def ram() -> Memory:
    total, free = host.memory.system_ram()
    return Memory(total_bytes=total, free_bytes=free, reason=None)


def commit() -> Memory:
    """How much memory the system will promise to programs, and how much of that is not yet promised."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            return _unread("GlobalMemoryStatusEx failed")
        return Memory(total_bytes=status[3], free_bytes=status[4], reason=None)
    try:
        lines = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limit, promised = (1024 * int(lines[name]) for name in ("CommitLimit:", "Committed_AS:"))
    except (OSError, KeyError, ValueError):
        limit = promised = 0
    if not limit:  # some sandboxes write a zero
        return _unread("this system does not tell how much it can promise")
    return Memory(total_bytes=limit, free_bytes=limit - promised, reason=None)


def aimdo() -> dict[str, Any]:
    control = host.memory.aimdo()
    if control is None:
        return {"active": False, "managed_bytes": None, "headroom_bytes": None, "reason": "Dynamic VRAM is off"}
    headroom = host.memory.aimdo_headroom(control)
    return {
        "active": True,
        "managed_bytes": int(control.get_total_vram_usage()),
        "headroom_bytes": headroom,
        "reason": None if headroom is not None else "this comfy-aimdo does not tell its headroom",
    }


def weights(patcher: Any) -> dict[str, Any]:
    return {
        "class": type(patcher.model).__name__,
        "load_device": str(patcher.load_device),
        "offload_device": str(patcher.offload_device),
        "total_bytes": int(patcher.model_size()),
        "loaded_bytes": int(patcher.loaded_size()),
        "lowvram_patches": int(patcher.lowvram_patch_counter()),
        "dynamic": bool(patcher.is_dynamic()),
    }


def snapshot(device: torch.device, model: Any, encoder: Any) -> dict[str, Any]:
    encoding = getattr(encoder, "patcher", None)  # one that calls a service has no weights here
    weightless = f"a {type(encoder).__name__} has no weights that ComfyUI loads"
    ours = [patcher.model for patcher in (model, encoding) if patcher is not None]
    return {
        "device": {"name": str(device), **vram(device)},
        "host_ram": ram(),
        "host_commit": commit(),
        "host_reserve_bytes": host.memory.loading_rules().reserve,
        "aimdo": aimdo(),
        "model": _connected(model, "model is not connected"),
        "clip": _connected(encoding, "clip is not connected" if encoder is None else weightless),
        "other_models": [weights(patcher) for patcher in host.memory.loaded_models() if patcher.model not in ours],
    }


def used_by_others(device: torch.device) -> int | None:
    """VRAM that the host cannot free: other programs', and what is not the weights of a model."""
    memory = vram(device)
    if memory["total_bytes"] is None or memory["free_bytes"] is None:
        return None
    return max(0, memory["total_bytes"] - memory["free_bytes"] - host.memory.unloadable_bytes(device))


def _unread(reason: str) -> Memory:
    return Memory(total_bytes=None, free_bytes=None, reason=reason)


def _connected(patcher: Any, absence: str) -> dict[str, Any]:
    if patcher is not None:
        return weights(patcher) | {"reason": None}
    unknown = ("class", "load_device", "offload_device", "total_bytes", "loaded_bytes", "lowvram_patches", "dynamic")
    return dict.fromkeys(unknown) | {"reason": absence}
