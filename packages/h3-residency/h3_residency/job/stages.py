"""The whole job: the peak VRAM and system RAM of each stage. H3 Fit sees one stage of it, and the planner all."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .. import host as codecs
from .. import tuning
from .._common import host
from .._common.memory import footprint
from .._common.memory.card import Card
from .._common.memory.plan import Budget, Scenario, cause_of
from .._common.memory.sizes import CHANNELS, Clip
from .._common.memory.tuning import ALLOWANCE, SLACK
from .._common.model.bounds import FUSED_KERNEL, ProjectionBound
from .._common.model.detect import compute_dtype
from . import codec_memory
from .codec_memory import PIXELS_A_LATENT, Load
from .lengths import FPS, LENGTHS, frames_of, lasting, longest_sampled

TEXT, REFERENCES, SAMPLING, VIDEO, AUDIO = NAMES = (
    "text_encoding",
    "reference_encoding",
    "sampling",
    "video_decoding",
    "audio_decoding",
)
ENCODING = TEXT, REFERENCES
PIXELS_A_ROW = 2 * PIXELS_A_LATENT  # of a frame's width or height
_NETWORKS = {TEXT: "the text encoder", SAMPLING: "the model", AUDIO: "the audio VAE"}
_INPUTS = {TEXT: "clip", AUDIO: "vae"}


@dataclass(frozen=True)
class JobStage:
    """An entry of the report's `stages`."""

    name: str
    fits: bool | None = None
    short_of: str | None = None  # "VRAM" or "RAM"
    vram_bytes: int | None = None  # the peak, with the weights that are there
    ram_bytes: int | None = None
    memory: str | None = None  # of the stage's device, which the next seven describe
    total_bytes: int | None = None
    used_by_others_bytes: int | None = None
    resident_weights_bytes: int | None = None
    cache_bytes: int | None = None
    working_bytes: int | None = None  # the stage's own tensors
    need_bytes: int | None = None  # all that must be there beside the weights, margins included
    room_bytes: int | None = None
    ram_need_bytes: int | None = None  # beyond what is in use now
    ram_room_bytes: int | None = None
    longest_frames: int | None = None  # of sampling, and of a decoding that does not fit
    remedy: str | None = None
    reason: str | None = None  # why it is not planned

    @property
    def peak_bytes(self) -> int:
        """The stage's one figure, on its bar and in every verdict: the need, and the weights that are there."""
        return (self.resident_weights_bytes or 0) + (self.need_bytes or 0)

    @property
    def overflows_device(self) -> bool:
        """A stage that does not fit is otherwise short of the system's RAM."""
        return self.room_bytes is not None and (self.need_bytes or 0) > self.room_bytes

    @property
    def title(self) -> str:
        return self.name.replace("_", " ")

    @property
    def network(self) -> str:
        return _NETWORKS.get(self.name, "the video VAE")


