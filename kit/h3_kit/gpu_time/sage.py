"""Stands in for the package `sageattention`. It is the model's dense int8 kernel, and costs what kitchen's does."""

from typing import Any

import torch
from torch import Tensor

__version__ = "modelled"


@torch.library.custom_op("h3_kit::int8_dense_attention", mutates_args=())
def _int8_dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    raise RuntimeError("This kernel exists only inside gpu_time.trace.")


def sageattn(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", sm_scale: float | None = None, **_: Any
) -> Tensor:
    heads = 1 if tensor_layout == "HND" else 2
    result: Tensor = _int8_dense_attention(*(each.transpose(1, heads) for each in (q, k, v)), sm_scale)
    return result.transpose(1, heads)
