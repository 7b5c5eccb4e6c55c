"""A pretend card: it stands in for a GPU that is absent, so that ComfyUI acts as on one and really moves its weights.

Values stay on the CPU, and a storage is only marked as being on the card. Devices cannot be mixed, bytes are counted,
and memory runs out. It shows nothing of kernels or their workspace, of time, or of the order of CUDA streams.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import CodeType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import host

CPU, DEVICE = torch.device("cpu"), torch.device("cuda", 0)
GIB = 2**30
_PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_ANSWERS = {getattr(Tensor, name).__get__: answer for name, answer in _PROPERTIES.items()}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu}
# These neither allocate nor care for the device. They are asked often.
_BLIND = {
    *(torch.device, torch._C._nn._parse_to),
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "nbytes")),
    *(getattr(Tensor, name) for name in ("__len__", "size", "dim", "numel", "stride")),
}
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


class Card(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.capacity = 24 * GIB  # what it tells programs
        self.usable = math.inf  # where it really runs out, if that is sooner: a real allocator leaves gaps
        self.refuses: Callable[[int], bool] = lambda size: False  # is asked before each allocation
        self.used = self.peak = 0
        self._held: set[int] = set()

    @contextmanager
    def having(self, **settings: Any) -> Iterator[None]:
        """Another `capacity`, `usable` or `refuses` for a while."""
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def holds(self, tensor: Tensor) -> bool:
        return _storages(tensor)[0]._cdata in self._held

    def take(self, tensor: Tensor, counted: bool = True) -> Tensor:
        """Mark the tensor's memory as the card's. Its views follow, as they share the storage."""
        for storage in _storages(tensor):
            if storage._cdata not in self._held:
                size = storage.nbytes() * counted
                if size and (self.refuses(size) or self.used + size > min(self.capacity, self.usable)):
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
                self._held.add(storage._cdata)
                self.used += size
                self.peak = max(self.peak, self.used)
                weakref.finalize(storage, self._release, storage._cdata, size)
        return tensor

    def _release(self, key: int, size: int) -> None:
        self._held.remove(key)
        self.used -= size

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BLIND:
            return func(*args, **kwargs or {})
        if func in _ANSWERS:
            return _ANSWERS[func] if self.holds(args[0]) else func(*args)
        if func in _MOVES:
            return self._moved(func, *args, **kwargs or {})
        return self._computed(func, args, kwargs or {})

    def _computed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = _tensors([*args, *kwargs.values()])
        at_home = [tensor for tensor in inputs if not self.holds(tensor)]
        on_card = len(at_home) < len(inputs)
        if on_card and at_home and func.__name__ in _MAY_MIX:
            on_card = self.holds(inputs[0])
        elif on_card and any(tensor.ndim for tensor in at_home):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func.__name__} got cuda and cpu!")
        arrives = on_card if kwargs.get("device") is None else torch.device(kwargs["device"]).type == "cuda"
        result = func(*args, **kwargs | {"device": CPU} if arrives and "device" in kwargs else kwargs)
        if arrives != on_card and inputs and result is inputs[0]:
            result = result.clone()  # `as_tensor` saw no reason to copy
        for tensor in _tensors([result]) if arrives else ():
            self.take(tensor)
        return result

    def _moved(self, func: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if func is not Tensor.to:
            args, kwargs = (DEVICE if func is Tensor.cuda else CPU,), {}
        elif args and isinstance(args[0], Tensor):
            args = (DEVICE if self.holds(args[0]) else args[0].device, args[0].dtype)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        arrives = self.holds(tensor) if device is None else device.type == "cuda"
        # Not `to(device, dtype)`, which comfy-kitchen answers by dequantising.
        moved = tensor if arrives or device in (None, CPU) else tensor.to(device)
        moved = moved.to(dtype or tensor.dtype, memory_format=layout or torch.preserve_format)
        if (copy or arrives != self.holds(tensor)) and _storages(moved)[0] is _storages(tensor)[0]:
            moved = moved.clone()
        return self.take(moved) if arrives else moved


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


def _storages(tensor: Any) -> list[Any]:
    """A quantised tensor of comfy-kitchen is a shell around its values and their scales."""
    if type(tensor) is Tensor:
        return [tensor.untyped_storage()]
    if not hasattr(tensor, "_qdata"):
        with torch._C.DisableTorchFunctionSubclass():  # A subclass may act on the question, which no GPU asks.
            return [tensor.untyped_storage()]
    return [part.untyped_storage() for part in _tensors([tensor._qdata, *vars(tensor._params).values()])]


class Stream(nullcontext[None]):
    """Its work is done when the call returns, so there is never anything to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self.wait_stream = self.synchronize = _nothing


