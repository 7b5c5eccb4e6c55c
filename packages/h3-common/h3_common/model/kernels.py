"""The most memory that one call of an attention kernel holds beyond q, k, v and its output."""

import math

import torch

from .limits import TILE, padded

FP32 = 4  # bytes
UNLIMITED = 2**60

# These are the host's names. Any kernel that is not named here is taken for a fused one, which holds next to nothing.
SUB_QUAD, SPLIT = BUILD_SCORES = ("sub_quad", "split")
SAGE, SAGE3, KITCHEN_INT8 = QUANTISING = ("sage", "sage3", "comfy_kitchen_int8")
FUSED_KERNEL, SOL = "pytorch", "sol"  # the second is comfy-kitchen's sparse kernel

_CPU_TILE = 256, 512  # the most queries and keys whose scores one thread of torch's fused CPU kernel holds
_SUB_QUAD_QUERIES = (4096, 2048, 1024, 512, 256)  # it takes the first whose scores fit in a quarter of the free memory


def kernel_workspace(
    name: str,
    *,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    itemsize: int,
    on_cpu: bool = False,
    score_room: int = UNLIMITED,
    **_: object,
) -> int:
    """`score_room` is the free memory that the call finds."""
    if name in BUILD_SCORES:  # the scores and their softmax, and afterwards a copy of the output
        room = score_room // (heads * itemsize)
        scores = queries * keys if name == SPLIT else _sub_quad_scores(queries, keys, head_dim, room)
        return heads * itemsize * max(2 * scores, queries * head_dim)
    # Bytes for each value of q, for each value of k, and for each pair of a tile of queries and a key.
    bounds: dict[str, tuple[float, float, float]] = {
        KITCHEN_INT8: (1 + itemsize, 2, 0),  # three inputs in int8, and a copy of the output
        SAGE: (itemsize if queries > keys else 1, 2 + 2 * itemsize, 0),  # q and k in int8, and v in three more forms
        SAGE3: (0.57 + 2 * itemsize, 1.13 + 2 * itemsize, itemsize + FP32),  # padded copies, and the inputs in fp4
        SOL: (1.72, 3, 0.07),  # a bound on what its own `sol_attn_plan` gives, with the most extra tokens
    }
    sums = heads * padded(queries) * FP32
    if name not in bounds:
        tall, wide = min(_CPU_TILE[0], max(32, queries // 3)), min(_CPU_TILE[1], keys)
        return sums + on_cpu * torch.get_num_threads() * tall * (wide + head_dim) * (FP32 + itemsize % FP32)
    of_q, of_k, of_pair = bounds[name]
    width = max(64, 2 ** math.ceil(math.log2(head_dim)))
    copies = 2 * itemsize * (width > head_dim)  # a head of another size is padded first
    values = width * (padded(queries) * (of_q + copies) + padded(keys) * (of_k + copies))
    return sums + math.ceil(heads * (values + padded(queries) // TILE * padded(keys) * of_pair))


def _sub_quad_scores(queries: int, keys: int, head_dim: int, room: int) -> int:
    """Of one head. `room` is in values."""
    for step in _SUB_QUAD_QUERIES:
        if 4 * step * keys <= room:
            return min(step, queries) * keys
    return min(512, queries) * math.isqrt(keys) * (head_dim + 2)  # it then stacks the outputs of √keys slices of keys
