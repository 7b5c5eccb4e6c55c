"""What the h3-packs share. Each pack ships a private copy of this folder as `_common`.

Packs of different ages run side by side, so they exchange only built-in values and callables, never these classes.
A room imports only from those before it: `host`, `model`, `node`, `run`, `memory`, `caching`.
"""

from .paths_0_1_0 import LIBRARY_0_1_0
from .released_paths import keep_released_paths

keep_released_paths(__name__, LIBRARY_0_1_0)
