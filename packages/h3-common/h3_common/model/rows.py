"""Where the two streams lie in the packed sequence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

STREAMS = ("video", "audio")  # the order of the model's inputs and outputs
STREAM_WORDS = ("picture", "sound")  # a video maker's words for them


class Rows(NamedTuple):
    """Row counts of the streams being sampled. Text and references come first, then audio, then video."""

    video: int
    audio: int

    @classmethod
    def of(cls, latents: Sequence[Tensor] | Tensor, patch_size: Sequence[int]) -> "Rows":
        """From video `[1, c, t, h, w]` and audio `[1, c, 2, ticks]`, or from the image model's one tensor.

        Odd sizes are padded up to a patch.
        """
        video, *audio = [latents] if isinstance(latents, Tensor) else latents
        patches = (math.ceil(size / patch) for size, patch in zip(video.shape[2:], patch_size, strict=True))
        return cls(math.prod(patches), sum(math.prod(each.shape[2:]) for each in audio))

    def target(self, hidden: Tensor) -> Tensor:
        """The view of `[rows, hidden]` that reaches the output: both streams, no text and no references."""
        return hidden[-sum(self) :]

    def split(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the video and the audio rows, of the whole sequence or of its target part."""
        return hidden[-self.video :], hidden[-sum(self) : -self.video]

    def streams(self, hidden: Tensor) -> list[Tensor]:
        """Those of `split` that have rows: the image model makes no sound."""
        return [stream for stream in self.split(hidden) if len(stream)]
