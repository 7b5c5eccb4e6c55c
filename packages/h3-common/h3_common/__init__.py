"""What the h3-packs share. Each pack ships a private copy of this folder as `_common`.

Packs of different ages run side by side, so they exchange only built-in values and callables, never these classes.
A room imports only from those before it: `host`, `model`, `node`, `run`, `memory`, `caching`.
"""
