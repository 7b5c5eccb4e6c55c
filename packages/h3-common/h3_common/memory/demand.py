"""What a clip asks of the device besides the weights: the stock model's needs, and what our packs declare."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..model.bounds import FP32, ProjectionBound
from ..model.schedule import Schedule
from ..run.declarations import CachedRun, CacheMemory, Way, WayFinder
from . import footprint, tuning
from .clip import Clip
from .sizes import Sizes

_LAYOUT_BYTES = 40  # a row of the host's layout: three float64 positions, an index and a flag


class DeclaredCache(NamedTuple):
    place: str
    memory: Callable[[CachedRun], CacheMemory]


@dataclass(frozen=True)
class Demand:
    sizes: Sizes  # of the model: the rows are filled in for each clip
    ways: WayFinder | None = None  # None: the model runs stock
    caches: tuple[DeclaredCache, ...] = ()
    steps: int = tuning.USUAL_STEPS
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
