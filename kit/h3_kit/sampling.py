"""Sample a clip in this process, through the host's own guider, sampler and scheduler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from h3_common.model.fidelity import decibels

from . import dual_clock, host
from .miniature import clips


class Shape(NamedTuple):
    """In latent units: a pixel of it is 16 of the clip's, and a tick 1/40 s."""

    frames: int = 7
    height: int = 8
    width: int = 8
    ticks: int = 37

    @property
    def rows(self) -> int:
        """Without text and references."""
        return self.frames * -(-self.height // 2) * -(-self.width // 2) + 2 * self.ticks


DUAL_CLOCK = "dual-clock Euler"
REAL_CLIPS = {
    "864×480, 124 frames": Shape(37, 30, 54, 207),
    "1344×768, 124 frames": Shape(37, 48, 84, 207),
    "1344×768, 362 frames": Shape(107, 48, 84, 603),
}


class Clip(NamedTuple):
    video: Tensor
    audio: Tensor

    def equals(self, other: "Clip") -> bool:
        return all(torch.equal(a, b) for a, b in zip(self, other, strict=True))

    def decibels_from(self, reference: "Clip") -> tuple[float, float]:
        """Of video and of audio."""
        return decibels(reference.video, self.video), decibels(reference.audio, self.audio)


@dataclass(frozen=True)
class Job:
    """The usual graph, unless a field says otherwise."""

    prompt: clips.Prompt = clips.PROMPTS[0]
    seed: int = 0
    steps: int = 20
    sampler: Any = "res_multistep"  # a name that the host lists, DUAL_CLOCK, or a SAMPLER
    scheduler: str = "simple"
    denoise: float = 1.0
    cfg: float = 1.0
    shape: Shape = field(default_factory=Shape)
    sigmas: tuple[float, ...] | None = None  # in place of the scheduler's
    start: Clip | None = None  # in place of an empty latent
    add_noise: bool = True
    mask: Clip | None = None  # 1 where the latent is sampled, 0 where `start` stays
    conditions: dict[str, Any] = field(default_factory=dict)  # see `references` and `keyframes`
    cfg_until: float = 1.0  # from this share of the run on, the host's CFGOverride sets CFG to 1
    in_halves: bool = False  # the schedule is split in the middle, and a second run goes on from the first


def references(kinds: tuple[str, ...] = ("image", "audio"), height: int = 6, width: int = 10) -> dict[str, Any]:
    """Conditioning values as `MiniMaxH3ReferenceToVideo` makes them."""
    video, audio = drawn(Shape(1, height, width, 11), seed=5)
    made = {
        "image": {"kind": "image", "latent_h": height, "latent_w": width, "latent": video},
        "audio": {"kind": "audio", "ref_audio_t": audio.shape[-1], "audio_latent": audio},
    }
    return {"minimax_refs": [made[kind] for kind in kinds]}


def keyframes(shape: Shape) -> dict[str, Any]:
    """Conditioning values as `MiniMaxH3ImageToVideo` makes them for a first frame."""
    return {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": drawn(shape, seed=6).video[:, :, :1]}]}


def drawn(shape: Shape, seed: int = 0, prompt: clips.Prompt = clips.PROMPTS[0]) -> Clip:
    """A clip as the miniature was trained on."""
    return Clip(*(latent[None] for latent in clips.draw(prompt, *shape, torch.Generator().manual_seed(seed))))


def conditioning(model: Any, prompt: clips.Prompt, **values: Any) -> list[Any]:
    return [[clips.embed(prompt, model.model.diffusion_model.condition_proj.in_features)[None], values]]


def latent(job: Job) -> dict[str, Any]:
    """The job's LATENT."""
    from comfy.nested_tensor import NestedTensor

    frames, height, width, ticks = job.shape
    empty = torch.zeros(1, clips.VIDEO_CHANNELS, frames, height, width), torch.zeros(1, clips.AUDIO_CHANNELS, 2, ticks)
    made = {"samples": NestedTensor(job.start or empty)}
    return made if job.mask is None else made | {"noise_mask": NestedTensor(job.mask)}


def sigmas(model: Any, job: Job) -> Tensor:
    from comfy_extras.nodes_custom_sampler import BasicScheduler

    if job.sigmas is not None:
        return torch.tensor(job.sigmas)
    return BasicScheduler.execute(model, job.scheduler, job.steps, job.denoise).result[0]


def guider(model: Any, job: Job) -> Any:
    host.boot()
    from comfy_extras.nodes_custom_sampler import BasicGuider, CFGGuider, CFGOverride

    if job.cfg_until < 1:
        model = CFGOverride.execute(model, 1.0, job.cfg_until, 1.0).result[0]
    positive = conditioning(model, job.prompt, **job.conditions)
    if job.cfg == 1:
        return BasicGuider.execute(model, positive).result[0]
    return CFGGuider.execute(
        model, positive, conditioning(model, clips.EMPTY_PROMPT, **job.conditions), job.cfg
    ).result[0]


def sample(model: Any, job: Job | None = None, on_step: Callable[[int], None] | None = None) -> Clip:
    job = job or Job()
    if job.in_halves:
        whole, middle = tuple(sigmas(model, job).tolist()), job.steps // 2
        half = sample(model, replace(job, sigmas=whole[: middle + 1], in_halves=False), on_step)
        return sample(model, replace(job, sigmas=whole[middle:], start=half, add_noise=False, in_halves=False), on_step)
    if job.sampler == DUAL_CLOCK:
        model, sampler = dual_clock.prepare(model, latent(job))
        job = replace(job, sampler=sampler)
    return sample_guider(guider(model, job), job, on_step)


def sampler_of(job: Job) -> Any:
    import comfy.samplers

    return comfy.samplers.sampler_object(job.sampler) if isinstance(job.sampler, str) else job.sampler


def sample_guider(chosen: Any, job: Job, on_step: Callable[[int], None] | None = None) -> Clip:
    from comfy_extras.nodes_custom_sampler import Noise_EmptyNoise, Noise_RandomNoise

    start = latent(job)
    with torch.inference_mode():
        result = chosen.sample(
            (Noise_RandomNoise(job.seed) if job.add_noise else Noise_EmptyNoise()).generate_noise(start),
            start["samples"],
            sampler_of(job),
            sigmas(chosen.model_patcher, job),
            denoise_mask=start.get("noise_mask"),
            callback=on_step and (lambda step, *_: on_step(step)),
            disable_pbar=True,
            seed=job.seed,
        )
    return Clip(*(stream.cpu() for stream in result.unbind()))


@contextmanager
def blocks_run(model: Any) -> Iterator[list[int]]:
    """The index of every block that computes, in order, whoever runs it: each projects its modulation once."""
    ran: list[int] = []
    hooks = [
        block.adaln_proj.register_forward_pre_hook(lambda *_, index=index: ran.append(index))
        for index, block in enumerate(model.model.diffusion_model.blocks)
    ]
    try:
        yield ran
    finally:
        for hook in hooks:
            hook.remove()


def sample_counted(model: Any, job: Job | None = None) -> tuple[Clip, float]:
    """The clip, and the evaluations that it took: blocks run, over the model's depth."""
    with blocks_run(model) as ran:
        clip = sample(model, job)
    return clip, len(ran) / len(model.model.diffusion_model.blocks)
