"""Keep the stock model's clips, so that trying another setting of a patch samples only what is new."""

import copy
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..resume.digest import digest
from .sampled_clip import ClipRequest, SampledClip, streams_of

_MOST_CLIPS = 4  # of one model, in RAM: the full run, and the last few with fewer steps

# With what decides each, the longest unused first. They go when ComfyUI drops the model.
_kept: weakref.WeakKeyDictionary[Any, list[tuple[Any, SampledClip]]] = weakref.WeakKeyDictionary()


def recipe(model: Any, request: ClipRequest, sigmas: Tensor) -> Any:
    """Equal for two runs of `model` only if all that they are given is equal."""
    noise, sampler = request.noise, request.sampler
    weights = model.patches_uuid.int, model.weight_wrapper_patches, model.injections
    patches = weights, model.object_patches, model.model_options, model.wrappers, model.callbacks
    sampling = noise.generate_noise(request.latent), noise.seed, type(sampler), getattr(sampler, "__dict__", sampler)
    return _mark([patches, sampling, sigmas, request.latent, request.positive, request.negative, request.cfg])


def recall(model: Any, recipe: Any) -> SampledClip | None:
    clips = _kept.get(model, [])
    for index, (made_from, clip) in enumerate(clips):
        if made_from == recipe:
            clips.append(clips.pop(index))
            return replace(copy.deepcopy(clip), reused=True)  # a copy, because later nodes may write to its latent
    return None


def keep(model: Any, recipe: Any, clip: SampledClip) -> None:
    if clip.samples is not None:  # one that ran out of memory may fit the next time
        _kept[model] = [*_kept.get(model, []), (recipe, copy.deepcopy(clip))][-_MOST_CLIPS:]


def _mark(value: Any) -> Any:
    """Plain values and tensors count by their content, and other objects by their identity. None is kept alive."""
    if value is None or isinstance(value, str | bytes | int | float | torch.dtype | torch.device):
        return value
    if isinstance(value, dict):
        return {key: _mark(inner) for key, inner in value.items()}, list(value)
    if isinstance(value, list | tuple):
        return [_mark(inner) for inner in value]
    if getattr(value, "is_nested", False):
        return _mark(streams_of(value))
    if type(value) is Tensor:
        return digest(value)
    try:
        return id(value), weakref.ref(value)
    except TypeError:
        return object()  # which equals no other, so the clip is sampled again
