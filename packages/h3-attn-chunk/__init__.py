"""Lets this folder load from ComfyUI's `custom_nodes/`."""

from .h3_attn_chunk import comfy_entrypoint

WEB_DIRECTORY = "h3_attn_chunk/web"

__all__ = ["WEB_DIRECTORY", "comfy_entrypoint"]
