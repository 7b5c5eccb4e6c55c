"""Lets this folder load from ComfyUI's `custom_nodes/`."""

from .h3_strict_backend import comfy_entrypoint

WEB_DIRECTORY = "h3_strict_backend/web"

__all__ = ["WEB_DIRECTORY", "comfy_entrypoint"]
