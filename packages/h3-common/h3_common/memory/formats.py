"""The most memory that a projection holds, for each format of its weight.

With comfy-kitchen's compiled kernels, as on most GPUs, that is little more than the output. Its eager kernels are plain
torch, and have a tensor for every intermediate value.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..host.layouts import INT8, W4A4, W4A8, layout_name
from ..model.kernels import FP32

_SLICE_VALUES = 2**26  # of the output, which the eager int8 kernel scales at a time

# The formats that the table knows, by kitchen's names. The last two take 16-bit inputs.
FP8 = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")
MXFP8, NVFP4 = "TensorCoreMXFP8Layout", "TensorCoreNVFP4Layout"
KNOWN = (INT8, W4A8, W4A4, *FP8, MXFP8, NVFP4, "TensorCoreAWQW4A16Layout", "TensorCoreSVDQuantW4A4Layout")


class Bounds(NamedTuple):
    """Each field is in bytes, for one value of the tensor that its comment names."""

    outputs: float  # the output, with the kernel's forms of it
    inputs: float = 0  # the input: the kernel's forms of it
    kept: float = 0  # the weight: a copy that is made before the kernel runs
    unpacking: float = 0  # the weight: the most that is held while that copy is made
    reading: float = 0  # the weight: the kernel's own forms of it, in every call
    slices: float = 0  # one slice of the output
    activation: float = 0  # the MLP's activation, unless the kernel applies it as it quantises

    def projection_bytes(self, rows: int, inputs: int, outputs: int) -> float:
        weight, written = inputs * outputs, rows * outputs
        product = max(self.reading * weight, self.outputs * written + self.slices * min(written, _SLICE_VALUES))
        return max(self.unpacking * weight, self.kept * weight + self.inputs * rows * inputs + product)


def plain(itemsize: int) -> Bounds:
    """Of weights in the compute type."""
    return Bounds(outputs=itemsize, activation=itemsize)


def bounds_of(linears: Iterable[Any], dtype: torch.dtype, eager: bool, on_cpu: bool) -> Bounds:
    """Those that hold for each of these projections, as a checkpoint may mix formats."""
    found = {row for linear in linears for row in _rows(linear, dtype, eager, on_cpu)} or {plain(dtype.itemsize)}
    return Bounds(*map(max, zip(*found, strict=True)))


def _rows(linear: Any, dtype: torch.dtype, eager: bool, on_cpu: bool) -> Iterable[Bounds]:
    weight, size = linear.weight, dtype.itemsize
    layout, params = layout_name(weight), getattr(weight, "_params", None)
    if getattr(linear, "weight_function", ()) or (layout is None and weight.dtype != dtype):
        yield plain(size)._replace(kept=size)
    if layout is None:
        yield plain(size)
        return
    dequantised = getattr(linear, "_full_precision_mm", True) or getattr(params, "correction", None) is not None
    if dequantised:
        unpacking = 15 if layout in (W4A4, W4A8) else 11
        yield plain(size)._replace(kept=size, unpacking=unpacking if eager and layout not in FP8 else 2 * size)
    if not dequantised or layout == INT8:  # the host gives an int8 fc2 to its kernel in either case
        by_channel = layout == W4A8 or (layout == INT8 and weight._params.scale.numel() > 1)
        yield _eager(layout, size, by_channel, on_cpu) if eager else _compiled(layout, size)


def _compiled(layout: str, size: int) -> Bounds:
    return Bounds(outputs=size, inputs=1, kept=layout == W4A8, activation=size * (layout != INT8))


def _eager(layout: str, size: int, by_channel: bool, on_cpu: bool) -> Bounds:
    int8 = Bounds(outputs=FP32 + 2 * size, inputs=size + 2, reading=2, slices=FP32 * (2 + by_channel) - size)
    wide = FP32 * on_cpu  # a CPU multiplies fp8 and fp4 as fp32
    small_float = Bounds(outputs=size + wide, inputs=1 + max(size, wide), kept=wide, activation=size)
    table = {
        INT8: int8,
        W4A8: int8._replace(kept=1, unpacking=15, activation=size),
        W4A4: Bounds(outputs=3 * size, inputs=size + 11.5, reading=11, activation=size),
        MXFP8: small_float._replace(inputs=3 * FP32),
        NVFP4: small_float._replace(inputs=8 * FP32),
    }
    return table.get(layout, small_float)
