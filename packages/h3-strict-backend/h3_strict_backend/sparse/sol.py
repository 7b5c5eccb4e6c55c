"""comfy-kitchen's sparse kernel, Sol: what it needs, one verified call of it, and its memory."""

from functools import partial

import torch
from torch import Tensor

from .. import tuning
from .._common.memory.attention import FP32
from .._common.memory.limits import Limit, padded
from ..evidence.watch import FellBack, KernelWatch, Sign
from ..kernels import needs
from ..kernels.needs import Lack, Target
from ..kernels.workspace import CallSize
from .order import TILE

SPARSE = "sparse"
HEAD_DIM = 128  # The only size that every backend of kitchen takes. Zeros make up a narrower head, and change nothing.

_REFERENCE = "eager"  # Kitchen's plain implementation builds the whole score matrix, and is slower than any dense one.
_SIGN = Sign(operator="ops.comfy_kitchen.sol_attn")
_LIMIT = Limit(row_tile=TILE)
_FASTEST = "or choose mode fastest."


def lack(target: Target) -> Lack | None:
    import comfy_kitchen

    if not hasattr(comfy_kitchen, "sol_attn"):
        upgrade = 'Update ComfyUI, or run pip install "comfy-kitchen>=0.2.44" in its Python, and restart it,'
        return Lack("this comfy-kitchen is too old to have sparse attention", f"{upgrade} {_FASTEST}")
    if target.head_dim > HEAD_DIM:
        return needs.head_sizes((), f"{HEAD_DIM} at most")(target)
    empty = torch.empty(1, TILE, 1, HEAD_DIM, dtype=target.dtype, device=target.device)
    if not _falls_back(empty, empty, empty):
        return None
    if target.device.type != "cuda":
        return Lack(f"the model is on {target.device}, not on a CUDA or ROCm GPU", f"Load it on one, {_FASTEST}")
    return needs.half_precision(target) or Lack(
        f"comfy-kitchen has no compiled sparse kernel for this GPU ({needs.device_name(target.device)})",
        "It needs an RTX 30 (from comfy-kitchen 0.2.44 an RTX 20), RDNA3 or later, and on NVIDIA a torch built for "
        f"CUDA 13. Update comfy-kitchen and torch, {_FASTEST}",
    )


def attend(q: Tensor, k: Tensor, v: Tensor, threshold: float, exact_tiles: int) -> Tensor:
    """On contiguous `[1, rows, heads, head_dim]`, and the same shape back."""
    import comfy_kitchen

    head_dim, exact = q.shape[-1], [0, exact_tiles]
    if head_dim < HEAD_DIM:
        q, k, v = (torch.nn.functional.pad(tensor, (0, HEAD_DIM - head_dim)) for tensor in (q, k, v))
    if _falls_back(q, k, v):
        raise FellBack(SPARSE, "did not take this call, which was about to fall back to comfy-kitchen's reference")
    call = partial(
        comfy_kitchen.sol_attn, q, k, v, tau=threshold, scale=head_dim**-0.5, sink_blocks=exact, sink_q=exact
    )
    return KernelWatch(SPARSE, _SIGN).prove(call)[..., :head_dim]


def kernel_name(device: torch.device) -> str:
    return "comfy-kitchen Sol" + ", its reference for a CPU" * (device.type == "cpu")


def most_heads(size: CallSize, all_heads: int) -> int:
    """How many of an attention call's heads the kernel gets at once. A whole block has `all_heads`."""
    rows = size.keys
    possible = tuning.REFERENCE_SCORES // rows**2 if size.on_cpu else _LIMIT.most_heads(rows, rows, HEAD_DIM)
    lean = tuning.ROWS_A_LEAN_CALL // rows if size.heads < all_heads else size.heads
    return max(1, min(tuning.HEADS_A_CALL, size.heads, possible, lean))


def workspace(size: CallSize) -> int:
    """The bytes of one call of the kernel: the reordered copies of q, k and v, the kernel's own, and its output."""
    heads, tiles = size.heads, -(-size.keys // TILE)
    rows = tiles * TILE
    copies = rows * size.itemsize * (4 * HEAD_DIM + 3 * size.head_dim * (size.head_dim < HEAD_DIM))
    if size.on_cpu:  # five matrices of scores and two masks at once, and fp32 copies of the inputs
        return heads * (copies + rows * (rows + tiles) * (5 * FP32 + 2) + 6 * rows * HEAD_DIM * FP32)
    quantised = rows * 3 * (HEAD_DIM + FP32)  # q, k and v in int8, with their scales
    routes = tiles * padded(tiles, TILE) * 17 // 8  # For each pair of tiles there is a 16-bit index, and one bit.
    return heads * (copies + quantised + routes + padded(tiles, TILE) * 18 * HEAD_DIM)  # and the tiles' means


def _falls_back(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Where no compiled kernel takes a call, kitchen gives it to its reference without a word. Only a CPU may do so."""
    from comfy_kitchen.exceptions import NoCapableBackendError
    from comfy_kitchen.registry import registry

    try:
        backend = registry.get_capable_backend("sol_attn", {"q": q, "k": k, "v": v})
    except NoCapableBackendError:
        return True
    return backend == _REFERENCE and q.device.type != "cpu"
