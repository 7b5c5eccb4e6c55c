"""Sampling from inside a node, as the host's own sampler nodes do it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.host.out_of_memory import drop_malloc_graph


def progress_bar(total: int) -> Any:
    """The bar on the executing node. It has `update(steps)`, `update_absolute(value)` and `total`."""
    import comfy.utils

    return comfy.utils.ProgressBar(total)


def make_guider(model: Any, positive: Any, negative: Any, cfg: float) -> Any:
    import comfy.samplers

    guider = comfy.samplers.CFGGuider(model)
    guider.inner_set_conds({"positive": positive} | ({"negative": negative} if negative else {}))
    guider.set_cfg(cfg)
    return guider


def sample(
    guider: Any, noise: Any, sampler: Any, sigmas: Tensor, latent: dict[str, Any], on_step: Callable[[int, Any], None]
) -> Any:
    """The samples of one run, which Cancel stops. `on_step` gets each step's number and its estimate of the clip."""
    import comfy.model_management

    def callback(step: int, estimate: Any, *_: Any) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        on_step(step, estimate)

    try:
        with torch.no_grad():
            samples = guider.sample(
                noise.generate_noise(latent),
                latent["samples"],
                sampler,
                sigmas.clone(),  # uni_pc writes to them
                denoise_mask=latent.get("noise_mask"),
                callback=callback,
                disable_pbar=True,
                seed=noise.seed,
            )
    finally:
        drop_malloc_graph()  # or the host would hold its VRAM until this node ends, and the next run would lack it
    return samples.to(comfy.model_management.intermediate_device())


def with_samples(latent: dict[str, Any], samples: Any) -> dict[str, Any]:
    """The LATENT that a sampler node gives for the one that it got."""
    return {key: value for key, value in latent.items() if not key.startswith("downscale_ratio")} | {"samples": samples}
