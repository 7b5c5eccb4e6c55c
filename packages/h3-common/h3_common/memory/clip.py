"""The rows of a clip, counted from shapes alone: the host's layout would build a position for each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import host

CHANNELS = 2  # of the sound

TextAndValues = tuple[int, Mapping[str, Any]]  # of a condition: the rows of its text, and its values


@dataclass(frozen=True)
class Clip:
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
