"""Hollow tensors: their memory is never touched, and one number stands for all of their values.

Small tensors keep real values, so sigmas, indices and the figures that a node reads are computed as usual.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .kernels import PRODUCTS

SMALL = 2**20  # values
_LARGEST_REAL = 2**24  # A sampler's rehearsal needs real values in a whole latent.
_FILL = "h3_kit_fill"  # an attribute of the storage, so that views share it
_UNWRITTEN = object()
_CONSTANTS = {"empty": _UNWRITTEN, "zeros": 0.0, "zero": 0.0, "ones": 1.0, "var": 0.0, "std": 0.0, "rms_norm": 1.0}
_HOLDERS = (list, tuple, dict)
_MADE: dict[Any, Any] = {}


def make(shape: Any, dtype: torch.dtype, fill: Any, stride: Any = None) -> Tensor:
    made = torch.empty(shape, dtype=dtype) if stride is None else torch.empty_strided(shape, stride, dtype=dtype)
    setattr(made.untyped_storage(), _FILL, fill)
    return made


def is_hollow(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _FILL)


def fill_of(tensor: Tensor) -> float:
    """A real tensor's first value stands for it."""
    fill: Any = getattr(tensor.untyped_storage(), _FILL, None)
    if fill is None:
        return float(tensor.as_strided((), ())) if tensor.numel() else 0.0
    return 0.0 if fill is _UNWRITTEN else fill


def real(tensor: Tensor) -> Tensor:
    """With values that can be read. A small tensor gets them for good, and can then be written too."""
    if not is_hollow(tensor):
        return tensor
    storage, value = tensor.untyped_storage(), _one_value(tensor)
    if storage.nbytes() > SMALL * tensor.itemsize:
        return value.reshape(()).expand(tensor.shape)
    delattr(storage, _FILL)
    tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0).copy_(value)
    return tensor


def each_tensor(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        return tuple(each_tensor(change, item) for item in value)
    return {key: each_tensor(change, item) for key, item in value.items()} if isinstance(value, dict) else value


def tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _HOLDERS) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _HOLDERS) and item:
            found += tensors(item)
    return found


def compute(func: Any, named: dict[str, Any], args: Any, kwargs: Any, targets: list[Tensor], on_card: bool) -> Any:
    """The result of one of torch's operations, which writes `targets`. It is real where that is cheap."""
    name, inputs = func.overloadpacket.__name__.strip("_"), tensors((args, kwargs))
    shapes = targets or _result_on_meta(func, args, kwargs)
    outputs = tensors(shapes)
    if func.namespace == "aten" and _is_cheap(name, inputs, outputs, targets, on_card):
        return func(*each_tensor(real, args), **each_tensor(real, kwargs))
    fill = _fill(func, name, named, args, kwargs, inputs, outputs[0])
    if not targets:
        return each_tensor(lambda out: make(out.shape, out.dtype, _typed(fill, out, inputs), out.stride()), shapes)
    for target in targets if func.namespace == "aten" else ():
        _write(target, fill, written=inputs[-1].numel() if name.startswith(("index_", "scatter")) else target.numel())
    return tuple(targets) if len(func._schema.returns) > 1 else targets[0] if func._schema.returns else None


def read(func: Any, args: Any, kwargs: Any) -> Any:
    """The result of an operation that hands values to Python, or whose result's shape depends on them."""
    compares = torch.Tag.data_dependent_output in func.tags and any(map(is_hollow, tensors(args)))
    return func(*each_tensor(_one_value if compares else real, args), **kwargs)


def _is_cheap(name: str, inputs: list[Tensor], outputs: list[Tensor], targets: list[Tensor], on_card: bool) -> bool:
    most = max(tensor.numel() for tensor in (*inputs, *outputs))
    reals = [tensor for tensor in inputs if not is_hollow(tensor)]
    if any(is_hollow(target) and target.untyped_storage().nbytes() > SMALL * target.itemsize for target in targets):
        return False
    if name in PRODUCTS:
        return len(reals) == len(inputs) and most <= SMALL
    if most <= SMALL or most > _LARGEST_REAL:
        return most <= SMALL
    if not inputs:  # indices, and the noise that is drawn on the CPU
        return not outputs[0].is_floating_point() or (name.startswith("rand") and not on_card)
    return len(reals) == len(inputs) or any(tensor.numel() == most for tensor in reals)


def _fill(func: Any, name: str, named: Any, args: Any, kwargs: Any, inputs: list[Tensor], out: Tensor) -> Any:
    """What the operation gives if each of its inputs has one value throughout."""
    kind = name.removeprefix("new_").removesuffix("_like").removesuffix("_strided")
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    if kind in ("full", "fill") and not isinstance(value := named.get("fill_value", named.get("value")), Tensor):
        return float(value)
    if func.namespace != "aten" or not inputs or kind.startswith("rand"):
        return 1.0
    if torch.Tag.pointwise in func.tags:
        return float(tensors(func(*each_tensor(_one_value, args), **each_tensor(_one_value, kwargs)))[0])
    if name in PRODUCTS:
        *added, left, right = inputs[:3]
        product = named.get("alpha", 1) * fill_of(left) * fill_of(right) * left.shape[-1]
        return product + sum(named.get("beta", 1) * fill_of(tensor) for tensor in added)
    if name.startswith(("copy", "fill", "index_put", "index_copy", "scatter")):
        return fill_of(inputs[-1])
    source = max(inputs, key=Tensor.numel) if name in ("cat", "stack") else inputs[0]
    fill, folded = fill_of(source), source.numel() / max(1, out.numel())
    if name == "softmax":
        return 1 / source.shape[named["dim"]]
    if name == "logsumexp":
        return fill + math.log(folded)
    if name == "linalg_vector_norm":
        return abs(fill) * folded ** (1 / named.get("ord", 2))
    return fill * folded if name == "sum" else fill


def _typed(fill: Any, out: Tensor, inputs: list[Tensor]) -> Any:
    """Places that were found among floats, as by `argmax`, are all the first."""
    return 0.0 if out.dtype == torch.int64 and inputs and inputs[0].is_floating_point() else fill


def _write(target: Tensor, fill: float, written: int) -> None:
    """A hollow tensor takes the value of its first write, and of any that covers half of it."""
    storage = target.untyped_storage()
    if not is_hollow(target):
        target.fill_(fill)
    elif getattr(storage, _FILL) is _UNWRITTEN or 2 * written * target.itemsize >= storage.nbytes():
        setattr(storage, _FILL, fill)


def _one_value(tensor: Tensor) -> Tensor:
    return torch.full((1,), fill_of(tensor), dtype=torch.float64).to(tensor.dtype)


def _result_on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Meta kernels are slow, and every block asks the same of them."""
    key = func, repr(each_tensor(lambda tensor: (*tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs)))
    if key not in _MADE:
        args, kwargs = each_tensor(
            lambda tensor: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"),
            (args, kwargs),
        )
        takes_device = any(argument.name == "device" for argument in func._schema.arguments)
        _MADE[key] = func(*args, **kwargs | {"device": torch.device("meta")} if takes_device else kwargs)
    return _MADE[key]
