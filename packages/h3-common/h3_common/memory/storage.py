"""Tensors that a run keeps between uses: beside the model, or in pinned host memory."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..node.report import size
from ..run.declarations import Saving
from ..run.patch import Run
from ..run.stages import SavingRank
from .offload import PinnedOffload
from .plan import plan_for

Place = Literal["auto", "model", "cpu"]


class _Kept(NamedTuple):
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
        self._kept: dict[Hashable, _Kept] = {}
        self.peak_bytes = 0
        self.spilled = False  # whether anything went to host memory

    @classmethod
    def for_run(cls, run: Run, place: Place) -> "Store":
        """A store in which `auto` follows the run's plan, and its recovery. Call it on entering the scope."""
        store = cls("cpu" if place == "auto" and plan_for(run)["cache_place"] == "cpu" else place)
        if run.model.load_device.type == "cuda":
            run.offer_saving(Saving(rank=SavingRank.CACHE, held=store._bytes_on_device, take=store.give_way))
        return store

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
            self._kept[name] = _Kept(tensor)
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

    def describe(self) -> str:
        return f"{size(self.peak_bytes)} kept" + (", in host memory" if self.spilled else "")

    def _bytes_on_device(self) -> int:
        return sum(kept.tensor.nbytes for kept in self._kept.values() if kept.offload is None)

    def _offload(self, name: Hashable, tensor: Tensor) -> None:
        self.spilled = True
        offload = self._kept[name].offload if name in self._kept else None
        if offload is None or offload.device != tensor.device or not offload.holds(tensor.dtype, tensor.numel()):
            self.drop(name)
            offload = PinnedOffload(tensor.device, tensor.dtype, tensor.numel())
        kept = self._kept[name] = _Kept(offload.pages[: tensor.numel()].view(tensor.shape), offload)
        offload.copy([kept.tensor], [tensor])
        offload.let_go(tensor)
