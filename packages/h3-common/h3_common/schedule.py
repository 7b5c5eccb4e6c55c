"""A run's sigmas, and the two clocks that H3 reads from them."""

import itertools
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    sigmas: tuple[float, ...]  # one more than there are steps
    video_shift: float = 12.0
    audio_shift: float = 3.0

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def falling(self) -> bool:
        return all(a > b for a, b in itertools.pairwise(self.sigmas))

    @property
    def whole(self) -> bool:
        """From full noise to none: no partial denoise, and no half of a split schedule."""
        return self.is_at(0, 1.0) and self.sigmas[-1] == 0

    def is_at(self, step: int, sigma: float) -> bool:
        # Some samplers start a hair below a sigma of 1.
        return step < self.steps and math.isclose(sigma, self.sigmas[step], rel_tol=2e-4)

    def step_of(self, sigma: float) -> int:
        """The step that a model call at `sigma` falls in. For messages: samplers may call between sigmas."""
        return min(range(max(self.steps, 1)), key=lambda step: abs(self.sigmas[step] - sigma))

    def audio_sigma(self, step: int) -> float:
        sigma = self.sigmas[step]
        base = sigma / (self.video_shift + sigma * (1 - self.video_shift))
        return self.audio_shift * base / (1 + (self.audio_shift - 1) * base)
