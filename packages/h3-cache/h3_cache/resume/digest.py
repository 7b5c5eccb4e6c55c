"""A digest of nested values and tensors, which is the same in every process."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def digest(*values: Any) -> str:
    """Tensors count by every bit. An object of another class counts only by its class."""
    total = hashlib.sha256()
    for part in _parts(values):
        total.update(part)
    return total.hexdigest()


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        # A contiguous tensor of one value may have any stride, which `view` would keep and then refuse.
        yield value.detach().cpu().contiguous().as_strided([value.numel()], [1]).view(torch.uint8).numpy()
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, frozenset):  # whose order differs from one process to the next
        yield from (b"set", *_parts(sorted(map(digest, value))))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}:".encode()
        for each in value:
            yield from _parts(each)
    elif isinstance(value, bytes):
        yield from (f"b{len(value)}:".encode(), value)
    elif isinstance(value, str | int | float | None):
        yield f"{value!a},".encode()
    else:
        yield f"<{type(value).__name__}>".encode()
