"""The table of upper bounds: the most that a kernel holds, for each attention kernel and each format of weights.

With compiled kernels, as on most GPUs, a projection holds little more than its output. comfy-kitchen's eager kernels
are plain torch, and have a tensor for every intermediate value.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..host.layouts import INT8, MXFP8, NVFP4, W4A4, W4A8, layout_name
from .limits import TILE, padded

FP32 = 4  # bytes
UNLIMITED = 2**60

_INT8_ONE_SCALE, _INT8_ROTATED = "int8 with one scale", "int8, ConvRot"
_INT8_FUSED, _W4A8_FUSED = "int8, ConvRot 256", "W4A8, ConvRot 256"
_SLICE_VALUES = 2**26  # of the output, which the eager int8 kernel scales at a time
_SUMMED_OUTPUTS = 4096  # of a row, which the compiled W4A4 kernel sums at a time on cards without int4 products
_THREAD_ROWS = 256  # On a CPU, each of torch's threads has scratch memory for at most so many rows, by twice as many.

# These are the host's names. Any kernel that is not named here is taken for a fused one, which holds next to nothing.
SUB_QUAD, SPLIT = BUILD_SCORES = ("sub_quad", "split")
SAGE, SAGE3, KITCHEN_INT8 = QUANTISING = ("sage", "sage3", "comfy_kitchen_int8")
FUSED_KERNEL, SOL = "pytorch", "sol"  # the second is comfy-kitchen's sparse kernel
_SUB_QUAD_QUERIES = (4096, 2048, 1024, 512, 256)  # it takes the first whose scores fit in a quarter of the free memory


class ProjectionBound(NamedTuple):
    """Each field is in bytes, for one value of the tensor that its comment names."""

    outputs: float  # the output, with the kernel's forms of it
    inputs: float = 0  # the input: the kernel's forms of it
    activation: float = 0  # the MLP's activation, unless the kernel applies it as it quantises
    kept: float = 0  # the weight: a copy that is made before the kernel runs
    unpacking: float = 0  # the weight: what is held beside that copy while it is made
    reading: float = 0  # the weight: the kernel's own forms of it, in every call
    slices: float = 0  # one slice of the output
    sums: float = 0  # some of the outputs of each row
    scratch: int = 0  # one input of the weight, in each thread of a CPU, which packs it for a 16-bit product

    def projection_bytes(self, rows: int, inputs: int, outputs: int) -> float:
        weight, written = inputs * outputs, rows * outputs
        product = max(self.reading * weight, self.outputs * written + self.slices * min(written, _SLICE_VALUES))
        product += self.sums * rows * min(outputs, _SUMMED_OUTPUTS)
        product += self.scratch and self.scratch * torch.get_num_threads() * (inputs + 3 * min(rows, _THREAD_ROWS))
        return self.kept * weight + max(self.unpacking * weight, self.inputs * rows * inputs + product)


class FormatBound(NamedTuple):
    compiled: ProjectionBound
    eager: ProjectionBound
    dequantising: float  # bytes for each value of the weight, with the eager kernels
    merging: float  # the same, while a CPU merges a LoRA into the weight and quantises it again


def plain_bound(size: int, on_cpu: bool = False) -> ProjectionBound:
    """Of weights in the compute type, which has `size` bytes."""
    return ProjectionBound(size, activation=size, scratch=128 * (on_cpu and size < FP32))


@cache
def _formats(size: int) -> dict[str, FormatBound]:
    """By kitchen's name of the layout, for a compute type of `size` bytes.

    The last two figures of a row were measured on a CPU. For ConvRot they include 4 bytes for the rotation.
    """
    usual = ProjectionBound(outputs=size, inputs=1, activation=size)
    copying = usual._replace(inputs=1 + size)  # it rotates or scales its input before it quantises that
    int8 = ProjectionBound(outputs=FP32 + 2 * size, inputs=size + 2, reading=1.25, slices=3 * FP32 - size)
    w4a8 = int8._replace(activation=size, kept=1, unpacking=16)
    w4a4 = ProjectionBound(outputs=3 * size, inputs=size + 11.5, activation=size, reading=11)
    like_fp8 = ("FP8", "FP8E4M3", "FP8E5M2", "AWQW4A16", "SVDQuantW4A4")
    return {
        # compiled, eager, dequantising, merging
        INT8: FormatBound(usual, int8, 2 * size, 17),
        _INT8_ROTATED: FormatBound(copying, int8, 2 * size, 17),
        _INT8_ONE_SCALE: FormatBound(usual, int8._replace(slices=2 * FP32 - size), 2 * size, 17),
        _INT8_FUSED: FormatBound(usual._replace(activation=0), int8, 2 * size, 17),
        W4A8: FormatBound(w4a8, w4a8, 16, 90),
        _W4A8_FUSED: FormatBound(usual._replace(inputs=2, kept=1), w4a8, 16, 90),
        W4A4: FormatBound(copying._replace(kept=1, sums=FP32), w4a4, 15, 21.5),
        MXFP8: FormatBound(usual, copying._replace(inputs=3 * FP32), 9, 25),
        NVFP4: FormatBound(usual, copying._replace(inputs=8 * FP32), 10, 27),
        **{f"TensorCore{name}Layout": FormatBound(usual, copying, 2 * size, 20.5) for name in like_fp8},
    }


def format_bound(weight: Any, size: int) -> FormatBound | None:
    """None for a weight that is not quantised, or is in a layout that the table lacks."""
    row = layout_name(weight) or ""
    if row in (INT8, W4A8) and getattr(weight._params, "convrot", True) and weight._params.convrot_groupsize == 256:
        row = _INT8_FUSED if row == INT8 else _W4A8_FUSED  # kitchen's fused kernels take no other rotation
    elif row == INT8 and weight._params.convrot:
        row = _INT8_ROTATED
    elif row == INT8 and weight._params.scale.numel() == 1:
        row = _INT8_ONE_SCALE
    return _formats(size).get(row)


class CallSize(NamedTuple):
    """Of one call of an attention kernel."""

    heads: int
    queries: int
    keys: int
    head_dim: int
    itemsize: int
    on_cpu: bool = False
    score_room: int = UNLIMITED  # the free memory that the call finds

    @classmethod
    def of(cls, q: Tensor, k: Tensor) -> "CallSize":
        """From `[1, heads, rows, head_dim]`."""
        return cls(q.shape[1], q.shape[2], k.shape[2], q.shape[3], q.element_size(), q.device.type == "cpu")

    @property
    def query_bytes(self) -> int:
        """Those of the output too."""
        return self.heads * self.queries * self.head_dim * self.itemsize

    @property
    def key_bytes(self) -> int:
        return self.heads * self.keys * self.head_dim * self.itemsize


def kernel_workspace(name: str, call: CallSize) -> int:
    """The most that one call of the attention kernel `name` holds beyond q, k, v and its output."""
    heads, queries, keys, head_dim, size = call[:5]
    if name in BUILD_SCORES:  # the scores and their softmax, and afterwards a copy of the output
        scores = queries * keys if name == SPLIT else _sub_quad_scores(call)
        return heads * size * max(2 * scores, queries * head_dim)
    # Bytes for each value of q, for each value of k, and for each pair of a tile of queries and a key.
    bounds: dict[str, tuple[float, float, float]] = {
        KITCHEN_INT8: (1 + size, 2, 0),  # three inputs in int8, and a copy of the output
        SAGE: (size if queries > keys else 1, 2 + 2 * size, 0),  # q and k in int8, and v in three more forms
        SAGE3: (0.57 + 2 * size, 1.13 + 2 * size, size + FP32),  # padded copies, and the inputs in fp4
        SOL: (1.72, 3, 0.07),  # a bound on what its own `sol_attn_plan` gives, with the most extra tokens
    }
    sums = heads * padded(queries) * FP32
    if name not in bounds:
        scratch = min(_THREAD_ROWS, max(32, queries // 3)) * (min(2 * _THREAD_ROWS, keys) + head_dim)
        return sums + call.on_cpu * torch.get_num_threads() * scratch * (FP32 + size % FP32)
    of_q, of_k, of_pair = bounds[name]
    width = max(64, 2 ** math.ceil(math.log2(head_dim)))
    copies = 2 * size * (width > head_dim)  # a head of another size is padded first
    values = width * (padded(queries) * (of_q + copies) + padded(keys) * (of_k + copies))
    return sums + math.ceil(heads * (values + padded(queries) // TILE * padded(keys) * of_pair))


def _sub_quad_scores(call: CallSize) -> int:
    """Of one head. With no room for any step, it stacks the outputs of √keys slices of keys."""
    for step in _SUB_QUAD_QUERIES:
        if 4 * step * call.keys * call.heads * call.itemsize <= call.score_room:
            return min(step, call.queries) * call.keys
    return min(512, call.queries) * math.isqrt(call.keys) * (call.head_dim + 2)
