"""Checks, on a sample, of code that we do not know: does it work row by row, or head by head?

A check gives what is wrong as the end of a sentence about the code, or None. A false alarm costs the saving, so kernels
may round differently for another shape, and from one call to the next.
"""

import gc
import math
import weakref
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._common.host.out_of_memory import is_out_of_memory
from .._common.model.fidelity import decibels
from ..host import adapters, slicing
from ..host.modules import RowWise
from ..tuning import CHECK_ROWS, NOISE_MARGIN_DB, ROUNDING_DB

REFUSES, KEEPS = "fails on a sample", "builds each result on its last call"
NOT_BY_ROWS, NOT_BY_HEADS = "does not work row by row", "does not work head by head"
# A part of a sample is always the same. Its neighbours are absent, or are drawn from this seed and are as loud.
_ALONE, _QUIET, _LOUD = 0, 1, 4

# These take a tensor, a dimension and indices along it.
_BY_INDICES = frozenset(
    getattr(home, name + ending)
    for name in ("index_select", "index_add", "index_copy", "index_fill", "gather", "scatter", "scatter_add")
    for home, ending in ((torch, ""), (Tensor, ""), (Tensor, "_"))
    if hasattr(home, name + ending)
)
_FROM_THE_FIRST = {Tensor.to, Tensor.type_as}  # these take only a type from their other argument
_FROM_NONE = {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}


def row_fault(call: RowWise, like: Tensor, width: int, quantised: bool = False) -> str | None:
    """Whether a row's result depends on another row, on its own place, on their number, or on an earlier call."""

    def sample(neighbours: int) -> Tensor:
        kept = _drawn(like, 0, CHECK_ROWS, width)
        return _among(kept, neighbours * _drawn(like, neighbours, CHECK_ROWS, width)) if neighbours else kept

    def answer(rows: Tensor, run: RowWise) -> Tensor:
        return _middle(run(rows), len(rows))

    return _fault(like.device, lambda: _dependence(call, sample, answer, 0, quantised, NOT_BY_ROWS))


def chunk_fault(call: RowWise, like: Tensor, width: int, rows: int, quantised: bool = False) -> str | None:
    """Whether a chunk of `rows` is treated as the short sample is. Some code leaves a short input alone."""

    def check() -> str | None:
        kept = _drawn(like, 0, CHECK_ROWS, width)
        found = _middle(call(_among(kept, _drawn(like, _QUIET, 1, width).expand(rows - CHECK_ROWS, -1))), rows)
        return None if agree(call(kept), found, quantised) else NOT_BY_ROWS

    return _fault(like.device, check) if rows > 2 * CHECK_ROWS else None


