"""For a cache that keeps hidden states: which condition a model call belongs to, and when to let one go."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ..run.layer import Call

State = TypeVar("State")


class Conditions(Generic[State]):
    """A state for each condition. It is dropped once a step has passed without it, as when its prompt has ended."""

    def __init__(self, make: Callable[[Hashable], State], drop: Callable[[State], None]) -> None:
        self._make, self._drop = make, drop
        self._states: dict[Hashable, State] = {}
        self._calls: dict[Hashable, int] = {}  # in this step
        self._used: set[Hashable] = set()

    def states(self) -> list[State]:
        return list(self._states.values())

    def begin_step(self) -> None:
        for name in self._states.keys() - self._used:
            self._drop(self._states.pop(name))
        self._calls.clear()
        self._used.clear()

    def state_of(self, call: Call) -> State:
        """Ask once for each model call."""
        window = call["options"].get("context_window")
        condition = (*call["options"].get("uuids", ()), *(window.index_list if window is not None else ()))
        # Guidance nodes call the model again, with the same condition and other patches.
        self._calls[condition] = self._calls.get(condition, 0) + 1
        name = condition, self._calls[condition], *(latent.shape for latent in call["latents"])
        self._used.add(name)
        if name not in self._states:
            self._states[name] = self._make(name)
        return self._states[name]

    def clear(self) -> None:
        while self._states:
            self._drop(self._states.popitem()[1])
