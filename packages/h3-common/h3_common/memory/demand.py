"""What a clip asks of the device besides the weights: the stock model's needs, and what our packs declare."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

from torch import Tensor

from ..host import patches as found
from ..host.attention import replaced_attention, will_prefer_attention
from ..host.layouts import layout_name
from ..model.attention import OVERRIDE_SLOT, attention_of, owner
from ..model.bounds import FP32, FUSED_KERNEL, SAGE, ProjectionBound, format_bound
from ..model.detect import compute_dtype
from ..model.schedule import Schedule
from ..run.declarations import CachedRun, CacheMemory, Way, WayFinder, declared
from . import footprint, tuning
from .sizes import FUSED, PROJECTIONS, UNKNOWN, Clip, Sizes
from .tuning import ALLOWANCE, MERGING_COPIES

_LAYOUT_BYTES = 40  # a row of the host's layout: three float64 positions, an index and a flag


class DeclaredCache(NamedTuple):
    place: str
    memory: Callable[[CachedRun], CacheMemory]


@dataclass(frozen=True)
class Demand:
    sizes: Sizes  # of the model: the rows are filled in for each clip
    ways: WayFinder | None = None  # None: the model runs stock
    caches: tuple[DeclaredCache, ...] = ()
    schedule: Schedule | None = None  # inside a run
    calls: int = 1  # of the model in a step, for each condition
    conditions: int = 1
    sampler_latents: int = tuning.SAMPLER_LATENTS
    ram_latents: int = 0  # that the sampler keeps in the system's RAM, where that is not the device's memory
    refiner: ProjectionBound | None = None  # of the text refiner, which a quantised checkpoint may leave as it was
    in_slots: bool = False  # whether another pack has a replacement in a block's slot
    patch_bytes: int = 0  # what LoRAs keep on the device
    merging_bytes: int = 0  # what merging a LoRA into one weight holds
    loading_bytes: int = 0  # the most that is held while the model is loaded with its LoRAs
    merges_at_each_use: bool = False  # whether the weights' own format has a LoRA merged within a model call
    window: int = 0  # the latent frames of a context window, or 0
    uncounted: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.schedule.steps if self.schedule else tuning.USUAL_STEPS

    def called(self, clip: Clip) -> Clip:
        """The part of `clip` that one model call gets."""
        if not 0 < self.window < clip.latent_frames:
            return clip
        return replace(clip, latent_frames=self.window, audio=math.ceil(clip.audio * self.window / clip.latent_frames))

    def sized(self, clip: Clip) -> Sizes:
        clip = self.called(clip)
        return replace(
            self.sizes,
            rows=clip.rows,
            text=clip.text,
            audio=clip.audio,
            reference_video=clip.reference_video,
            reference_audio=clip.reference_audio,
        )

    def ways_for(self, clip: Clip) -> list[Way]:
        """The fastest first."""
        sizes = self.sized(clip)
        return self.ways(sizes) if self.ways else [footprint.stock_way(sizes)]

    def activation_bytes(self, clip: Clip, way: Way) -> int:
        """The peak of one model call, computed or skipped."""
        sizes = self.sized(clip)
        widths = tuning.CONTROL_WIDTHS if sizes.control else tuning.REPLACEMENT_WIDTHS * self.in_slots
        between_blocks = max(widths * sizes.width_bytes, self.cache_memory(self.called(clip))["skipping_bytes"])
        return math.ceil(tuning.ALLOWANCE * max(way["peak_bytes"], way["lasting_bytes"] + between_blocks))

    def refining_bytes(self, clip: Clip) -> int:
        """Before the first step the host refines the text, in blocks that no pack chunks."""
        text = replace(self.sizes, rows=max(1, clip.text), workspace=None, override=0, format=self.refiner)
        block = footprint.whole_block_bytes(text, text.rows, footprint.attention_bytes(text, text.heads, text.rows))
        return math.ceil(tuning.ALLOWANCE * (2 * text.width_bytes + block))

    def sampler_bytes(self, clip: Clip) -> int:
        """What the sampler holds while the model runs: fp32 latents, and each condition's text and layout."""
        latents = self.sampler_latents + tuning.CONDITION_LATENTS * (self.conditions - 1)
        latents += tuning.WINDOW_LATENTS * self.conditions * bool(self.window)
        condition = 2 * clip.text * self.sizes.hidden * self.sizes.itemsize + _LAYOUT_BYTES * clip.rows
        return latents * self.latent_bytes(clip) + self.conditions * condition

    def margin_bytes(self, clip: Clip) -> int:
        """Room for a block replacement whose memory cannot be known."""
        sizes = self.sized(clip)
        return self.in_slots * (tuning.UNKNOWN_PATCH_WIDTHS - sizes.control) * sizes.width_bytes

    @property
    def cache_place(self) -> str | None:
        """Of two caches only one runs, but which is decided after the plan, so the more demanding counts."""
        return min((cache.place for cache in self.caches), key=("model", "auto", "cpu").index, default=None)

    def cache_memory(self, clip: Clip) -> CacheMemory:
        foreseeable = self.schedule and self.schedule.falling and self.schedule.steps > 0 and self.calls == 1
        run = CachedRun(
            *(clip.rows, clip.video, clip.audio, self.sizes.hidden, self.sizes.itemsize, self.latent_bytes(clip)),
            *(self.conditions, self.steps, self.schedule if foreseeable else None),
        )
        # A cache counts one call a step, so it is also asked about the longer run that has as many answers.
        as_many = self.steps * self.calls + tuning.TWICE_KEPT_STEPS * (self.calls - 1)
        needs = [cache.memory(run._replace(steps=n)) for cache in self.caches for n in {self.steps, as_many}]
        return CacheMemory(
            kept_bytes=max((need["kept_bytes"] for need in needs), default=0),
            working_bytes=max((need["working_bytes"] for need in needs), default=0),
            skipping_bytes=max((need["skipping_bytes"] for need in needs), default=0),
        )

    def latent_bytes(self, clip: Clip) -> int:
        return FP32 * (clip.video * self.sizes.patch + clip.audio * self.sizes.audio_patch)


