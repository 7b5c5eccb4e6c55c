"""The most memory that a projection holds, for each format of its weight.

With comfy-kitchen's compiled kernels, as on most GPUs, that is little more than the output. Its eager kernels are plain
torch, and have a tensor for every intermediate value.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..host.layouts import INT8, NVFP4, W4A4, W4A8, layout_name
from ..model.kernels import FP32
from .tuning import MERGING_COPIES

_SLICE_VALUES = 2**26  # of the output, which the eager int8 kernel scales at a time

_LIKE_FP8 = ("FP8", "FP8E4M3", "FP8E5M2", "AWQW4A16", "SVDQuantW4A4")
MXFP8 = "TensorCoreMXFP8Layout"
KNOWN = (INT8, W4A8, W4A4, MXFP8, NVFP4, *(f"TensorCore{name}Layout" for name in _LIKE_FP8))  # kitchen's names
_EAGER_UNPACKING = {W4A4: 15, W4A8: 16, NVFP4: 10, MXFP8: 9}  # bytes a value in all, by way of int32 and fp32
# Bytes a value while a CPU merges a LoRA into a weight and quantises it again, as measured. Other layouts are as fp8.
_REQUANTISING = {INT8: 13, W4A4: 17.5, W4A8: 86, MXFP8: 25, NVFP4: 27}
_REQUANTISING_FP8 = 20.5


class Bounds(NamedTuple):
    """Each field is in bytes, for one value of the tensor that its comment names."""

    outputs: float  # the output, with the kernel's forms of it
    inputs: float = 0  # the input: the kernel's forms of it
    kept: float = 0  # the weight: a copy that is made before the kernel runs
    unpacking: float = 0  # the weight: what is held beside that copy while it is made
    reading: float = 0  # the weight: the kernel's own forms of it, in every call
    slices: float = 0  # one slice of the output
    activation: float = 0  # the MLP's activation, unless the kernel applies it as it quantises
    packing: int = 0  # each thread's panels: for one input of the weight, and thrice for each of up to 256 rows

    def projection_bytes(self, rows: int, inputs: int, outputs: int) -> float:
        weight, written = inputs * outputs, rows * outputs
        product = max(self.reading * weight, self.outputs * written + self.slices * min(written, _SLICE_VALUES))
        product += self.packing and self.packing * torch.get_num_threads() * (inputs + 3 * min(rows, 256))
        return self.kept * weight + max(self.unpacking * weight, self.inputs * rows * inputs + product)


def plain(itemsize: int, on_cpu: bool = False) -> Bounds:
    """Of weights in the compute type. For a 16-bit product a CPU packs a part of the weight, and sums in fp32."""
    return Bounds(outputs=itemsize, activation=itemsize, packing=128 * (on_cpu and itemsize < FP32))


def bounds_of(linears: Iterable[Any], dtype: torch.dtype, eager: bool, on_cpu: bool) -> Bounds:
    """Those that hold for each of these projections, as a checkpoint may mix formats."""
    found = {row for linear in linears for row in _rows(linear, dtype, eager, on_cpu)} or {plain(dtype.itemsize)}
    return Bounds(*map(max, zip(*found, strict=True)))


def merging_bytes(weight: Any, itemsize: int, on_cpu: bool) -> int:
    """What the host holds while it merges a LoRA into `weight`. A CPU merges in fp32."""
    if on_cpu and (layout := layout_name(weight)):
        rotated = FP32 * getattr(weight._params, "convrot", False)
        return math.ceil(weight.numel() * (_REQUANTISING.get(layout, _REQUANTISING_FP8) + rotated))
    return int(weight.numel() * MERGING_COPIES * (FP32 if on_cpu else itemsize))


def _rows(linear: Any, dtype: torch.dtype, eager: bool, on_cpu: bool) -> Iterator[Bounds]:
    weight, size = linear.weight, dtype.itemsize
    layout = layout_name(weight)
    recast = weight.dtype != dtype or bool(getattr(linear, "weight_function", ()))
    if layout is None:
        yield plain(size, on_cpu)._replace(kept=size * recast)
        return
    # The integer kernels quantise their own input. The others run only where the host does it, on a GPU that has them.
    has_kernel = layout in (INT8, W4A8, W4A4) or not getattr(linear, "_full_precision_mm", True)
    if recast or not has_kernel or getattr(weight._params, "correction", None) is not None:
        unpacking = _EAGER_UNPACKING.get(layout, 2 * size) if eager else 2 * size
        yield plain(size, on_cpu)._replace(kept=size, unpacking=unpacking - size)
    if has_kernel and eager:
        by_channel = layout == W4A8 or (layout == INT8 and weight._params.scale.numel() > 1)
        yield _eager(layout, size, by_channel)
    elif has_kernel:
        yield Bounds(outputs=size, inputs=1, kept=layout == W4A8, activation=size * (layout != INT8))


def _eager(layout: str, size: int, by_channel: bool) -> Bounds:
    int8 = Bounds(outputs=FP32 + 2 * size, inputs=size + 2, reading=1.25, slices=FP32 * (2 + by_channel) - size)
    fp8 = Bounds(outputs=size, inputs=1 + size, activation=size)
    table = {
        INT8: int8,
        W4A8: int8._replace(kept=1, unpacking=_EAGER_UNPACKING[W4A8], activation=size),
        W4A4: Bounds(outputs=3 * size, inputs=size + 11.5, reading=11, activation=size),
        MXFP8: fp8._replace(inputs=3 * FP32),
        NVFP4: fp8._replace(inputs=8 * FP32),
    }
    return table.get(layout, fp8)
