"""Tell what kind of sampler is running from what it does, never from its name."""

from collections import deque

import torch
from torch import Tensor

from .schedule import Schedule

_SAMPLE = 1024  # latent values watched, of each stream
_MEMORY = 8  # velocities and moves kept: enough for a fourth-order multistep method
_UNEXPLAINED = 0.01  # share of a move. Rounding leaves about 1e-4, and noise far more than this.


class SamplerWatch:
    """Follows the sampler's calls to the model. `irregular` and `noisy` turn true for good at the first sign."""

    def __init__(self, schedule: Schedule, video_values: int) -> None:
        self._schedule, self._video_values = schedule, video_values
        self._directions: deque[Tensor] = deque(maxlen=_MEMORY)
        self._position: Tensor | None = None
        self.step = -1
        self.irregular = False  # it does not call the model exactly once a step, at that step's sigma
        self.noisy = False  # its moves are not made of the model's velocities alone

    def called(self, x: Tensor, sigma: float) -> None:
        self.step += 1
        position = self._sample(x)
        resized = self._position is not None and position.shape != self._position.shape
        self.irregular |= resized or not self._schedule.is_at(self.step, sigma)
        if self._position is not None and not (self.irregular or self.noisy):
            move = position - self._position
            self.noisy = not self._explains(move)
            self._directions.append(move)
        self._position = position

    def answered(self, velocity: Tensor) -> None:
        self._directions.append(self._sample(velocity))

    def _sample(self, packed: Tensor) -> Tensor:
        flat = packed.flatten()
        streams = flat[: self._video_values], flat[self._video_values :]
        # An odd stride, so as not to fall on the same few columns of every frame.
        return torch.cat([stream[:: len(stream) // _SAMPLE | 1] for stream in streams]).cpu().double()

    def _explains(self, move: Tensor) -> bool:
        basis = torch.stack(list(self._directions), 1)
        if not (basis.isfinite().all() and move.isfinite().all()):
            return True  # no evidence about the sampler, and the caches refuse such values themselves
        fit = basis @ torch.linalg.lstsq(basis, move[:, None], driver="gelsd").solution[:, 0]
        return bool((move - fit).norm() <= _UNEXPLAINED * move.norm())
