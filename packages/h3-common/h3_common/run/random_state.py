"""The state of the random generators, which a sampler must find again to draw the same noise."""

import gc
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

# A NumPy `Generator` keeps its state in a `BitGenerator`.
_KINDS = frozenset([random.Random, numpy.random.RandomState, *numpy.random.BitGenerator.__subclasses__()])

# Behind the two modules' own functions. They are named because `gc.freeze` hides older objects from a search.
_GLOBAL = [function.__self__ for function in (random.random, numpy.random.random)]  # type: ignore[attr-defined]


class RandomState:
    """Of torch's own generators, on the CPU and on `device`, and of `others`, as they are now."""

    def __init__(self, device: torch.device, others: Iterable[Any] = ()) -> None:
        self._device, self._on_cpu = device, torch.get_rng_state()
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        self._on_device = self._backend.get_rng_state(device) if self._backend else None
        self._others = [(generator, _state_of(generator)) for generator in others]

    def restore(self) -> None:
        for generator, state in self._others:
            _set_state(generator, state)
        torch.set_rng_state(self._on_cpu)
        if self._backend:
            self._backend.set_rng_state(self._on_device, self._device)


class StartingPoint(TorchFunctionMode):
    """The random state in which the sampler was called."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._torchs_own = device, RandomState(device)
        self._others: dict[int, tuple[Any, Any]] = {}

    @contextmanager
    def noting_generators(self, beyond_torch: bool) -> Iterator[None]:
        """Notes each generator of torch that is drawn from meanwhile, and `beyond_torch` those of NumPy and Python.

        Those tell of no draw, and a sampler may keep them anywhere. So they are sought among all objects, in 0.1 s.
        """
        objects = chain(_GLOBAL, gc.get_objects()) if beyond_torch else ()
        found = [(each, _state_of(each)) for each in objects if type(each) in _KINDS]
        del objects
        try:
            with self:
                yield
        finally:
            for generator, state in found:
                if pickle.dumps(_state_of(generator)) != pickle.dumps(state):  # a state holds arrays
                    self._others.setdefault(id(generator), (generator, state))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = (kwargs or {}).get("generator")
        if generator is not None and id(generator) not in self._others:
            self._others[id(generator)] = generator, _state_of(generator)
        return func(*args, **kwargs or {})

    def now(self) -> RandomState:
        """Of the same generators, at present."""
        return RandomState(self._device, (generator for generator, _ in self._others.values()))

    def restore(self) -> None:
        for generator, state in self._others.values():
            _set_state(generator, state)
        self._torchs_own.restore()


def _state_of(generator: Any) -> Any:
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.__getstate__()


def _set_state(generator: Any, state: Any) -> None:
    (generator.set_state if isinstance(generator, torch.Generator) else generator.__setstate__)(state)
