"""What a backend needs in order to run. Each need answers with what is lacking, or with None."""

import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from .._common import host
from .._common.model.attention import owner


class Target(NamedTuple):
    """Where and on what the model's attention will run."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int


class Lack(NamedTuple):
    constraint: str
    way_out: str
    cause: str = ""  # Another program's words. They may hold a path, so a refusal gives them and a receipt does not.


Need = Callable[[Target], Lack | None]

HALF_TYPES = (torch.bfloat16, torch.float16)
_PYTORCH = "Choose mode pytorch."
_UPDATE_KITCHEN = "Install ComfyUI's requirements.txt again, or choose mode pytorch."


def package(registered_as: str, name: str, install: str) -> Need:
    """The host registers a backend only if its package loaded when ComfyUI started."""

    def need(_: Target) -> Lack | None:
        if host.attention.registered_attention(registered_as) is not None:
            return None
        way_out = f"Install {install} into ComfyUI's Python and restart it, or choose mode pytorch."
        return Lack(f"the {name} package is missing, or ComfyUI did not load it", way_out)

    return need


def gpu(target: Target) -> Lack | None:
    if target.device.type == "cuda":  # ROCm's devices have this type too.
        return None
    return Lack(
        f"the model is on {target.device}, not on a CUDA or ROCm GPU", "Load it on one, or choose mode pytorch."
    )


def capability(least: tuple[int, int], cards: str) -> Need:
    """On AMD the capability that torch reports means something else, so there the trial call decides."""

    def need(target: Target) -> Lack | None:
        if torch.version.hip or torch.cuda.get_device_capability(target.device) >= least:
            return None
        return _too_old(target, f"SM {least[0]}.{least[1]} ({cards})")

    return need


def half_precision(target: Target) -> Lack | None:
    if target.dtype in HALF_TYPES:
        return None
    constraint = f"the model computes in {type_name(target.dtype)}, and the kernel takes only bfloat16 and float16"
    return Lack(constraint, "Load the model in bfloat16, or choose mode pytorch.")


def sage_precision(target: Target) -> Lack | None:
    """SageAttention 1 also takes float32. Version 2, which offers its kernels by name, does not."""
    offers_kernels = hasattr(sys.modules["sageattention"], "sageattn_qk_int8_pv_fp16_triton")
    return half_precision(target) if offers_kernels else None


def head_sizes(taken: Collection[int], described: str) -> Need:
    def need(target: Target) -> Lack | None:
        if target.head_dim in taken:
            return None
        return Lack(f"the model's head size is {target.head_dim}, and the kernel takes {described}", _PYTORCH)

    return need


def own_flash_kernel(_: Target) -> Lack | None:
    """The host calls flash-attn from inside a torch operator, where no watch can see what really runs."""
    held = host.attention.attention_function("flash_attn_func")
    if held is sys.modules["flash_attn"].flash_attn_func:
        return None
    return replaced("flash_attn_func", held)


def kitchen(_: Target) -> Lack | None:
    try:
        import comfy_kitchen
    except ImportError as error:
        return Lack("comfy-kitchen is missing", _UPDATE_KITCHEN, str(error))
    if not hasattr(comfy_kitchen, "int8_attention_is_available"):
        return Lack("this comfy-kitchen has no int8 attention kernels", _UPDATE_KITCHEN)
    return None


def int8_kernels(target: Target) -> Lack | None:
    import comfy_kitchen

    if comfy_kitchen.int8_attention_is_available(target.device):
        return None
    # Kitchen gives one answer for two causes. On AMD, kernels that did load leave only the GPU to blame.
    status = comfy_kitchen.list_backends()["hip" if torch.version.hip else "cuda"]
    if status["available"] if torch.version.hip else torch.cuda.get_device_capability(target.device) < (7, 5):
        return _too_old(target, "SM 7.5 (RTX 20), RDNA3")
    return Lack("comfy-kitchen has no compiled kernels for this GPU", _UPDATE_KITCHEN, status["unavailable_reason"])


def replaced(name: str, replacement: object) -> Lack:
    return Lack(f"ComfyUI's {name} was replaced by {owner(replacement)}", "Disable that pack and restart ComfyUI.")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    """The name has no index, because the same card in another slot computes the same."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _too_old(target: Target, least: str) -> Lack:
    return Lack(f"the GPU ({device_name(target.device)}) is too old: the kernel needs {least} or later", _PYTORCH)
