"""The callable in the host's attention slot, and what it notes: one record of a model call, and one of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from ._common.host import Options
from ._common.model.attention import OVERRIDE_SLOT, override_owner
from ._common.model.bounds import CallSize
from ._common.model.limits import Span, addressable
from ._common.model.rows import Rows
from ._common.node.advice import Advice
from .kernels.fastest import Fastest
from .kernels.kernel import Kernel, is_plain, peeked, taken
from .kernels.needs import device_name, type_name
from .reference import Errors, Reference, by_definition, fused, stream_spans
from .sparse import sol
from .sparse.call import SparseBlock, SparseCall, SparseSettings
from .sparse.choice import Roughness
from .tuning import TITLE
from .watch import AttentionWatch, SdpaWatch

RECORD_KEY = "h3_strict_backend.call"
NOT_SDPA = "another pack's"  # as the name of a kernel: PyTorch attention never reached torch's SDPA

_ROPE_VALUES = 192  # in a row of H3's rotation table, of which mode `sparse` keeps a copy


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


@dataclass(frozen=True, eq=False)
class Override:
    """It outlives runs, so it keeps nothing, and writes to the call's record.

    `torch.compile` must not trace it, because compiled code would run none of its checks.
    """

    mode: str
    dense: Kernel | Fastest
    heads: int  # of a whole block
    sparse: SparseSettings | None = None

    @torch.compiler.disable
    def __call__(self, default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        """`default`, the host's own choice, is never called."""
        return self.container_function(q, k, v, heads, *args, **kwargs)

    @torch.compiler.disable
    def container_function(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        """What hosts from 0.32 call. No name here may hold a container's tensor, or int8 could not free it."""
        record, inputs = CallRecord.of(kwargs), [q, k, v]
        kernel, queries = self._kernel(record, inputs, heads), peeked(q).numel()
        block = None
        if record.sparse and record.block is not None:
            plain = is_plain(peeked(q), peeked(k), args, kwargs)
            block = record.sparse.block_for(record.block, record.in_block, peeked(q), peeked(k), plain)
        if block and block.choice:
            result = self._attend_sparsely(record, kernel, block, inputs, kwargs)
        else:
            if block:
                with _timed(record, peeked(q).device, sparse=True, queries=0):
                    block.try_forms(*map(peeked, inputs))
            result = self._attend_densely(record, kernel, inputs, heads, args, kwargs)
        # The call counts only now, because a caller may catch the backend's error and fall back to another.
        record.found.calls += 1
        record.found.queries += queries
        return result

    def workspace(self, size: CallSize) -> int:
        """The bytes that one call takes beyond q, k, v and its output."""
        dense = self.dense.workspace(size)
        if not self.sparse or not self.sparse.ceiling or size.keys < self.sparse.from_rows:
            return dense
        checking = 2 * size.key_bytes * (not addressable(size.keys, 3 * size.heads * size.head_dim))
        mending = dense + size.query_bytes
        return size.keys * _ROPE_VALUES * size.itemsize + max(checking, sol.workspace(size), mending)

    def _kernel(self, record: CallRecord, inputs: list[Any], heads: int) -> Kernel:
        if isinstance(self.dense, Kernel):
            return self.dense
        found = record.found
        if not (record.run.backend or found.backend):
            found.backend, found.held, found.trial = self.dense.choose(map(peeked, inputs), heads, record.rows)
        return self.dense.kernel(record.run.backend or found.backend)

    def _attend_sparsely(
        self, record: CallRecord, kernel: Kernel, block: SparseBlock, inputs: list[Any], kwargs: dict[str, Any]
    ) -> Tensor:
        def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self._named(record, kernel, [q, k, v], q.shape[1], (), kwargs)

        q, k, v = map(taken, inputs)
        if not (record.run.kernels or record.found.kernels):  # The fingerprint names the dense kernel in any case.
            dense(q[:, :1, : sol.TILE], k[:, :1].clone(), v[:, :1])
        if sol.SPARSE not in record.shapes:
            record.shapes.add(sol.SPARSE)
            self._note_kernel(record, sol.kernel_name(q.device), q.shape, q.dtype, q.device)
        with _timed(record, q.device, sparse=True, queries=q.numel()):
            return block.attend(q, k, v, dense)

    def _attend_densely(
        self, record: CallRecord, kernel: Kernel, inputs: list[Any], heads: int, args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """PyTorch attention, which ComfyUI runs unasked, needs no check. The others get one in each block, once."""
        q, k, v = map(peeked, inputs)
        reference, device, queries = None, q.device, q.numel()
        due = record.block is not None and str(record.block) not in record.run.dense_errors
        if due and kernel.backend.sign and is_plain(q, k, args, kwargs):
            # Whoever chooses a kernel that builds scores may have no fused one.
            attend = by_definition if kernel.backend.queries_per_score == 1 else fused
            reference = Reference(q, k, v, record.streams(q, k), attend)
        del q, k, v
        with _timed(record, device, sparse=False, queries=queries):
            result = self._named(record, kernel, inputs, heads, args, kwargs)
        if reference and record.block is not None:
            streams, groups = record.dense_checks.setdefault(record.block, (list(reference.streams), []))
            if streams == list(reference.streams):
                groups.append(reference.squared_errors(result))
        return result

    def _named(
        self, record: CallRecord, kernel: Kernel, inputs: list[Any], heads: int, args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """Call the kernel, and note its name. Torch chooses among its own by the call's shape."""
        q, k, v = map(peeked, inputs)
        shape = q.shape, q.dtype, q.device, v.stride()
        record.found.past_limit += not kernel.backend.limit.admits(q, k, v, heads)
        del q, k, v
        if shape in record.shapes:
            return kernel(inputs[0], inputs[1], inputs[2], heads, *args, **kwargs)
        with nullcontext() if kernel.backend.sign else SdpaWatch() as watch:
            result = kernel(inputs[0], inputs[1], inputs[2], heads, *args, **kwargs)
        record.shapes.add(shape)
        self._note_kernel(record, (watch.kernel if watch else kernel.backend.kernel_name()) or NOT_SDPA, *shape[:3])
        return result

    def _note_kernel(
        self, record: CallRecord, name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> None:
        record.found.kernels.append(name)
        record.found.devices.append(device_name(device))
        record.found.types.append(type_name(dtype))
        if device.type != "cpu" and shape[1] >= self.heads:
            record.found.whole_rows.append(shape[-2])


@contextmanager
def _timed(record: CallRecord, device: torch.device, sparse: bool, queries: int) -> Iterator[None]:
    """Only mode `sparse` tells the time that it saved, and no time ever steers it."""
    if record.sparse is None or record.block is None:
        yield
        return
    started = Moment.now(device)
    yield
    record.times.append((started, Moment.now(device), sparse, queries))


def one_must_go(title: str = TITLE) -> str:
    """The other patch may be what the checkpoint needs, so only this node's removal is advised."""
    return (
        "Only one of the two can set the attention. If your checkpoint was trained for the other, or that prevents an "
        f"overflow, {Advice(title, 'runs', action='remove').give()}. Otherwise either can go."
    )


def require_slot(override: Override, options: Options, block: int | None = None) -> None:
    if options.get(OVERRIDE_SLOT) is not override:
        other = override_owner(options)
        raise RuntimeError(
            f"The {override.mode} attention override of {TITLE} was "
            f"{f'replaced by {other}' if other else 'removed by another node'}"
            f"{'' if block is None else f' in block {block}'}. {one_must_go()}"
        )
