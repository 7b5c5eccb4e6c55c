"""Names an input of the comparison that is wrong, before anything is sampled."""

from typing import Any

from torch import Tensor

from .._common.model.detect import require_h3, require_h3_text
from .sampled_clip import ClipRequest, streams_of


def check_inputs(title: str, stock: Any, patched: Any, request: ClipRequest, sigmas: Any, fewer_steps: Any) -> None:
    def require(name: str, value: Any, is_right: bool, wanted: str) -> None:
        if not is_right:
            found = "nothing" if value is None else type(value).__name__
            raise TypeError(f"{title}: {name} needs {wanted}, but got {found}.")

    net = require_h3(stock, f"{title}: stock_model")
    require_h3(patched, f"{title}: patched_model")
    is_noise = hasattr(request.noise, "generate_noise") and hasattr(request.noise, "seed")
    require("noise", request.noise, is_noise, "a NOISE, as RandomNoise makes")
    require("sampler", request.sampler, hasattr(request.sampler, "sample"), "a SAMPLER, as KSamplerSelect makes")
    require("sigmas", sigmas, isinstance(sigmas, Tensor) and sigmas.ndim == 1, "SIGMAS, as BasicScheduler makes")
    require("fewer_steps", fewer_steps, isinstance(fewer_steps, bool), "true or false")
    if len(sigmas) < 2:
        raise ValueError(f"{title} needs at least one step, but sigmas holds none. Check the scheduler.")
    if not _is_latent_of(net, request.latent):
        raise ValueError(
            f"{title}: latent_image needs an H3 latent for this model. For video, EmptyMiniMaxH3LatentAV makes one."
        )
    if request.cfg != 1 and request.negative is None:
        raise ValueError(f"cfg is {request.cfg}, which needs a negative conditioning. Connect one, or set cfg to 1.")
    for name, given in ("positive", request.positive), ("negative", request.negative):
        if name == "positive" or given is not None:
            require(name, given, _is_conditioning(given), "a CONDITIONING, as MiniMaxH3ImageToVideo makes")
            require_h3_text(stock, (text for text, _ in given), f"{title}: {name}")


def _is_latent_of(net: Any, latent: Any) -> bool:
    samples = latent.get("samples") if isinstance(latent, dict) else None
    return hasattr(samples, "is_nested") and len(streams_of(samples)) == (2 if net.audio_latents_dim else 1)


def _is_conditioning(value: Any) -> bool:
    def is_entry(entry: Any) -> bool:
        return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], Tensor)

    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_entry, value))
