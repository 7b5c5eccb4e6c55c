"""The output and the workspace of a projection, for each format of its weight."""

from ..host.layouts import W4A4, W4A8
from .attention import FP32
from .sizes import PER_CHANNEL, Sizes

# Bytes a value that kitchen's eager kernels hold while they unpack 4-bit values by way of int32 and fp32.
_UNPACKING_W4A4, _UNPACKING_W4A8 = 11, 15


def is_eager(s: Sizes) -> bool:
    """Whether kitchen's kernels are plain torch, which has a tensor for every intermediate value."""
    return bool(s.on_cpu or s.eager)


def module_bytes(s: Sizes, rows: int, name: str) -> float:
    """The projection `name` of a block, called through its own forward, and so with its bypass adapter."""
    inputs, outputs = {
        "qkv_proj": (s.hidden, 3 * s.inner),
        "out_proj": (s.inner, s.hidden),
        "fc1": (s.hidden, 2 * s.ffn),
        "fc2": (s.ffn, s.hidden),
    }[name]
    bare = projection_bytes(s, rows, inputs, outputs)
    if name not in s.bypassed:
        return bare
    # The projection's output, the adapter's, and that scaled or their sum.
    adapted = rows * (3 * outputs + s.bypass_rank) * s.itemsize
    # Of the other adapters, LoKr copies its output twice more, and LoHa builds a matrix of the weight's size.
    others = max(2 * rows, inputs) * outputs * s.itemsize
    return max(bare, adapted + others * (not s.plain_bypass))


def projection_bytes(s: Sizes, rows: int, inputs: int, outputs: int) -> float:
    weight = inputs * outputs * s.cast
    if is_eager(s) and s.int8:
        return weight + _eager_int8(s, rows, inputs, outputs)
    quantised_input = bool(s.int8 or (s.layout and not s.dequantised))
    if is_eager(s) and quantised_input:
        return weight + (_eager_w4a4 if s.layout == W4A4 else _eager_float)(s, rows, inputs, outputs)
    unpacked = inputs * outputs * (s.layout == W4A8 and quantised_input)
    product = unpacked + rows * (outputs * s.itemsize + inputs * quantised_input)
    return weight + max(product, bool(weight) * inputs * outputs * _dequantising(s))


def _dequantising(s: Sizes) -> int:
    """Bytes a value that the host holds beside the finished copy of a quantised weight."""
    if not s.dequantised:
        return 0
    if not is_eager(s) or "FP8E" in s.layout:
        return s.itemsize
    if s.layout in (W4A4, W4A8):
        return _UNPACKING_W4A8 - s.itemsize
    return FP32 + 2 if s.itemsize == FP32 or "MXFP8" not in s.layout else 2 * FP32 + 1


def _eager_int8(s: Sizes, rows: int, inputs: int, outputs: int) -> float:
    """int32 sums from a transposed weight, scaled in fp32 slices of 256 MiB, and then joined."""
    part = min(rows, 2**26 // outputs)
    scaling = part * outputs * FP32 * (1 + (s.int8 == PER_CHANNEL))
    joining = rows * outputs * s.itemsize + max(rows * s.itemsize, part * FP32) * outputs
    summing = rows * (inputs + outputs * FP32) + max(inputs * outputs, scaling + joining)
    product = s.rotated * rows * inputs * s.itemsize + max(summing, rows * inputs * (2 * s.itemsize + 1))
    if s.layout != W4A8:
        return product
    return max(_UNPACKING_W4A8 * inputs * outputs, inputs * outputs + product)


def _eager_w4a4(s: Sizes, rows: int, inputs: int, outputs: int) -> float:
    """The input is rotated and packed. It and the weight are then unpacked, and their product is scaled in copies."""
    x, weight = rows * inputs, inputs * outputs
    multiplying = x * s.itemsize + max(_UNPACKING_W4A4 * weight, (weight + 2 * rows * outputs) * s.itemsize)
    return x * (s.itemsize + 0.5) + max(_UNPACKING_W4A4 * x, multiplying)


def _eager_float(s: Sizes, rows: int, inputs: int, outputs: int) -> float:
    """fp8 and fp4, whose input is quantised by plain torch: by one scale in its own type, or by blocks in fp32."""
    x = rows * inputs
    quantising = x * (s.itemsize + 1) if "FP8E" in s.layout else x * FP32 * (8 if "FP4" in s.layout else 3)
    # A CPU multiplies fp32 copies of both factors, and scales the product in another.
    return max(quantising, x + s.on_cpu * (x + (inputs + rows) * outputs) * FP32 + rows * outputs * s.itemsize)
