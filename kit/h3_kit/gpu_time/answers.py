"""What the attention kernels are taken to answer. Without real weights it cannot be computed, so it is stated.

The figures are Fred Bliss's, measured on real H3 (fblissjr/ComfyUI-h3-explorations, MIT), unless a line says otherwise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

ByBlock = Mapping[int, float]  # Blocks between those given are interpolated.

_ERROR = {0: 0.102, 8: 0.137, 16: 0.150, 24: 0.176, 32: 0.210, 40: 0.260, 49: 0.142}
# Cubes gain much less early in a run than late. A run has both, so it gets the mean of steps 4 and 15 of 16.
_EARLY_CUBES, _LATE_CUBES = 0.97, {0: 0.89, 24: 0.68, 32: 0.92, 40: 0.88, 49: 0.75}
_WITH_CUBES = {block: (_EARLY_CUBES + late) / 2 for block, late in _LATE_CUBES.items()}
_WITH_TOKEN_AUG = {0: 0.60, 24: 0.71, 32: 0.68, 40: 0.61, 49: 1.32}


@dataclass(frozen=True)
class Answers:
    """An attention kernel returns the exact answer times 1 + its error, so any check of it finds that error."""

    share: float = 0.207  # of the key tiles that are not exact anyway, that the sparse kernel computes at τ 1.0
    share_slope: float = -1.23  # of its logarithm against τ, from τ 1.0 and 1.3
    error: ByBlock = field(default_factory=_ERROR.copy)  # at τ 1.0 in raster order: the root mean square over heads
    error_slope: float = -0.545  # of its logarithm against that of the share, from the same two
    # Factors on the error. A call does not show the order of its rows, so state `cubes={0: 1.0}` for raster order.
    cubes: ByBlock = field(default_factory=_WITH_CUBES.copy)
    token_aug: ByBlock = field(default_factory=_WITH_TOKEN_AUG.copy)
    key_order: float = 0.68  # in place of those two: the 3.35 dB of zechengtang/Spark-H3
    int8_error: float = 0.0134  # of dense int8 attention, from veda-sparse/Veda-on-ComfyUI

    def routed_share(self, tau: float) -> float:
        return min(1.0, self.share * math.exp(self.share_slope * (tau - 1)))

    def sparse_error(self, block: int, share: float, token_aug: bool = False, key_order: bool = False) -> float:
        """A threshold and a fixed number of tiles are taken to be equally good at the same routed `share`."""
        form = self.key_order if key_order else _at(block, self.cubes) * _at(block, self.token_aug) ** token_aug
        return max(self.int8_error, _at(block, self.error) * form * math.pow(share / self.share, self.error_slope))


def _at(block: int, figures: ByBlock) -> float:
    return float(np.interp(block, list(figures), list(figures.values())))
