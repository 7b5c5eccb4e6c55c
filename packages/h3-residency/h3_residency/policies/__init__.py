"""VRAM policies: their format, their gate, and the nodes that put one in force."""
