"""The host's H3 class, and how it behaves on this host."""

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


def audio_velocity_gain(sigma: float, video_shift: float, audio_shift: float) -> float:
    """What the model has multiplied audio's own velocity by: dσ_audio/dσ_video on 0.30, and nothing later."""
    from comfy.ldm.minimax import model

    return float(model.time_shift_slope(sigma, video_shift, audio_shift)) if hasattr(model, "time_shift_slope") else 1.0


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


def uncompiled(module: Any) -> Any:
    """The module inside the wrapper that `torch.compile` makes."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module
