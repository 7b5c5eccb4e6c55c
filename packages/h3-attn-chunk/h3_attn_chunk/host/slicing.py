"""How to take some of a weight's outputs, in each of comfy-kitchen's layouts of quantised weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.host.layouts import INT8, MXFP8, NVFP4, W4A4, W4A8, layout_name

OutputSpans = Sequence[tuple[int, int]]
# Kitchen's plain decoder takes about 16 bytes for each value of a W4A8 weight, so it is given this many at a time.
DECODED_AT_ONCE = 2**18


@dataclasses.dataclass(frozen=True)
class Layout:
    per_output: Mapping[str, int]  # the parameters that have entries for each output, and along which axis
    shared: tuple[str, ...] = ()  # the parameters that hold for all outputs
    tile: int = 1  # scales are interleaved in tiles of this many outputs
    needs_quantised_input: bool = False  # given a float input, it dequantises the whole weight in every call


_FP8 = Layout({}, ("scale",), needs_quantised_input=True)
LAYOUTS = {
    INT8: Layout({"scale": 0}, ("is_weight", "convrot", "convrot_groupsize")),
    # W6A8 has this layout too, with wider rows. The codebook is one table for the whole weight.
    W4A8: Layout({"scale": 0, "s_channel": 0, "correction": 1}, ("codebook", "group_size", "convrot_groupsize")),
    NVFP4: Layout({"block_scale": 0}, ("scale",), tile=128, needs_quantised_input=True),
    MXFP8: Layout({"scale": 0}, tile=128, needs_quantised_input=True),
    "TensorCoreFP8Layout": _FP8,
    "TensorCoreFP8E4M3Layout": _FP8,
    "TensorCoreFP8E5M2Layout": _FP8,
    W4A4: Layout({"scale": 0}, ("convrot_groupsize", "quant_group_size", "linear_dtype")),
    "TensorCoreAWQW4A16Layout": Layout({"scale": 1, "zeros": 1}, ("group_size",)),
    "TensorCoreSVDQuantW4A4Layout": Layout({"scale": 1, "proj_up": 0}, ("proj_down", "smooth_factor", "act_unsigned")),
}


def needs_quantised_input(weight: Any) -> bool:
    return (name := layout_name(weight)) in LAYOUTS and LAYOUTS[name].needs_quantised_input


def can_slice(weight: Any, width: int) -> bool:
    """Whether `take_outputs` is right for this weight, for spans that begin and end at multiples of `width`."""
    name = layout_name(weight)
    if name is None:
        return True
    if name not in LAYOUTS or width % LAYOUTS[name].tile or weight._qdata.ndim != 2:
        return False
    # Kitchen marks a weight that it has transposed or repacked for a kernel in further parameters.
    known = {"orig_dtype", "orig_shape", *LAYOUTS[name].per_output, *LAYOUTS[name].shared}
    others = (getattr(weight._params, f.name) for f in dataclasses.fields(weight._params) if f.name not in known)
    return all(value is None or value is False for value in others)


def take_outputs(weight: Any, spans: OutputSpans) -> Tensor:
    """A copy of these spans of the outputs of `weight` `[outputs, inputs]`, joined, in its layout."""
    name = layout_name(weight)
    if name is None:
        return gather(weight, spans)
    params, data = weight._params, gather(weight._qdata, spans)
    taken = {
        field: gather(value, spans, axis)
        for field, axis in LAYOUTS[name].per_output.items()
        if (value := getattr(params, field)) is not None and value.numel() > 1
    }
    return type(weight)(data, name, dataclasses.replace(params, orig_shape=(len(data), weight.shape[1]), **taken))


def gather(tensor: Tensor, spans: OutputSpans, axis: int = 0) -> Tensor:
    # As bytes, because `cat` is missing for some 8-bit floats.
    data = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return torch.cat([data.narrow(axis, start, stop - start) for start, stop in spans], axis).view(tensor.dtype)


def decoded_w4a8(weight: Any) -> Tensor:
    """What kitchen's plain kernel turns a W4A8 weight into in each call, before it multiplies."""
    from comfy.quant_ops import TensorWiseINT8Layout
    from comfy_kitchen.backends.eager.w4a8_int8 import _dequant_int4_grouped_to_int8

    params = weight._params
    if params.correction is not None:
        return weight.dequantize()
    codes = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    step = max(1, DECODED_AT_ONCE // weight.shape[1])
    for target, data, scale in zip(*(part.split(step) for part in (codes, weight._qdata, params.scale)), strict=True):
        target.copy_(_dequant_int4_grouped_to_int8(data, scale, params.codebook, params.group_size))
    as_int8 = TensorWiseINT8Layout.Params(
        scale=params.s_channel,
        orig_dtype=params.orig_dtype,
        orig_shape=params.orig_shape,
        convrot=True,
        convrot_groupsize=params.convrot_groupsize,
    )
    return type(weight)(codes, INT8, as_int8)
