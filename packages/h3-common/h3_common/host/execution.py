"""How the host executes a model, and how that fails."""

from typing import Any


def is_compiled(model_options: dict[str, Any]) -> bool:
    """Whether a node has put the model, or blocks of it, under `torch.compile` through the host's helper."""
    from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS

    return TORCH_COMPILE_KWARGS in model_options


def is_out_of_memory(error: BaseException) -> bool:
    """Under Dynamic VRAM the buffer through which weights arrive fails with an error that the host does not know."""
    import comfy.model_management

    return bool(comfy.model_management.is_oom(error)) or str(error).startswith("VRAM grow failed")
