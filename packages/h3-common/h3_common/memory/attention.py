"""The workspace of the host's attention kernels, by arithmetic."""

import math

import torch

from .. import host

FUSED_KERNEL, SUB_QUADRATIC, WHOLE_MATRIX = 0, 1, 2  # how a kernel builds the score matrix: the first never does
FP32 = 4  # bytes


def kernel_in_force(device: torch.device) -> int:
    """The kind of the host's chosen attention."""
    if host.attention.attention_is_sub_quadratic():
        return SUB_QUADRATIC
    return WHOLE_MATRIX if host.attention.attention_builds_scores(device) else FUSED_KERNEL


def kernel_workspace(
    kind: int,
    *,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    itemsize: int,
    on_cpu: int = 0,
    threads: int = 1,
    score_room: int = 2**62,
    **_: object,
) -> int:
    """The bytes that one call holds beyond q, k, v and its output. `score_room` is the free memory that it finds."""
    if kind == FUSED_KERNEL:
        return queries * heads * FP32 + on_cpu * threads * _tile_bytes(queries, keys, head_dim, itemsize)
    row, matrix_row = heads * head_dim * itemsize, heads * keys * itemsize
    output = queries * row
    if kind == WHOLE_MATRIX:  # the scores and their softmax
        return max(output, 2 * queries * matrix_row)
    for step in (4096, 2048, 1024, 512, 256):
        if 4 * step * matrix_row <= score_room:
            whole = min(step, queries)
            finished = (queries // whole - 1) * whole * row
            return max(output, finished + whole * (matrix_row + max(matrix_row, row)) - output)
    # With too little room it also takes the keys in about √keys slices, and stacks what each gave.
    return max(output, 2 * min(512, queries) * math.isqrt(keys) * (row + 2 * heads * itemsize))


def _tile_bytes(queries: int, keys: int, head_dim: int, itemsize: int) -> int:
    """Torch's fused CPU kernel gives each thread a tile of scores, and for a 16-bit type a copy of it."""
    tall = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    wide = min(512, keys)
    return tall * ((wide + 2 + head_dim) * FP32 + wide * (itemsize % FP32))
