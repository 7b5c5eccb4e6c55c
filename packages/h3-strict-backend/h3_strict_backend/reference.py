"""Exact attention for a sample of queries: what a kernel's answer is measured against.

A head's *error* is the norm of its difference from the reference, as a share of the reference's norm.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import tuning
from ._common.model.limits import Span, even_spans, within_reach
from ._common.model.rows import Rows
from .watch import SDPA

PICTURE, REFERENCE_VIDEO, SOUND = "picture", "reference", "sound"
Errors = dict[str, float]  # By stream, the root mean square of the heads' errors.


def stream_spans(rows: Rows | None, queries: int, keys: int) -> dict[str, Span]:
    """Where picture and sound lie among a call's queries. In a call on part of the sequence they cannot be found."""
    if rows is None or queries != keys or queries < sum(rows):
        return {"overall": (0, queries)}
    return {PICTURE: (queries - rows.video, queries), SOUND: (queries - sum(rows), queries - rows.video)}


def worst(errors: Errors) -> float:
    return max(errors.values())


def root_mean(streams: Iterable[str], squared: Sequence[Sequence[float]]) -> Errors:
    """From the squared errors `[heads, streams]`."""
    by_stream = zip(*squared, strict=True)
    return {name: math.sqrt(statistics.fmean(heads)) for name, heads in zip(streams, by_stream, strict=True)}


class Sample(NamedTuple):
    """The queries that are checked. Each head has its own, so that together they cover the clip evenly."""

    rows: Tensor  # `[heads, queries]`, one stream after the other
    counts: dict[str, int]  # the queries of each stream in a head

    @classmethod
    def of(
        cls, streams: dict[str, Span], heads: int, device: torch.device, most: dict[str, int] | None = None
    ) -> "Sample":
        """The last row of the last head, whose offset overflows first, is among them."""
        parts = {}
        for name, (start, stop) in streams.items():
            if count := max(0, min(stop - start, most[name] if most else tuning.SAMPLED_QUERIES)):
                turns = torch.arange(1, count * heads + 1, device=device).view(count, heads).T
                parts[name] = start + (turns * (stop - start) - 1) // (count * heads)
        return cls(torch.cat(list(parts.values()), 1), {name: part.shape[1] for name, part in parts.items()})

    def of_heads(self, first: int, count: int) -> "Sample":
        return self._replace(rows=self.rows[first : first + count])


def by_definition(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In fp32. Each chunk of keys joins the answer so far, by its share of the softmax."""
    q, keys = q[0].float() * q.shape[-1] ** -0.5, k.shape[2]
    answer, log_sum = torch.zeros_like(q), q.new_full((*q.shape[:2], 1), -math.inf)
    for start, stop in even_spans(keys, math.ceil(keys / tuning.REFERENCE_CHUNKS)):
        scores = q @ k[0, :, start:stop].float().mT
        earlier, log_sum = log_sum, log_sum.logaddexp(scores.logsumexp(-1, keepdim=True))
        answer.mul_((earlier - log_sum).exp()).baddbmm_(scores.sub_(log_sum).exp_(), v[0, :, start:stop].float())
    return answer[None]


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """By torch's fused kernel, which reads the keys and values once. It is exact up to the type's rounding."""
    return SDPA(q, within_reach(k), within_reach(v))


class Reference:
    """It holds none of q, k and v, so a kernel may free or overwrite them."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sample: Sample | dict[str, Span],
        attend: Callable[[Tensor, Tensor, Tensor], Tensor] = by_definition,
    ) -> None:
        """q, k and v are `[1, heads, rows, head_dim]`. In place of a sample it takes where the streams lie."""
        self._rows, self.streams = sample if isinstance(sample, Sample) else Sample.of(sample, q.shape[1], q.device)
        self._heads = torch.arange(q.shape[1], device=q.device)[:, None]
        self._exact = attend(q[0][self._heads, self._rows][None], k, v)[0].float()

    @property
    def finite(self) -> bool:
        return bool(self._exact.isfinite().all())

    def errors(self, result: Tensor) -> Errors:
        """Of a kernel's `[1, rows, heads × head_dim]`. This waits for the device."""
        return root_mean(self.streams, self.squared_errors(result).tolist())

    def squared_errors(self, result: Tensor) -> Tensor:
        """`[heads, streams]`, left on the device.

        It is infinite where the result is not finite, and 0 where the input was not, which is no fault of a kernel's.
        """
        answers = result[0].unflatten(1, (len(self._heads), -1))[self._rows, self._heads]
        squares = torch.stack([answers - self._exact, self._exact]).square_().sum(3)
        missed, size = torch.stack([part.sum(2) for part in squares.split(list(self.streams.values()), 2)], 2)
        return (missed / size.clamp_min(torch.finfo().tiny)).nan_to_num(math.inf, math.inf).where(size < math.inf, 0)
