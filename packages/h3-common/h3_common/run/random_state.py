"""Torch's random state, which a sampler must find again to draw the same noise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class RandomState:
    """Of torch's own generators, on the CPU and on `device`, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_cpu = device, torch.get_rng_state()
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        self._on_device = self._backend.get_rng_state(device) if self._backend else None

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        if self._backend:
            self._backend.set_rng_state(self._on_device, self._device)


class StartingPoint(TorchFunctionMode):
    """The random state in which the sampler was called. While entered, it notes each other generator that is used."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._torchs_own = RandomState(device)
        self._others: dict[int, tuple[torch.Generator, Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = (kwargs or {}).get("generator")
        if generator is not None and id(generator) not in self._others:
            self._others[id(generator)] = generator, generator.get_state()
        return func(*args, **kwargs or {})

    def restore(self) -> None:
        for generator, state in self._others.values():
            generator.set_state(state)
        self._torchs_own.restore()
