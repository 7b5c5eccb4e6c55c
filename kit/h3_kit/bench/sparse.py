"""Mode `sparse` on real attention, beside one threshold for all heads: error, work, the checks' cost and memory."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from h3_common.memory.plan import plan_for
from h3_common.node.report import Reporter
from h3_common.run.patch import Run, patch_model

from .. import host, memory, miniature, photograph, real_size, weights
from ..given_attention import Judge, Judged, Source, one_threshold, sparse_calls, with_attention
from ..miniature.clips import PROMPTS
from ..sampling import REAL_CLIPS, Job, Shape, sample
from . import Settings, device, device_name, seconds, table

ERRORS, THRESHOLDS = (0.1, 0.17, 0.2, 0.25, 0.3), (1.0, 1.3)
NOISE = (0.5, 0.5, 0.0)  # on the photograph in each step, so that errors drift. The first step is dense.
LONG_CLIP = REAL_CLIPS["1344×768, 362 frames"]


class Score(NamedTuple):
    """Over the sparse steps."""

    share: float
    error: float  # the root mean square over all heads
    worst_block: float
    worst_head: float
    sound: float  # the worst head's

    @classmethod
    def of(cls, judged: Sequence[Judged]) -> "Score":
        sparse = [each for each in judged if each.step > 0]
        squares = torch.stack([each.picture for each in sparse]).square()
        errors = (float(found.sqrt()) for found in (squares.mean(), squares.mean(1).max(), squares.max()))
        share, sound = statistics.fmean(each.share for each in sparse), max(each.others for each in sparse)
        return cls._make((share, *errors, sound))

    def cells(self) -> list[str]:
        return [*(f"{figure:.3f}" for figure in self[:4]), f"{self.sound:.0e}"]


def run(settings: Settings) -> None:
    lines, columns, layers = (16, 20, 2) if settings.quick else (52, 44, photograph.LAYERS)
    # The first line of patches stands in for text and sound.
    inputs = {noise: photograph.attention_inputs(1 + lines, columns, noise) for noise in set(NOISE)}
    share = _against_one_threshold(inputs, Shape(1, 2 * lines, 2 * columns, 8), layers)
    _whole_clips(settings)
    _cost_of_the_checks(share)
    table(
        "The plan of one model call under H3 Low VRAM: H3's real size in int8, and the CUDA kernel's workspace.",
        ["Clip", "Widths a row, dense", "With `sparse`"],
        (
            (name, *(f"{planned_widths(shape, mode):.2f}" for mode in ("fastest", "sparse")))
            for name, shape in REAL_CLIPS.items()
        ),
    )
    if device().type == "cuda" or settings.quick:
        _at_full_width(inputs[0.0][..., 1 + columns :, :, :].unflatten(2, (lines, columns)), settings)
    else:
        print("\nThere is no GPU, so no time was measured.")


def _node() -> Any:
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention")


def _sparse(model: Any, error: float = 0.17) -> Any:
    return _node().execute(model, "sparse", max_sparse_error=error, sparse_from_rows=0).result[0]


def _picture_rows(shape: Shape) -> int:
    return shape.rows - 2 * shape.ticks


def _against_one_threshold(inputs: dict[float, Tensor], shape: Shape, layers: int) -> float:
    """Returns the least share of attention that any setting computed."""
    widths = weights.Widths(128, photograph.HEADS, 128 if device().type == "cuda" else photograph.HEAD_DIM, 192)
    model = weights.random_model(widths, layers, torch.bfloat16 if device().type == "cuda" else torch.float32)

    def source(step: int, block: int, rows: int) -> Tensor:
        tokens = inputs[NOISE[step]][block]
        return _widened(torch.cat([tokens[:, :1], tokens[:, 1 - rows :]], dim=1), widths.head_dim)

    def score(patch: Callable[[Any], Any]) -> Score:
        judge = Judge(_picture_rows(shape))
        sample(patch(judge.given(model, source)), Job(shape=shape, steps=len(NOISE), sampler="euler"))
        return Score.of(judge.judged)

    peers = {tau: score(partial(one_threshold, tau=tau, picture_rows=_picture_rows(shape))) for tau in THRESHOLDS}
    ours = {error: score(partial(_sparse, error=error)) for error in ERRORS}
    table(
        f"{photograph.MODEL} on a photograph of {_picture_rows(shape):,} patches, {layers} layers, {device_name()}. "
        "Errors are the true ones, over all rows of the two sparse steps.",
        ["Setting", "Share computed", "Error", "Worst block", "Worst head", "Sound and text", "Worst block ÷ setting"],
        [
            *([f"One τ, {tau}", *peer.cells(), ""] for tau, peer in peers.items()),
            *([f"`sparse`, {e}", *found.cells(), f"{found.worst_block / e:.2f}"] for e, found in ours.items()),
        ],
    )
    shares, errors, _, worst_heads, _ = np.array(list(ours.values())).T
    table(
        "The same, interpolated between those settings.",
        ["Against one τ", "Work at its error", "Worst head at its work"],
        (
            (
                str(tau),
                f"{np.interp(peer.error, errors, shares) / peer.share - 1:+.0%}",
                f"{np.interp(-peer.share, -shares, worst_heads) / peer.worst_head - 1:+.0%}",
            )
            for tau, peer in peers.items()
        ),
    )
    return float(shares.min())


def _whole_clips(settings: Settings) -> None:
    shape, prompts = Shape(12, 12, 16, 65), PROMPTS[5::11][: 1 if settings.quick else 4]
    base = weights.load(miniature.checkpoint())
    heads = weights.SMALL.heads * len(base.model.diffusion_model.blocks)

    def rows(steps: int) -> Iterator[Sequence[object]]:
        model = weights.with_lora(base, miniature.speed_lora(steps))
        jobs = [Job(prompt, seed, steps, "euler", shape=shape) for seed, prompt in enumerate(prompts)]
        dense = [sample(model, job) for job in jobs]
        for name, patched in {
            "One τ, 1.3": one_threshold(model, 1.3, _picture_rows(shape)),
            "`sparse`, 0.17": _sparse(model),
            "`sparse`, 0.08": _sparse(model, 0.08),
        }.items():
            with sparse_calls() as calls:
                found = np.array(
                    [sample(patched, job).decibels_from(clip) for job, clip in zip(jobs, dense, strict=True)]
                )
            share = 1 - sum(call.heads * (1 - call.share) for call in calls) / (heads * steps * len(jobs))
            yield steps, name, f"{share:.2f}", *("{:.1f} / {:.1f}".format(*db) for db in (found.mean(0), found.min(0)))

    table(
        f"Whole clips of {shape.rows} rows: the miniature with its speed LoRAs, {len(prompts)} prompts, "
        f"{device_name()}. dB are video / audio, against the dense clip.",
        ["Steps", "Setting", "Share computed", "dB, mean", "dB, worst"],
        (row for steps in (4, 8) for row in rows(steps)),
    )


def _widened(inputs: Tensor, head_dim: int) -> Tensor:
    """`[3, …, head_dim]` with the same attention: zeros fill each head, and q makes up for the wider head's scale."""
    wide = torch.nn.functional.pad(inputs, (0, head_dim - inputs.shape[-1]))
    wide[0] *= (head_dim / inputs.shape[-1]) ** 0.5
    return wide


