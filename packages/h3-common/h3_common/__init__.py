"""What the h3-packs share. Each pack ships a private copy of this folder as `_common`.

So each pack has its own copy of every class: read what another pack hands over by its fields, and never test its class.
A room imports only from those before it: `host`, `model`, `node`, `run`, `memory`, `caching`.
"""
