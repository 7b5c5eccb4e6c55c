"""The runs of one comparison."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT
from .._common.model.detect import require_h3, require_h3_text
from .._common.model.fidelity import decibels
from .._common.node.report import Reporter
from . import clips
from .clips import ClipRequest, SampledClip, sample_clip, streams_of
from .host import progress_bar


class Score(NamedTuple):
    """What the verdict needs of one run."""

    steps: int
    seconds: float
    decibels: Sequence[float]  # against the stock run, for each stream
    finite: Sequence[bool]  # for each stream. It has none if it ran out of memory.
    work: float = 0.0  # evaluations
    peak_bytes: int | None = None


@dataclass(frozen=True)
class ComparedClips:
    stock: SampledClip
    patched: SampledClip
    fewer: SampledClip | None  # the stock model at the patched run's cost
    same_cost: int  # the number of plain steps that cost what the patched run did

    def score(self, clip: SampledClip) -> Score:
        streams, reference = clip.streams, self.stock.streams
        closeness = [decibels(reference[i], stream) if reference else -math.inf for i, stream in enumerate(streams)]
        finite = [bool(stream.isfinite().all()) for stream in streams]
        return Score(clip.steps, clip.seconds, closeness, finite, clip.evaluations, clip.peak_bytes)


def resample(sigmas: Tensor, steps: int, shift: float) -> Tensor:
    """The same schedule in `steps` steps. Interpolated before the shift, where the usual schedule is a line."""
    base = sigmas.double() / (shift + sigmas.double() * (1 - shift))
    base = torch.nn.functional.interpolate(base[None, None], steps + 1, mode="linear", align_corners=True)[0, 0]
    return (shift * base / (1 + (shift - 1) * base)).to(sigmas.dtype)


def compare(
    stock: Any, patched: Any, request: ClipRequest, sigmas: Tensor, fewer_steps: bool, reporter: Reporter
) -> ComparedClips:
    check_inputs(reporter.title, stock, patched, request, sigmas, fewer_steps)
    steps = len(sigmas) - 1
    progress = progress_bar(1 + steps * (3 if fewer_steps else 2))

    def sampled(model: Any, schedule: Tensor, may_not_fit: bool = False) -> SampledClip:
        return sample_clip(model, request, schedule, reporter, lambda: progress.update(1), may_not_fit)

    def of_stock(schedule: Tensor, make: Callable[[], SampledClip]) -> SampledClip:
        recipe = clips.recipe(stock, request, schedule)
        if clip := clips.recall(stock, recipe):
            progress.update(clip.steps)
        else:
            clip = make()
            clips.keep(stock, recipe, clip)
        return clip

    # Dynamic VRAM loads weights during the first step, which must not count against the run that comes first.
    warm_up = sampled(stock, sigmas[:2], may_not_fit=True)
    plain = of_stock(sigmas, lambda: sampled(stock, sigmas, may_not_fit=True) if warm_up.streams else warm_up)
    judged = sampled(patched, sigmas)
    same_cost = max(1, round(steps * _share_of_cost(plain, judged, _attention(stock) != _attention(patched))))
    shift, _ = host.model.sigma_shifts(stock.model.diffusion_model, stock.model_options["transformer_options"])
    shorter = resample(sigmas, same_cost, shift)
    fewer = of_stock(shorter, lambda: sampled(stock, shorter)) if fewer_steps and same_cost < steps else None
    progress.update_absolute(progress.total)
    return ComparedClips(plain, judged, fewer, same_cost)


def _share_of_cost(stock: SampledClip, patched: SampledClip, other_attention: bool) -> float:
    """By the blocks that ran, which is free of a clock's noise. Only the clock shows what cheaper attention saves."""
    if stock.samples is None:
        return 1.0
    if other_attention and not all(map(torch.equal, stock.streams, patched.streams)):
        return min(1.0, patched.seconds / stock.seconds)
    return patched.blocks / stock.blocks if stock.blocks and patched.blocks else 1.0


def _attention(model: Any) -> tuple[Any, bool]:
    return model.model_options["transformer_options"].get(OVERRIDE_SLOT), host.patches.has_sparse_node(model)


def check_inputs(title: str, stock: Any, patched: Any, request: ClipRequest, sigmas: Any, fewer_steps: Any) -> None:
    """Names an input that is wrong, before anything is sampled."""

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
