"""The kernels that an operation would launch on a GPU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .answers import Answers
from .cards import Arithmetic, Kernel

DENSE, SPARSE = "dense attention", "sparse attention"
TILE = 64  # rows, in the sparse kernel
PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
_GATHERS = ("index", "index_select", "gather", "take")
_SCATTERS = ("index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_")
_OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_")

_DENSE_TILE = 128  # rows and columns of a product's tile, and queries of dense attention's
_NEIGHBOURS = 1.5  # Of the three tiles there, half are taken to be among the best anyway.
_SPARSE_TILES_AT_ONCE = 3  # on one multiprocessor, so that each runs at a third of its speed
# In bytes for each value of q, k and v. Together they are fitted to the sparse kernel's 19 ms before its exact stage.
_QUANTISING, _ROUTING = 11 / 3, 8.3 / 3
# Published: `token_aug` adds a tenth to a call, which keeps a fifth of the tiles. It searches the keys that were left
# out, so this is a share of the pairs that are not exact anyway, however many of them are kept.
_TOKEN_SEARCH = 0.02
# Estimated from kitchen's `sol_key_order`: its launches, and its traffic in bytes for each value of k.
_ORDERING_LAUNCHES, _ORDERING = 120, 8
_ROWS_A_LINE = 2  # Short rows that lie apart use half of each line of memory that they touch.


class SparseCall(NamedTuple):
    """A call of kitchen's sparse kernel."""

    heads: int
    queries: int
    keys: int
    head_dim: int
    tau: float
    sink_blocks: Sequence[int]
    sink_q: Sequence[int]
    topk_ratio: float = 0.0
    token_aug: int = 0
    key_order: bool = False

    def routed_share(self, answers: Answers) -> float:
        """A fixed share leaves out the tiles around the diagonal, which are always computed."""
        return self.topk_ratio + _NEIGHBOURS * TILE / self.keys if self.topk_ratio else answers.routed_share(self.tau)

    def share(self, answers: Answers) -> float:
        """Of all pairs of a query and a key, those that are computed exactly."""
        routed = min(1.0, self.routed_share(answers) + self.token_aug / self.keys)
        return 1 - self._open_pairs * (1 - routed)

    @property
    def _open_pairs(self) -> float:
        """The share of the pairs that are not exact anyway."""
        return (1 - _part(self.sink_blocks, self.keys)) * (1 - _part(self.sink_q, self.queries))

    def kernels(self, answers: Answers) -> list[Kernel]:
        """Those that follow the quantising of q, k and v."""
        values = self.heads * self.head_dim * (self.queries + 2 * self.keys)
        share = self.share(answers) + self.key_order / TILE + bool(self.token_aug) * _TOKEN_SEARCH * self._open_pairs
        operations = 4 * self.heads * self.queries * self.keys * share * self.head_dim
        exact_tile = 4 * TILE * self.keys * self.head_dim * (self.sink_q[1] > self.sink_q[0])
        tiles = self.heads * math.ceil(self.queries / TILE)
        ordering = Kernel("key order", self.heads * self.keys * self.head_dim * _ORDERING / _ORDERING_LAUNCHES)
        return [
            *[ordering] * _ORDERING_LAUNCHES * self.key_order,
            *[Kernel("sparse routing", values * _ROUTING / 3)] * 3,
            Kernel(SPARSE, values * 5 / 3, operations, "sparse attention", tiles, exact_tile * _SPARSE_TILES_AT_ONCE),
        ]


def quantising(*tensors: Tensor) -> list[Kernel]:
    """What an int8 attention kernel first does to q, k and v."""
    return [Kernel("attention's quantising", tensor.numel() * _QUANTISING) for tensor in tensors]


def dense_attention(q: Tensor, k: Tensor, v: Tensor, int8: bool) -> list[Kernel]:
    """On `[batch, heads, rows, head_dim]`."""
    tiles = math.prod(q.shape[:-2]) * math.ceil(q.shape[-2] / _DENSE_TILE)
    operations = 4 * tiles * _DENSE_TILE * k.shape[-2] * q.shape[-1]
    if not int8:
        return [Kernel(DENSE, 2 * size(q) + size(k) + size(v), operations, _arithmetic(q), tiles)]
    traffic = q.numel() + k.numel() + v.numel() + size(q)
    return [*quantising(q, k, v), Kernel(DENSE, traffic, operations, "int8 attention", tiles)]


def of_operation(name: str, inputs: list[Tensor], outputs: list[Tensor], named: dict[str, Any]) -> list[Kernel]:
    """Of anything but attention. An operation in place has its target among its `outputs`."""
    if name.startswith(("empty", "new_empty")):
        return []
    if name == "int8_linear":  # It quantises its input, after any activation, and then multiplies.
        x, weight, out = named["x"], named["weight"], outputs[0]
        codes = out.numel() // len(weight) * weight.shape[1]
        traffic = codes + size(weight) + size(out) * (1 + (named.get("residual") is not None))
        return [Kernel("linear's quantising", size(x) + codes), _product(name, out, weight.shape[1], traffic, "int8")]
    read, written = sum(map(size, inputs)), sum(map(size, outputs))
    if name in PRODUCTS:
        return [_product(name, outputs[0], inputs[-1].shape[-2], read + written, _arithmetic(inputs[-1]))]
    if name in _GATHERS:
        return [Kernel(name, read - size(inputs[0]) + 2 * written * _scattered(inputs, outputs[0]))]
    if name in _SCATTERS:
        return [Kernel(name, read - written + size(inputs[-1]) * (2 * _scattered(inputs[:-1], inputs[-1]) - 1))]
    if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
        read -= size(inputs[0])
    return [Kernel(name, read + written)]


def size(tensor: Tensor) -> int:
    """In bytes, with a value that is broadcast counted once."""
    if tensor.is_contiguous():
        return tensor.nbytes
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not side)
    return math.prod(sides) * tensor.itemsize


def _scattered(source_and_indices: list[Tensor], moved: Tensor) -> int:
    """Whole rows of the hidden state move as fast as a copy."""
    picks = max(index.numel() for index in source_and_indices[1:])
    return 1 if moved.numel() * moved.itemsize >= 1024 * picks else _ROWS_A_LINE


def _product(name: str, out: Tensor, inner: int, traffic: float, arithmetic: Arithmetic) -> Kernel:
    rows, columns = out.shape[-2:] if out.ndim > 1 else (1, len(out))
    tiles = math.prod(out.shape[:-2]) * math.ceil(rows / _DENSE_TILE) * math.ceil(columns / _DENSE_TILE)
    return Kernel(name, traffic, 2 * out.numel() * inner, arithmetic, max(1, tiles))


def _arithmetic(tensor: Tensor) -> Arithmetic:
    return "16 bits" if tensor.dtype in (torch.bfloat16, torch.float16) else "fp32"


def _part(tiles: Sequence[int], rows: int) -> float:
    return min(1.0, (tiles[1] - tiles[0]) * TILE / rows)
