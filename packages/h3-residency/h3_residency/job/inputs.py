"""Checks of what is connected to a node. Each refusal names the cause and the way out."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import host as codecs
from .._common.memory.sizes import Clip

_VIDEO_CHANNELS = 24


def latent_shapes(net: Any, latent: Any) -> list[list[int]]:
    samples: Any = latent.get("samples") if isinstance(latent, Mapping) else latent
    streams = samples.unbind() if getattr(samples, "is_nested", False) else [samples]
    found = [list(stream.shape) if isinstance(stream, Tensor) else type(stream).__name__ for stream in streams]
    match found:
        case [[1, net.latents_dim, t, h, w], [1, net.audio_latents_dim, 2, _]] if t * h * w:
            return [list(stream.shape) for stream in streams]
        case [[1, net.latents_dim, *_]] if net.audio_latents_dim is None and samples.numel():  # the image model
            return [list(stream.shape) for stream in streams]
    raise ValueError(
        f"latent must be one MiniMax H3 clip, with video [1, {net.latents_dim}, frames, height, width] and audio "
        f"[1, {net.audio_latents_dim}, 2, ticks], but got {' and '.join(map(str, found))}. "
        "Connect the latent that goes to the sampler."
    )


def clip_of(net: Any, shapes: list[list[int]], conditioning: Any) -> Clip:
    try:
        texts = [(*text.shape, values) for text, values in conditioning]
        clip = Clip.of(net, shapes, [(rows, values) for _, rows, _, values in texts])
        if not texts:
            raise ValueError("it is empty")
    except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
        raise ValueError(
            f"conditioning is not a MiniMax H3 CONDITIONING ({type(error).__name__}: {error}). "
            "Connect the one that goes to the guider."
        ) from error
    return clip


def require_h3_codecs(encoder: Any, vae: Any) -> None:
    """Any decoder of H3's video latents passes, and so does its audio VAE."""
    text, video = getattr(encoder, "cond_stage_model", None), getattr(vae, "first_stage_model", None)
    if kind := _wrong_kind(encoder, text, codecs.h3_codec(text) == "text"):
        raise ValueError(
            f"clip is not MiniMax H3's text encoder, but a {kind}. "
            "Load H3's with Load CLIP and type minimax, or disconnect clip to plan without it."
        )
    for_h3 = getattr(vae, "latent_channels", None) == _VIDEO_CHANNELS or codecs.h3_codec(video) == "audio"
    if kind := _wrong_kind(vae, video, for_h3):
        raise ValueError(
            f"vae is not a MiniMax H3 VAE, but a {kind}. "
            "Connect the video VAE that decodes the clip, or disconnect vae to plan without it."
        )


def _wrong_kind(given: Any, network: Any, for_h3: bool) -> str:
    """A stand-in without a network, such as one that calls a service, passes: there is nothing to tell it by."""
    if network is None:
        return type(given).__name__ * codecs.is_socket_value(given)
    return "" if for_h3 else type(network).__name__
