"""The Muon optimiser in fp32: torch's own works in bf16, which is very slow on many CPUs."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_MOMENTUM = 0.9


def _orthogonalise(stack: Tensor) -> Tensor:
    """Push every singular value of each `[rows, columns]` matrix towards 1."""
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalise(stack.mT).mT
    a, b, c = _NEWTON_SCHULZ
    stack = stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = stack @ stack.mT
        stack = a * stack + (b * gram + c * gram @ gram) @ stack
    return stack


class Muon:
    def __init__(self, matrices: Iterable[Tensor]) -> None:
        groups = defaultdict(list)
        for matrix in matrices:
            groups[matrix.shape].append(matrix)
        self._groups = [(group, torch.zeros(len(group), *shape)) for shape, group in groups.items()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in self._groups:
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            for matrix, update in zip(group, _orthogonalise(gradients.lerp(momentum, _MOMENTUM)), strict=True):
                matrix.sub_(update, alpha=rate * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5)
