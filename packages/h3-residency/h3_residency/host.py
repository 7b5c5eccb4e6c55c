"""The host's text encoders and VAEs: which are H3's."""

from typing import Any

import torch


def is_h3_text_encoder(network: Any) -> bool:
    from comfy.text_encoders.minimax import MiniMaxH3TEModel

    return isinstance(network, MiniMaxH3TEModel)


def is_h3_video_vae(network: Any) -> bool:
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE

    return isinstance(network, MiniMaxH3VideoVAE)


def is_h3_audio_vae(network: Any) -> bool:
    from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE

    return isinstance(network, MiniMaxH3AudioVAE)


def tiles_at_once(network: Any) -> int:
    """The most tiles of a row that H3's video VAE decodes in one call. Later hosts take four if there is room."""
    return 4 if hasattr(network, "_decode_tile_row") else 1


def latents_for_a_still(network: Any) -> int:
    """Later hosts decode one latent frame as a chunk of copies, unless the VAE was trained for stills."""
    return network.tokens_chunk_size if getattr(network, "still_frame", 0) is None else 1


def encoder_builds_scores(device: torch.device) -> bool:
    """Whether the text encoder and its vision tower hold whole score matrices. They use PyTorch's kernel or none."""
    import comfy.model_management

    return device.type == "mps" or not comfy.model_management.pytorch_attention_enabled()


def is_socket_value(value: Any) -> bool:
    """Whether `value` is of a kind that the host passes between nodes. Another pack's stand-in for one is not."""
    import comfy.sd
    from comfy.model_patcher import ModelPatcher

    plain = (str, int, float, list, tuple, dict, torch.Tensor, torch.nn.Module)
    return isinstance(value, (*plain, ModelPatcher, comfy.sd.CLIP, comfy.sd.VAE))