def _nothing(*_: Any, **__: Any) -> int:
    return 0


CARD = Card()


@contextmanager
def plugged_in() -> Iterator[Card]:
    """Give this thread the card. A model that is made meanwhile is for the card, and one made before is not."""
    host.prompt_server()  # First, or what is imported with the card in place would count on it for good.
    import comfy.model_management as management
    from comfy.cli_args import args

    with ExitStack() as stack:
        for (owner, name), stand_in in _stand_ins(CARD).items():
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(CARD)
        stack.enter_context(patch.object(args, "cpu", False))
        stack.callback(management.cleanup_models)  # those from before that were collected meanwhile
        # The host finds its device, and all that follows from it, as it runs this module.
        stack.callback(vars(management).update, dict(vars(management)))
        exec(_code_of(management), vars(management))
        stack.callback(torch.inference_mode()(management.unload_all_models))  # outside it the host cannot move weights
        yield CARD


@functools.cache
def _code_of(module: Any) -> CodeType:
    """A reload would compile it for each test, where the host's folder holds no bytecode."""
    return module.__loader__.get_code(module.__name__)


def _stand_ins(card: Card) -> dict[tuple[Any, str], Any]:
    stream = Stream()
    shell: Callable[..., Tensor] = Tensor._make_wrapper_subclass

    class Generator(torch.Generator):
        def __new__(cls, device: Any = CPU) -> "Generator":
            return super().__new__(cls)

    properties = SimpleNamespace(name="Pretend card", major=8, minor=6, multi_processor_count=1)
    cuda = dict(
        dict.fromkeys(("current_device", "set_device", "synchronize", "empty_cache", "ipc_collect"), _nothing),
        is_available=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 1,
        is_bf16_supported=lambda *_: True,
        get_device_name=lambda *_: properties.name,
        get_device_capability=lambda *_: (properties.major, properties.minor),
        get_device_properties=lambda *_: SimpleNamespace(**vars(properties), total_memory=card.capacity),
        mem_get_info=lambda *_: (card.capacity - card.used, card.capacity),
        memory_stats=lambda *_: dict.fromkeys(("reserved_bytes.all.current", "active_bytes.all.current"), card.used),
        memory_allocated=lambda *_: card.used,
        memory_reserved=lambda *_: card.used,
        max_memory_allocated=lambda *_: card.peak,
        reset_peak_memory_stats=lambda *_: setattr(card, "peak", card.used),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        Stream=Stream,
        stream=Stream,
        device=Stream,
        current_stream=lambda *_: stream,
        cudart=lambda: SimpleNamespace(cudaHostRegister=_nothing, cudaHostUnregister=_nothing),
    )
    return {(torch.cuda, name): stand_in for name, stand_in in cuda.items()} | {
        (torch, "Generator"): Generator,
        # These read their arguments before a mode sees them.
        (Tensor, "record_stream"): _nothing,
        (Tensor, "is_pinned"): lambda _: False,
        (Tensor, "_make_wrapper_subclass"): staticmethod(lambda *args, **how: shell(*args, **how | {"device": CPU})),
    }
