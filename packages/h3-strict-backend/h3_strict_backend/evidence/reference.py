"""Attention by its definition, in fp32, for a sample of queries: what a kernel's answer is measured against."""

import math

import torch
from torch import Tensor

from .. import tuning
from .._common.memory.limits import Span, even_spans
from .._common.model.rows import Rows

Errors = dict[str, float]  # By stream, the norm of the difference as a share of the reference's.


def stream_spans(rows: Rows | None, queries: int, keys: int) -> dict[str, Span]:
    """Where picture and sound lie among a call's queries. In a call on part of the sequence they cannot be found."""
    if rows is None or queries != keys or queries < sum(rows):
        return {"overall": (0, queries)}
    return {"picture": (queries - rows.video, queries), "sound": (queries - sum(rows), queries - rows.video)}


def worst(errors: Errors) -> float:
    """An error that is NaN counts as infinite."""
    return max(math.inf if math.isnan(error) else error for error in errors.values())


class Reference:
    """It holds none of q, k and v, so a kernel may free or overwrite them."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, streams: dict[str, Span]) -> None:
        """q, k and v are `[1, heads, rows, head_dim]`. The last head and the last row, which overflow first, count."""
        self._heads, self._head_dim = _spread((0, q.shape[1]), tuning.SAMPLED_HEADS), q.shape[-1]
        self._rows = {name: _spread((a, b), tuning.SAMPLED_QUERIES) for name, (a, b) in streams.items() if a < b}
        rows = [row for sampled in self._rows.values() for row in sampled]
        answers = torch.stack([_attend(q[0, head, rows], k[0, head], v[0, head]) for head in self._heads], dim=1)
        self._answers = answers.split([len(sampled) for sampled in self._rows.values()])
        self.finite = bool(answers.isfinite().all())

    def errors(self, result: Tensor) -> Errors:
        """Of a kernel's `[1, rows, heads × head_dim]`."""
        by_head = result[0].unflatten(1, (-1, self._head_dim))
        errors = {}
        for (name, rows), expected in zip(self._rows.items(), self._answers, strict=True):
            got = torch.stack([by_head[rows, head] for head in self._heads], dim=1).float()
            errors[name] = float((got - expected).norm() / expected.norm().clamp_min(torch.finfo().tiny))
        return errors


def _spread(span: Span, most: int) -> list[int]:
    """Up to `most` evenly spaced indices, with both ends among them."""
    start, stop = span
    return sorted({start + (stop - 1 - start) * index // (most - 1) for index in range(most)})


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head's `[rows, head_dim]`. Each chunk of keys joins the answer so far, by its share of the softmax."""
    q = q.float() * q.shape[-1] ** -0.5
    answer, log_sum = torch.zeros_like(q), q.new_full((len(q), 1), -math.inf)
    for start, stop in even_spans(len(k), math.ceil(len(k) / tuning.REFERENCE_CHUNKS)):
        scores = q @ k[start:stop].float().T
        earlier, log_sum = log_sum, log_sum.logaddexp(scores.logsumexp(-1, keepdim=True))
        answer.mul_((earlier - log_sum).exp()).addmm_(scores.sub_(log_sum).exp_(), v[start:stop].float())
    return answer
