"""The host's H3 class, and how it behaves on this host. What it allocates is found by running a tiny one."""

import functools
import weakref
from contextlib import suppress
from typing import Any

import torch

from .options import Options


def h3_class() -> type:
    from comfy.ldm.minimax.model import MiniMaxH3Model

    return MiniMaxH3Model


def sigma_shifts(net: Any, options: Options) -> tuple[float, float]:
    """The video's and the audio's shift, as the model will read them."""
    return (
        float(options.get("minimax_h3_sigma_shift_video", net.sigma_shift_video)),
        float(options.get("minimax_h3_sigma_shift_audio", net.sigma_shift_audio)),
    )


def rescales_audio() -> bool:
    """Whether the model takes audio off the video's schedule, in a copy, as it does from 0.31."""
    from comfy.ldm.minimax import model

    return not hasattr(model, "time_shift_slope")


def audio_velocity_gain(sigma: float, video_shift: float, audio_shift: float) -> float:
    """What the model has multiplied audio's own velocity by: dσ_audio/dσ_video on 0.30, and nothing later."""
    from comfy.ldm.minimax import model

    return 1.0 if rescales_audio() else float(model.time_shift_slope(sigma, video_shift, audio_shift))


def keyframe_rows(keyframe: dict[str, Any], frame_rows: int) -> tuple[int, int]:
    """The video and the audio rows that the host's layout gives a keyframe, in a clip of `frame_rows` a frame."""
    from comfy.ldm.minimax.model import PackedLayout

    # Hosts differ, so this one lays out a tiny clip of two rows a frame, with a keyframe of three frames of one row.
    tiny = {"latent": torch.empty(1, 1, 3, 2, 2), "audio_latent": torch.empty(1, 1, 2, 1)}
    layout = PackedLayout(1, 1, 2, 4, 1, keyframes=[{"resolved_frame_index": 0, **tiny}])
    laid_out = {kind: stop - start for start, stop, kind in layout.segments}
    if "cond_audio" not in laid_out:  # before 0.33 a keyframe is one silent frame
        return frame_rows, 0
    video, audio = keyframe.get("latent"), keyframe.get("audio_latent")
    if video is not None and laid_out["cond"] == 3:  # later it may cover only a part of the frame
        frame_rows = min(frame_rows, (video.shape[3] // 2) * (video.shape[4] // 2))
    return 0 if video is None else video.shape[2] * frame_rows, 0 if audio is None else 2 * audio.shape[-1]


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


def uncompiled(module: Any) -> Any:
    """The module inside the wrapper that `torch.compile` makes."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module
