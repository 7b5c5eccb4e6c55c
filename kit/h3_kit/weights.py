"""Untrained H3 weights of any size, and opening a checkpoint as the host does."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import host
from .miniature.clips import TEXT_DIM

_CURVE_POINTS, _CURVE_TERMS = 1025, 8


@dataclass(frozen=True)
class Widths:
    hidden: int
    heads: int
    head_dim: int
    ffn: int


SMALL = Widths(128, 4, 32, 192)
QUARTER = Widths(1344, 56, 32, 3584)
FULL = Widths(5376, 56, 128, 14336)


def build(widths: Widths, blocks: int, seed: int = 0, gate_std: float = 0.1) -> Any:
    """The host's `MiniMaxH3Model` in fp32, with random weights. At `gate_std` 0 each block starts as the identity."""
    host.boot()
    import comfy.ops
    from comfy.ldm.minimax.model import MiniMaxH3Model

    frequencies = widths.head_dim // 8
    net = MiniMaxH3Model(
        hidden_size=widths.hidden,
        num_layers=blocks,
        token_refiner_num_layers=1,
        num_attention_heads=widths.heads,
        attention_head_dim=widths.head_dim,
        ffn_hidden_size=widths.ffn,
        text_dim=TEXT_DIM,
        time_embed_dim=_CURVE_TERMS,
        rope_inv_freq_len=frequencies,
        adaln_curve_grid=_CURVE_POINTS,
        dtype=torch.float32,
        operations=comfy.ops.disable_weight_init,
    )
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            if "norm" in name:
                parameter.fill_(1)
            elif name.endswith("bias"):
                parameter.zero_()
            else:
                parameter.normal_(0, gate_std if "adaln" in name else parameter.shape[1] ** -0.5, generator=rng)
        terms = torch.arange(_CURVE_TERMS)
        net.adaln_t_table.copy_(
            torch.cos(math.pi * torch.linspace(0, 1, _CURVE_POINTS)[:, None] * terms) / (1 + terms / 2)
        )
        net.rope.inv_freq.copy_(0.3 / 16 ** (torch.arange(frequencies) / frequencies))
    return net


def from_state(state: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> Any:
    """A MODEL from a state dict, through the host's own detection and loader."""
    host.boot()
    import comfy.sd

    return comfy.sd.load_diffusion_model_state_dict(dict(state), model_options={"dtype": dtype})


def random_model(widths: Widths, blocks: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Any:
    """A MODEL for measuring memory and time. Its trajectory means nothing."""
    return from_state(build(widths, blocks, seed).state_dict(), dtype)


def shallow() -> Any:
    """Four blocks of random weights, the same in every process. A cache can leave two of them out."""
    return random_model(SMALL, 4)


def load(path: Path, dtype: torch.dtype = torch.float32) -> Any:
    """A MODEL from a checkpoint, as `UNETLoader` opens it."""
    host.boot()
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(path), model_options={"dtype": dtype})


def with_lora(model: Any, path: Path) -> Any:
    """A clone with the LoRA at `path`, as `LoraLoaderModelOnly` applies it."""
    import comfy.sd
    import comfy.utils

    return comfy.sd.load_lora_for_models(model, None, comfy.utils.load_torch_file(str(path)), 1.0, 0.0)[0]
