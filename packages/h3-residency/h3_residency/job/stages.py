"""The whole job: the peak VRAM and system RAM of each stage. H3 Fit sees one stage of it, and the planner all."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .. import host as codecs
from .. import tuning
from .._common import host
from .._common.memory import footprint
from .._common.memory.budget import Budget, Scenario
from .._common.memory.card import Card
from .._common.memory.clip import CHANNELS, Clip
from .._common.memory.formats import Bounds
from .._common.memory.plan import cause_of
from .._common.memory.tuning import SLACK
from .._common.model.detect import compute_dtype
from .._common.model.kernels import FUSED_KERNEL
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
    freed_bytes: tuple[int, int] = (0, 0)  # of VRAM and of RAM, which other programs give back
    limits_every_stage: bool = False  # H3 Fit's limit holds only while the model samples

    @cached_property
    def budget(self) -> Budget:
        return self.scenario.budget()

    @cached_property
    def stages(self) -> list[JobStage]:
        planners = self._text, self._references, self._sampling, self._video, self._audio
        return [_unless_unreadable(*each) for each in zip(NAMES, planners, strict=True) if each[0] in self.names]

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

    def freed(self, vram: int = 0, ram: int = 0) -> "WholeJob":
        job = replace(self, freed_bytes=(vram, ram))
        card = job._after_freeing(self.scenario.card.within(0)).within(self.scenario.card.limit)
        return replace(job, scenario=replace(self.scenario, card=card))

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
        sizes = self.scenario.demand.sizes
        lean = replace(sizes, eager=False, format=Bounds(sizes.itemsize), kernel=FUSED_KERNEL, workspace=None)
        demand = replace(self.scenario.demand, sizes=replace(lean, bypassed=()))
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

    def _text(self) -> JobStage:
        network = getattr(self.encoder, "cond_stage_model", None)
        if network is None:
            return JobStage(TEXT, reason=_absent("clip", self.encoder))
        patcher, patches = self.encoder.patcher, max((h * w for _, h, w in self.reference_shapes()), default=0)
        load = codec_memory.text_encoding(network, self.scenario.clip.text, patches, patcher.load_device)
        # The host estimates nothing for this encoder, and so fills the card with its weights.
        estimate = None if hasattr(network, "memory_estimation_function") else 0
        return self._beside_sampling(TEXT, self._card(patcher), load, estimate)

    def _references(self) -> JobStage:
        shapes = list(self.reference_shapes())
        if not shapes:
            return JobStage(REFERENCES, reason="there is no picture or video among the references")
        if not self._decodes_video:
            return JobStage(REFERENCES, reason=_absent("the video vae", self.vae))
        pixels = [[1, 3, frames_of(t), h * PIXELS_A_LATENT, w * PIXELS_A_LATENT] for t, h, w in shapes]
        estimate = max(self.vae.memory_used_encode(shape, self.vae.vae_dtype) for shape in pixels)
        # The frames as they were loaded and as they were resized, and two copies of one reference on its way in.
        frames = [codec_memory.frame_bytes(shape) for shape in shapes]
        load = codec_memory.by_the_host(estimate, 2 * sum(frames) + 2 * max(frames), self.vae.device)
        return self._beside_sampling(REFERENCES, self._card(self.vae.patcher), load)

    def _video(self) -> JobStage:
        if not self._decodes_video:
            return JobStage(VIDEO, reason=_absent("the video vae", self.vae))
        vae, shape = self.vae, self._shape
        estimate = vae.memory_used_decode(shape, vae.vae_dtype)
        if not codecs.is_h3_video_vae(vae.first_stage_model):
            load = codec_memory.by_the_host(estimate, 2 * codec_memory.frame_bytes(shape), vae.device)
        else:
            load = codec_memory.video_decoding(vae, shape)
        return self._beside_sampling(VIDEO, self._card(vae.patcher), load, estimate)

    def _audio(self) -> JobStage:
        if getattr(self.vae, "first_stage_model", None) is None:
            return JobStage(AUDIO, reason=_absent("vae", self.vae))
        if not self.scenario.clip.audio:
            return JobStage(AUDIO, reason="there is no sound")
        # The audio VAE has only one form, and the host puts it on the same device as the video VAE.
        card = replace(self._card(self.vae.patcher), weights=tuning.AUDIO_VAE_BYTES)
        load = codec_memory.audio_decoding(self.scenario.clip.audio // CHANNELS, self.vae.device.type == "cpu")
        frames = codec_memory.frame_bytes(self._shape)  # which may be decoded first, and then wait in RAM
        return self._beside_sampling(AUDIO, card, load._replace(ram=load.ram + frames))

    def _beside_sampling(self, name: str, card: Card, load: Load, estimate: float | None = None) -> JobStage:
        """The host keeps weights out of `estimate` bytes. Without one they are taken to leave enough room."""
        need, clip = load.device + (load.ram if card.shared else SLACK), self.scenario.clip
        card = replace(card, host_estimate=lambda _: estimate or 0)
        reserve = max(card.own_reserve, need * (estimate is None and not card.dynamic))
        room, resident = card.available - card.loads(clip, reserve), card.resident(clip, reserve, need)
        stage = self._stage(name, card, need, room, 0 if card.shared else load.ram, resident)
        return replace(stage, working_bytes=load.device)

    def _stage(self, name: str, card: Card, need: int, room: int, ram: int, resident: int) -> JobStage:
        if card.unread:
            return JobStage(name, need_bytes=need, reason=f"the device's memory cannot be read: {card.unread}")
        resident = resident_beside(card, resident, need)
        # Dynamic VRAM reads weights from their files. Any other model that has to leave the card moves into RAM.
        movable = [patcher for patcher in host.memory.loaded_models() if not patcher.is_dynamic()]
        on_card = sum(int(patcher.loaded_size()) for patcher in movable if patcher.load_device.type != "cpu")
        ram_need = ram if card.shared else ram + max(0, on_card - max(0, card.available - need))
        in_ram = sum(int(patcher.model_size()) for patcher in self._patchers() if not patcher.is_dynamic())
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

    @property
    def _decodes_video(self) -> bool:
        network = getattr(self.vae, "first_stage_model", None)
        return network is not None and not codecs.is_h3_audio_vae(network)

    def _card(self, patcher: Any) -> Card:
        card = Card.of(patcher, 1, lambda _: 0)
        limit = self.scenario.card.limit * (self.limits_every_stage and patcher.load_device == self.model.load_device)
        return self._after_freeing(card).within(limit)

    def _after_freeing(self, card: Card) -> Card:
        vram, ram = self.freed_bytes
        available = min(card.total, card.available + (ram if card.shared else vram))
        return replace(card, available=available, free_ram=card.free_ram + ram)

    def _patchers(self) -> Iterator[Any]:
        yield self.model
        yield from (holder.patcher for holder in (self.encoder, self.vae) if hasattr(holder, "patcher"))

    @property
    def _shape(self) -> list[int]:
        return [*self.latent[:2], self.scenario.clip.latent_frames, *self.latent[-2:]]


def resident_beside(card: Card, resident: int, need: int) -> int:
    """The part of `resident` weights that is left when a stage takes all of its `need`, margins included."""
    return max(0, min(resident, card.available - need)) if card.dynamic else resident


def text_rows_of(latent_frames: int, height: int, width: int) -> int:
    """What a reference adds to the text: the encoder sees a picture, or of a video a pair of frames for each second."""
    return -(-frames_of(latent_frames) // FPS) * (height // 2) * (width // 2)


def _unless_unreadable(name: str, planner: Callable[[], JobStage]) -> JobStage:
    try:
        return planner()
    except Exception as error:  # noqa: BLE001  (a newer host or another pack may have built the network otherwise)
        return JobStage(name, reason=f"its model cannot be read ({cause_of(error)})")


def _absent(name: str, given: Any) -> str:
    if given is None or hasattr(given, "patcher"):
        return f"{name} is not connected"
    return f"a {type(given).__name__} has no weights that ComfyUI loads"
