"""Which blocks a shortened step leaves out."""

import math

from . import tuning


def widest(depth: int) -> range:
    """All that the bounds allow. The first and the last block always run."""
    low, high = tuning.SPAN_BOUNDS
    return range(max(1, math.ceil(round(low * depth, 6))), min(depth - 1, math.floor(round(high * depth, 6))))
