"""Other packs' code that keeps something of its input for a later call, such as a cache of a module's last output.

Such code cannot be given chunks. Nor may it keep a sample of ours, so what the sample left in it is taken out again.
"""

import functools
import gc
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CellType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MOST_PLACES = 400  # that are looked at, from the nearest on. A closure may lead to the whole model.
_FROM_THE_FIRST = {Tensor.to, Tensor.type_as}  # these take only a type from their other argument
_FROM_NONE = {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}


class Descendants(TorchFunctionMode):
    """Follows the tensors that are computed from a sample, without keeping any alive."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self._alive = weakref.WeakValueDictionary({id(sample): sample})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = () if func in _FROM_NONE else args[:1] if func in _FROM_THE_FIRST else (args, kwargs)
        if any(id(source) in self._alive for source in tree_leaves(sources)):
            self._alive.update({id(each): each for each in tree_leaves(result) if isinstance(each, Tensor)})
        return result

    def are_kept(self) -> bool:
        """Ask when the sample and its result have been dropped."""
        if self._alive:
            gc.collect()
        return bool(self._alive)


def remember(code: Any) -> Callable[[], None]:
    """A function that gives the variables, attributes and containers near `code` their present contents again."""
    places = [(place, _contents(place)) for place in _places(code)]

    def put_back() -> None:
        for place, before in places:
            if [id(value) for value in _values(_contents(place))] == [id(value) for value in _values(before)]:
                continue
            if isinstance(place, CellType):
                place.cell_contents = before[0] if before else None
            else:
                place.clear()
                (place.update if isinstance(place, dict) else place.extend)(before)

    return put_back


def _places(code: Any) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    waiting = deque([code])
    while waiting and len(seen) < _MOST_PLACES:
        found = waiting.popleft()
        if id(found) not in seen and not isinstance(found, Tensor | type | str | int | float | None):
            seen[id(found)] = found
            waiting.extend(_leads(found))
            if isinstance(found, CellType | dict | list | deque):
                yield found


def _leads(found: Any) -> Sequence[Any]:
    if isinstance(found, dict) and "__builtins__" in found:  # a file's globals, where only containers are its own
        return [value for name, value in found.items() if isinstance(value, dict | list) and not name.startswith("__")]
    if isinstance(found, CellType | dict | list | deque | tuple):
        return _values(_contents(found))
    if isinstance(found, functools.partial):
        return found.func, found.args, found.keywords
    if inspect.ismethod(found):
        return found.__self__, found.__func__
    if inspect.isfunction(found):
        return *(found.__closure__ or ()), found.__defaults__, vars(found), found.__globals__
    if isinstance(found, torch.nn.Module):
        return found.forward, vars(found)
    return () if inspect.ismodule(found) else (getattr(found, "__dict__", None),)


def _contents(place: Any) -> Any:
    if isinstance(place, CellType):
        with suppress(ValueError):  # the variable was never assigned
            return [place.cell_contents]
        return []
    return dict(place) if isinstance(place, dict) else list(place)


def _values(contents: Any) -> list[Any]:
    return list(contents.values() if isinstance(contents, dict) else contents)
