"""Cast a module's weight once, and then call the module on many chunks of rows.

Under Dynamic VRAM a second cast of a module applies its LoRA again, or rounds it differently. So the host must see each
module cast as often, and with the same arguments, as in a stock run. The arithmetic stays the host's: its own forward
runs, on a copy of the module that holds the cast weight.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.host import layouts
from . import slicing
from .modules import ABSENT, shadowed, with_parts

FORWARDS = ("forward", "forward_comfy_cast_weights", "_forward")  # the methods through which the host's Linear runs


class Path(Enum):
    """The branch that a module's forward takes, which decides how it asks for its weight."""

    FLOAT = auto()  # the weight is brought to the input's type
    FAST_FP8 = auto()  # the loader's fp8_e4m3fn_fast: both are in fp8, unscaled
    QUANTISED_INPUT = auto()  # the input is brought to the weight's layout
    QUANTISED_KERNEL = auto()  # the kernel quantises each row of the input


def is_hosts(module: Any) -> bool:
    """Whether `module` is a Linear or an RMSNorm of one of the host's own classes."""
    import comfy.ops as ops

    if _is_mixed(module):  # the host makes this class anew for each quantised model
        return inspect.getmodule(type(module)) is ops
    families = ops.disable_weight_init, ops.manual_cast, ops.fp8_ops
    return any(type(module) in (family.Linear, family.RMSNorm) for family in families)


def path(module: Any) -> Path | None:
    """None if we cannot tell how `module` casts its weight, or it has none."""
    import comfy.ops as ops

    if _is_mixed(module):
        forced = getattr(module, "comfy_force_cast_weights", False)  # the patcher sets it on some modules only
        if getattr(module, "layout_type", None) is None or module._full_precision_mm or forced or _patched(module):
            return Path.FLOAT
        quantises = ops.QUANT_ALGOS.get(module.quant_format, {}).get("quantize_input", True)
        return Path.QUANTISED_INPUT if quantises else Path.QUANTISED_KERNEL
    if is_hosts(module):
        fast = isinstance(module, ops.fp8_ops.Linear) and module.weight.dtype == torch.float8_e4m3fn
        return Path.FAST_FP8 if fast and not _patched(module) else Path.FLOAT
    derived = isinstance(module, ops.disable_weight_init.Linear | ops.disable_weight_init.RMSNorm)
    if not derived or _casts_by_itself(module) or module.weight is None:
        return None
    return Path.FLOAT if module.weight.is_floating_point() and module.weight.element_size() > 1 else None


def scales_by_all_rows(module: Any) -> bool:
    """Whether the module quantises its input on a scale that it takes from all rows, as nvfp4 does by default."""
    unscaled = path(module) is Path.QUANTISED_INPUT and getattr(module, "input_scale", None) is None
    return unscaled and layouts.layout_name(module.weight) == layouts.NVFP4


def casts_in_each_call(module: Any, device: torch.device) -> bool:
    """Whether a module of another pack has a weight to fetch or patch, in a way that `lend` cannot do once for all."""
    if path(module) or _casts_by_itself(module) or getattr(module, "weight", None) is None:
        return False
    return hasattr(module, "comfy_cast_weights") and (is_offloaded(module, device) or _patched(module))


def is_offloaded(module: Any, device: torch.device) -> bool:
    return hasattr(module, "_v") or module.weight.device != device


def is_copied(module: Any, device: torch.device) -> bool:
    """Whether `cast_once` has to copy the weight out of the buffer that it arrives in."""
    return path(module) is not None and is_offloaded(module, device) and not hasattr(module, "_prefetch")


def merges_in_each_cast(module: Any) -> bool:
    """Whether the host merges a LoRA into a copy of the weight as it casts it."""
    return _patched(module) or getattr(module, "weight_lowvram_function", None) is not None


def fuses_activation(linear: Any, like: Tensor) -> bool:
    """Whether the host's MLP runs this fc2 in one int8 kernel, without calling its forward. Hosts differ in that."""
    import comfy.ops as ops

    if layouts.layout_name(getattr(linear, "weight", None)) != layouts.INT8:
        return False
    called: list[Tensor] = []
    tiny = ops.QuantizedTensor.from_float(like.new_ones(128, 128, dtype=linear.weight.dtype), layouts.INT8)
    patches = {"weight_function": [torch.clone] if _patched(linear) else [], "forward": called.append}
    ops.linear_input_act(with_parts(linear, **_resident(tiny, None) | patches), like.new_ones(32, 256), "swiglu")
    return not called


@contextmanager
def cast_once(module: Any, like: Tensor, fused: bool = False) -> Iterator[Any]:
    """A copy of `module` that needs no further cast for inputs of the type and device of `like`.

    `fused` is what `fuses_activation` said, if the module is an fc2.
    """
    with _cast(module, like, fused) as attributes:
        yield with_parts(module, **attributes)


