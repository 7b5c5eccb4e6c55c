"""What a clip asks of the device besides the weights: the stock model's needs, and what our packs declare."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from ..host.patches import keyed_wrappers, merged_weights, window_frames
from ..model.schedule import Schedule
from ..run.declarations import PACKS_KEY, CacheMemory, Way, Ways, declared
from . import footprint, tuning
from .attention import FP32, FUSED_KERNEL
from .clip import Clip
from .patches import Patches, packed_weights
from .sizes import Sizes, network_formats, refiner_format

STOCK = "stock"
_LAYOUT_BYTES = 40  # a row of the host's layout: three float64 positions, an index and a flag


class Cache(NamedTuple):
    place: str
    memory: Callable[..., CacheMemory]


@dataclass(frozen=True)
class Demand:
    sizes: Sizes  # of the model: the rows are filled in for each clip
    ways: Ways | None = None  # None: the model runs stock
    memory_mode: str = STOCK  # as it is set
    caches: tuple[Cache, ...] = ()
    steps: int = tuning.USUAL_STEPS
    schedule: Schedule | None = None  # inside a run
    calls: int = 1  # of the model in a step, for each condition
    conditions: int = 1
    sampler_latents: int = tuning.SAMPLER_LATENTS
    ram_latents: int = 0  # that the sampler keeps in the system's RAM, where that is not the device's memory
    networks: tuple[dict[str, Any], ...] = ()  # how `sizes` differ for the model and for a control network
    refiner: dict[str, Any] = field(default_factory=dict)  # how they differ for the text refiner
    in_slots: bool = False  # whether another pack has a replacement in a block's slot
    patch_bytes: int = 0  # what LoRAs keep on the device
    merging_bytes: int = 0  # what merging a LoRA into one weight holds
    uncounted: tuple[str, ...] = ()
    merges_at_each_use: bool = False  # whether the weights' own format has a LoRA merged within a model call
    window: int = 0  # the latent frames of a context window, or 0
    owners: dict[str, str] = field(default_factory=dict)  # who has replaced a block, its `attn` or its `mlp`
    may_be_split: bool = False  # whether another pack stands where it could hand the model the clip in parts

    @classmethod
    def of(cls, model: Any, model_options: dict[str, Any]) -> "Demand":
        packs = declared(model_options).values()
        patches, merged = Patches.of(model, model_options), merged_weights(model)
        sizes = Sizes.patched(model, patches)
        # A pack that chunks goes before one that only offers to switch chunking on.
        chunker = next((pack for key in ("memory_mode", "ways_to_run") for pack in packs if key in pack), None)
        # Where the weights never leave their memory, the host keeps the original of each merged weight beside it.
        originals = sum(weight.nbytes for weight in merged) if model.load_device == model.offload_device else 0
        largest = max(map(Tensor.numel, merged), default=0)
        merging = tuning.MERGING_COPIES * (FP32 if sizes.on_cpu else sizes.itemsize) * largest
        if packed := bool(merged and packed_weights(model)):
            # A packed weight does not tell its size. It is unpacked, and then merged in fp32.
            merging = (1 + tuning.MERGING_COPIES) * FP32 * sizes.hidden * max(3 * sizes.inner, 2 * sizes.ffn)
        around = keyed_wrappers(model, "outer_sample", "sampler_sample", "predict_noise")
        return cls(
            sizes,
            ways=chunker["ways_to_run"](model=model, model_options=model_options) if chunker else None,
            memory_mode=chunker.get("memory_mode", "auto") if chunker else STOCK,
            caches=tuple(Cache(pack["cache_place"], pack["cache_memory"]) for pack in packs if "cache_memory" in pack),
            networks=network_formats(model, patches),
            refiner=refiner_format(model),
            in_slots=patches.in_slots,
            patch_bytes=patches.adapter_bytes + originals,
            merging_bytes=merging,
            uncounted=patches.uncounted,
            merges_at_each_use=packed,
            window=window_frames(model_options),
            owners=patches.owners,
            may_be_split=any(not str(key).startswith(PACKS_KEY) for key, _ in around),
        )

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

        def listed(sizes: Sizes) -> list[Way]:
            return self.ways(**vars(sizes)) if self.ways else [stock_way(sizes)]

        sizes = self.sized(clip)
        ways = listed(sizes)
        # The sizes join a control network's way of running with the hungriest format, but the networks take turns.
        turns = [
            {(way["mode"], way["chunk_tokens"]): way["peak_bytes"] for way in listed(replace(sizes, **turn))}
            for turn in self.networks
        ]
        for way in ways if turns else ():
            way["peak_bytes"] = max(turn.get((way["mode"], way["chunk_tokens"]), way["peak_bytes"]) for turn in turns)
        return ways

    def certain_bytes(self, clip: Clip) -> int:
        """What a model call holds at the least: in the leanest way, with fused kernels and no allowance."""
        fused = replace(self.sizes, eager=0, scores=FUSED_KERNEL, workspace=None, cast=0, dequantised=0, bypassed=())
        return min(way["peak_bytes"] for way in replace(self, sizes=fused, networks=()).ways_for(clip))

    def activation_bytes(self, clip: Clip, way: Way) -> int:
        """The peak of one model call, computed or skipped."""
        sizes = self.sized(clip)
        lasting = footprint.lasting_bytes(sizes) + footprint.dead_embedding_bytes(sizes) * (not chunks_blocks(way))
        widths = tuning.CONTROL_WIDTHS if sizes.control else tuning.REPLACEMENT_WIDTHS * self.in_slots
        between_blocks = max(widths * sizes.width_bytes, self.cache_memory(self.called(clip))["skipping_bytes"])
        peak = max(way["peak_bytes"], lasting + between_blocks)
        first_step = peak - footprint.timestep_bytes(sizes)  # the smallest call of a run
        # Just before the call, the host casts the latent to the compute type.
        cast = sizes.video * sizes.patch * sizes.itemsize * (sizes.itemsize < FP32)
        return max(math.ceil(tuning.ALLOWANCE * first_step), peak + cast)

    def refining_bytes(self, clip: Clip) -> int:
        """Before the first step the host refines the text, in blocks that no pack chunks."""
        sizes = replace(self.sizes, rows=max(1, clip.text), workspace=None, override=0, **self.refiner)
        block = footprint.whole_block_bytes(
            sizes, sizes.rows, footprint.attention_bytes(sizes, sizes.heads, sizes.rows)
        )
        return math.ceil(tuning.ALLOWANCE * (2 * sizes.width_bytes + block))

    def sampler_bytes(self, clip: Clip) -> int:
        """What the sampler holds while the model runs: fp32 latents, and each condition's text and layout."""
        latents = self.sampler_latents + tuning.CONDITION_LATENTS * (self.conditions - 1)
        latents += tuning.WINDOW_LATENTS * self.conditions * bool(self.window)
        condition = 2 * clip.text * self.sizes.hidden * self.sizes.itemsize + _LAYOUT_BYTES * clip.rows
        return latents * self.latent_bytes(clip) + self.conditions * condition

    def margin_bytes(self, clip: Clip) -> int:
        """Room for a block replacement whose memory cannot be known."""
        sizes = self.sized(clip)
        return self.in_slots * max(0, tuning.UNKNOWN_PATCH_WIDTHS - sizes.held) * sizes.width_bytes

    @property
    def cache_place(self) -> str | None:
        """Of two caches only one runs, but which is decided after the plan, so the more demanding counts."""
        return next(
            (place for place in ("model", "auto", "cpu") for cache in self.caches if cache.place == place), None
        )

    def cache_memory(self, clip: Clip) -> CacheMemory:
        run: dict[str, Any] = {
            "rows": clip.rows,
            "target_rows": clip.video + clip.audio,
            "audio_rows": clip.audio,
            "row_bytes": self.sizes.hidden * self.sizes.itemsize,
            "latent_bytes": self.latent_bytes(clip),
            "conditions": self.conditions,
        }
        if self.schedule and self.schedule.falling and self.schedule.steps > 0 and self.calls == 1:
            run["schedule"] = asdict(self.schedule)
        # A cache counts one call a step, so it is also asked about the longer run that has as many answers.
        as_many = self.steps * self.calls + tuning.TWICE_KEPT_STEPS * (self.calls - 1)
        needs = [cache.memory(**run, steps=steps) for cache in self.caches for steps in {self.steps, as_many}]
        return CacheMemory(
            kept_bytes=max((need["kept_bytes"] for need in needs), default=0),
            working_bytes=max((need["working_bytes"] for need in needs), default=0),
            skipping_bytes=max((need["skipping_bytes"] for need in needs), default=0),
        )

    def latent_bytes(self, clip: Clip) -> int:
        return FP32 * (clip.video * self.sizes.patch + clip.audio * self.sizes.audio_patch)


def stock_way(sizes: Sizes) -> Way:
    return Way(mode=STOCK, chunk_tokens=0, peak_bytes=footprint.peak_bytes(sizes), host_bytes=0, uncounted=[])


def chunks_blocks(way: Way) -> bool:
    return way["mode"] not in (STOCK, "normal")