class _Operations(TorchDispatchMode):
    """Two for each term of a matrix product, and one for each value that any other operation reads or writes."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape)  # The tensors here have no values to read.
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.count += 2 * result.numel() * args[0].shape[-1]
        elif not func.is_view:
            self.count += sum(leaf.numel() for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor))
        return result


def _cost_of_the_checks(share: float) -> None:
    pack = sys.modules[sys.modules[_node().__module__].__package__ or ""].sparse
    heads, head_dim, rows = weights.FULL.heads, weights.FULL.head_dim, LONG_CLIP.rows
    grid = LONG_CLIP.frames, LONG_CLIP.height // 2, LONG_CLIP.width // 2
    order = pack.order.Order.of(grid, 2 * LONG_CLIP.ticks, rows, torch.device("meta"))
    q = torch.empty(heads, rows, head_dim, dtype=torch.bfloat16, device="meta")
    with _Operations() as counted:
        pack.survey.Survey(q, q, q, order, *pack.survey.sample(order, heads, 0)).squared_errors(q.transpose(0, 1))
    print(
        f"\nAt {rows:,} rows and H3's heads, survey and check count {counted.count:.2e} operations a block: "
        f"{counted.count / (4 * share * heads * rows**2 * head_dim):.2%} of a sparse call that computes {share:.0%}."
    )


def planned_widths(shape: Shape, mode: str) -> float:
    """Under H3 Low VRAM at `low_vram`, in hidden states for each row."""
    plans = []

    @contextmanager
    def noting(run: Run) -> Iterator[None]:
        plans.append(plan_for(run))
        yield

    # The node tries its kernels out, so it needs a model that can run. Only the count of heads goes into its patch.
    stand_in = weights.random_model(weights.Widths(128, weights.FULL.heads, 32, 192), 1)
    model = real_size.model()
    model.model_options = _node().execute(stand_in, mode).result[0].model_options
    with real_size.card(24):
        chunked = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram").result[0]
        real_size.start(patch_model(chunked, "h3-kit", Reporter("benchmark"), noting), Job(shape=shape, steps=4))
    return plans[0]["peak_bytes"] / (plans[0]["rows"] * weights.FULL.hidden * torch.bfloat16.itemsize)


def _at_full_width(patches: Tensor, settings: Settings) -> None:
    """`patches` is `[layers, 3, lines, columns, heads, head_dim]`. Each frame of the clip is that photograph."""
    on_gpu = device().type == "cuda"
    widths = weights.Widths(128, 8, 64, 192) if settings.quick else weights.FULL
    model = weights.random_model(widths, 1, torch.bfloat16 if on_gpu else torch.float32)
    heads = patches.permute(1, 2, 3, 0, 4, 5).flatten(3, 4)[..., : widths.heads, :]
    shapes = [Shape(2, 32, 32, 8)] if settings.quick else list(REAL_CLIPS.values())[1:]

    def rows(shape: Shape) -> Iterator[Sequence[object]]:
        given = with_attention(model, _as_a_clip(_widened(heads, widths.head_dim), shape))
        job, first = Job(shape=shape, steps=4, sampler="euler"), 0.0
        for name, patched in {
            "`fastest`": _node().execute(given, "fastest").result[0],
            "One τ, 1.3": one_threshold(given, 1.3, _picture_rows(shape)),
            "`sparse`": _sparse(given),
        }.items():
            peak = memory.peak_bytes(partial(sample, patched, job), device())  # This also warms the kernels up.
            took = seconds(partial(sample, patched, job))
            first = first or took
            times = (f"{took:.2f}", f"{first / took:.2f}×") if on_gpu else ("not a speed", "")
            yield f"{shape.rows:,}", name, *times, peak / 2**20

    table(
        f"4 steps of one block of width {widths.hidden}, with the photograph's heads in every frame, {device_name()}. "
        "One τ runs its dense step on ComfyUI's default attention.",
        ["Rows", "Attention", "Seconds", "Speed", "Peak MiB"],
        (row for shape in shapes for row in rows(shape)),
    )


def _as_a_clip(heads: Tensor, shape: Shape) -> Source:
    lines, columns = (
        torch.linspace(0, have - 1, size // 2).long() for have, size in zip(heads.shape[1:3], shape[1:3], strict=True)
    )
    frame = heads[:, lines[:, None], columns].flatten(1, 2).to(device(), torch.bfloat16)
    return lambda step, block, rows: frame[:, torch.arange(-rows, 0, device=frame.device) % frame.shape[1]]