def head_fault(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor], like: Tensor, head_dim: int, heads: int, rows: int
) -> str | None:
    """Whether a head's attention depends on another head, or on an earlier call."""
    kept = max(1, heads // 2)  # the last ones, which have other places when they are alone

    def sample(neighbours: int) -> Tensor:
        qkv = _drawn(like, neighbours, 3, 1, rows, heads if neighbours else kept, head_dim).mul_(neighbours)
        qkv[..., -kept:, :] = _drawn(like, 0, 3, 1, rows, kept, head_dim)
        return qkv

    def answer(qkv: Tensor, run: RowWise) -> Tensor:
        return run(qkv)[0, :: max(1, rows // CHECK_ROWS), -kept * head_dim :].clone()

    def call(qkv: Tensor) -> Tensor:
        return attend(*qkv.transpose(2, 3))

    short = 2 if rows < len(like) else None
    return _fault(like.device, lambda: _dependence(call, sample, answer, short, False, NOT_BY_HEADS))


def adapters_slice(linear: Any, forwards: Sequence[Any], like: Tensor) -> bool:
    """Whether these bypass adapters, cut down to some outputs, give those outputs, row by row. No weight is cast."""
    outputs = linear.out_features
    spans = [(outputs // 8, outputs // 4), (outputs - outputs // 8, outputs)]
    ramp = torch.linspace(-0.01, 0.01, outputs).to(like)  # stands in for the weight, and leaves the adapter audible

    def check() -> str | None:
        x = _drawn(like, 0, CHECK_ROWS, linear.in_features)
        whole = adapters.around(lambda rows: rows[:, :1] * ramp, forwards, like.dtype)(x.clone())
        sliced = adapters.around(lambda rows: rows[:, :1] * slicing.gather(ramp, spans), forwards, like.dtype, spans)
        same = agree(slicing.gather(whole, spans, 1), sliced(x))
        return row_fault(sliced, like, x.shape[1]) if same else "mixes its outputs"

    return adapters.may_slice(forwards) and not _fault(like.device, check)


def agree(expected: Tensor, found: Tensor, quantised: bool = False) -> bool:
    """Whether they differ by no more than rounding does."""
    precision = "fp32" if expected.dtype == torch.float32 else "16 bits"
    return _decibels(expected, found) >= ROUNDING_DB[f"{precision}, quantised" if quantised else precision]


def _dependence(
    call: RowWise,
    sample: Callable[[int], Tensor],
    answer: Callable[[Tensor, RowWise], Tensor],
    short_dimension: int | None,
    quantised: bool,
    fault: str,
) -> str | None:
    """`answer` gives the result for the part of a sample that is always the same.

    `short_dimension` is that of the rows, if the sample has fewer than the clip.
    """
    first = sample(_QUIET)
    followed = _Descendants(first)

    def watched(given: Tensor) -> Tensor:
        with followed, _NoRowPicks(0 if short_dimension is None else given.shape[short_dimension]):
            return call(given)

    together = answer(first, watched)
    del first
    if followed.are_kept() and _is_swayed(together, lambda change: answer(change(sample(_QUIET)), call), quantised):
        return KEEPS
    # With equal shapes the same kernels run, so here even the weakest mixing shows, unless the kernel's noise hides it.
    among_others = answer(sample(_LOUD), call)
    if (mixing := _decibels(together, among_others)) < math.inf:
        noise = min(_decibels(together, answer(sample(_QUIET), call)) for _ in range(3))
        if mixing < noise - NOISE_MARGIN_DB or not agree(together, among_others, quantised):
            return fault
    return None if agree(together, answer(sample(_ALONE), call), quantised) else fault


def _is_swayed(first: Tensor, answer: Callable[[RowWise], Tensor], quantised: bool) -> bool:
    """Whether what the code has kept shows in its results. It may only have noted the sample, as for a preview."""
    other, again = answer(lambda sample: sample.neg_()), answer(lambda sample: sample)
    is_reused = bool(first.any()) and torch.equal(first, other)
    return is_reused or not agree(first, again, quantised)


class _NoRowPicks(TorchFunctionMode):
    """Stops code that takes some of the rows, such as the audio's.

    A short sample lies wholly inside or outside a range. On a GPU, an index beyond it would end the CUDA context.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._all = slice(None), slice(rows), slice(0, rows)  # kernels that work in chunks take a sample in one

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._picks_rows(func, args, kwargs):
            raise IndexError("Some rows of the sample were picked by their place.")
        return func(*args, **kwargs)

    def _picks_rows(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if func in _BY_INDICES and args:
            return args[0].size(args[1] if len(args) > 1 else kwargs["dim"]) == self._rows
        if func not in (Tensor.__getitem__, Tensor.__setitem__):
            return False
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        leading = takewhile(lambda item: item is not Ellipsis and item is not None, index)
        along_rows = (item for size, item in zip(args[0].shape, leading, strict=False) if size == self._rows)
        return not all(map(self._is_blind_to_place, along_rows))

    def _is_blind_to_place(self, item: Any) -> bool:
        """A mask that fits the sample was made from it, as in `y[y > limit] = limit`."""
        return item.dtype == torch.bool if isinstance(item, Tensor) else isinstance(item, slice) and item in self._all


class _Descendants(TorchFunctionMode):
    """Follows the tensors that are computed from a sample, without keeping any alive."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self._alive = weakref.WeakValueDictionary({id(sample): sample})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = () if func in _FROM_NONE else args[:1] if func in _FROM_THE_FIRST else (args, kwargs)
        if any(id(source) in self._alive for source in tree_leaves(sources)):
            self._alive.update({id(each): each for each in tree_leaves(result) if isinstance(each, Tensor)})
        return result

    def are_kept(self) -> bool:
        """Ask when the sample and its result have been dropped."""
        if self._alive:
            gc.collect()
        return bool(self._alive)


def _fault(device: torch.device, check: Callable[[], str | None]) -> str | None:
    try:
        # Code that draws noise must find the generators as it would in a stock run.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return check()
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        return REFUSES


def _among(kept: Tensor, others: Tensor) -> Tensor:
    before = len(others) // 2
    return torch.cat([others[:before], kept, others[before:]])


def _middle(result: Tensor, rows: int) -> Tensor:
    """The result for what `_among` put in the middle of so many `rows`."""
    if len(result) != rows:
        raise ValueError("The result has other rows than the sample.")
    before = (rows - CHECK_ROWS) // 2
    return result[before : before + CHECK_ROWS].clone()


def _drawn(like: Tensor, seed: int, *shape: int) -> Tensor:
    """From a generator of its own, so that the run's noise stays as it is."""
    rng = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(shape, generator=rng, device=like.device, dtype=like.dtype)


def _decibels(expected: Tensor, found: Tensor) -> float:
    """A NaN is the weights' doing, and the same in chunks."""
    if expected.shape != found.shape:
        return -math.inf
    return decibels(expected.nan_to_num(0, 0, 0), found.nan_to_num(0, 0, 0))
