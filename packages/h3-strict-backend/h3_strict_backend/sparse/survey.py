"""What each threshold would cost each head, in error and in work, from exact attention on a sample of its queries.

The sample's attention is computed once, and summed by tile of keys. The kernel's answer at any threshold follows from
those sums: it keeps the tiles whose mean key scores well against the mean of the query's tile, and lets that score
and the mean value stand for each of the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tuning
from .._common.memory.attention import FP32
from .._common.memory.limits import even_spans
from ..kernels.workspace import CallSize
from .order import TILE, Order

_TINY = torch.finfo(torch.float32).tiny
_LARGEST_EXPONENT = 60.0  # A pooled tile with this much weight decides the answer. More could overflow.


class Options(NamedTuple):
    """`[heads, 1 + thresholds]` on the CPU, for the picture's queries. The first column is dense attention."""

    squared_errors: Tensor
    shares: Tensor  # of the keys, that are computed


def sample(order: Order, all_heads: int, seed: int) -> tuple[Tensor, Tensor]:
    """Places in the order for each of a block's heads, `[all_heads, count]`: the picture's, and the sound's."""
    generator = torch.Generator().manual_seed(seed)

    def spread(start: int, stop: int, most: int) -> Tensor:
        """One at random from each of `most` equal stretches, so that no part of the clip goes unseen."""
        count = min(most, stop - start)
        edges = start + torch.arange(count + 1) * (stop - start) // max(count, 1)
        return edges[:-1] + torch.randint(2**30, (all_heads, count), generator=generator) % edges.diff()

    picture = spread(order.picture_start, len(order.rows), _picture_queries(all_heads))
    return picture, spread(order.sound_start, order.picture_start, tuning.SURVEYED_SOUND_QUERIES)


class Survey:
    """It holds the sample's exact answers, and none of q, k and v."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        order: Order,
        picture: Tensor,
        sound: Tensor,
        most_heads: int = tuning.HEADS_A_CALL,
    ) -> None:
        """q, k and v are `[heads, rows, head_dim]` in the model's order. The places are `sample`'s for these heads."""
        places, count = torch.cat([picture, sound], dim=1).to(q.device), picture.shape[1]
        groups = even_spans(len(q), min(most_heads, _heads_at_once(count)))
        parts = [_answers(q[a:b], k[a:b], v[a:b], order, places[a:b]) for a, b in groups]
        self._exact, missed, shares = (torch.cat(part) for part in zip(*parts, strict=True))
        self._rows, self._streams = order.rows[places], (slice(count), slice(count, None))
        errors = missed[:, :count].sum(1) / self._size(self._streams[0])[:, None]
        found = torch.stack([errors.nan_to_num(math.inf), shares[:, :count].mean(1)]).cpu()
        self.options = Options(*(torch.nn.functional.pad(x, (1, 0), value=dense) for dense, x in enumerate(found)))

    def squared_errors(self, result: Tensor) -> Tensor:
        """What the kernels really gave, in `[rows, heads, head_dim]`: `[picture and sound, heads]` on the CPU.

        It is infinite where the result is not finite, and 0 where the input was not, which is no fault of a kernel's.
        """
        heads = torch.arange(result.shape[1], device=result.device)[:, None]
        missed = (result[self._rows, heads].float() - self._exact).square().sum(2)
        errors = torch.stack([missed[:, stream].sum(1) / self._size(stream) for stream in self._streams])
        return errors.nan_to_num(math.inf, math.inf).where(self._exact.isfinite().all(), 0).cpu()

    def _size(self, stream: slice) -> Tensor:
        return self._exact[:, stream].square().sum((1, 2)).clamp_min(_TINY)


def workspace(size: CallSize, all_heads: int) -> int:
    """The most that a survey holds beside its answers, if it may take all of these heads at once."""
    count, tiles = min(size.keys, _picture_queries(all_heads)), -(-size.keys // TILE)
    queries, rows, levels = count + tuning.SURVEYED_SOUND_QUERIES, tiles * TILE, len(tuning.THRESHOLDS)
    averaging = queries * TILE * (size.head_dim * (max(size.itemsize, FP32) + FP32) + 8)
    scoring = rows * (size.head_dim * (size.itemsize + FP32) + queries * FP32)
    summing = rows * (queries * 2 * FP32 + size.head_dim * (1 + 2 * queries / TILE) * size.itemsize)
    answering = queries * levels * (tiles + size.head_dim) * 4 * FP32
    a_head = max(averaging, scoring, summing + answering)
    return math.ceil(min(size.heads, _heads_at_once(count)) * a_head)


def kept_bytes(size: CallSize, all_heads: int) -> int:
    """The exact answers, and what it takes to compare the kernel's with them."""
    queries = min(size.keys, _picture_queries(all_heads)) + tuning.SURVEYED_SOUND_QUERIES
    return 3 * size.heads * queries * size.head_dim * FP32