def demand_of(model: Any, model_options: dict[str, Any]) -> Demand:
    """Of a model as it is patched. What the formulas cannot count of other packs' patches is named."""
    net, packs = model.get_model_object("diffusion_model"), declared(model_options).values()
    adapters, injections = found.bypass_adapters(model)
    parts, slots = found.replaced_parts(model), found.slot_replacements(model_options["transformer_options"])
    names = {id(module): path.rpartition(".")[2] for path, module in net.blocks.named_modules()}
    held = found.modules_held(slots, model)
    controls = [module for module in held if hasattr(module, "attn") and id(module) not in names]
    if sparse := found.has_sparse_node(model):  # whose replacements hold their own block, and nothing else
        holds = [(slot, found.modules_held([slot], model)) for slot in slots]
        slots = [slot for slot, own in holds if not own or any(id(module) not in names for module in own)]

    workspace = next((pack["attention_workspace"] for pack in packs if "attention_workspace" in pack), None)
    # A guider node that chunks attention fills the slot only where it is free, so the model's own holder decides.
    options = model.model_options if any("memory_mode" in pack for pack in packs) else model_options
    override = None if workspace else options["transformer_options"].get(OVERRIDE_SLOT)
    attentions = parts.get("attn"), None if sparse else override, replaced_attention()
    preferred = not (workspace or override or "attn" in parts) and will_prefer_attention(model)

    dtype = compute_dtype(model)
    sizes = Sizes.of(net, 0, dtype, model.load_device)
    # An attention that cannot be read is most often Sage, which also holds more than the other fast kernels.
    like_sage = (preferred or any(attentions)) and sizes.kernel == FUSED_KERNEL and not sizes.on_cpu
    adapted = {names.get(id(adapter.module)) for adapter in adapters} | set(parts)
    odd_adapters = injections or any(adapter.rank is None for adapter in adapters) or set(parts) & set(PROJECTIONS)
    gated = getattr(attention_of(net), "to_gate_compress", None) is not None
    sizes = replace(
        sizes.with_weights_of([net.blocks, *controls], dtype) if controls else sizes,
        kernel=SAGE if like_sage else sizes.kernel,
        override=FUSED if workspace or preferred else UNKNOWN * (override is not None),
        workspace=workspace,
        bypassed=tuple(name for name in PROJECTIONS if injections or name in adapted),
        plain_bypass=not odd_adapters,
        bypass_rank=max((adapter.rank or 0 for adapter in adapters), default=0),
        own_attention="attn" in parts or any(names.get(id(module)) == "attn" for module in held),
        own_block=bool("block" in parts or found.replaced_forward(model)),
        control=bool(controls),
        sparse=1 + gated if sparse and "attn" not in parts else 0,
    )
    odd_layout = any(
        layout_name(weight) and not format_bound(weight, sizes.itemsize) for weight in net.blocks.parameters()
    )
    # Weights in a format that is not kitchen's, such as GGUF.
    packed = any(not weight.is_floating_point() and not layout_name(weight) for weight in net.blocks.parameters())
    uncounted = [
        *_owned("another pack's attention", *attentions),
        *_owned("another pack's patch of the blocks", *(parts[kind] for kind in parts if kind != "attn"), *slots),
        *_owned("another node's patch of the model", *found.foreign_methods(model, "forward", "_forward")),
        *_owned("another node's patch of the model", *found.call_wrappers(model)),
        *_owned("another pack's placement of the weights", found.foreign_placement(model)),
        *["a bypass adapter that is not ComfyUI's own LoRA"] * (not all(adapter.exact for adapter in adapters)),
        *(f"another pack's injection ({key})" for key in injections),
        *["the attention that this checkpoint asks for"] * preferred,
        *["the memory that your model loader needs to unpack its weights"] * (packed or odd_layout),
    ]
    # A pack that chunks goes before one that only offers to switch chunking on.
    chunker = next((pack for key in ("memory_mode", "ways_to_run") for pack in packs if key in pack), None)
    demand = Demand(
        sizes,
        ways=chunker["ways_to_run"](model, model_options) if chunker else None,
        caches=tuple(
            DeclaredCache(pack["cache_place"], pack["cache_memory"]) for pack in packs if "cache_memory" in pack
        ),
        refiner=sizes.with_weights_of([net.token_refiner], dtype).format,
        in_slots=bool(slots),
        patch_bytes=sum(adapter.weight_bytes for adapter in adapters),
        window=found.window_frames(model_options),
        uncounted=tuple(dict.fromkeys(uncounted)),
    )
    return _with_merged_loras(demand, model, packed) if model.patches else demand


