"""Attention by its definition, in fp32, for a sample of queries: what a kernel's answer is measured against."""

import math
import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .. import tuning
from .._common.memory.limits import Span, even_spans
from .._common.model.rows import Rows

# A head's error is the norm of its difference from the reference, as a share of the reference's norm.
Errors = dict[str, float]  # By stream, the root mean square of the heads' errors.


def stream_spans(rows: Rows | None, queries: int, keys: int) -> dict[str, Span]:
    """Where picture and sound lie among a call's queries. In a call on part of the sequence they cannot be found."""
    if rows is None or queries != keys or queries < sum(rows):
        return {"overall": (0, queries)}
    return {"picture": (queries - rows.video, queries), "sound": (queries - sum(rows), queries - rows.video)}


def worst(errors: Errors) -> float:
    """An error that is NaN counts as infinite."""
    return max(math.inf if math.isnan(error) else error for error in errors.values())


def root_mean(squared: Mapping[str, Sequence[float]]) -> Errors:
    """From the heads' squared errors."""
    return {stream: math.sqrt(statistics.fmean(errors)) for stream, errors in squared.items()}


class Reference:
    """It holds none of q, k and v, so a kernel may free or overwrite them."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, streams: dict[str, Span]) -> None:
        """q, k and v are `[1, heads, rows, head_dim]`. The last row, which overflows first, is in the sample."""
        self._rows = {name: _spread((a, b), tuning.SAMPLED_QUERIES) for name, (a, b) in streams.items() if a < b}
        answers = _attend(q[0][:, [row for sampled in self._rows.values() for row in sampled]], k[0], v[0])
        self._answers = answers.transpose(0, 1).split([len(sampled) for sampled in self._rows.values()])
        self.finite = bool(answers.isfinite().all())

    def errors(self, result: Tensor) -> Errors:
        """Of a kernel's `[1, rows, heads × head_dim]`."""
        return root_mean(self.squared_errors(result))

    def squared_errors(self, result: Tensor) -> dict[str, list[float]]:
        """The same for each head."""
        errors = {}
        for (name, rows), expected in zip(self._rows.items(), self._answers, strict=True):
            missed = (result[0, rows].float().view(expected.shape) - expected).square().sum((0, 2))
            errors[name] = (missed / expected.square().sum((0, 2)).clamp_min(torch.finfo().tiny)).tolist()
        return errors


def _spread(span: Span, most: int) -> list[int]:
    """Up to `most` evenly spaced indices, with both ends among them."""
    start, stop = span
    return sorted({start + (stop - 1 - start) * index // (most - 1) for index in range(most)})


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On `[heads, rows, head_dim]`. Each chunk of keys joins the answer so far, by its share of the softmax."""
    q, keys = q.float() * q.shape[-1] ** -0.5, k.shape[1]
    answer, log_sum = torch.zeros_like(q), q.new_full((*q.shape[:2], 1), -math.inf)
    for start, stop in even_spans(keys, math.ceil(keys / tuning.REFERENCE_CHUNKS)):
        scores = q @ k[:, start:stop].float().mT
        earlier, log_sum = log_sum, log_sum.logaddexp(scores.logsumexp(-1, keepdim=True))
        answer.mul_((earlier - log_sum).exp()).baddbmm_(scores.sub_(log_sum).exp_(), v[:, start:stop].float())
    return answer
