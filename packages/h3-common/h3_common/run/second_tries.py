"""Repeat a single torch operation that runs out of memory. It has changed nothing yet, so nothing has to be rewound."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from ..host.out_of_memory import is_out_of_memory


class SecondTries(TorchFunctionMode):
    """`make_room` is told how often the operation has failed, and answers whether to try it again."""

    def __init__(self, make_room: Callable[[int], bool]) -> None:
        super().__init__()
        self._make_room, self._given = make_room, False

    @contextmanager
    def given(self) -> Iterator[None]:
        if self._given:  # a sampler has started a run of its own
            yield
            return
        with self._giving(True), self:
            yield

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """For the model, whose many operations should not pass through Python, and whose weights are in use."""
        with self._giving(False):
            if _get_current_function_mode() is self:
                with _pop_mode_temporarily():
                    yield
            else:  # another pack's mode lies above this one
                yield

    @contextmanager
    def _giving(self, given: bool) -> Iterator[None]:
        before, self._given = self._given, given
        try:
            yield
        finally:
            self._given = before

    @torch.compiler.disable
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for failures in count(1):
            try:
                return func(*args, **kwargs or {})
            except RuntimeError as error:
                # Making room may move a weight away from under the operation that uses it.
                uses_weights = failures > 1 and any(isinstance(each, torch.nn.Parameter) for each in args)
                if uses_weights or not (self._given and is_out_of_memory(error) and self._make_room(failures)):
                    raise
        return None
