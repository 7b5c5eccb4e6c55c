"""Run the host's own forward with some parts exchanged, while the module that everyone shares stays as it is."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor


def twin(module: Any, **parts: Any) -> Any:
    """A shallow copy of `module` with other children, or another `forward`. It shares the weights."""
    made = copy.copy(module)
    vars(made).pop("forward", None)  # left by an undone object patch, and bound to the original
    made._modules = dict(module._modules)
    for name, part in parts.items():
        (made._modules if name in made._modules else vars(made))[name] = part
    return made


def answering(module: Any, question: Tensor, answer: Any) -> Callable[[Tensor], Any]:
    """`module`, which has already given `answer` for `question`."""
    return lambda asked: answer if asked is question else module(asked)
