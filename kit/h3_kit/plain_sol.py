"""A plain stand-in for comfy-kitchen's sparse GPU kernel, written from its documentation and source.

Kitchen's own reference for a CPU ignores `token_aug`, refuses `key_order_from`, and does not say how much it computed.
This one has both forms and counts its work. It computes in fp32, where the kernel rounds to int8. Its regrouping
follows kitchen's method and not its every step, and a tile that is left out is summarised by its plain mean.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

TILE = 64
_TILES_A_CENTROID = 2  # With `token_aug`, this many tiles of queries choose their extra keys together.
_SCORE_BIN = 0.25 * math.log(2)  # Extra keys are admitted in whole bins of this width.
_FEATURES, _LEAF_TILES, _SHARED_LEVELS = 16, 16, 4  # of the regrouping


class KernelCall(NamedTuple):
    heads: int
    settings: dict[str, Any]
    share: float  # of all pairs of a query and a key, that were computed exactly


@contextmanager
def installed() -> Iterator[list[KernelCall]]:
    """Answers `comfy_kitchen.sol_attn` in the place of a compiled backend, and lists the calls."""
    from comfy_kitchen.registry import registry

    calls: list[KernelCall] = []
    implementation, backend = registry.get_implementation, registry.get_capable_backend

    def kernel(q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
        result, share = attend(q, k, v, **settings)
        calls.append(KernelCall(q.shape[2], settings, share))
        return result

    with mock.patch.multiple(
        registry,
        get_implementation=lambda name, *a, **k: kernel if name == "sol_attn" else implementation(name, *a, **k),
        get_capable_backend=lambda name, *a, **k: "plain" if name == "sol_attn" else backend(name, *a, **k),
    ):
        yield calls


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, key_order_from: int | None = None, **settings: Any
) -> tuple[Tensor, float]:
    """Kitchen's `sol_attn` on `[1, rows, heads, head_dim]`, and the share of the pairs that it computed exactly."""
    if key_order_from is not None and (key_order_from % TILE or settings.get("token_aug")):
        raise ValueError("key_order_from must be a multiple of 64, and excludes token_aug")
    rows, heads, head_dim = q.shape[1:]
    result, pairs = q.new_empty(q.shape), 0
    for head in range(heads):
        queries, keys, values = (x[0, :, head].float() for x in (q, k, v))
        order = torch.arange(rows)
        if key_order_from is not None:
            order[key_order_from:] = key_order_from + _by_likeness(queries[key_order_from:], keys[key_order_from:])
        scaled = queries[order] * (scale or head_dim**-0.5)
        answer, computed = _head(scaled, keys[order], values[order], key_order_from is not None, **settings)
        result[0, order, head] = answer.to(q.dtype)
        pairs += computed
    return result, pairs / (heads * rows**2)


def _head(q: Tensor, k: Tensor, v: Tensor, tail_by_row: bool, token_aug: int = 0, **routing: Any) -> tuple[Tensor, int]:
    """One head on `[rows, head_dim]`, with q scaled. A *term* of the softmax is a score and a value."""
    tile_of = torch.arange(len(q)) // TILE
    lengths = tile_of.bincount()
    k = k - _means(k, tile_of).mean(0)
    mean_q, mean_k, mean_v = (_means(x, tile_of) for x in (q, k, v))
    kept = _kept_tiles(mean_q, mean_k, **routing)
    answers, pairs = [], 0
    for tile, queries in enumerate(q.split(TILE)):
        exact, pooled = kept[tile][tile_of], ~kept[tile]
        terms = []
        if token_aug:
            first = tile - tile % _TILES_A_CENTROID
            together = slice(first, first + _TILES_A_CENTROID)
            open_tiles = ~kept[together].any(0)
            scores = (k @ mean_q[together].mean(0)).masked_fill(~open_tiles[tile_of], -math.inf)
            lowest = (scores.topk(min(token_aug + 1, len(k))).values[-1] / _SCORE_BIN).ceil() * _SCORE_BIN
            exact, pooled = exact | (scores > lowest), pooled & ~open_tiles
            rest = scores.masked_fill(exact, -math.inf)
            terms.append((rest.logsumexp(0).expand(len(queries), 1), rest.softmax(0).nan_to_num()[None] @ v))
        asking = queries if tail_by_row else mean_q[tile].expand_as(queries)
        terms.append((asking @ mean_k[pooled].T + lengths[pooled].log(), mean_v[pooled]))
        chosen = exact.nonzero()[:, 0]
        terms.append((queries @ k.index_select(0, chosen).T, v.index_select(0, chosen)))
        answers.append(torch.cat([score for score, _ in terms], 1).softmax(1) @ torch.cat([each for _, each in terms]))
        pairs += len(queries) * len(chosen)
    return torch.cat(answers), pairs


def _means(x: Tensor, tile_of: Tensor) -> Tensor:
    lengths = tile_of.bincount()
    return x.new_zeros(len(lengths), x.shape[1]).index_add_(0, tile_of, x) / lengths[:, None]


def _kept_tiles(
    mean_q: Tensor,
    mean_k: Tensor,
    tau: float = 1.0,
    topk_ratio: float = 0.0,
    sink_blocks: Sequence[int] = (0, 0),
    sink_q: Sequence[int] = (0, 0),
    **_: object,
) -> Tensor:
    """`[tiles of queries, tiles of keys]`."""
    scores = mean_q @ mean_k.T
    scores[:, slice(*sink_blocks)] = -math.inf
    if topk_ratio:
        free = int(scores[0].ne(-math.inf).sum())
        count = max(0, min(free - 1, max(1, round(topk_ratio * free))))
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)
    else:
        kept = scores > tau * (mean_q.square() @ mean_k.square().mean(0)).sqrt()[:, None]
    kept |= torch.ones_like(kept).triu(-1).tril(1)
    kept[slice(*sink_q)] = kept[:, slice(*sink_blocks)] = True
    return kept


def _by_likeness(q: Tensor, k: Tensor) -> Tensor:
    """An order in which each tile holds keys that these queries can hardly tell apart."""
    covariance = q.T.cov(correction=0)
    ridge = (1e-3 * covariance.diagonal().mean()).clamp_min(1e-12) * torch.eye(len(covariance))
    seen = torch.nn.functional.normalize(k @ torch.linalg.cholesky(covariance + ridge))
    features = torch.nn.functional.normalize(seen @ _main_directions(seen.T @ seen)[:, :_FEATURES])

    def halved(rows: Tensor, inherited: Tensor) -> Tensor:
        """Large sets take the next directions of an ancestor, as kitchen's do."""
        tiles = -(-len(rows) // TILE)
        if tiles == 1:
            return rows
        if tiles <= _LEAF_TILES or not inherited.numel():
            inherited = _main_directions(features[rows].T.cov())[:, :_SHARED_LEVELS]
        halves = rows[(features[rows] @ inherited[:, 0]).argsort()].tensor_split([-(-tiles // 2) * TILE])
        return torch.cat([halved(half, inherited[:, 1:]) for half in halves])

    return halved(torch.arange(len(k)), torch.empty(0))


def _main_directions(moments: Tensor) -> Tensor:
    return torch.linalg.eigh(moments).eigenvectors.flip(1)