@dataclass(frozen=True)
class WholeJob:
    scenario: Scenario  # of sampling
    model: Any
    options: dict[str, Any]  # the `model_options` in force
    latent: Sequence[int]  # the video's shape
    conditions: Sequence[Mapping[str, Any]]  # the values of each
    encoder: Any = None  # the CLIP
    vae: Any = None
    may_be_split: bool = False  # whether another pack may hand the model the clip in parts
    # These differ only in a job that is supposed, to see whether it would fit.
    names: Sequence[str] = NAMES  # of the stages that are planned
    supposed: Callable[[Card], Card] = lambda card: card  # how each stage's device differs from the real one

    @cached_property
    def budget(self) -> Budget:
        return self.scenario.budget()

    @cached_property
    def stages(self) -> list[JobStage]:
        return [self._sampling() if name == SAMPLING else self._codec_stage(name) for name in self.names]

    @property
    def frames(self) -> int:
        return frames_of(self.scenario.clip.latent_frames)

    @property
    def failing(self) -> JobStage | None:
        """Sampling goes first: it is the stage that our nodes can mend."""
        failed = [stage for stage in self.stages if stage.fits is False]
        return min(failed, key=lambda stage: stage.name != SAMPLING, default=None)

    @property
    def certain(self) -> bool:
        """Whether the failing stage is sure to fail, or to break the user's limit. Any other is worth a try."""
        failed, card, budget = self.failing, self.scenario.card, self.budget
        if failed is None or failed.name != SAMPLING:  # an encoding has run by the time that it is planned
            return failed is not None and failed.name not in ENCODING
        if card.limit and budget.need + card.available - budget.room > card.limit:
            return True
        if self.scenario.demand.uncounted or self.may_be_split:  # another pack's code may need far less
            return False
        if not self.scenario.adjusts:
            return budget.need - budget.margin > budget.room
        return card.weights * (not card.offloads and not card.shared) + self._least_call_bytes() > card.total

    def longest(self, most: int = LENGTHS[-1]) -> int | None:
        """The most frames, up to `most`, at which every stage fits. None if no length does, or for a picture."""
        if not self.scenario.clip.audio:
            return None
        # Decoding needs more the longer the clip is, so the lengths that fit come first.
        decoding = self.only(*(name for name in self.names if name in (VIDEO, AUDIO)))
        count = bisect_right(LENGTHS, most)
        count = bisect_left(LENGTHS, True, hi=count, key=lambda frames: bool(decoding._lasting(frames).failing))
        frames = LENGTHS[count - 1] if count else None
        frames = longest_sampled(self.scenario, frames) if frames and SAMPLING in self.names else frames
        return frames if frames and not self._lasting(frames).failing else None

    def only(self, *names: str) -> "WholeJob":
        return replace(self, names=[name for name in self.names if name in names])

    def demanding(self, **changes: Any) -> "WholeJob":
        return replace(self, scenario=replace(self.scenario, demand=replace(self.scenario.demand, **changes)))

    def with_compiled_kernels(self) -> "WholeJob":
        blocks, sizes = self.model.get_model_object("diffusion_model").blocks, self.scenario.demand.sizes
        return self.demanding(sizes=replace(sizes, eager=False).with_weights_of([blocks], compute_dtype(self.model)))

    def on(self, supposed: Callable[[Card], Card]) -> "WholeJob":
        return replace(self, supposed=supposed, scenario=replace(self.scenario, card=supposed(self.scenario.card)))

    def framed(self, tall: int, wide: int) -> "WholeJob":
        """With frames of this many rows each way."""
        job = self._with_clip(replace(self.scenario.clip, frame_rows=tall * wide))
        return replace(job, latent=[*self.latent[:-2], 2 * tall, 2 * wide])

    def without_references(self) -> "WholeJob":
        clip, seen = self.scenario.clip, sum(text_rows_of(*shape) for shape in self.reference_shapes())
        bare = replace(clip, text=max(1, clip.text - seen), reference_video=0, reference_audio=0)
        return replace(self._with_clip(bare), conditions=())

    def _lasting(self, frames: int) -> "WholeJob":
        return self._with_clip(lasting(self.scenario.clip, frames))

    def _with_clip(self, clip: Clip) -> "WholeJob":
        return replace(self, scenario=replace(self.scenario, clip=clip))

    def _least_call_bytes(self) -> int:
        """What a model call holds for certain: in the leanest way, on the leanest host and kernels, with no margin."""
        sizes = replace(self.scenario.demand.sizes, eager=False, kernel=FUSED_KERNEL, workspace=None, bypassed=())
        demand = replace(self.scenario.demand, sizes=replace(sizes, format=ProjectionBound(sizes.itemsize)))
        needed = footprint.lasting_bytes(demand.sized(self.scenario.clip))  # the rest that lasts, later hosts free
        return min(way["peak_bytes"] - way["lasting_bytes"] + needed for way in demand.ways_for(self.scenario.clip))

    def reference_shapes(self) -> Iterator[Sequence[int]]:
        """Of the latent of each picture and video. Entries of a conditioning share their references."""
        listed = [values.get(key) or () for values in self.conditions for key in ("minimax_keyframes", "minimax_refs")]
        for part in {id(part): part for parts in listed for part in parts}.values():
            if part.get("latent_h"):
                yield part.get("latent_t") or 1, part["latent_h"], part["latent_w"]
            elif part.get("latent") is not None:
                yield part["latent"].shape[-3:]

    def _sampling(self) -> JobStage:
        budget = self.budget
        stage = self._stage(SAMPLING, self.scenario.card, budget.need, budget.room, budget.ram_need, budget.resident)
        return replace(stage, cache_bytes=budget.cache, working_bytes=budget.activations + budget.sampler)

    def _codec_stage(self, name: str) -> JobStage:
        if reason := self._absence(name):
            return JobStage(name, reason=reason)
        try:
            card, load = self.supposed(Card.of((self.encoder if name == TEXT else self.vae).patcher)), self._load(name)
        except Exception as error:  # noqa: BLE001  (a newer host or another pack may have built the network otherwise)
            return JobStage(name, reason=f"its model cannot be read ({cause_of(error)})")
        # The audio VAE has only one form, and the host puts it on the same device as the video VAE.
        weights, clip = tuning.AUDIO_VAE_BYTES if name == AUDIO else card.weights, self.scenario.clip
        card = replace(card, weights=weights, host_estimate=lambda _: load.host_estimate or 0)
        working = math.ceil(ALLOWANCE * (load.device + load.ram * card.shared))
        need, ram = (working, 0) if card.shared else (working + SLACK, math.ceil(ALLOWANCE * load.ram))
        reserve = max(card.own_reserve, need * (load.host_estimate is None and not card.dynamic))
        room, resident = card.available - card.loads(clip, reserve), card.resident(clip, reserve, need)
        return replace(self._stage(name, card, need, room, ram, resident), working_bytes=working)

    def _absence(self, name: str) -> str | None:
        """Why a stage is not planned."""
        if name == REFERENCES and not any(self.reference_shapes()):
            return "there is no picture or video among the references"
        given, attribute = (self.encoder, "cond_stage_model") if name == TEXT else (self.vae, "first_stage_model")
        network = getattr(given, attribute, None)
        if network is None and given is not None:
            return f"a {type(given).__name__} has no weights that ComfyUI loads"
        if network is None or (name != AUDIO and codecs.h3_codec(network) == "audio"):
            return f"{_INPUTS.get(name, 'the video vae')} is not connected"
        return "there is no sound" if name == AUDIO and not self.scenario.clip.audio else None

    def _load(self, name: str) -> Load:
        clip, references = self.scenario.clip, list(self.reference_shapes())
        shape = [*self.latent[:2], clip.latent_frames, *self.latent[-2:]]
        if name == TEXT:
            network, patches = self.encoder.cond_stage_model, max((h * w for _, h, w in references), default=0)
            return codec_memory.text_encoding(network, clip.text, patches, self.encoder.patcher.load_device)
        if name == REFERENCES:
            return codec_memory.reference_encoding(self.vae, references)
        if name == VIDEO:
            return codec_memory.video_decoding(self.vae, shape)
        load = codec_memory.audio_decoding(clip.audio // CHANNELS, self.vae.device.type == "cpu")
        return load._replace(ram=load.ram + codec_memory.frame_bytes(shape))  # the frames may be waiting in RAM

    def _stage(self, name: str, card: Card, need: int, room: int, ram: int, resident: int) -> JobStage:
        if card.unread:
            return JobStage(name, need_bytes=need, reason=f"the device's memory cannot be read: {card.unread}")
        resident = resident_beside(card, resident, need)
        # Dynamic VRAM reads weights from their files. Any other model that has to leave the card moves into RAM.
        movable = [patcher for patcher in host.memory.loaded_models() if not patcher.is_dynamic()]
        on_card = sum(int(patcher.loaded_size()) for patcher in movable if patcher.load_device.type != "cpu")
        ram_need = ram if card.shared else ram + max(0, on_card - max(0, card.available - need))
        patchers = [self.model, *(holder.patcher for holder in (self.encoder, self.vae) if hasattr(holder, "patcher"))]
        in_ram = sum(int(patcher.model_size()) for patcher in patchers if not patcher.is_dynamic())
        short_of = card.memory if need > room else "RAM" if ram_need > card.free_ram else None
        return JobStage(
            name,
            fits=short_of is None,
            short_of=short_of,
            vram_bytes=0 if card.shared else need + resident,
            ram_bytes=need + resident if card.shared else ram + max(0, in_ram - resident * (not card.dynamic)),
            memory=card.memory,
            total_bytes=card.total,
            used_by_others_bytes=card.total - card.available,
            resident_weights_bytes=resident,
            cache_bytes=0,
            need_bytes=need,
            room_bytes=room,
            ram_need_bytes=ram_need,
            ram_room_bytes=card.free_ram,
        )


def resident_beside(card: Card, resident: int, need: int) -> int:
    """The part of `resident` weights that is left when a stage takes all of its `need`, margins included."""
    return max(0, min(resident, card.available - need)) if card.dynamic else resident


def text_rows_of(latent_frames: int, height: int, width: int) -> int:
    """What a reference adds to the text: the encoder sees a picture, or of a video a pair of frames for each second."""
    return -(-frames_of(latent_frames) // FPS) * (height // 2) * (width // 2)
