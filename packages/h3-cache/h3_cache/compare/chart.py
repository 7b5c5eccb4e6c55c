"""Error by step, for each stream."""

import math

import numpy as np
import torch
from torch import Tensor

from .._common.model.rows import STREAM_WORDS
from .comparison import ComparedClips

_COLOURS = ("#0072b2", "#d55e00")  # for each stream
_LEAST_ERROR = 1e-4  # per cent: where an exact step is drawn on the log scale


def require_matplotlib(title: str) -> None:
    """Call before sampling. ComfyUI does not bring matplotlib, and a pack that was cloned or unzipped may lack it."""
    try:
        import matplotlib  # noqa: F401
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"{title} needs matplotlib for its chart. With ComfyUI's own Python, run: python -m pip install matplotlib"
        ) from None


def draw(comparison: ComparedClips) -> Tensor:
    """An IMAGE, `[1, height, width, 3]`."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, MaxNLocator

    stock, patched = comparison.stock, comparison.patched
    steps = sorted(stock.estimates.keys() & patched.estimates.keys())
    figure = Figure(figsize=(4.8, 3.3), dpi=190, layout="constrained")
    axes = figure.subplots()

    def percent(estimate: Tensor, truth: Tensor) -> float:
        """NaN, which is not drawn, where either is not finite."""
        error = 100 * float((estimate.float() - truth).norm() / truth.float().norm())
        return max(error, _LEAST_ERROR) if math.isfinite(error) else math.nan

    for index, (stream, colour) in enumerate(zip(STREAM_WORDS[: len(patched.streams)], _COLOURS, strict=False)):
        errors = [percent(patched.estimates[step][index], stock.estimates[step][index]) for step in steps]
        axes.plot([step + 1 for step in steps], errors, "o-", color=colour, markersize=4, label=stream)
        if comparison.fewer is not None:
            final = percent(comparison.fewer.streams[index], stock.streams[index])
            axes.axhline(final, color=colour, linestyle=":", label=f"{stream} of {comparison.fewer.steps} plain steps")
    shaded = 0
    for step in steps:
        share = 1 - patched.blocks_by_step[step] / stock.blocks_by_step[step] if stock.blocks_by_step[step] else 0
        if share > 0:
            label = None if shaded else "skipped"
            axes.axvspan(step + 0.6, step + 1.4, color="0.5", alpha=0.08 + 0.17 * share, linewidth=0, label=label)
            shaded += 1
    if not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):  # a log scale needs a value to range over
        why = "Every step came out broken (NaN)" if stock.streams else "The stock run ran out of memory"
        axes.set_ylim(_LEAST_ERROR, 100)
        axes.text(0.5, 0.5, why, ha="center", transform=axes.transAxes)
    axes.set(yscale="log", xlabel="step", ylabel="difference from stock, %")
    axes.set_title("The patched clip at each step: lower is closer to stock", fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    figure.legend(
        loc="outside lower center", ncols=3, fontsize="small", columnspacing=1, handlelength=1.4, frameon=False
    )
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return torch.from_numpy(np.array(canvas.buffer_rgba())[None, :, :, :3]) / 255
