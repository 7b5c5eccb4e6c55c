"""Lets this folder load from ComfyUI's `custom_nodes/`."""

from .h3_residency import comfy_entrypoint

WEB_DIRECTORY = "h3_residency/web"

__all__ = ["WEB_DIRECTORY", "comfy_entrypoint"]
