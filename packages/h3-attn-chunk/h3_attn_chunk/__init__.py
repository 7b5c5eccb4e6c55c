"""Exact low-memory execution of MiniMax H3."""

from typing import Any

from . import state
from ._common.released_paths import keep_released_paths, released_names
from .released_paths import MODULES_0_1_0, summary_home

WEB_DIRECTORY = "web"

keep_released_paths(__name__, MODULES_0_1_0)
vars(state)["__getattr__"] = released_names(state.__name__, summary_home)  # Release 0.1.0 had `describe` there.


def comfy_entrypoint() -> Any:
    # Imported here so that the rest of the pack loads without ComfyUI.
    from .nodes import pack

    return pack()
