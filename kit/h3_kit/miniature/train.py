"""Train a miniature by flow matching: `hatch run train [name]`."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from .. import weights
from . import HELD_OUT, MINIATURE, THIRD, batched_forward, checkpoint, clips
from .muon import Muon


@dataclass(frozen=True)
class Recipe:
    widths: weights.Widths
    blocks: int
    seed: int
    steps: int
    learning_rate: float


RECIPES = {
    MINIATURE: Recipe(weights.SMALL, blocks=12, seed=1, steps=2200, learning_rate=0.012),
    HELD_OUT: Recipe(weights.Widths(160, 4, 32, 160), blocks=10, seed=2, steps=2000, learning_rate=0.009),
    THIRD: Recipe(weights.SMALL, blocks=12, seed=3, steps=2000, learning_rate=0.012),
}
# Batch, latent frames, height, width, audio ticks. Several sizes teach it to scale.
BATCHES = [(5, 7, 8, 8, 37), (2, 7, 12, 12, 37), (5, 7, 8, 8, 37), (10, 2, 8, 8, 8), (5, 7, 8, 8, 37)]
EMPTY_PROMPT_SHARE = 0.1  # so that CFG has something to subtract


def batch(step: int, rng: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Clean video, clean audio and prompt embeddings."""
    size, frames, height, width, ticks = BATCHES[step % len(BATCHES)]
    prompts = [clips.PROMPTS[i] for i in torch.randint(len(clips.PROMPTS), (size,), generator=rng)]
    video, audio = zip(*(clips.draw(p, frames, height, width, ticks, rng) for p in prompts), strict=True)
    said = [clips.EMPTY_PROMPT if torch.rand((), generator=rng) < EMPTY_PROMPT_SHARE else p for p in prompts]
    return torch.stack(video), torch.stack(audio), torch.stack([clips.embed(p) for p in said])


def noised(clean: Tensor, sigma: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """The latent at `sigma` `[batch]`, and the velocity that leads there."""
    target = torch.randn(clean.shape, generator=rng) - clean
    return clean + sigma.view(-1, *[1] * (clean.dim() - 1)) * target, target


def train(recipe: Recipe) -> Any:
    net = weights.build(recipe.widths, recipe.blocks, recipe.seed, gate_std=0).requires_grad_()
    rng = torch.Generator().manual_seed(recipe.seed)
    named = dict(net.named_parameters())
    matrices = [name for name in named if name.endswith(("_proj.weight", "fc1.weight", "fc2.weight"))]
    muon = Muon(named.pop(name) for name in matrices)
    adam = torch.optim.AdamW(named.values(), betas=(0.9, 0.97), weight_decay=0, fused=True)
    started = time.monotonic()
    for step in range(recipe.steps):
        video, audio, text = batch(step, rng)
        base = (torch.randperm(len(text), generator=rng) + torch.rand(len(text), generator=rng)) / len(text)
        base = base**1.5  # the shifts leave few samples at low noise
        video, video_target = noised(video, batched_forward.shifted(base, batched_forward.VIDEO_SHIFT), rng)
        audio, audio_target = noised(audio, batched_forward.shifted(base, batched_forward.AUDIO_SHIFT), rng)
        video_out, audio_out = batched_forward.velocity(net, video, audio, text, base)
        video_loss, audio_loss = F.mse_loss(video_out, video_target), F.mse_loss(audio_out, audio_target)
        net.zero_grad()
        (video_loss + 0.5 * audio_loss).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        rate = recipe.learning_rate * min((step + 1) / 30, 1, 1.5 * (1 - step / recipe.steps))
        adam.param_groups[0]["lr"] = rate / 2
        adam.step()
        muon.step(rate)
        if step % 50 == 1:
            seconds = time.monotonic() - started
            print(
                f"step {step}: video {video_loss.item():.3f}, audio {audio_loss.item():.3f}, {seconds:.0f} s",
                flush=True,
            )
    return net


def save(net: Any, path: Path) -> None:
    """Parameters in fp16. The time table and the rope frequencies stay fp32: rounding would roughen their curves."""
    state = {name: p.detach().half() for name, p in net.named_parameters()} | dict(net.named_buffers())
    save_file(state, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default=MINIATURE, choices=RECIPES)
    parser.add_argument("--out", type=Path, help="where to write the weights (default: over the committed ones)")
    args = parser.parse_args()
    save(train(RECIPES[args.name]), args.out or checkpoint(args.name))


if __name__ == "__main__":
    main()
