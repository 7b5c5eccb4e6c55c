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
class FixedText(TextEncoder):
    """Reads one prompt whatever the text, so that a workflow written for real H3 can keep its own."""

    prompt: clips.Prompt

    def tokenize(self, text: str, **_: Any) -> clips.Prompt:
        return self.prompt


@dataclass(frozen=True)
class VideoDecoder:
    pictures: Callable[[Tensor], Tensor]  # latent `[1, 24, t, h, w]` to RGB `[t, h, w, 3]`

    def decode(self, latent: Tensor) -> Tensor:
        """`[frames, height, width, 3]`. H3 packs 5 frames into the latent's first 2, and each 17 more into 5."""
        frames, height, width = latent.shape[2:]
        size = (5 + (frames - 2) * 17 // 5, height * _SCALE, width * _SCALE)
        rgb = self.pictures(latent.float().cpu()).movedim(-1, 0)[None]
        return torch.nn.functional.interpolate(rgb, size, mode="trilinear")[0].movedim(0, -1)


class VideoVAE(VideoDecoder):
    def encode(self, image: Tensor) -> Tensor:
        """A picture or a video `[frames, height, width, 3]` as a latent, for a keyframe or a reference."""
        frames = 1 if len(image) == 1 else 2 + (len(image) - 5) * 5 // 17
        taken = image[torch.linspace(0, len(image) - 1, frames).long()]
        return clips.from_pictures(torch.nn.functional.avg_pool2d(taken.movedim(-1, 1), _SCALE).movedim(1, -1))


class AudioDecoder:
    audio_sample_rate = clips.SAMPLE_RATE

    def decode(self, latent: Tensor) -> Tensor:
        """`[1, samples, 2]`."""
        return clips.waveform(latent.float().cpu()).T[None]


def still(prompt: clips.Prompt) -> Tensor:
    """A picture `[1, 128, 128, 3]` of the prompt's blob, where its path starts."""
    video, _ = clips.draw(prompt, frames=1, height=128, width=128, ticks=1, rng=torch.Generator().manual_seed(0))
    return clips.pictures(video[None])


def preview(video: Tensor) -> Tensor:
    """Real H3's latent in rough colours, by the factors of the host's live preview."""
    from comfy.latent_formats import MiniMaxH3Video

    rgb = video[0].movedim(0, -1) @ torch.tensor(MiniMaxH3Video.latent_rgb_factors)
    return ((rgb + torch.tensor(MiniMaxH3Video.latent_rgb_factors_bias) + 1) / 2).clamp(0, 1)


DECODERS = {"video": VideoVAE(clips.pictures), "audio": AudioDecoder(), "preview": VideoDecoder(preview)}
