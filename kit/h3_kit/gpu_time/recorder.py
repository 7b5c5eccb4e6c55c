"""The pretend card, made to note what each call of torch would cost, and to leave large tensors hollow."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .. import card
from . import hollow, kernels
from .answers import Answers
from .cards import RTX_4090, Kernel
from .timeline import BlockStart, Clock, Copy, Event, Python, Wait

# Python's time is assumed, for a desktop processor. It includes the code between the calls.
_A_CALL_SECONDS = 1.5e-6  # any call of torch, be it only for a shape
_A_LAUNCH_SECONDS = 10e-6
_A_LIBRARY_CALL_SECONDS = 60e-6  # kitchen and Sage check their arguments in Python
_CPU_BYTES_A_SECOND = 10e9

_ATTENTION = ("scaled_dot_product_attention", "int8_dense_attention", "sol_attn")
_FUSED = (*_ATTENTION, "rms_norm")  # one kernel on a GPU, though torch builds them from others on a CPU
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_FROM_PYTHON = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class Recorder(card.Card):
    """It sees each call as Python makes it, and so knows on which side of the link the operations below it ran."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = _Operations()
        self.begin(Clock(RTX_4090), Answers())

    def begin(self, clock: Clock, answers: Answers) -> None:
        self.events: list[Event] = []
        self.clock, self.operations.answers, self.operations.block = clock, answers, 0
        self._python = 0.0
        self._traced_block: int | None = None
        self.peak = self.used

    def note(self, *events: Event) -> None:
        for event in events:
            self._python += _A_LAUNCH_SECONDS * isinstance(event, Kernel | Copy | Wait)
            for each in (Python(self._python), event):
                self.events.append(each)
                self.clock.advance(each)
            self._python = 0.0

    def enter_block(self, traced: int | None, real: int = 0) -> None:
        """A node that checks a block enters it more than once."""
        if traced != self._traced_block:
            self._traced_block, self.operations.block = traced, real
            self.note(BlockStart(traced))

    def now(self) -> float:
        """What stands in for `time.perf_counter`, so that nodes which time kernels see the modelled card."""
        self._python += _A_CALL_SECONDS
        return self.clock.python + self._python

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._python += _A_CALL_SECONDS
        below, kwargs = self.operations, kwargs or {}
        if func is Tensor.tolist:
            if self.holds(args[0]):
                self.note(Wait(args[0].nbytes))
            with torch._C._DisableTorchDispatch():
                return hollow.real(args[0]).tolist()
        below.launched, below.waits, below.library_calls = [], 0, 0
        below.makes_on_card = "device" in kwargs and "cuda" in str(kwargs["device"])
        result = super().__torch_function__(func, types, args, kwargs)
        if below.launched or below.waits or func in _FROM_PYTHON:
            self._charge(func, args, kwargs, result)
        return result

    def _charge(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        below, inputs = self.operations, hollow.tensors((args, kwargs))
        target = args[0] if func is Tensor.__setitem__ else next(iter(hollow.tensors(result)), None)
        arrives = target is not None and self.holds(target)
        source = args[1] if func in (Tensor.copy_, Tensor.__setitem__) else args[0] if args else None
        source = args[2] if func is Tensor.__setitem__ else source
        moves = func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.copy_, Tensor.__setitem__, *_FROM_PYTHON)
        if moves and target is not None and self._crosses(func, source, arrives):
            copied = source.nbytes if isinstance(source, Tensor) else target.nbytes
            self.note(Copy(copied) if kwargs.get("non_blocking") else Wait(copied))
        elif arrives or any(map(self.holds, inputs)):
            self._python += below.library_calls * _A_LIBRARY_CALL_SECONDS
            uploads = [Wait()] * (func in _INDEXING and self._has_indices_at_home(args[1]))
            self.note(*uploads, *below.launched, *[Wait()] * below.waits)
        else:
            self._python += sum(kernel.traffic for kernel in below.launched) / _CPU_BYTES_A_SECOND

    def _crosses(self, func: Any, source: Any, arrives: bool) -> bool:
        if func in _FROM_PYTHON:
            return arrives and not (func is torch.as_tensor and isinstance(source, Tensor) and self.holds(source))
        return isinstance(source, Tensor) and self.holds(source) != arrives

    def _has_indices_at_home(self, index: Any) -> bool:
        """Torch uploads a list or a CPU tensor of indices, and waits for that."""
        parts = index if isinstance(index, tuple) else (index,)
        lists = any(isinstance(part, list | range) for part in parts)
        return lists or any(part.ndim and not self.holds(part) for part in hollow.tensors(parts))


