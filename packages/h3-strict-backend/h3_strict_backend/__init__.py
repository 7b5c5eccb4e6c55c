"""A verified attention backend for MiniMax H3."""

from typing import Any

from ._common.released_paths import keep_released_paths
from .released_paths import MOVED_MODULES

WEB_DIRECTORY = "web"

keep_released_paths(__name__, MOVED_MODULES)


def comfy_entrypoint() -> Any:
    # Imported here so that the rest of the pack loads without ComfyUI.
    from .nodes import pack

    return pack()
