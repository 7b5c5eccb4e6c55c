"""Repeat a single torch operation that runs out of memory.

It allocates before it writes, so it has changed no tensor yet. That holds only where torch's allocator refused: the
driver's own error for a full card may come after the work, or be an earlier operation's.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch._dynamo.decorators import skip
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from .random_state import RandomState

# By the operation's name. The first kind is many operations in one, and may have done some of them.
_WRITES_BY_TURNS = re.compile(r"backward|_foreach_\w+_$|_fused_")
_DRAWS = re.compile("rand|normal|multinomial|bernoulli|poisson|dropout|gumbel")


class SecondTries(TorchFunctionMode):
    """`make_room` is told how often the operation has failed, and answers whether to try it again."""

    def __init__(self, device: torch.device, make_room: Callable[[int], bool]) -> None:
        super().__init__()
        self._device, self._make_room, self._given = device, make_room, False

    @contextmanager
    def given(self) -> Iterator[None]:
        # A sampler may have started a run of its own. And a CPU's allocator never raises the error that is caught here.
        if self._given or self._device.type == "cpu":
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

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # another pack's compiled code keeps its graph whole
            return func(*args, **kwargs or {})
        return self._tried(func, args, kwargs or {})

    # Never compiled by itself. Without the marks that `skip` also leaves, it is still traced as part of such code.
    vars(skip(__torch_function__)).clear()

    @torch.compiler.disable
    def _tried(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, generators = getattr(func, "__name__", ""), filter(None, [kwargs.get("generator")])
        noise = RandomState(self._device, generators) if _DRAWS.search(name) else None
        for failures in count(1):
            try:
                return func(*args, **kwargs)
            except torch.OutOfMemoryError:
                if not self._given or _WRITES_BY_TURNS.match(name) or not self._make_room(failures):
                    raise
            if noise:
                noise.restore()
        return None
