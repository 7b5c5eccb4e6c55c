"""The miniature's fixed maps in the shape of a CLIP and of VAEs, so that the host's own H3 nodes can use them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import clips

_SCALE = 16  # pixels to one of the latent


@dataclass(frozen=True)
class TextEncoder:
    width: int

    def tokenize(self, text: str, **_: Any) -> clips.Prompt:
        return clips.parse(text) if text.strip() else clips.EMPTY_PROMPT

    def encode_from_tokens_scheduled(self, tokens: clips.Prompt) -> list[Any]:
        return [[clips.embed(tokens, self.width)[None], {}]]


@dataclass(frozen=True)
class VideoDecoder:
    pictures: Callable[[Tensor], Tensor]  # latent `[1, 24, t, h, w]` to RGB `[t, h, w, 3]`

    def decode(self, latent: Tensor) -> Tensor:
        """`[frames, height, width, 3]`. H3 packs 5 frames into the latent's first 2, and each 17 more into 5."""
        frames, height, width = latent.shape[2:]
        size = (5 + (frames - 2) * 17 // 5, height * _SCALE, width * _SCALE)
        rgb = self.pictures(latent.float().cpu()).movedim(-1, 0)[None]
        return torch.nn.functional.interpolate(rgb, size, mode="trilinear")[0].movedim(0, -1)


class AudioDecoder:
    audio_sample_rate = clips.SAMPLE_RATE

    def decode(self, latent: Tensor) -> Tensor:
        """`[1, samples, 2]`."""
        return clips.waveform(latent.float().cpu()).T[None]


def preview(video: Tensor) -> Tensor:
    """Real H3's latent in rough colours, by the factors of the host's live preview."""
    from comfy.latent_formats import MiniMaxH3Video

    rgb = video[0].movedim(0, -1) @ torch.tensor(MiniMaxH3Video.latent_rgb_factors)
    return ((rgb + torch.tensor(MiniMaxH3Video.latent_rgb_factors_bias) + 1) / 2).clamp(0, 1)


DECODERS = {"video": VideoDecoder(clips.pictures), "audio": AudioDecoder(), "preview": VideoDecoder(preview)}
