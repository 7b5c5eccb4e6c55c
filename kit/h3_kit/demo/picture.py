"""The side-by-side picture: frames of each clip, and where its picture and sound differ from the first's."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..sampling import Clip

_FRAMES = 4


def draw(clips: dict[str, Clip], pictures: Callable[[Tensor], Tensor], title: str, path: Path) -> None:
    """One row for each clip, by its label. All rows share each scale, so that they can be compared by eye."""
    stock = next(iter(clips.values()))
    frames, height, width = stock.video.shape[2:]
    chosen = torch.linspace(0, frames - 1, _FRAMES).round().long()
    video_errors = [(clip.video - stock.video)[0].square().mean((0, 1)).sqrt() for clip in clips.values()]
    audio_errors = [(clip.audio - stock.audio)[0].square().mean(1).sqrt() for clip in clips.values()]

    figure = Figure(figsize=(11, 0.8 + len(clips) * (0.15 + 1.55 * height / width)), dpi=100, layout="constrained")
    figure.suptitle(title, fontsize="medium", parse_math=False)
    grid = figure.subplots(len(clips), _FRAMES + 2, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (label, clip) in enumerate(clips.items()):
        for axes, frame in zip(grid[row], pictures(clip.video.float())[chosen], strict=False):
            axes.imshow(frame.numpy(), interpolation="bicubic")
        grid[row, 0].set_ylabel(label, rotation=0, ha="right", va="center", fontsize="small")
        for axes, errors in zip(grid[row, _FRAMES:], (video_errors, audio_errors), strict=True):
            top = max(float(error.max()) for error in errors) or 1.0
            axes.imshow(errors[row].numpy(), cmap="magma", vmin=0, vmax=top, extent=(0, width, 0, height))
    headings = [f"{100 * index // max(frames - 1, 1)}% of the clip" for index in chosen.tolist()]
    for axes, heading in zip(grid[0], [*headings, "video error", "audio error"], strict=True):
        axes.set_title(heading, fontsize="small")
    grid[-1, -2].set_xlabel("over the frame", fontsize="small")
    grid[-1, -1].set_xlabel("channel by time", fontsize="small")
    figure.savefig(path)
