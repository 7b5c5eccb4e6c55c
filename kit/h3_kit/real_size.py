"""H3 at its real size on a card of any size, to plan with. Its tensors have shapes and no values, so it cannot run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from h3_common.run.declarations import PACKS_KEY

from . import host, miniature, sampling, weights
from .sampling import Job, Shape

GIB = 2**30
_USUAL_INT8 = {"per_channel": True, "convrot": True, "convrot_groupsize": 256}  # as in the official checkpoint


def shape(width: int, height: int, frames: int) -> Shape:
    return Shape(2 + (frames - 5) // 17 * 5, height // 16, width // 16, round(frames / 24 * 40))


def reference(width: int, height: int, frames: int = 1) -> dict[str, Any]:
    """An entry of `minimax_refs`: a picture, or a video with its sound."""
    sides, video = {"latent_h": height // 16, "latent_w": width // 16}, shape(width, height, frames)
    if frames == 1:
        return {"kind": "image", **sides}
    return {"kind": "video_audio", "latent_t": video.frames, "ref_audio_t": video.ticks, **sides}


def model(int8: bool = True) -> Any:
    """A MODEL of 50 full-width blocks that computes in bf16, with adaLN in its curve form."""
    made = weights.random_model(weights.SMALL, 1)
    import comfy.ops
    from comfy.ldm.minimax.model import MiniMaxH3Model
    from comfy.quant_ops import QuantizedTensor

    curves = {"time_embed_dim": 8, "adaln_curve_grid": 1025, "text_dim": miniature.clips.TEXT_DIM}
    net = MiniMaxH3Model(**curves, dtype=torch.bfloat16, device="meta", operations=comfy.ops.manual_cast)
    made.size = sum(weight.nbytes for weight in net.parameters())
    for linear in net.blocks.modules() if int8 else ():
        if isinstance(linear, torch.nn.Linear) and linear.weight.dtype is torch.bfloat16:
            quantised = QuantizedTensor.from_float(linear.weight.detach(), "TensorWiseINT8Layout", **_USUAL_INT8)
            linear.weight = torch.nn.Parameter(quantised, requires_grad=False)
            vars(linear)["_full_precision_mm"] = False
            made.size -= quantised.numel()
    made.model.diffusion_model, made.load_device = net, torch.device("cuda", 0)
    made.set_model_compute_dtype(torch.bfloat16)
    return made


def text_encoder() -> Any:
    """A CLIP of the real one's widths, whose weights take what its usual checkpoint in nvfp4 does."""
    host.boot()
    from comfy.text_encoders import minimax

    from . import codecs

    made = codecs.text_encoder()
    made.cond_stage_model = minimax.te()(device="meta", dtype=torch.bfloat16)
    values = sum(weight.numel() for weight in made.cond_stage_model.parameters())
    made.patcher.size, made.patcher.load_device = values * 9 // 16, torch.device("cuda", 0)
    return made


@contextmanager
def card(gib: float, dynamic: bool = True, ram_gib: float = 64, kernels: bool = True) -> Iterator[None]:
    """What the host reads of an empty card with PyTorch's attention, and with or without kitchen's `kernels`."""
    host.boot()
    import comfy.model_management as management
    import psutil
    from comfy.model_patcher import ModelPatcher
    from comfy.quant_ops import ck

    ram = psutil.virtual_memory()._replace(total=int(64 * GIB), available=int(ram_gib * GIB))
    stand_ins: list[tuple[Any, str, Any]] = [
        (management, "get_total_memory", lambda *_: int(gib * GIB)),
        (management, "get_free_memory", lambda *_: int(gib * GIB)),
        (management, "vram_state", management.VRAMState.NORMAL_VRAM),
        (management, "current_loaded_models", []),
        (ModelPatcher, "is_dynamic", lambda _: dynamic),
        (ck.registry, "is_available", lambda _: kernels),
        (psutil, "virtual_memory", lambda: ram),
    ]
    with ExitStack() as stack:
        for holder, name, value in stand_ins:
            stack.enter_context(patch.object(holder, name, value))
        yield


def start(patched: Any, job: Job, make_guider: Any = sampling.guider) -> None:
    """Enter the scope of each of our packs as a run does, and leave where the weights would be loaded."""
    chosen = make_guider(patched.clone(), job)
    wrappers = chosen.model_options["transformer_options"].setdefault("wrappers", {}).setdefault("outer_sample", {})
    wrappers[f"{PACKS_KEY}.h3-kit no run"] = [_no_run]  # under another key it would pass for another pack's
    sampler = sampling.sampler_of(job)
    with torch.device("meta"):  # A real clip's latent takes longer to fill and to pack than the clip takes to plan.
        empty = sampling.latent(job)["samples"]
    with torch.inference_mode():
        chosen.sample(empty, empty, sampler, sampling.sigmas(patched, job), disable_pbar=True, seed=job.seed)


def _no_run(executor: Any, noise: Any, *_: Any, **__: Any) -> Any:
    return noise
