"""Tensors that a run keeps between uses: beside the model, or in pinned host memory."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import host

Place = Literal["auto", "model", "cpu"]


class PinnedOffload:
    """Room in host memory for `capacity` values of a device, with a CUDA stream of its own, so copies overlap work.

    Pinning is slow, so keep one for as long as it `holds` what is needed. The host may decline to pin, and the copies
    then block.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, capacity: int) -> None:
        # torch.cpu has the same calls, which do nothing: on any other device the copies simply block.
        self._streams: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self.device, self._side = device, self._streams.Stream(device)
        self.pages = torch.empty(capacity, dtype=dtype, device="cpu")
        self.pinned = device.type == "cuda" and host.memory.pin(self.pages)

    def holds(self, dtype: torch.dtype, count: int) -> bool:
        return self.pages.dtype == dtype and len(self.pages) >= count

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Start the copies. Keep the device's tensors alive until `wait`, or hand them to `let_go`."""
        # Work that is already queued may still be writing the sources, or using the targets' recycled memory.
        self._side.wait_stream(self._streams.current_stream(self.device))
        with self._streams.stream(self._side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=self.pinned)

    def let_go(self, tensor: Tensor) -> None:
        """Let `tensor` be freed while it is being copied: the allocator reuses its memory only after the copy."""
        if tensor.is_cuda:
            tensor.record_stream(self._side)

    def wait(self) -> None:
        """Work queued from now on sees the finished copies."""
        self._streams.current_stream(self.device).wait_stream(self._side)

    def close(self) -> None:
        if self.pinned:
            self._side.synchronize()
            host.memory.unpin(self.pages)
            self.pinned = False


class _Stored(NamedTuple):
    tensor: Tensor
    offload: PinnedOffload | None = None  # whose pages `tensor` is a view of


def require_gpu(model: Any, setting: str) -> None:
    """Refuse a setting that keeps the cache in VRAM, for a model that does not run on CUDA."""
    if model.load_device.type != "cuda":
        raise ValueError(f"{setting} needs a cuda GPU, but the model runs on {model.load_device}. Choose auto or cpu.")


class Store:
    """Named tensors. In `auto` they lie beside the model until the store is told to give way."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._kept: dict[Hashable, _Stored] = {}
        self.peak_bytes = 0
        self.spilled = False  # whether anything went to host memory

    def give_way(self) -> str | None:
        """Move to host memory for good, unless the user chose the place. It says so only if that frees something."""
        if self._place != "auto":
            return None
        self._place, freed = "cpu", self._bytes_on_device()
        for name, kept in list(self._kept.items()):
            self.put(name, kept.tensor)
        return "moved the cache to RAM" if freed else None

    def put(self, name: Hashable, tensor: Tensor) -> None:
        """Keep `tensor`, which nobody may change afterwards."""
        if tensor.device.type == "cpu" or self._place != "cpu":
            self.drop(name)
            self._kept[name] = _Stored(tensor)
        else:
            self._offload(name, tensor)
        self.peak_bytes = max(self.peak_bytes, sum(kept.tensor.nbytes for kept in self._kept.values()))

    def get(self, name: Hashable) -> Tensor:
        """The tensor, on the device that it came from. Whoever changes it must put it again."""
        tensor, offload = self._kept[name]
        if offload is None:
            return tensor
        fetched = torch.empty_like(tensor, device=offload.device)
        offload.copy([fetched], [tensor])
        offload.wait()
        return fetched

    def drop(self, name: Hashable) -> None:
        if (kept := self._kept.pop(name, None)) and kept.offload:
            kept.offload.close()

    def close(self) -> None:
        for name in list(self._kept):
            self.drop(name)

    def _bytes_on_device(self) -> int:
        return sum(kept.tensor.nbytes for kept in self._kept.values() if kept.offload is None)

    def _offload(self, name: Hashable, tensor: Tensor) -> None:
        self.spilled = True
        offload = self._kept[name].offload if name in self._kept else None
        if offload is None or offload.device != tensor.device or not offload.holds(tensor.dtype, tensor.numel()):
            self.drop(name)
            offload = PinnedOffload(tensor.device, tensor.dtype, tensor.numel())
        kept = self._kept[name] = _Stored(offload.pages[: tensor.numel()].view(tensor.shape), offload)
        offload.copy([kept.tensor], [tensor])
        offload.let_go(tensor)
