"""The memory that each kernel takes in one call beyond q, k, v and its output, read from what its source allocates."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.memory.attention import FP32, FUSED_KERNEL, SUB_QUADRATIC, WHOLE_MATRIX, kernel_workspace
from .._common.memory.limits import padded


class CallSize(NamedTuple):
    """The fields are the keywords that the planner passes."""

    heads: int
    queries: int
    keys: int
    head_dim: int
    itemsize: int
    on_cpu: int = 0
    threads: int = 1
    score_room: int = 2**62

    @classmethod
    def of(cls, q: Tensor, k: Tensor) -> "CallSize":
        """From `[1, heads, rows, head_dim]`."""
        on_cpu, threads = int(q.device.type == "cpu"), torch.get_num_threads()
        return cls(q.shape[1], q.shape[2], k.shape[2], q.shape[3], q.element_size(), on_cpu, threads)

    @property
    def query_bytes(self) -> int:
        """Those of the output too."""
        return self.heads * self.queries * self.head_dim * self.itemsize

    @property
    def key_bytes(self) -> int:
        return self.heads * self.keys * self.head_dim * self.itemsize


Formula = Callable[[CallSize], float]


def fused(size: CallSize) -> float:
    return kernel_workspace(FUSED_KERNEL, **size._asdict())


def sub_quadratic(size: CallSize) -> float:
    return kernel_workspace(SUB_QUADRATIC, **size._asdict())


def split(size: CallSize) -> float:
    return kernel_workspace(WHOLE_MATRIX, **size._asdict())


def kitchen_int8(size: CallSize) -> float:
    """All three inputs in int8 with their scales, which are still held when the host copies the output into rows."""
    q, k, padding = _tiled(size)
    return padding + q * (1 + size.itemsize) + 2 * k + size.heads * padded(size.queries) * FP32


def sage(size: CallSize) -> float:
    """q and k in int8 with their scales, and v padded, transposed and in fp8, as on Hopper, which takes the most."""
    q, k, padding = _tiled(size)
    kernel = padding + q + k * (2 + 2 * size.itemsize) + size.heads * padded(size.queries) * FP32
    return max(kernel, q * size.itemsize)  # Afterwards the host copies the output into rows.


def sage3(size: CallSize) -> float:
    """Padded copies of the inputs and the output, the inputs in fp4, and the scores of each 128 queries' mean."""
    q, k, _ = _tiled(size)
    scores = size.heads * padded(size.queries) // 128 * padded(size.keys) * (size.itemsize + FP32)
    fp4 = 1 / 2 + 1 / 16  # Half a byte a value, and a scale for each 16.
    return 2 * (q + k) * size.itemsize + (q + 2 * k) * fp4 + scores


def _tiled(size: CallSize) -> tuple[int, int, int]:
    """The values in q and in k as these kernels pad them, and the bytes of the copies made to pad a head."""
    head_dim = next(width for width in (64, 128, max(256, size.head_dim)) if width >= size.head_dim)
    q, k = (size.heads * padded(rows) * head_dim for rows in (size.queries, size.keys))
    return q, k, 0 if head_dim == size.head_dim else 2 * (q + k) * size.itemsize
