"""What the override tells the run: the calls that reached the backend, and what it learnt of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.model.rows import Rows
from .reference import Errors
from .trials import Choice

TALLY_KEY = "h3_strict_backend.tally"


class Layout(NamedTuple):
    """What torch's choice of a kernel depends on, and no tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    past_limit: bool  # whether the call was past the kernel's 32-bit limit as it came

    @classmethod
    def of(cls, q: Tensor, v: Tensor, past_limit: bool = False) -> "Layout":
        return cls(q.shape, v.stride(), q.dtype, q.device, past_limit)


@dataclass
class Findings:
    """Of one run."""

    kernels: dict[Layout, str | None] = field(default_factory=dict)  # None where torch's SDPA was never reached
    errors: dict[int, Errors] = field(default_factory=dict)  # by block, from the first model call that computed it
    choice: Choice | None = None  # what `fastest` took


@dataclass
class Tally:
    """Of one model call."""

    findings: Findings = field(default_factory=Findings)
    rows: Rows | None = None
    calls: int = 0
    past_limit: int = 0
    queries: int = 0  # elements of q, so that any split by heads or rows adds up to the whole
    block: int | None = None  # the one that is running
    squared_errors: dict[int, dict[str, list[float]]] = field(default_factory=dict)  # by block and stream, each head's
    timer: Callable[[Layout], AbstractContextManager[object]] = nullcontext  # It goes around each call of a kernel.

    @classmethod
    def of_call(cls, kwargs: dict[str, Any]) -> "Tally":
        """From an attention call's keywords. A call outside a run gets a new one, which nobody reads."""
        return (kwargs.get("transformer_options") or {}).get(TALLY_KEY) or cls()

    def count(self, layout: Layout) -> None:
        self.calls += 1
        self.past_limit += layout.past_limit
        self.queries += layout.shape.numel()

    @property
    def error_is_due(self) -> bool:
        return self.block is not None and self.block not in self.findings.errors

    def note_errors(self, squared: dict[str, list[float]]) -> None:
        """Of some heads of the running block."""
        assert self.block is not None
        for stream, errors in squared.items():
            self.squared_errors.setdefault(self.block, {}).setdefault(stream, []).extend(errors)


def wait_for(device: torch.device) -> None:
    """Reading one value waits for all work queued before it, on any kind of device."""
    torch.zeros((), device=device).item()
