"""The library's only door to ComfyUI, with a file for each subject. Features are tested by what they do.

ComfyUI is imported at the point of use, so that the rest of the library loads without it. The exception is `nodes.py`,
which holds base classes. The files that most rooms need are imported here, and the others by their users.
"""

from . import attention, installed, layouts, memory, model, options, server
from .options import Options

__all__ = ["Options", "attention", "installed", "layouts", "memory", "model", "options", "server"]
