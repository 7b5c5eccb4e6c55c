"""What the pack notes: one record of a model call, and one of a run."""

import time
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from ._common.model.limits import Span
from ._common.model.rows import Rows
from .evidence.reference import Errors, stream_spans
from .evidence.watch import AttentionWatch
from .sparse.call import SparseCall
from .sparse.choice import Roughness

RECORD_KEY = "h3_strict_backend.call"
NOT_SDPA = "another pack's"  # as the name of a kernel: PyTorch attention never reached torch's SDPA


class SparseAnswer(TypedDict):
    """One block's attention in one sparse step."""

    step: int
    block: int
    form: str
    dense_heads: int
    errors: Errors


@dataclass
class RunRecord:
    """It holds only what JSON can, so that a run can go on from disk. Attention is counted in elements of q."""

    calls: int = 0
    past_limit: int = 0  # calls that were past the kernel's 32-bit limit as they came
    blocks: int = 0
    skipped: int = 0  # blocks, by foreign replacements
    queries: int = 0
    kernels: list[str] = field(default_factory=list)  # These three may name a thing more than once.
    devices: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    whole_rows: list[int] = field(default_factory=list)  # of the calls on a GPU that had all of a block's heads
    dense_errors: dict[str, Errors] = field(default_factory=dict)  # by block, from the first call that computed it
    # What `fastest` took, whether an earlier run's trial chose it, and the receipt's lines on that trial.
    backend: str = ""
    held: bool = False
    trial: str = ""
    # The mode `sparse`.
    roughness: dict[str, Roughness] = field(default_factory=dict)  # by condition and block: all that steers a step
    answers: list[SparseAnswer] = field(default_factory=list)
    left_out: float = 0.0
    why_dense: str = ""
    frames_to_be_sparse: list[int] = field(default_factory=list)  # of the calls that were too short
    dense_paces: list[float] = field(default_factory=list)  # seconds for an element of q
    sparse_seconds: float = 0.0  # with checks and trials
    sparse_queries: int = 0

    def add(self, later: "RunRecord") -> None:
        """Numbers add up, lists and dicts are joined, and a later text or flag takes the place of an earlier one."""
        for name in (each.name for each in fields(self)):
            own, new = getattr(self, name), getattr(later, name)
            if isinstance(own, str | bool):
                setattr(self, name, new or own)
            else:
                setattr(self, name, own | new if isinstance(own, dict) else own + new)


class Moment(NamedTuple):
    """A point in the device's work. Marking one does not wait for the device."""

    mark: Any

    @classmethod
    def now(cls, device: torch.device) -> "Moment":
        if device.type != "cuda":
            return cls(time.perf_counter())
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return cls(event)

    def seconds_since(self, earlier: "Moment") -> float:
        if isinstance(self.mark, float):
            return self.mark - earlier.mark
        self.mark.synchronize()
        return earlier.mark.elapsed_time(self.mark) / 1000


@dataclass
class CallRecord:
    """It travels in the call's options, because the override outlives runs and several GPUs may call at once.

    A call counts for its run only once it has ended, so one that runs out of memory and is made again leaves no trace.
    """

    run: RunRecord = field(default_factory=RunRecord)  # of the calls that have ended
    found: RunRecord = field(default_factory=RunRecord)  # what this call adds
    rows: Rows | None = None
    sparse: SparseCall | None = None
    shapes: set[object] = field(default_factory=set)  # of the calls whose kernel has been named
    # These stay on the device until the call ends: each block's streams and squared errors, and each kernel's time.
    dense_checks: dict[int, tuple[list[str], list[Tensor]]] = field(default_factory=dict)
    times: list[tuple[Moment, Moment, bool, int]] = field(default_factory=list)  # with: is it sparse, and its queries
    # The running slot, which is a block with another pack's replacement around it, if there is one.
    block: int | None = None
    in_block: bool = False
    block_ran: bool = False
    watch: AttentionWatch | None = None
    counted_from: list[tuple[int, int]] = field(default_factory=list)  # queries and finished rows, at each entry

    @classmethod
    def of(cls, kwargs: dict[str, Any]) -> "CallRecord":
        """From an attention call's keywords. A call outside a run gets a new one, which nobody reads."""
        return (kwargs.get("transformer_options") or {}).get(RECORD_KEY) or cls()

    def streams(self, q: Tensor, k: Tensor) -> dict[str, Span]:
        if self.sparse and self.sparse.in_order and q.shape[-2] == k.shape[-2]:
            return self.sparse.order.streams
        return stream_spans(self.rows, q.shape[-2], k.shape[-2])
