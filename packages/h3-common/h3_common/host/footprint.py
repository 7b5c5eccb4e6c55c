"""What the host's H3 allocates and keeps, found by running a tiny one."""

import functools
import weakref
from contextlib import suppress
from typing import Any

import torch


def clones_v() -> bool:
    """Whether H3's attention copies V out of the fused qkv. 0.32 began to, and later hosts no longer do."""
    from comfy.ldm.minimax.model import Attention

    return _clones_v(Attention, Attention.forward)


@functools.lru_cache(maxsize=4)
def _clones_v(attention: type, forward: Any) -> bool:
    width, strides = 8, []

    def note(_: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        strides.append(v.stride(-2))
        return q.new_empty(1, q.shape[-2], width)

    # On the meta device nothing is allocated. A view of the fused qkv has its rows three widths apart.
    module = attention(width, 1, width, 1e-5, device="meta", operations=torch.nn)
    try:
        forward(
            module, torch.empty(2, width, device="meta"), transformer_options={"optimized_attention_override": note}
        )
    except Exception:  # noqa: BLE001  (another pack has put its own kernel into the class, so assume the larger need)
        return True
    return strides != [3 * width]


def frees_embedding() -> bool:
    """Whether H3 lets go of the embedded latents before its blocks run, as later hosts do."""
    from comfy.ldm.minimax.model import MiniMaxH3Model

    return _frees_embedding(MiniMaxH3Model, MiniMaxH3Model._forward)


@functools.lru_cache(maxsize=4)
def _frees_embedding(network: type, forward: Any) -> bool:
    width, freed = 8, []
    embedded: list[weakref.ref[torch.Tensor]] = []

    def look(*_: Any) -> None:
        freed.append(embedded[0]() is None)
        raise InterruptedError  # no block needs to run

    # If another pack has changed the class so that this fails earlier, the larger need is assumed.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        time = {"time_embed_hidden_size": width, "time_embed_dim": width}
        net = network(width, 1, 1, 1, width, width, text_dim=width, **time, dtype=torch.float32, operations=torch.nn)
        net.video_patch_proj.register_forward_hook(lambda _, __, output: embedded.append(weakref.ref(output)))
        latents = [torch.zeros(1, net.latents_dim, 1, 2, 2), torch.zeros(1, net.audio_latents_dim, 2, 1)]
        options = {"patches_replace": {"dit": {("double_block", 0): look}}}
        forward(net, latents, torch.ones(1), torch.zeros(1, 1, width), transformer_options=options)
    return freed == [True]
