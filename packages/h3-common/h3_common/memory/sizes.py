"""The numbers from which a model call's memory follows. Packs pass them to each other as keywords."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from .. import host
from ..host.layouts import INT8, W4A4, W4A8, layout_name
from ..host.model import clones_v, frees_embedding
from ..model.attention import attention_of
from ..model.detect import compute_dtype
from .attention import FUSED_KERNEL, kernel_in_force
from .limits import stock_addressable
from .patches import Patches

UNKNOWN, FUSED = 1, 2  # of `Sizes.override`: the first runs the kernel that `scores` names
PER_TENSOR, PER_CHANNEL = 1, 2  # of `Sizes.int8`


@dataclass(frozen=True)
class Sizes:
    """A new field goes at the end, because programs may give these by position."""

    rows: int  # the packed length
    hidden: int
    heads: int
    head_dim: int
    ffn: int
    itemsize: int  # bytes of the compute type
    patch: int = 96  # values of the latent in a video row
    rope: int = 192  # values of the rotation table in a row
    on_cpu: int = 0  # 1: the norm is not fused, and there is nowhere to offload to
    scores: int = FUSED_KERNEL  # how the attention kernel in force builds the score matrix
    cast: int = 0  # bytes an element of the copy that a projection makes of its weight, 0 if it makes none
    int8: int = 0  # how the weights are scaled if projections run the int8 kernel, else 0
    dequantised: int = 0  # 1: the copy is of a quantised weight, and is made by way of another
    audio_patch: int = 32
    time_dim: int = 0  # inputs of adaLN, 0 in its curve form
    # The parts of `rows`. The rest is video.
    text: int = 0
    audio: int = 0
    reference_video: int = 0
    reference_audio: int = 0
    # The host and the device.
    clones_v: int = 0
    rescales_audio: int = 0
    eager: int = 0  # 1: kitchen has no compiled kernels for the device
    override: int = 0  # the kind of another pack's attention override, 0 if there is none
    threads: int = 1  # of a CPU
    score_room: int = 2**62  # the free memory, by which the host's unfused attention sizes its slices
    workspace: Callable[..., int] | None = None  # the `attention_workspace` of the pack that owns the override
    # Quantised weights.
    layout: str = ""  # kitchen's name of their format
    rotated: int = 0  # 1: a projection rotates its input before it quantises it
    # Other packs' patches.
    bypassed: tuple[str, ...] = ()  # the projections that carry an adapter, or whose forward is replaced
    plain_bypass: int = 1  # whether all of those are LoRAs
    bypass_rank: int = 0
    own_attention: int = 0
    own_mlp: int = 0
    own_block: int = 0
    control: int = 0
    held: int = 0  # hidden widths that block replacements keep while a block runs
    # Under the host's sparse attention, its tensors as wide as all heads: the output, and a gate. Otherwise 0.
    sparse: int = 0
    frees_embedding: int = 0  # of the host

    @classmethod
    def known(cls, **values: Any) -> "Sizes":
        """From keywords that another pack, perhaps a newer one, passed."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    @classmethod
    def of(cls, net: Any, rows: int, dtype: torch.dtype, device: torch.device) -> "Sizes":
        """Of a MiniMaxH3Model that computes in `dtype` on `device`, without other packs' patches."""
        # By their attributes, because another pack may have wrapped or replaced a block. The refiner has its widths.
        attn = attention_of(net)
        downs = _down_projections(net.blocks) or _down_projections(net.token_refiner)
        scores = kernel_in_force(device)
        return cls(
            rows=rows,
            hidden=net.hidden_size,
            heads=attn.heads,
            head_dim=attn.head_dim,
            ffn=downs[0].in_features,
            itemsize=dtype.itemsize,
            patch=net.latents_dim * math.prod(net.patch_size),
            rope=12 * len(net.rope.inv_freq),
            audio_patch=net.audio_latents_dim or 0,  # None in the image model
            time_dim=0 if net.use_adaln_curves else net.time_embedder.proj_out.out_features,
            on_cpu=int(device.type == "cpu"),
            threads=torch.get_num_threads(),
            eager=int(host.layouts.kitchen_is_eager(device)),
            clones_v=int(clones_v()),
            frees_embedding=int(frees_embedding()),
            rescales_audio=int(host.model.rescales_audio()),
            scores=scores,
            score_room=host.memory.free_memory(device) if scores else cls.score_room,
            **_hungriest_format(downs, dtype),
        )

    @classmethod
    def patched(cls, model: Any, patches: Patches) -> "Sizes":
        """Of a MODEL with these patches, and of no rows yet."""
        net, dtype = model.get_model_object("diffusion_model"), compute_dtype(model)
        sizes = replace(cls.of(net, 0, dtype, model.load_device), **patches.sizes)
        if controls := _down_projections(*patches.control_blocks):
            sizes = replace(sizes, **_hungriest_format([*_down_projections(net.blocks), *controls], dtype))
        if patches.strict is not None:
            sizes = replace(sizes, override=FUSED, workspace=patches.strict.get("attention_workspace"))
        elif patches.foreign_override:
            sizes = replace(sizes, override=UNKNOWN)
        return sizes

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
    def overflows(self) -> bool:
        """Whether the host's own block would cross the 32-bit limits of GPU kernels."""
        return not self.on_cpu and not stock_addressable(self.rows, self.inner, self.ffn)


