"""What this pack alone needs of the host: its text encoders and VAEs, its samplers, and unloading models."""

import inspect
from typing import Any

import torch

from ._common.host.patches import is_written_in, keyed_wrappers
from ._common.run.declarations import PACKS_KEY


def h3_codec(network: Any) -> str | None:
    """Which of H3's own networks this is: its "text" encoder, or its "video" or "audio" VAE."""
    from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
    from comfy.text_encoders.minimax import MiniMaxH3TEModel

    kinds = {"text": MiniMaxH3TEModel, "video": MiniMaxH3VideoVAE, "audio": MiniMaxH3AudioVAE}
    return next((name for name, kind in kinds.items() if isinstance(network, kind)), None)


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


def may_sample_in_parts(model: Any, guider: Any, sampler: Any) -> bool:
    """Whether another pack stands where it could hand the model tiles or segments in place of the whole clip."""
    import comfy.samplers
    from comfy.extra_samplers import uni_pc
    from comfy.k_diffusion import sampling

    methods = guider.outer_sample, guider.inner_sample, guider.predict_noise, sampler.sample
    home = inspect.getmodule(getattr(sampler, "sampler_function", None))
    hosts = home in (sampling, uni_pc) and all(is_written_in(method, comfy.samplers) for method in methods)
    return not hosts or has_foreign_run_wrapper(model)


def has_foreign_run_wrapper(model: Any) -> bool:
    around = keyed_wrappers(model, "outer_sample", "sampler_sample", "predict_noise")
    return any(not str(key).startswith(PACKS_KEY) for key, _ in around)


def default_device() -> torch.device:
    import comfy.model_management

    return comfy.model_management.get_torch_device()


def unload_others(device: torch.device, model: Any | None) -> None:
    """Unload every model from `device` but `model` and its clones."""
    import comfy.model_management as management

    kept = [entry for entry in management.current_loaded_models if model and model.is_clone(entry.model)]
    management.free_memory(float("inf"), device, keep_loaded=kept)
