"""The costs of the host's node BlockSparseAttention at its defaults, as read in its source (ComfyUI 56dd8ca2).

The hosts that the project runs are older than that node. This does its work on hollow tensors, and computes nothing.
"""

import math
from functools import partial
from typing import Any

from torch import Tensor

from . import kernels
from .cards import Kernel
from .recorder import RECORDER

_PROJECTED_ROWS = 4096
_FROM_ROWS = 12288
_DENSE_START = 0.2


def host_sparse(model: Any, tau: float = 1.3, token_aug: int = 256) -> Any:
    """A clone with that node, for `trace`. In the peer's favour, it reads the sigma once a model call."""
    clone, recorder = model.clone(), RECORDER
    first_sigma = float(model.get_model_object("model_sampling").percent_to_sigma(_DENSE_START))
    call: kernels.SparseCall | None = None
    measured: set[Any] = set()

    def model_call(executor: Any, x: Any, timestep: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal call
        layout, attn = kwargs["minimax_payload"]["layout"], executor.class_obj.blocks[0].attn
        starts, rows = {kind: first for first, _, kind in layout.segments}, layout.seq_len
        exact_keys = 0, math.ceil(starts["video"] / kernels.TILE)
        exact_queries = starts["audio"] // kernels.TILE, exact_keys[1]
        call = kernels.SparseCall(attn.heads, rows, rows, attn.head_dim, tau, exact_keys, exact_queries, 0, token_aug)
        if rows < _FROM_ROWS or float(timestep.flatten()[0]) / 1000 > first_sigma:
            call = None
        return executor(x, timestep, *args, **kwargs)

    def attention(attn: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if call is None:
            return type(attn).forward(attn, x, *args, **kwargs)
        # A block's first sparse step projects twice, the first time for the statistics that later steps inherit.
        for rows in x.split(_PROJECTED_ROWS) * (1 if attn in measured else 2):
            qkv = attn.qkv_proj(rows)  # One kernel then normalises, rotates and quantises it.
            recorder.note(Kernel("attention's quantising", qkv.nbytes + qkv.numel()))
        measured.add(attn)
        recorder.note(*call.kernels(recorder.operations.answers))
        return attn.out_proj(x.new_empty(len(x), attn.heads * attn.head_dim))

    clone.add_wrapper_with_key("diffusion_model", "host_sparse", model_call)
    for index, block in enumerate(model.model.diffusion_model.blocks):
        clone.add_object_patch(f"diffusion_model.blocks.{index}.attn.forward", partial(attention, block.attn))
    return clone