@contextmanager
def lend(module: Any, like: Tensor, fused: bool = False) -> Iterator[None]:
    """The same for a module that another pack's code calls directly: for this while it holds the cast weight itself."""
    with ExitStack() as stack:
        if _casts_by_itself(module):
            stack.enter_context(shadowed(module, cast_bias_weight=_FirstAnswer(module.cast_bias_weight)))
        elif path(module):
            # The other pack may call it with another type, so it stays able to convert.
            attributes = stack.enter_context(_cast(module, like, fused))
            attributes["comfy_cast_weights"] = module.comfy_cast_weights
            if "forward_comfy_cast_weights" not in vars(module):
                duplicate = for_many_calls(with_parts(module, **attributes))
                attributes["forward_comfy_cast_weights"] = duplicate.forward_comfy_cast_weights
            stack.enter_context(shadowed(module, **attributes))
        yield


def for_many_calls(linear: Any) -> Any:
    """What `cast_once` gave, but with a W4A8 weight decoded beforehand, where kitchen would decode it in each call."""
    weight = linear.weight
    plain = layouts.layout_name(weight) == layouts.W4A8 and slicing.can_slice(weight, 1)
    if not plain or not layouts.kitchen_is_eager(weight.device) or "_forward" in vars(linear):
        return linear
    return with_parts(linear, _forward=partial(_linear_with, slicing.decoded_w4a8(weight)))


def onto_outputs(linear: Any, spans: slicing.OutputSpans) -> Sequence[Any]:
    """Copies of what `cast_once` gave, whose outputs, side by side, are these spans of its own."""

    def onto(weight: Tensor, spans: slicing.OutputSpans) -> Any:
        bias = None if linear.bias is None else slicing.gather(linear.bias, spans)
        return for_many_calls(with_parts(linear, weight=weight, bias=bias, out_features=len(weight)))

    if layouts.layout_name(linear.weight):  # in one copy, so that the input is quantised once
        return [onto(slicing.take_outputs(linear.weight, spans), spans)]
    return [onto(linear.weight[start:stop], [(start, stop)]) for start, stop in spans]


@contextmanager
def _cast(module: Any, like: Tensor, fused: bool) -> Iterator[dict[str, Any]]:
    """The attributes with which the module has its weight at hand."""
    import comfy.ops as ops

    taken = path(module)
    if not (_is_mixed(module) or module.comfy_cast_weights or _patched(module)):
        yield {}
        return
    how = _cast_arguments(module, like, Path.QUANTISED_INPUT if fused else taken)
    weight, bias, lease = ops.cast_bias_weight(
        module, device=like.device, bias_dtype=like.dtype, offloadable=True, **how
    )
    try:
        if lease[0] is not None:
            # It came on an offload CUDA stream, into a buffer which a later cast will overwrite.
            weight, bias = weight.clone(), None if bias is None else bias.clone()
            ops.uncast_bias_weight(module, weight, bias, lease)
            lease = None
        if taken is Path.QUANTISED_KERNEL:
            weight = weight.to(dtype=like.dtype)
        elif taken is Path.FLOAT and slicing.needs_quantised_input(weight):
            weight = weight.dequantize()
        attributes = _resident(weight, bias) | {"comfy_cast_weights": taken is Path.FAST_FP8}
        # Without its weight functions, a quantised module would otherwise go back to quantising its input.
        yield attributes | {"layout_type": None} if taken is Path.FLOAT else attributes
    finally:
        ops.uncast_bias_weight(module, weight, bias, lease)


def _cast_arguments(module: Any, like: Tensor, taken: Path | None) -> dict[str, Any]:
    from comfy.model_management import lora_compute_dtype

    stored = taken in (Path.FAST_FP8, Path.QUANTISED_KERNEL)
    return {
        "dtype": module.weight.dtype if stored else like.dtype,
        "compute_dtype": lora_compute_dtype(like.device) if taken is Path.FAST_FP8 else like.dtype,
        "want_requant": taken is not Path.FLOAT,
    }


def _resident(weight: Tensor, bias: Tensor | None) -> dict[str, Any]:
    dynamic = dict.fromkeys(("_v", "_prefetch", "seed_key"), ABSENT)
    return {"weight": weight, "bias": bias, "weight_function": [], "bias_function": [], **dynamic}


class _FirstAnswer:
    """A module's own cast method, which is asked again only for an input of another type."""

    def __init__(self, cast: Any) -> None:
        self._cast = cast
        self._answers: dict[torch.dtype, Any] = {}

    def __call__(self, x: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if x is None or args or kwargs:
            return self._cast(x, *args, **kwargs)
        if x.dtype not in self._answers:
            self._answers[x.dtype] = self._cast(x)
        return self._answers[x.dtype]


def _linear_with(decoded: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A later host has dequantised the weight by now if the layer is marked as one of full precision.
    return torch.nn.functional.linear(x, decoded if layouts.layout_name(weight) else weight, bias)


def _is_mixed(module: Any) -> bool:
    return hasattr(module, "_full_precision_mm") and hasattr(module, "forward_comfy_cast_weights")


def _casts_by_itself(module: Any) -> bool:
    """GGUF's layers have a method of their own for it, which dequantises."""
    return hasattr(module, "cast_bias_weight")


def _patched(module: Any) -> bool:
    return bool(getattr(module, "weight_function", ()) or getattr(module, "bias_function", ()))
