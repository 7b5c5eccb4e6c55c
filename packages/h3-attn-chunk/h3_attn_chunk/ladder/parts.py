"""Hold a part of the model: cast its weights once, and find the best rung on which it is right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import host
from .._common.host.layouts import layout_name
from .._common.model.attention import owner
from .._common.model.limits import Span
from ..host import adapters, modules, slicing, weights
from ..host.modules import RowWise, with_parts
from ..planning.hindrances import Hindrance as H
from ..tuning import CHECK_ROWS
from . import obstacles, sample_checks
from .findings import Findings

Projection = Callable[[Tensor], Sequence[Tensor]]  # from rows to their q, k and v: apart, or side by side in one


@dataclass(frozen=True)
class Part:
    """A module that can be called many times without another cast."""

    call: RowWise
    whole: bool = False  # whether it must be given all rows in one call
    slices: Callable[[Sequence[Span]], Projection] | None = None  # gives a projection onto some outputs alone

    def onto(self, spans: Sequence[Span]) -> Projection:
        return self.slices(spans) if self.slices else lambda x: _columns(self.call(x), spans)

    def rows_at_once(self, x: Tensor, most: int) -> int:
        return max(1, len(x)) if self.whole else most


class PartKind(NamedTuple):
    """Where in the model a part lies, and what hinders there."""

    name: str
    whole: H  # if the part needs all rows
    theirs: H  # if it is another pack's code


ATTENTION = PartKind("attention", H.WHOLE_PROJECTIONS, H.THEIR_PROJECTIONS)
MLP = PartKind("MLP", H.WHOLE_MLP, H.THEIR_MLP)
EMBEDDING, FINAL_LAYER = (PartKind(name, H.WHOLE_ENDS, H.THEIR_ENDS) for name in ("embedding", "final layer"))


@dataclass(frozen=True)
class PartSource:
    """Gives the parts of one half of a block, or of one end of the model, ready for chunks."""

    findings: Findings
    place: PartKind
    index: int | None  # of the block
    chunk_rows: int  # the most rows that a part will be given at once
    cuts_theirs: bool

    def note_whole(self, why: str) -> None:
        self.findings.note(self.place.whole, self.place.name, self.index, why)

    @contextmanager
    def hold(self, name: str, module: Any, like: Tensor, width: int | None = None) -> Iterator[Part]:
        """For inputs of the type and device of `like`, and of its width unless another is given."""
        theirs = obstacles.their_code(module)
        self.findings.hindrances |= self.place.theirs if theirs else H.NONE
        if reason := obstacles.needs_all_rows(module, like.device):
            self.note_whole(f"{name} {reason}")
            yield Part(module, whole=True)
        elif theirs and not self.cuts_theirs:
            self.findings.note_spared(self.place.name, self.index, f"{name} {theirs}")
            yield Part(module, whole=True)
        else:
            self._note_weights(module, like.device)
            with ExitStack() as casts:
                held = _WeightCasts(like, casts, theirs)
                call = held.of(module)
                yield Part(call, whole=self._fails_checks(name, module, call, held, width or like.shape[-1]))

    @contextmanager
    def hold_qkv(self, linear: Any, like: Tensor, head_dim: int) -> Iterator[Part]:
        """The same for the qkv projection, which is sliced by heads where that is right."""
        forwards = adapters.bypass_forwards(linear)
        known = not obstacles.of_weighted(linear) and not obstacles.needs_all_rows(linear, like.device)
        with ExitStack() as casts:
            if known and self._adapters_slice(linear, forwards, like):
                self._note_weights(linear, like.device)
                cast = casts.enter_context(weights.cast_once(linear, like))
                if slicing.can_slice(cast.weight, head_dim):
                    yield Part(cast, slices=partial(_sliced, cast, forwards, like.dtype))
                    return
                part = Part(adapters.around(weights.for_many_calls(cast), forwards, like.dtype))
            else:
                part = casts.enter_context(self.hold("qkv_proj", linear, like))
            self.findings.hindrances |= H.UNSLICED_QKV
            yield part

    def kernel_needs_all_heads(self, attn: Any, x: Tensor, options: host.Options) -> bool:
        """Of the kernel that `attn` would call with these options. It gets no sample unless it has to be cut."""
        findings, replaced = self.findings, host.attention.replaced_attention()
        if (kernel := replaced or modules.their_override(options, findings.trusts_override)) is None:
            return False
        findings.hindrances |= H.THEIR_KERNEL if replaced else H.THEIR_OVERRIDE
        name = f"its kernel {owner(kernel)}"
        if not self.cuts_theirs:
            findings.note_spared("attention", self.index, f"{name} is another pack's")
            return True
        fault = findings.faults[name] = findings.faults.get(name) or self._kernel_fault(attn, x, options)
        findings.note_sampled(f"the attention kernel {owner(kernel)}", fault)
        if fault:
            findings.note(H.WHOLE_KERNEL, "attention", self.index, f"{name} {fault}")
        return bool(fault)

    def _kernel_fault(self, attn: Any, x: Tensor, options: host.Options) -> str | None:
        """A kernel may act only in some blocks or steps, so it gets a short sample before each attention.

        It may also act only at the clip's length, so once in a model call it gets two heads of that length. If it
        refuses the short sample only in some blocks, those are where it acts, and one of them gets the long one too.
        """
        attend, tried = partial(host.attention.attend, attn, options=options), self.findings.tried_at_length
        fault = sample_checks.head_fault(attend, x, attn.head_dim, attn.heads, 2 * CHECK_ROWS)
        refused = fault == sample_checks.REFUSES
        # The scores of two whole heads are more than a chunked block holds.
        if refused not in tried and (refused or not (fault or self.findings.builds_scores)):
            tried.add(refused)
            return sample_checks.head_fault(attend, x, attn.head_dim, 2, len(x))
        return None if refused else fault

    def _adapters_slice(self, linear: Any, forwards: Sequence[Any], like: Tensor) -> bool:
        if forwards and linear not in self.findings.sliceable:
            self.findings.sliceable[linear] = sample_checks.adapters_slice(linear, forwards, like)
        return not forwards or self.findings.sliceable[linear]

    def _fails_checks(self, name: str, module: Any, call: RowWise, held: "_WeightCasts", width: int) -> bool:
        if not held.adapted and not held.unknown:
            return False
        faults, theirs = self.findings.faults, held.theirs
        # A patch may act only in some steps, so it is checked at each call. Adapters and formats keep no state.
        if (first_time := module not in faults) or (theirs and not faults[module]):
            quantised = any(layout_name(parameter) for parameter in module.parameters())
            fault = sample_checks.row_fault(call, held.like, width, quantised)
            if held.unknown and first_time and not fault:  # only once, for it costs as much as a chunk does
                rows = min(self.chunk_rows, len(held.like))
                fault = sample_checks.chunk_fault(call, held.like, width, rows, quantised)
            faults[module] = fault
        if theirs:
            self.findings.note_sampled(f"{name} {theirs}", faults[module])
        if faults[module]:
            self.note_whole(f"{name} {theirs or held.unknown or 'has a bypass adapter'}, and {faults[module]}")
        elif held.unknown:
            self.findings.wrappers.add(f"{name} {held.unknown}")
        self.findings.hindrances |= H.WRAPPED if held.unknown else H.NONE
        return bool(faults[module])

    def _note_weights(self, module: Any, device: torch.device) -> None:
        for part in module.modules():
            if weights.is_copied(part, device):
                self.findings.hindrances |= H.COPIED_WEIGHTS
            if weights.merges_in_each_cast(part):
                self.findings.hindrances |= H.MERGED_WEIGHTS


class _WeightCasts:
    """Casts the weights in a module, and remembers what it met there."""

    def __init__(self, like: Tensor, casts: ExitStack, theirs: str | None) -> None:
        self.like, self._casts, self.theirs = like, casts, theirs
        self.adapted = False
        self.unknown: str | None = None  # what we do not know about the first module that is not the host's

    def of(self, module: Any, fused: bool = False) -> Any:
        """Something to call in the module's place. It is a copy, unless another pack's code holds on to the module."""
        if hasattr(module, "fc2"):
            return self._mlp(module)
        # The host goes round the forward of a fused fc2, and so round whatever has been patched into that.
        if not fused and (obstacle := obstacles.of_weighted(module)):
            return self._lent(module, obstacle)
        cast = weights.for_many_calls(self._casts.enter_context(weights.cast_once(module, self.like, fused)))
        if fused or not (forwards := adapters.bypass_forwards(module)):
            return cast
        self.adapted = True
        return with_parts(cast, forward=adapters.around(cast, forwards, self.like.dtype))

    def _mlp(self, mlp: Any) -> Any:
        fused = weights.is_hosts(mlp.fc2) and weights.fuses_activation(mlp.fc2, self.like)
        if obstacle := obstacles.of_kind(mlp, "MLP"):
            return self._lent(mlp, obstacle, mlp.fc2 if fused else None)
        return with_parts(mlp, fc1=self.of(mlp.fc1), fc2=self.of(mlp.fc2, fused))

    def _lent(self, module: Any, obstacle: str, fused: Any = None) -> Any:
        self.unknown = self.unknown or obstacle
        for part in module.modules():
            self._casts.enter_context(weights.lend(part, self.like, part is fused))
        return module


def _sliced(cast: Any, forwards: Sequence[Any], dtype: torch.dtype, spans: Sequence[Span]) -> Projection:
    linears = weights.onto_outputs(cast, spans)
    if not forwards:
        return lambda x: [linear(x) for linear in linears]
    joined = linears[0] if len(linears) == 1 else lambda x: torch.cat([linear(x) for linear in linears], dim=1)
    adapted = adapters.around(joined, forwards, dtype, spans)
    return lambda x: [adapted(x)]


def _columns(outputs: Tensor, spans: Sequence[Span]) -> list[Tensor]:
    is_all = sum(stop - start for start, stop in spans) == outputs.shape[1]
    return [outputs] if is_all else [outputs[:, start:stop] for start, stop in spans]
