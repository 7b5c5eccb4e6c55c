"""A VRAM planner and policy for MiniMax H3."""

from typing import Any

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    # Imported here so that the rest of the pack loads without ComfyUI.
    from .nodes import pack

    return pack()