def _picture_queries(all_heads: int) -> int:
    return -(-tuning.SURVEYED_QUERIES // all_heads)


def _heads_at_once(queries: int) -> int:
    return max(1, tuning.SURVEYED_AT_ONCE // queries)


def _answers(q: Tensor, k: Tensor, v: Tensor, order: Order, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each head and sampled query: the exact answer, and at each threshold the squared distance from it and the
    share of the keys that is computed."""
    rows, scale = len(order.rows), q.shape[-1] ** -0.5
    tiled = torch.nn.functional.pad(order.rows, (0, -rows % TILE)).view(-1, TILE)  # The last tile may be short.
    live = (torch.arange(tiled.numel(), device=q.device) < rows).view(-1, TILE)
    lengths, own = live.sum(1).float(), places // TILE
    heads = torch.arange(len(q), device=q.device)[:, None]

    def in_tiles(tensor: Tensor) -> Tensor:
        """`[heads, tiles, TILE, head_dim]`, with zeros past the last row."""
        gathered = tensor.index_select(1, tiled.flatten())
        gathered[:, rows:] = 0
        return gathered.unflatten(1, tiled.shape)

    mean_queries = (q[heads[..., None], tiled[own]].float() * live[own, :, None]).sum(2) * scale / lengths[own, None]
    keys = in_tiles(k).float()  # Scores in a 16-bit type would be too coarse to measure an error against.
    mean_keys = keys.sum(2) / lengths[:, None]
    queries = q[heads, order.rows[places]].float() * scale
    scores = queries @ keys.flatten(1, 2).mT
    del keys
    scores[..., rows:] = -math.inf
    weights = scores.softmax(-1)
    best_score, best_key = scores.max(-1, keepdim=True)
    log_sum = best_score - weights.gather(-1, best_key).log()
    del scores
    weights = weights.unflatten(-1, tiled.shape)  # [heads, queries, tiles, TILE]
    tile_weights, values = weights.sum(-1), in_tiles(v)
    weights = weights.transpose(1, 2).to(v.dtype, memory_format=torch.contiguous_format)
    tile_answers = (weights @ values).transpose(1, 2)  # [heads, queries, tiles, head_dim]
    mean_values = values.sum(2, dtype=torch.float32) / lengths[:, None]
    del weights, values

    # The kernel centres the keys, so the part of a pooled score that all keys share is the query's own.
    centre = mean_keys.mean(1, keepdim=True)
    tile_scores = mean_queries @ (mean_keys - centre).mT
    deviation = (mean_queries.square() @ (mean_keys - centre).square().mean(1)[..., None]).sqrt()
    kept = _kept_tiles(tile_scores, deviation, own, order.exact_tiles)
    pooled = (tile_scores + queries @ centre.mT - log_sum).clamp_max(_LARGEST_EXPONENT).exp() * lengths
    pooled = pooled[:, :, None] * ~kept
    answers = (kept.to(v.dtype) @ tile_answers).float() + (pooled.flatten(1, 2) @ mean_values).view(*kept.shape[:3], -1)
    answers /= (kept * tile_weights[:, :, None] + pooled).sum(-1, keepdim=True).clamp_min(_TINY)
    exact = tile_answers.sum(2, dtype=torch.float32)
    return exact, (answers - exact[:, :, None]).square().sum(-1), (kept * lengths).sum(-1) / rows


def _kept_tiles(scores: Tensor, deviation: Tensor, own: Tensor, exact_tiles: int) -> Tensor:
    """The kernel's rule, as `[heads, queries, thresholds, tiles]`. A threshold counts standard deviations of score."""
    thresholds = scores.new_tensor(tuning.THRESHOLDS) * deviation
    tiles, own = torch.arange(scores.shape[-1], device=own.device), own[..., None]
    always = ((tiles - own).abs() <= 1) | (tiles < exact_tiles) | (own < exact_tiles)
    return (scores[:, :, None] > thresholds[..., None]) | always[:, :, None]
