"""The numbers from which a model call's memory follows: the rows of the clip, and the widths of the model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import host
from ..host.layouts import INT8, W4A4, W4A8, layout_name
from ..host.patches import PROJECTIONS as _BY_MODULE
from ..model.attention import attention_of
from ..model.bounds import (
    BUILD_SCORES,
    FP32,
    FUSED_KERNEL,
    QUANTISING,
    SPLIT,
    SUB_QUAD,
    UNLIMITED,
    CallSize,
    ProjectionBound,
    format_bound,
    plain_bound,
)
from ..model.limits import stock_addressable

CHANNELS = 2  # of the sound

TextAndValues = tuple[int, Mapping[str, Any]]  # of a condition: the rows of its text, and its values

PROJECTIONS = tuple(name for names in _BY_MODULE.values() for name in names)
UNKNOWN, FUSED = 1, 2  # of `Sizes.override`: the first may build score matrices, if the host's kernel does


@dataclass(frozen=True)
class Clip:
    """Its rows, counted from shapes alone: the host's layout would build a position for each."""

    latent_frames: int
    frame_rows: int
    audio: int  # this and the rest are rows
    text: int = 0
    reference_video: int = 0  # keyframes too
    reference_audio: int = 0

    @classmethod
    def of(cls, net: Any, shapes: Sequence[Sequence[int]], conditions: Iterable[TextAndValues]) -> "Clip":
        """From the shapes of the video and the audio latent. Each condition is a model call, so the longest counts."""
        video, *audio = shapes
        sides = (1, 1, *video[2:])[-3:]  # a picture's latent may have no frames
        frames, *frame = (math.ceil(side / patch) for side, patch in zip(sides, net.patch_size, strict=True))
        bare = cls(frames, math.prod(frame), sum(CHANNELS * shape[-1] for shape in audio))
        return max((bare._under(*condition) for condition in conditions), key=lambda clip: clip.rows, default=bare)

    @property
    def video(self) -> int:
        return self.latent_frames * self.frame_rows

    @property
    def references(self) -> int:
        return self.reference_video + self.reference_audio

    @property
    def rows(self) -> int:
        return self.text + self.references + self.audio + self.video

    def _under(self, text: int, values: Mapping[str, Any]) -> "Clip":
        keyframes, references = values.get("minimax_keyframes") or (), values.get("minimax_refs") or ()
        parts = [host.model.keyframe_rows(keyframe, self.frame_rows) for keyframe in keyframes]
        parts += [_reference_rows(reference) for reference in references]
        video, audio = (sum(part[stream] for part in parts) for stream in (0, 1))
        return replace(self, text=text, reference_video=video, reference_audio=audio)


