"""Mode `sparse` beside ComfyUI's own sparse node: its error on real attention, its modelled time, and whole clips."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from .. import gpu_time, host, memory, miniature, plain_sol, real_size, video_judge, weights
from ..given_attention import Judge, Judged, as_the_hosts_node, giving
from ..gpu_time.timeline import real_blocks
from ..miniature.clips import PROMPTS
from ..sampling import REAL_CLIPS, Job, Shape, drawn, sample
from . import Settings, device, device_name, seconds, table

Rows = Iterator[Sequence[object]]

DEFAULT = 0.17
JUDGED_CEILINGS, MODELLED_CEILINGS = (0.08, 0.12, DEFAULT), (0.14, DEFAULT, 0.21)
# Each judged block has the heads of three neighbouring layers, from early, middle and late in the network.
LAYERS = ((3, 4, 5), (9, 10, 11), (15, 16, 17), (21, 22, 23))
TRACED_BLOCKS = 8


def run(settings: Settings) -> None:
    if settings.quick:
        _judged("bikes", 8, 0, settings)
    else:
        _judged("bigbuckbunny", 64, 0, settings)
        _judged("bigbuckbunny", 64, 32, settings)
        _judged("bikes", 32, 0, settings)
    _modelled(settings)
    _whole_clips(settings)
    if device().type == "cuda" or settings.quick:
        _measured(settings)


def _node() -> Any:
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention")


def _strict(model: Any, mode: str = "sparse", ceiling: float = DEFAULT, **settings: Any) -> Any:
    """As after a restart, so that each run pays for the trial of `fastest`."""
    host.pack_module("h3-strict-backend", "nodes").EARLIER_RUNS.trials.clear()
    return _node().execute(model, mode, max_sparse_error=ceiling, **settings).result[0]


def _on_the_stand_in(model: Any, ceiling: float) -> Any:
    """Only PyTorch's dense attention is offered, whose calls the judge counts."""
    backends = host.pack_module("h3-strict-backend", "kernels.backends").BACKENDS
    with plain_sol.installed(), mock.patch.dict(backends, {"pytorch": backends["pytorch"]}, clear=True):
        return _strict(model, ceiling=ceiling, sparse_from_rows=0)


def _peer(model: Any, shape: Shape) -> Any:
    return as_the_hosts_node(model, shape.rows - 2 * shape.ticks, 2 * shape.ticks)


def _judged(clip: str, frames: int, reference_frames: int, settings: Settings) -> None:
    """The clip's first frames may be a reference video for the rest. Other rows of it stand in for text and sound."""
    recorded = video_judge.attention_inputs(clip, frames, settings.out)
    layers = LAYERS[: 1 if settings.quick else None]
    blocks = [torch.cat([recorded[layer] for layer in group], dim=1).float() for group in layers]
    (before, lines, columns), (total, _, _) = video_judge.grid(reference_frames), video_judge.grid(frames)
    shape, split = Shape(total - before, 2 * lines, 2 * columns, 8), before * lines * columns
    job, picture = Job(shape=shape, steps=2, sampler="euler"), slice(split - total * lines * columns, None)
    if before:
        sizes = {"latent_t": before, "latent_h": shape.height, "latent_w": shape.width, "ref_audio_t": 0}
        reference = {"kind": "video", "latent": drawn(shape._replace(frames=before)).video, **sizes}
        job = replace(job, conditions={"minimax_refs": [reference]})

    def source(step: int, block: int, rows: int) -> Tensor:
        tokens, sound = blocks[block], 2 * shape.ticks
        others = tokens[:, :, torch.linspace(0, tokens.shape[2] - 1, rows - tokens.shape[2]).long()]
        return torch.cat([others[:, :, sound:], tokens[:, :, :split], others[:, :, :sound], tokens[:, :, split:]], 2)

    _, heads, _, head_dim = blocks[0].shape
    model = weights.random_model(weights.Widths(128, heads, head_dim, 192), len(blocks))
    judge = Judge(source, heads, len(blocks), same_in_each_step=True)

    def score(patched: Any) -> tuple[float, float, float]:
        with judge.giving() as judged:
            sample(patched, job)
        sparse: list[Judged] = [each for each in judged if each.step]
        errors = [each.error(picture) for each in sparse]
        return statistics.fmean(each.work for each in sparse), math.hypot(*errors) / len(errors) ** 0.5, max(errors)

    peer = score(_peer(model, shape))
    ours = {ceiling: score(_on_the_stand_in(model, ceiling)) for ceiling in JUDGED_CEILINGS[-1 if before else 0 :]}
    table(
        f"{video_judge.MODEL} on {frames} frames of {clip}, of which {reference_frames} are a reference video: "
        f"{len(blocks)} blocks of {heads} heads, on the kit's stand-in of the kernel. The true errors of the picture, "
        "in the first sparse step.",
        ["Setting", "Share computed", "Error", "Worst block", "Worst block ÷ ceiling"],
        [
            ["ComfyUI's node", *(f"{figure:.3f}" for figure in peer), ""],
            *([f"`sparse`, {e}", *(f"{x:.3f}" for x in found), f"{found[2] / e:.2f}"] for e, found in ours.items()),
        ],
    )
    shares, errors, _ = np.array(sorted(ours.values())).T
    if shares[0] <= peer[0] <= shares[-1]:
        print(
            f"\nInterpolated to that node's work, the error is {np.interp(peer[0], shares, errors) / peer[1] - 1:+.0%}."
        )


