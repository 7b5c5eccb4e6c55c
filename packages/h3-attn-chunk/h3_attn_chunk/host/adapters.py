"""LoRAs in bypass mode. While the model is loaded, each replaces the forward of a Linear and adds to its output."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from .._common.host.patches import is_class_method
from .modules import RowWise
from .slicing import OutputSpans, gather


def bypass_forwards(module: Any) -> list[Any]:
    """The forwards of the host's bypass hooks on `module`, innermost first. Empty if anything else is among them."""
    from comfy.weight_adapter import BypassForwardHook

    forwards, forward = [], module.forward
    # Two loaders' hooks that were taken off in the wrong order can end up calling each other.
    while type(getattr(forward, "__self__", None)) is BypassForwardHook and forward not in forwards:
        forwards.append(forward)
        forward = forward.__self__.original_forward
    return forwards[::-1] if is_class_method(module, "forward", forward) else []


def may_slice(forwards: Sequence[Any]) -> bool:
    """Whether each adapter has factors with a row for each output. A subclass may use them otherwise, so check it."""
    return all(_output_factors(forward.__self__.adapter) for forward in forwards)


def around(base: RowWise, forwards: Sequence[Any], dtype: torch.dtype, spans: OutputSpans | None = None) -> RowWise:
    """`base` inside copies of the hooks, for inputs of `dtype`. With `spans`, all of them give only those outputs."""
    for forward in forwards:
        hook = copy.copy(forward.__self__)
        hook.original_forward = base
        if spans is not None:
            hook.adapter = _onto_outputs(hook.adapter, spans)
        hook.adapter = _for_many_calls(hook.adapter, dtype)
        base = forward.__func__.__get__(hook)
    return base


def _onto_outputs(adapter: Any, spans: OutputSpans) -> Any:
    sliced, factors = copy.copy(adapter), _output_factors(adapter)
    sliced.weights = [gather(value, spans) if i in factors else value for i, value in enumerate(adapter.weights)]
    return sliced


def is_plain_loha(adapter: Any) -> bool:
    from comfy.weight_adapter import LoHaAdapter

    return type(adapter) is LoHaAdapter and adapter.weights[5] is None  # the sixth is a convolution's factor


def _for_many_calls(adapter: Any, dtype: torch.dtype) -> Any:
    """The host's LoHa multiplies its factors out to a whole weight in each call. Its copy here does so once."""
    if not is_plain_loha(adapter):
        return adapter
    first_up, first_down, alpha, second_up, second_down = adapter.weights[:5]
    weight = (first_up.to(dtype) @ first_down.to(dtype)).mul_(second_up.to(dtype) @ second_down.to(dtype))
    weight.mul_((1.0 if alpha is None else alpha / len(first_down)) * adapter.multiplier)
    built = copy.copy(adapter)
    built.h = lambda x, _base_output: torch.nn.functional.linear(x, weight)
    return built


def _output_factors(adapter: Any) -> tuple[int, ...]:
    """Their places in the adapter's `weights`."""
    from comfy.weight_adapter import LoHaAdapter, LoRAAdapter

    return (0,) if isinstance(adapter, LoRAAdapter) else (0, 3) if isinstance(adapter, LoHaAdapter) else ()