class CardEvent:
    """Stands in for `torch.cuda.Event`: a moment on the card's own clock."""

    def __init__(self, recorder: Recorder, **_: Any) -> None:
        self._recorder, self._moment = recorder, 0.0

    def record(self, *_: Any) -> None:
        self._moment = max(self._recorder.clock.card, self._recorder.now())

    def query(self) -> bool:
        return self._moment <= self._recorder.now()

    def synchronize(self) -> None:
        if not self.query():
            self._recorder.note(Wait())

    def elapsed_time(self, later: "CardEvent") -> float:
        return 1000 * (later._moment - self._moment)


class _Operations(TorchDispatchMode):
    """It sees the operations of which a call is made."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The recorder above it has done so, and doing it again for each operation is slow.

    def __init__(self) -> None:
        super().__init__()
        self.answers, self.block, self.makes_on_card = Answers(), 0, False
        self.launched: list[Kernel] = []
        self.waits = self.library_calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, kind, parameters, written) = kwargs or {}, _describe(func)
        if any(each not in (Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented  # A quantised weight turns it into operations on plain tensors, which come back here.
        if kind == "composite":
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if kind == "free":
            return func(*args, **kwargs)
        named = dict(zip(parameters, args, strict=False)) | kwargs
        self.library_calls += func.namespace != "aten"
        if name in _ATTENTION:
            return self._attend(name, named, *args[:3])
        inputs, targets = hollow.tensors((args, kwargs)), hollow.tensors([named.get(each) for each in written])
        by_mask = name.startswith(("index", "_index_put")) and any(each.dtype == torch.bool for each in inputs[1:])
        self.waits += kind == "read" or by_mask
        if kind == "read" or (by_mask and not targets):
            result = hollow.read(func, args, kwargs)
        else:
            result = hollow.compute(func, named, args, kwargs, targets, self.makes_on_card)
        if name != "_local_scalar_dense":
            read = [each for each in inputs if each is not kwargs.get("out")]
            self.launched += kernels.of_operation(name, read, targets or hollow.tensors(result), named)
        return result

    def _attend(self, name: str, named: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The exact answer, off by the stated error. Like the real kernels it lays the result out row by row."""
        if name != "sol_attn":
            int8 = name == "int8_dense_attention"
            self.launched += kernels.dense_attention(q, k, v, int8)
            return _attention(q, k, v, named.get("scale"), self.answers.int8_error * int8)
        key_order = named.get("key_order_from") is not None
        routing = named["tau"], named["sink_blocks"], named["sink_q"], named["topk_ratio"], named.get("token_aug", 0)
        call = kernels.SparseCall(q.shape[2], q.shape[1], k.shape[1], q.shape[3], *routing, key_order)
        self.launched += [*kernels.quantising(q, k, v), *call.kernels(self.answers)]
        self.waits += 2 * key_order  # for the status of its eigenvectors
        error = self.answers.sparse_error(self.block, call.routed_share(self.answers), call.token_aug > 0, key_order)
        error = error if call.share(self.answers) < 1 else self.answers.int8_error
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return _attention(q, k, v, named["scale"], error).transpose(1, 2)


def _attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, error: float) -> Tensor:
    """On `[batch, heads, rows, head_dim]`. Only a node's trial on a few random rows needs real values."""
    if any(hollow.is_hollow(each) or each.numel() > hollow.SMALL for each in (q, k, v)):
        return hollow.make(q.transpose(1, 2).shape, q.dtype, hollow.fill_of(v) * (1 + error)).transpose(1, 2)
    exact = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale)
    return (exact * (1 + error)).to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)


@functools.cache
def _describe(func: Any) -> tuple[str, str, list[str], list[str]]:
    """An operation's name, its kind, its parameters, and those of them that it writes."""
    name, schema, kind = func.overloadpacket.__name__, func._schema, "computed"
    if name not in _FUSED and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        kind = "composite"
    elif name != "index" and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
        kind = "read"
    elif func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "_fused_sdp_choice"):
        kind = "free"
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return name, kind, [each.name for each in schema.arguments], written


RECORDER = Recorder()