class Modelled(NamedTuple):
    trace: gpu_time.Trace
    error: float  # the root mean square over the sparse blocks, as the node measured them


def _trace_sparse(job: Job, ceiling: float, trace: Callable[..., gpu_time.Trace]) -> Modelled:
    run = host.pack_module("h3-strict-backend", "run")
    with mock.patch.object(run, "Receipt", wraps=run.Receipt) as receipt:
        traced = trace(partial(_strict, ceiling=ceiling), job)
    answers = receipt.call_args.args[1].answers
    return Modelled(traced, _root_mean({answer["block"]: answer["errors"]["picture"] for answer in answers}))


def _root_mean(errors: dict[int, float]) -> float:
    """Over all of H3's blocks, from the traced ones. One that is not named was dense."""
    return math.sqrt(sum(len(real_blocks(index, TRACED_BLOCKS)) * error**2 for index, error in errors.items()) / 50)


def _modelled(settings: Settings) -> None:
    answers, roomy = gpu_time.Answers(cubes={0: 1.0}), gpu_time.RTX_4090._replace(gib=96)
    trace = partial(gpu_time.trace, gpu=roomy, blocks=TRACED_BLOCKS)
    stands_for = {index: real_blocks(index, TRACED_BLOCKS) for index in range(TRACED_BLOCKS)}
    share = answers.routed_share(1.3)
    peers_error = _root_mean(
        {i: answers.sparse_error(real[len(real) // 2], share, True) for i, real in stands_for.items()}
    )
    jobs = {name: Job(shape=shape, sampler="euler") for name, shape in REAL_CLIPS.items()}
    usual = jobs["1344×768, 124 frames"]
    jobs["The second, with two pictures and a video"] = gpu_time.with_references(
        usual, (1344, 768, 1), (1344, 768, 1), (1344, 768, 124)
    )
    jobs = {"864×480, 107 frames": replace(usual, shape=real_size.shape(864, 480, 107))} | jobs

    def speeds(ours: Sequence[float], theirs: gpu_time.Trace) -> str:
        return " / ".join(f"{theirs.seconds(gpu) / took:.2f}" for gpu, took in zip(gpu_time.GPUS, ours, strict=True))

    def times(traced: gpu_time.Trace) -> list[float]:
        return [traced.seconds(gpu) for gpu in gpu_time.GPUS]

    def rows(name: str, job: Job) -> Sequence[object]:
        fastest, peer = trace(partial(_strict, mode="fastest"), job), trace(gpu_time.host_sparse, job)
        ours = {ceiling: _trace_sparse(job, ceiling, trace) for ceiling in MODELLED_CEILINGS}
        errors, default = [each.error for each in ours.values()], ours[DEFAULT].trace
        by_card = zip(*(times(each.trace) for each in ours.values()), strict=True)
        level = [float(np.interp(peers_error, errors, took)) for took in by_card]
        last_step = speeds(times(default.evaluations()[-1]), peer.evaluations()[-1])
        against = speeds(times(default), fastest), speeds(times(default), peer), speeds(level, peer), last_step
        return name, job.steps, default.seconds(), f"{ours[DEFAULT].error:.3f}", *against

    cards = " / ".join(gpu.name for gpu in gpu_time.GPUS)
    chosen = list(jobs.items())[: 1 if settings.quick else None]
    table(
        f"Modelled, with the errors published for real H3. Speeds are on an {cards}, as multiples of the other's. "
        f"ComfyUI's node has an error of {peers_error:.3f}.",
        ["Clip", "Steps", "Seconds", "Error", "Against `fastest`", "Against the node", "At its error", "A sparse step"],
        (rows(name, replace(job, steps=steps)) for name, job in chosen for steps in (4, 8)[: len(chosen)]),
    )

    def counted(name: str, job: Job, low_vram: bool) -> Sequence[object]:
        def wire(mode: str, model: Any) -> Any:
            chunking = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
            return chunking.execute(_strict(model, mode), "low_vram").result[0] if low_vram else _strict(model, mode)

        def on(gpu: gpu_time.Gpu) -> list[gpu_time.Trace]:
            short, card = replace(job, steps=4), gpu._replace(gib=96)
            return [gpu_time.trace(partial(wire, mode), short, card, blocks=4) for mode in ("fastest", "sparse")]

        dense, sparse = on(gpu_time.RTX_4090)
        if stays_dense := not sparse.a_block().sparse_calls:  # A smaller card may gain all the same.
            dense, sparse = on(gpu_time.RTX_5070)
        gains = speeds(times(sparse), dense).split(" / ")
        gains[0] = "stays dense" if stays_dense else gains[0]
        before, after, q_bytes = dense.a_block(), sparse.a_block(), job.shape.rows * 56 * 128 * 2
        extra = (after.traffic_outside_attention - before.traffic_outside_attention) / 0.75 / q_bytes + 2
        calls, waits = after.sparse_calls / 0.75, (after.waits - before.waits) / 0.75
        return name, "yes" if low_vram else "no", calls, extra, waits, " / ".join(gains)

    table(
        "Counted for a sparse block in a run of 4 steps, with the trials. Bytes are multiples of q's beyond `fastest`, "
        "outside the sparse kernel, with the 2 that the check reads.",
        ["Clip", "Low VRAM", "Calls of the kernel", "Bytes", "Waits", "Against `fastest`, modelled"],
        (counted(name, job, low_vram) for name, job in chosen[:4] for low_vram in (False, True)[: len(chosen)]),
    )


def _whole_clips(settings: Settings) -> None:
    shape, prompts = Shape(12, 12, 16, 65), PROMPTS[5::11][: 1 if settings.quick else 4]
    base = weights.load(miniature.checkpoint())
    heads = weights.SMALL.heads * len(base.model.diffusion_model.blocks)

    def rows(steps: int, as_dear: int) -> Rows:
        model = weights.with_lora(base, miniature.speed_lora(steps))
        jobs = [Job(prompt, seed, steps, "euler", shape=shape) for seed, prompt in enumerate(prompts)]
        dense = [sample(model, job) for job in jobs]
        for name, (patched, own_steps) in {
            "ComfyUI's node": (_peer(model, shape), steps),
            f"`sparse`, {DEFAULT}": (_on_the_stand_in(model, DEFAULT), steps),
            f"{as_dear} dense steps": (model, as_dear),
        }.items():
            with plain_sol.installed() as calls:
                clips = [sample(patched, replace(job, steps=own_steps)) for job in jobs]
            found = np.array([clip.decibels_from(wanted) for clip, wanted in zip(clips, dense, strict=True)])
            left_out = sum(call.heads * (1 - call.share) for call in calls if call.heads > 1) / (heads * len(jobs))
            closeness = ("{:.1f} / {:.1f}".format(*db) for db in (found.mean(0), found.min(0)))
            yield steps, name, f"{(own_steps - left_out) / steps:.2f}", *closeness

    table(
        f"Whole clips of {shape.rows} rows: the miniature with its speed LoRAs, {len(prompts)} prompts, "
        f"{device_name()}. dB are video / audio, against the dense clip. The fewer steps cost what `sparse` is "
        "modelled to at 37,710 rows, rounded up.",
        ["Steps", "Setting", "Share of the attention", "dB, mean", "dB, worst"],
        (row for steps, as_dear in ((4, 3), (8, 6)) for row in rows(steps, as_dear)),
    )


def _measured(settings: Settings) -> None:
    """The judge's heads are stretched to the size of a real clip."""
    on_gpu, frames = device().type == "cuda", 8 if settings.quick else 32
    widths = weights.Widths(128, 4, 64, 192) if settings.quick else weights.FULL
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = weights.random_model(widths, 1, dtype)
    heads = (
        video_judge.attention_inputs("bikes", frames, settings.out).transpose(0, 1).flatten(1, 2)[:, -widths.heads :]
    )
    heads = torch.nn.functional.pad(heads, (0, widths.head_dim - heads.shape[-1])).to(device(), dtype)
    heads[0] *= (widths.head_dim / 64) ** 0.5  # This makes up for the wider head's scale.

    def rows(shape: Shape) -> Rows:
        grid, judges = (shape.frames, shape.height // 2, shape.width // 2), video_judge.grid(frames)
        own = torch.arange(math.prod(judges), dtype=torch.float32).view(1, 1, *judges)
        nearest = torch.nn.functional.interpolate(own, grid).flatten().long()
        job, first = Job(shape=shape, steps=4, sampler="euler"), 0.0
        for name, patched in {
            "`fastest`": _strict(model, "fastest"),
            "The kernel as ComfyUI's node calls it": _peer(model, shape),
            "`sparse`": _strict(model, sparse_from_rows=0),
        }.items():
            with giving(
                lambda _, __, rows: heads[:, :, nearest[torch.arange(-rows, 0) % len(nearest)]], widths.heads, 1
            ):
                peak = memory.peak_bytes(partial(sample, patched, job), device())  # This also warms the kernels up.
                took = seconds(partial(sample, patched, job))
            first = first or took
            times = (f"{took:.2f}", f"{first / took:.2f}×") if on_gpu else ("not a speed", "")
            yield f"{shape.rows:,}", name, *times, peak / 2**20

    table(
        f"Measured: 4 steps of one block of width {widths.hidden}, with the judge's heads, {device_name()}. "
        "The peer runs its dense step on ComfyUI's default attention.",
        ["Rows", "Attention", "Seconds", "Speed", "Peak MiB"],
        (row for shape in ([Shape(2, 32, 32, 8)] if settings.quick else REAL_CLIPS.values()) for row in rows(shape)),
    )
