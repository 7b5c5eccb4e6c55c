"""comfy-kitchen's sparse kernel, Sol: its forms, what it needs, one verified call of it, and its memory.

It takes the rows in tiles of 64. For each tile of queries it computes the tiles of keys that score best, and lets each
of the others count as one mean key. It is asked for a share of the tiles, not for a threshold on their scores: that is
as accurate, and tells beforehand how much work a call will be.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import tuning
from .._common.model.bounds import FP32, SOL, CallSize, kernel_workspace
from .._common.model.limits import Limit, attend_in_chunks, padded
from ..kernels import needs
from ..kernels.needs import Lack, Target
from ..watch import FellBack, KernelWatch, Sign

SPARSE = "sparse"
TILE = 64  # The kernel calls these blocks. Here that word is taken by the model's.
NEIGHBOURS = 3  # A tile of queries always gets its own tile of keys, and the ones before and after it.
HEAD_DIM = 128  # The only size that every backend of kitchen takes. Zeros make up a narrower head, and change nothing.

_REFERENCE = "eager"  # Kitchen's plain implementation builds the whole score matrix, and is slower than any dense one.
_SIGN = Sign(operator="ops.comfy_kitchen.sol_attn")
_OWN_BUFFERS, _ANY_STRIDES = Limit(row_tile=TILE), Limit(elements=2**63)  # It walks its inputs with 64-bit strides.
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


def attend(q: Tensor, k: Tensor, v: Tensor, form: str, kept: float, exact: int, rows: Tensor | None = None) -> Tensor:
    """From `[1, heads, rows, head_dim]` to `[1, rows, heads × head_dim]`, computing the share `kept` of the tiles.

    The first `exact` tiles are computed whole, as keys and as queries. With `rows` it gets copies, in that order.
    """
    settings: dict[str, Any] = {"topk_ratio": kept, "sink_blocks": [0, exact], "sink_q": [0, exact]}
    if form == tuning.EXTRA_KEYS:
        settings["token_aug"] = TILE  # More were found to gain nothing on real H3.
    elif form == tuning.REGROUPED:
        settings["key_order_from"] = exact * TILE
    heads = _most_heads(CallSize.of(q, k), copied=rows is not None)
    return attend_in_chunks(partial(_call, settings, rows), q, k, v, heads, q.shape[2], _ANY_STRIDES)


def idle_rows(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return tuning.IDLE_ROWS * torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 0


def kernel_name(device: torch.device) -> str:
    return "comfy-kitchen Sol" + ", its reference for a CPU" * (device.type == "cpu")


def workspace(size: CallSize) -> int:
    """The most bytes that `attend` takes beyond q, k, v and its output."""
    return max(_workspace(size, copied) for copied in (False, True))


def _call(settings: dict[str, Any], rows: Tensor | None, q: Tensor, k: Tensor, v: Tensor, _heads: int) -> Tensor:
    import comfy_kitchen

    head_dim, inputs = q.shape[-1], [x.transpose(1, 2) for x in (q, k, v)]
    if rows is not None:
        inputs = [x.index_select(1, rows) for x in inputs]
    if head_dim < HEAD_DIM:
        inputs = [torch.nn.functional.pad(x, (0, HEAD_DIM - head_dim)) for x in inputs]
    if _falls_back(*inputs):
        raise FellBack(SPARSE, "did not take this call, which was about to fall back to comfy-kitchen's reference")
    result = KernelWatch(SPARSE, _SIGN).prove(
        partial(comfy_kitchen.sol_attn, *inputs, scale=head_dim**-0.5, **settings)
    )
    del inputs
    result = result[..., :head_dim].flatten(2)
    if rows is None:
        return result
    in_place = torch.empty_like(result)
    in_place[:, rows] = result
    return in_place


def _most_heads(size: CallSize, copied: bool) -> int:
    rows = size.keys
    possible = tuning.REFERENCE_SCORES // rows**2 if size.on_cpu else _OWN_BUFFERS.most_heads(rows, rows, HEAD_DIM)
    return max(1, min(possible, -(-size.heads // tuning.COPIED_IN_PARTS) if copied else size.heads))


def _workspace(size: CallSize, copied: bool) -> int:
    part = size._replace(heads=_most_heads(size, copied), head_dim=HEAD_DIM)
    tensors = 4 if copied or size.head_dim < HEAD_DIM else int(part.heads < size.heads)  # of q, k, v and the output
    if not size.on_cpu:
        return tensors * part.key_bytes + kernel_workspace(SOL, part)
    rows = padded(size.keys, TILE)  # The reference holds five matrices of scores, two masks, and fp32 copies.
    return tensors * part.key_bytes + part.heads * rows * ((rows + rows // TILE) * (5 * FP32 + 2) + 6 * HEAD_DIM * FP32)


def _falls_back(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Where no compiled kernel takes a call, kitchen gives it to its reference without a word. Only a CPU may do so."""
    from comfy_kitchen.exceptions import NoCapableBackendError
    from comfy_kitchen.registry import registry

    try:
        backend = registry.get_capable_backend("sol_attn", {"q": q, "k": k, "v": v})
    except NoCapableBackendError:
        return True
    return backend == _REFERENCE and q.device.type != "cpu"
