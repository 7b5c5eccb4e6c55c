"""Hold a part of the model: cast its weights once, and find the best rung on which it is right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.host import layouts
from .._common.memory.limits import Span
from ..host import adapters, weights
from ..host.modules import RowWise, with_parts
from ..planning.costs import Cost
from . import obstacles, sample_checks

Projection = Callable[[Tensor], Sequence[Tensor]]  # from rows to their q, k and v


@dataclass(frozen=True)
class Part:
    """A module that can be called many times without another cast."""

    call: RowWise
    whole: bool = False  # whether it must be given all rows in one call
    slices: Callable[[Sequence[Span]], Projection] | None = None  # gives a projection onto some outputs alone

    def onto(self, spans: Sequence[Span]) -> Projection:
        return self.slices(spans) if self.slices else lambda x: _columns(self.call(x), spans)


@dataclass
class Findings:
    """What a run has learnt about the model's parts."""

    costs: Cost = Cost.NONE
    wrappers: set[str] = field(default_factory=set)  # other packs' modules that ran on chunks
    faults: dict[Any, str | None] = field(default_factory=dict)  # of each module that has been given a sample
    sliceable: dict[Any, bool] = field(default_factory=dict)  # of each qkv projection with bypass adapters


@dataclass(frozen=True)
class PartSource:
    """Gives the parts of one half of a block, or of one end of the model, ready for chunks."""

    findings: Findings
    note_whole: Callable[[str], None]  # is told why a part needs all rows
    chunk_rows: int = 0  # the most rows that a part will be given at once

    @contextmanager
    def hold(self, name: str, module: Any, like: Tensor, width: int | None = None) -> Iterator[Part]:
        """For inputs of the type and device of `like`, and of its width unless another is given."""
        if reason := obstacles.needs_all_rows(module, like.device):
            self.note_whole(f"{name} {reason}")
            yield Part(module, whole=True)
            return
        self._note_weights(module, like.device)
        with ExitStack() as casts:
            held = _WeightCasts(like, casts)
            call = held.of(module)
            yield self._checked(name, module, call, held, width or like.shape[-1])

    @contextmanager
    def hold_qkv(self, linear: Any, like: Tensor, head_dim: int, unsliced_rows: int) -> Iterator[Part]:
        """The same for the qkv projection. It is sliced by heads, or else will be given `unsliced_rows` at once."""
        forwards = adapters.bypass_forwards(linear)
        known = not obstacles.of_weighted(linear) and not obstacles.needs_all_rows(linear, like.device)
        with ExitStack() as casts:
            if known and self._adapters_slice(linear, forwards, like):
                self._note_weights(linear, like.device)
                cast = casts.enter_context(weights.cast_once(linear, like))
                if layouts.can_slice(cast.weight, head_dim):
                    yield Part(cast, slices=partial(_sliced, cast, forwards, like.dtype))
                    return
                part = Part(adapters.around(weights.for_many_calls(cast), forwards, like.dtype))
            else:
                part = casts.enter_context(replace(self, chunk_rows=unsliced_rows).hold("qkv_proj", linear, like))
            self.findings.costs |= Cost.UNSLICED_QKV
            yield part

    def _adapters_slice(self, linear: Any, forwards: Sequence[Any], like: Tensor) -> bool:
        if forwards and linear not in self.findings.sliceable:
            self.findings.sliceable[linear] = sample_checks.adapters_slice(linear, forwards, like)
        return not forwards or self.findings.sliceable[linear]

    def _checked(self, name: str, module: Any, call: RowWise, held: "_WeightCasts", width: int) -> Part:
        if not held.adapted and not held.foreign:
            return Part(call)
        faults, first_time = self.findings.faults, module not in self.findings.faults
        # Other code may act only in some steps, so it is checked at each call. The host's adapters keep no state.
        if first_time or (held.foreign and not faults[module]):
            quantised = any(layouts.layout_name(parameter) for parameter in module.parameters())
            fault = sample_checks.row_fault(call, held.like, width, quantised)
            if held.foreign and first_time and not fault:  # only once, for it costs as much as a chunk does
                rows = min(self.chunk_rows, len(held.like))
                fault = sample_checks.chunk_fault(call, held.like, width, rows, quantised)
            faults[module] = fault
        if faults[module]:
            self.note_whole(f"{name} {held.foreign or 'has a bypass adapter'}, and {faults[module]}")
        elif held.foreign:
            self.findings.wrappers.add(f"{name} {held.foreign}")
        self.findings.costs |= Cost.WRAPPED if held.foreign else Cost.NONE
        return Part(call, whole=bool(faults[module]))

    def _note_weights(self, module: Any, device: torch.device) -> None:
        for part in module.modules():
            if weights.is_copied(part, device):
                self.findings.costs |= Cost.COPIED_WEIGHTS
            if weights.merges_in_each_cast(part):
                self.findings.costs |= Cost.MERGED_WEIGHTS


class _WeightCasts:
    """Casts the weights in a module, and remembers what it met there."""

    def __init__(self, like: Tensor, casts: ExitStack) -> None:
        self.like, self._casts = like, casts
        self.adapted = False
        self.foreign: str | None = None  # what is foreign about the first module that is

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
        self.foreign = self.foreign or obstacle
        for part in module.modules():
            self._casts.enter_context(weights.lend(part, self.like, part is fused))
        return module


def _sliced(cast: Any, forwards: Sequence[Any], dtype: torch.dtype, spans: Sequence[Span]) -> Projection:
    linears, widths = weights.onto_outputs(cast, spans), [stop - start for start, stop in spans]
    if len(linears) > 1 and not forwards:
        return lambda x: [linear(x) for linear in linears]
    joined = linears[0] if len(linears) == 1 else lambda x: torch.cat([linear(x) for linear in linears], dim=1)
    adapted = adapters.around(joined, forwards, dtype, spans)
    return lambda x: adapted(x).split(widths, dim=1)


def _columns(outputs: Tensor, spans: Sequence[Span]) -> list[Tensor]:
    return [outputs[:, start:stop] for start, stop in spans]
