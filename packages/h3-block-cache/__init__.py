"""Lets this folder load from ComfyUI's `custom_nodes/`."""

from .h3_block_cache import comfy_entrypoint

WEB_DIRECTORY = "h3_block_cache/web"

__all__ = ["WEB_DIRECTORY", "comfy_entrypoint"]