def _with_merged_loras(demand: Demand, model: Any, packed: bool) -> Demand:
    s, merged = demand.sizes, sorted(found.merged_weights(model), key=Tensor.numel, reverse=True)  # as they are loaded
    # Where the weights never leave their memory, the host keeps the original of each merged weight beside it.
    originals = [0, *accumulate(weight.nbytes * (model.load_device == model.offload_device) for weight in merged)]
    merges = [math.ceil(weight.numel() * _merging_bytes(weight, s)) for weight in merged]
    # A packed weight does not tell its size. It is unpacked, and then merged in fp32.
    unpacked = (1 + MERGING_COPIES) * FP32 * s.hidden * max(3 * s.inner, 2 * s.ffn)
    merging = unpacked if packed else max(merges, default=0)
    return replace(
        demand,
        patch_bytes=demand.patch_bytes + originals[-1],
        loading_bytes=math.ceil(ALLOWANCE * max([merging, *map(add, originals, merges)])),
        merging_bytes=merging,
        merges_at_each_use=packed,
    )


def _merging_bytes(weight: Tensor, s: Sizes) -> float:
    """For each value of `weight`, while the host merges a LoRA into it. A CPU merges in fp32."""
    known = format_bound(weight, s.itemsize)
    return known.merging if known and s.on_cpu else MERGING_COPIES * (FP32 if s.on_cpu else s.itemsize)


def _owned(kind: str, *patches: Any) -> Iterator[str]:
    return (f"{kind} ({owner(patch)})" for patch in patches if patch is not None)