def _reference_rows(reference: Mapping[str, Any]) -> tuple[int, int]:
    """Of video and of audio. The host passes over a kind that it does not know."""
    kind = reference["kind"]
    moving = kind in ("video", "video_audio")
    frame = (reference["latent_h"] // 2) * (reference["latent_w"] // 2) if moving or kind == "image" else 0
    ticks = reference["ref_audio_t"] if moving or kind == "audio" else 0
    return int(frame * (reference["latent_t"] if moving else 1)), int(CHANNELS * ticks)


@dataclass(frozen=True)
class Sizes:
    rows: int  # the packed length
    hidden: int
    heads: int
    head_dim: int
    ffn: int
    itemsize: int  # bytes of the compute type
    patch: int = 96  # values of the latent in a video row
    audio_patch: int = 32
    rope: int = 192  # values of the rotation table in a row
    time_dim: int = 0  # inputs of adaLN, 0 in its curve form
    # The parts of `rows`. The rest is video.
    text: int = 0
    audio: int = 0
    reference_video: int = 0
    reference_audio: int = 0
    # The device and the kernels.
    on_cpu: bool = False  # there the norm is not fused, and there is nowhere to offload to
    eager: bool = False  # whether kitchen has no compiled kernels for the device
    old_card: bool = False  # whether it lacks the fused forms of those kernels
    format: ProjectionBound | None = None  # of quantised or cast weights
    kernel: str = FUSED_KERNEL  # of attention, as `kernel_workspace` names it
    score_room: int = UNLIMITED  # the free memory, by which the host's unfused attention sizes its slices
    override: int = 0  # the kind of another pack's attention override, 0 if there is none
    workspace: Callable[[CallSize], int] | None = None  # the `attention_workspace` of the pack that owns the override
    # Other packs' patches.
    bypassed: tuple[str, ...] = ()  # the projections that carry an adapter, or whose forward is replaced
    plain_bypass: bool = True  # whether all of those are LoRAs
    bypass_rank: int = 0
    own_attention: bool = False
    own_block: bool = False
    control: bool = False  # whether a control network runs between the blocks, on a hidden state of its own
    sparse: int = 0  # under the host's sparse attention, its tensors as wide as all heads: the output, and a gate

    @classmethod
    def of(cls, net: Any, rows: int, dtype: torch.dtype, device: torch.device) -> "Sizes":
        """Of a MiniMaxH3Model that computes in `dtype` on `device`, without other packs' patches."""
        # By their attributes, because another pack may have wrapped or replaced a block. The refiner has its widths.
        attn, kernel = attention_of(net), kernel_in_force(device)
        blocks = net.blocks if _projections(net.blocks, ["fc2"]) else net.token_refiner
        sizes = cls(
            rows=rows,
            hidden=net.hidden_size,
            heads=attn.heads,
            head_dim=attn.head_dim,
            ffn=_projections(blocks, ["fc2"])[0].in_features,
            itemsize=dtype.itemsize,
            patch=net.latents_dim * math.prod(net.patch_size),
            audio_patch=net.audio_latents_dim or 0,  # None in the image model
            rope=12 * len(net.rope.inv_freq),
            time_dim=0 if net.use_adaln_curves else net.time_embedder.proj_out.out_features,
            on_cpu=device.type == "cpu",
            eager=host.layouts.kitchen_is_eager(device),
            old_card=host.layouts.lacks_fused_products(device),
            kernel=kernel,
            score_room=host.memory.free_memory(device) if kernel in BUILD_SCORES else UNLIMITED,
        )
        return sizes.with_weights_of([blocks], dtype)

    def with_weights_of(self, modules: list[Any], dtype: torch.dtype) -> "Sizes":
        """With the bound that holds for each of their projections, as a checkpoint may mix formats."""
        linears = (linear for module in modules for linear in _projections(module, PROJECTIONS))
        found = {bound for linear in linears for bound in self._bounds_of(linear, dtype)}
        return replace(self, format=ProjectionBound(*map(max, zip(*found, strict=True))) if found else None)

    def _bounds_of(self, linear: Any, dtype: torch.dtype) -> Iterator[ProjectionBound]:
        """Of each way in which the host may run this projection."""
        weight, size, layout = linear.weight, dtype.itemsize, layout_name(linear.weight)
        plain, known = plain_bound(size, self.on_cpu), format_bound(weight, size)
        recast = weight.dtype != dtype or bool(getattr(linear, "weight_function", ()))
        if layout is None:
            # A weight in plain fp8 may be multiplied as it is, with its input in fp8 too.
            yield plain._replace(kept=size * recast, inputs=weight.element_size() == 1)
            return
        # The integer kernels quantise their own input. The others run only where the host does that for them.
        has_kernel = known and (layout in (INT8, W4A8, W4A4) or not getattr(linear, "_full_precision_mm", True))
        if recast or not has_kernel or getattr(weight._params, "correction", None) is not None:
            yield plain._replace(kept=size, unpacking=known.dequantising - size if known and self.eager else size)
        if known and has_kernel:
            yield known.eager if self.eager else known.compiled
        if has_kernel and self.old_card:
            yield ProjectionBound(outputs=size + FP32, inputs=1 + size, activation=size)

    def cast_ahead(self) -> "Sizes":
        """For projections whose weights the caller has cast already, and counts itself."""
        return replace(self, format=self.weights._replace(kept=0, unpacking=0))

    @property
    def weights(self) -> ProjectionBound:
        return self.format or plain_bound(self.itemsize)

    @property
    def scores(self) -> bool:
        """Whether the attention kernel holds a `[queries, keys]` matrix for each head."""
        return self.kernel in BUILD_SCORES

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def video(self) -> int:
        return max(0, self.rows - self.text - self.audio - self.reference_video - self.reference_audio)

    @property
    def width_bytes(self) -> int:
        """Of one hidden state."""
        return self.rows * self.hidden * self.itemsize

    @property
    def multiplications(self) -> int:
        """Of one block: the projections of each row, and dense attention."""
        return self.rows * (self.hidden * (4 * self.inner + 3 * self.ffn) + 2 * self.rows * self.inner)

    @property
    def overflows(self) -> bool:
        """Whether the host's own block would cross the 32-bit limits of GPU kernels."""
        return not self.on_cpu and not stock_addressable(self.rows, self.inner, self.ffn)


def kernel_in_force(device: torch.device) -> str:
    """The host's chosen attention."""
    attention = host.attention
    if attention.attention_builds_scores(device):
        return SUB_QUAD if attention.attention_is_sub_quadratic() else SPLIT
    chosen = (name for name in QUANTISING if attention.registered_attention(name) is attention.default_attention())
    return next(chosen, FUSED_KERNEL)


def _projections(module: Any, names: Sequence[str]) -> list[Any]:
    parts = module.named_modules()
    return [part for path, part in parts if path.rpartition(".")[2] in names and hasattr(part, "in_features")]
