"""Checks of what is connected to a node. Each refusal names the cause and the way out."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import host as codecs
from .._common.host.patches import text_widths
from .._common.memory.clip import Clip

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


def require_text_width(model: Any, widths: set[int]) -> None:
    taken = text_widths(model)
    if taken and (wrong := widths - set(taken)):
        raise ValueError(
            f"conditioning has a width of {min(wrong)}, but this MiniMax H3 model takes a width of {taken[0]}: it "
            "comes from another model's text encoder. Encode the prompt with H3's (Load CLIP, type minimax)."
        )


def require_h3_encoder(encoder: Any) -> None:
    """An encoder without a network, such as one that calls a service, passes: there is nothing to tell it by."""
    network = getattr(encoder, "cond_stage_model", None)
    if codecs.is_socket_value(encoder) if network is None else not codecs.is_h3_text_encoder(network):
        raise ValueError(
            f"clip is not MiniMax H3's text encoder, but a {_kind(encoder, network)}. "
            "Load H3's with Load CLIP and type minimax, or disconnect clip to plan without it."
        )


def require_h3_vae(vae: Any) -> None:
    """Any decoder of H3's video latents passes, and so does its audio VAE."""
    network = getattr(vae, "first_stage_model", None)
    for_h3 = getattr(vae, "latent_channels", None) == _VIDEO_CHANNELS or codecs.is_h3_audio_vae(network)
    if codecs.is_socket_value(vae) if network is None else not for_h3:
        raise ValueError(
            f"vae is not a MiniMax H3 VAE, but a {_kind(vae, network)}. "
            "Connect the video VAE that decodes the clip, or disconnect vae to plan without it."
        )


def _kind(given: Any, network: Any) -> str:
    return type(given if network is None else network).__name__
