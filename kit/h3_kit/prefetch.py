"""Dynamic VRAM on a CPU or the pretend card: the host's own dynamic patcher, prefetch queue and casts.

Only what needs a GPU is stood in for: aimdo's pages and buffers, pinned memory and the CUDA streams.
"""

import itertools
import math
import mmap
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from . import card

# Tensors made here say that they are on "cpu". The host finds the two unequal, and so moves weights as to a GPU.
_OTHER_CPU = torch.device("cpu", 0)
Allocation = tuple["_Pages", int, int]  # aimdo's form: the owner, an offset and a size


class Trace(list[tuple[str, int]]):
    """("fetch" | "run" | "release", block index), in order. A block that is not resident is never released."""

    def __init__(self) -> None:
        super().__init__()
        self.casts: Counter[str] = Counter()  # how often the host has cast each module of the model, by name
        self.pins = 0  # weights that were pinned in aimdo's pages and not yet let go


@contextmanager
def dynamic_vram(model: Any, resident: bool = True) -> Iterator[tuple[Any, Trace]]:
    """`model` with all its patches as a `ModelPatcherDynamic`, and a trace of what the host does with its weights.

    With `resident` a weight stays in its pages once it has arrived. Without, there is no room, and it arrives in a CUDA
    stream's buffer each time.
    """
    import comfy.model_management
    import comfy.model_prefetch
    from comfy.model_patcher import ModelPatcherDynamic

    net, trace = model.model.diffusion_model, Trace()
    device = _OTHER_CPU if model.load_device.type == "cpu" else model.load_device
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())  # as under the server: outside it the host cannot move weights
        comfy.model_management.unload_all_models()
        stack.enter_context(_restored(model.model))
        for target, stand_in in _stand_ins(net, device, resident, trace).items():
            stack.enter_context(patch(target, stand_in))
        for index, block in enumerate(net.blocks):
            stack.enter_context(
                block.adaln_proj.register_forward_pre_hook(lambda *_, i=index: trace.append(("run", i)))
            )
        plain = model.clone()
        plain.__class__, plain.load_device = ModelPatcherDynamic, device
        dynamic = plain.clone()  # through the dynamic patcher's constructor
        plain.__class__, plain.load_device = type(model), model.load_device
        stack.callback(dynamic.restore_loaded_backups)
        stack.callback(comfy.model_management.free_memory, math.inf, device)
        stack.callback(comfy.model_prefetch.cleanup_prefetch_queues)  # as the server does after each node
        yield dynamic, trace


def _stand_ins(net: Any, home: torch.device, resident: bool, trace: Trace) -> dict[str, Any]:
    import comfy.model_management
    import comfy.model_prefetch
    import comfy.ops

    cast, make_queue = comfy.ops.cast_bias_weight, comfy.model_prefetch.make_prefetch_queue
    is_cpu = comfy.model_management.is_device_cpu
    names = {module: name for name, module in net.named_modules()}
    streams = [_CudaStream(), _CudaStream()]

    def cast_on_the_device(
        module: Any, input: Any = None, dtype: Any = None, device: Any = None, *args: Any, **how: Any
    ) -> Any:
        if module in names:
            trace.casts[names[module]] += 1
        return cast(module, input, dtype, home if hasattr(module, "_v") else device, *args, **how)

    def as_tensor(allocation: Allocation, _device: Any) -> Tensor:
        tensor = allocation[0].tensor(*allocation[1:])
        if home.type == "cuda":
            card.CARD.take(tensor, counted=False)
        return tensor

    return {
        "comfy.ops.cast_bias_weight": cast_on_the_device,
        "comfy.model_prefetch.make_prefetch_queue": lambda blocks, _, options: make_queue(blocks, home, options),
        "comfy.model_management.is_device_cpu": lambda device: device != home and is_cpu(device),
        "comfy.model_management.NUM_STREAMS": len(streams),
        "comfy.model_management.get_offload_stream": partial(next, itertools.cycle(streams)),
        "comfy.model_management.get_aimdo_cast_buffer": lambda stream, _: stream.buffer,
        "comfy.model_management.LARGEST_AIMDO_CASTED_WEIGHT": (None, 0),
        "comfy.model_management.ensure_pin_registerable": lambda *_, **__: True,
        "comfy.pinned_memory.pin_memory": lambda *_, **__: None,
        "comfy_aimdo.host_buffer.HostBuffer": _NoPinnedMemory,
        "comfy_aimdo.model_vbar.ModelVBAR": partial(_WeightPages, net, resident, trace),
        "comfy_aimdo.torch.aimdo_to_tensor": as_tensor,
    }


@contextmanager
def _restored(model: torch.nn.Module) -> Iterator[None]:
    """The dynamic patcher leaves its marks on every module, and other tests share them."""
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        yield
    finally:
        for module, attributes in before.items():
            # Patchers that are collected later still look for their pins.
            kept = {name: value for name, value in vars(module).items() if name in ("dynamic_pins", "dynamic_patchers")}
            module.__dict__ = attributes | kept


class _Pages:
    """Address space that takes memory only where it is written, and, as on a GPU, none from torch's allocator."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size)

    def get(self, size: int, offset: int) -> Allocation:
        return self, offset, size

    def tensor(self, offset: int, size: int) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)


class _WeightPages(_Pages):
    """In the place of aimdo's `ModelVBAR`."""

    def __init__(self, net: Any, resident: bool, trace: Trace, size: int, _device: int) -> None:
        super().__init__(size)
        self._net, self._resident, self._trace = net, resident, trace
        self._used = self._evictions = 0

    def alloc(self, size: int) -> Allocation:
        self._used += size
        return self.get(size, self._used - size)

    def fault(self, offset: int, _size: int) -> bytes | None:
        """The signature of the pages, which changes when they are evicted, or None if there is no room."""
        self._note("fetch", offset)
        self._trace.pins += self._resident
        return self._evictions.to_bytes(8, "little") if self._resident else None

    def unpin(self, offset: int, _size: int) -> None:
        self._note("release", offset)
        self._trace.pins -= 1

    def free_memory(self, _size: float) -> int:
        self._evictions += 1
        return self.loaded_size()

    def loaded_size(self) -> int:
        return self._used if self._resident else 0

    def prioritize(self) -> None:
        """There is no other model to come before."""

    def _note(self, event: str, offset: int) -> None:
        """A block's qkv projection stands for the block."""
        for index, block in enumerate(self._net.blocks):
            if block.attn.qkv_proj._v[:2] == (self, offset):
                self._trace.append((event, index))


class _CudaStream(card.Stream):
    """It has one buffer, which each transfer overwrites."""

    def __init__(self) -> None:
        super().__init__()
        self.buffer = _Pages(2**30)


class _NoPinnedMemory:
    size = 0

    def __init__(self, *_: int) -> None:
        """The host keeps a weight where it is if it cannot pin it."""
