"""This pack's own door to ComfyUI: the block, its modules, their weights and the adapters beside them."""
