"""One clip of a comparison: sample it, record what it cost and where it went, and keep it if it is stock's."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .. import tuning
from .._common.host import out_of_memory
from .._common.host.out_of_memory import is_out_of_memory
from .._common.node.report import Reporter
from .._common.run.gauge import gauge
from .._common.run.patch import Run, patch_model
from ..resume.digest import digest
from .host import make_guider, sample

PACK = "h3-cache compare"
_MOST_CLIPS = 4  # of one model, in RAM: the full run, and the last few with fewer steps

# The stock model's clips are kept, so that trying another setting of a patch samples only what is new. Each has what
# decides it, and the longest unused come first. They go when ComfyUI drops the model.
_kept: weakref.WeakKeyDictionary[Any, list[tuple[Any, "SampledClip"]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ClipRequest:
    """What a sampler needs, besides a model and sigmas."""

    noise: Any
    positive: Any
    sampler: Any
    latent: dict[str, Any]
    negative: Any
    cfg: float


@dataclass
class SampledClip:
    steps: int
    depth: int  # the model's number of blocks
    samples: Any = None  # of its latent. None if it ran out of memory.
    reused: bool = False  # it was sampled for an earlier comparison
    seconds: float = 0.0
    peak_bytes: int | None = None  # None: the device keeps no record
    planned_bytes: int | None = None  # this and the next are None unless a pack on the model has made a plan
    rows: int | None = None
    blocks: int = 0
    blocks_by_step: dict[int, int] = field(default_factory=dict)
    estimates: dict[int, list[Tensor]] = field(default_factory=dict)  # samples of each step's clean video and audio

    @property
    def evaluations(self) -> float:
        return self.blocks / self.depth

    @property
    def streams(self) -> list[Tensor]:
        return [] if self.samples is None else streams_of(self.samples)


def streams_of(samples: Any) -> list[Tensor]:
    """The video and the audio, or the image model's picture alone."""
    return list(samples.unbind()) if samples.is_nested else [samples]


def sample_clip(
    model: Any,
    request: ClipRequest,
    sigmas: Tensor,
    reporter: Reporter,
    advance: Callable[[], None],
    may_not_fit: bool = False,
) -> SampledClip:
    def count(*_: Any) -> None:
        clip.blocks += 1

    @contextmanager
    def scope(run: Run) -> Iterator[None]:
        reading = gauge(run)
        # A block that computes projects its modulation once, whichever pack runs it and by whatever route.
        # One that another pack has put in a module of its own is found inside that.
        projections = (part for name, part in run.net.blocks.named_modules() if name.endswith(".adaln_proj"))
        with ExitStack() as hooks:
            for projection in projections:
                hooks.enter_context(projection.register_forward_pre_hook(count))
            yield
        clip.seconds, clip.peak_bytes, clip.planned_bytes = reading.seconds, reading.peak_bytes, reading.planned_bytes
        clip.rows = reading.plan["rows"] if reading.plan else None

    def on_step(step: int, estimate: Any) -> None:
        # Some caches replay the run: a step's blocks add up, and its last estimate counts.
        since_last_step = clip.blocks - sum(clip.blocks_by_step.values())
        clip.blocks_by_step[step] = clip.blocks_by_step.get(step, 0) + since_last_step
        flat = (stream.flatten() for stream in streams_of(estimate))
        clip.estimates[step] = [
            values[:: len(values) // tuning.CHARTED_VALUES | 1].to("cpu", copy=True) for values in flat
        ]
        advance()

    net, steps = model.model.diffusion_model, len(sigmas) - 1
    clip = SampledClip(steps, len(net.blocks))
    guided = make_guider(patch_model(model, PACK, reporter, scope), request.positive, request.negative, request.cfg)
    try:
        clip.samples = sample(guided, request.noise, request.sampler, sigmas, request.latent, on_step)
    except RuntimeError as error:
        if not (may_not_fit and is_out_of_memory(error)):
            raise
        out_of_memory.abandon_call(net, error)
    if clip.samples is None:
        out_of_memory.return_freed_memory()
    return clip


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
