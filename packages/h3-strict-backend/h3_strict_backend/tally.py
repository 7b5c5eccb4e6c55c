"""Count the attention calls that reach the backend, and learn which kernel serves them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .watch import KernelWatch


class Layout(NamedTuple):
    """What torch's choice of a kernel depends on, and no tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    reshaped: bool  # past the kernel's limit as it came

    @classmethod
    def of(cls, q: Tensor, v: Tensor, reshaped: bool = False) -> "Layout":
        return cls(q.shape, v.stride(), q.dtype, q.device, reshaped)


@dataclass
class Tally:
    """Of one model call."""

    kernels: dict[Layout, str | None]  # the run's: each layout is watched once
    kernel: str | None  # the backend's own, if it has just one
    calls: int = 0
    reshaped: int = 0
    queries: int = 0  # elements of q, so that any split by heads or rows adds up to the whole

    def count(self, attend: Callable[[], Tensor], layout: Layout) -> Tensor:
        if layout in self.kernels:
            result = attend()
        else:
            with KernelWatch() as watch:
                result = attend()
            self.kernels[layout] = self.kernel or watch.kernel
        # Only now: a caller may catch the backend's error and fall back to another.
        self.calls += 1
        self.reshaped += layout.reshaped
        self.queries += layout.shape.numel()
        return result
