"""Two ways to run one of the host's modules with other parts: on a copy, or on the module itself for a moment."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

RowWise = Callable[[Tensor], Tensor]  # from `[rows, inputs]` to `[rows, outputs]`
ABSENT = object()  # as the value of an attribute: the module does not have it


def without_hooks() -> dict[str, Any]:
    """The attributes of a module that has no forward hook."""
    return {"_forward_hooks": {}, "_forward_pre_hooks": {}}


def hooks_of(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_class_method(module: Any, name: str, method: Any) -> bool:
    """Whether `method` is the module's own. Undoing an object patch leaves that bound on the instance."""
    return method == getattr(type(module), name).__get__(module)


def with_parts(module: Any, **parts: Any) -> Any:
    """A shallow copy of `module` with other children or attributes. It has its class's forward, and no hooks."""
    made = copy.copy(module)
    made._modules = {name: parts.pop(name, child) for name, child in module._modules.items()}
    _assign(made, {"forward": ABSENT, **without_hooks(), **parts})
    return made


@contextmanager
def shadowed(module: Any, **attributes: Any) -> Iterator[None]:
    """Give `module` itself other attributes, until the context ends. They hide its parameters, which stay as they are.

    This is for code of other packs that holds on to the module, and so cannot be handed a copy.
    """
    before = {name: vars(module).get(name, ABSENT) for name in attributes}
    _assign(module, attributes)
    try:
        yield
    finally:
        _assign(module, before)


def _assign(module: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if value is ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