def network_formats(model: Any, patches: Patches) -> tuple[dict[str, Any], ...]:
    """The fields of `Sizes` that are the model's own and a control network's own, where their formats differ."""
    blocks = model.get_model_object("diffusion_model").blocks
    downs = _down_projections(blocks), _down_projections(*patches.control_blocks)
    if not all(downs):
        return ()
    own, control = (_hungriest_format(each, compute_dtype(model)) for each in downs)
    return () if own == control else (own | {"control": 0}, control)


def refiner_format(model: Any) -> dict[str, Any]:
    """The fields of `Sizes` for the text refiner's weights, which a quantised checkpoint may leave as they were."""
    downs = _down_projections(model.get_model_object("diffusion_model").token_refiner)
    return _hungriest_format(downs, compute_dtype(model)) if downs else {}


def _down_projections(*modules: Any) -> list[Any]:
    parts = (part for module in modules for part in module.modules())
    return [part.fc2 for part in parts if hasattr(getattr(part, "fc2", None), "in_features")]


def _weight_format(linear: Any, dtype: torch.dtype) -> dict[str, Any]:
    weight = linear.weight
    layout, params = layout_name(weight) or "", getattr(weight, "_params", None)
    emulated = getattr(linear, "_full_precision_mm", True) or getattr(params, "correction", None) is not None
    # Even where the other int8 projections are dequantised, the host gives fc2 to the int8 kernel.
    int8 = layout == INT8 or (layout == W4A8 and not emulated)
    dequantised = bool(layout) and emulated
    copied = dequantised or (not layout and weight.dtype != dtype) or bool(getattr(linear, "weight_function", ()))
    per_channel = layout == W4A8 or (int8 and weight._params.scale.numel() > 1)
    return {
        "layout": layout,
        "cast": dtype.itemsize if copied else 0,
        "dequantised": int(dequantised),
        "int8": (PER_CHANNEL if per_channel else PER_TENSOR) if int8 else 0,
        "rotated": int(layout in (W4A8, W4A4) or getattr(params, "convrot", False)),
    }


def _hungriest_format(linears: list[Any], dtype: torch.dtype) -> dict[str, Any]:
    """A checkpoint may mix formats, and the one with the most workspace sets the peak."""
    formats = (_weight_format(linear, dtype) for linear in linears)
    return max(formats, key=lambda each: (each["int8"], each["rotated"], bool(each["layout"]), each["cast"]))
