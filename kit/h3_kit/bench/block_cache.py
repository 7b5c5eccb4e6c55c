"""h3-block-cache against fewer steps at the same cost and against h3-cache, with and without a speed LoRA."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from .. import host, miniature, weights
from ..stack import wired
from . import Settings, device_name, step_cost, table
from .fidelity import Clips, miniatures, pair


def ours(model: Any) -> Any:
    return host.pack_node("h3-block-cache", "H3PacksBlockCache").execute(model).result[0]


def run(settings: Settings) -> None:
    models, count = miniatures(settings, miniature.NAMES), 1 if settings.quick else 4
    cases = [(name, model, (8,) if settings.quick else (4, 8, 20)) for name, model in models.items()]
    for steps in miniature.SPEED_STEPS:
        with_lora = weights.with_lora(models[miniature.MINIATURE], miniature.speed_lora(steps))
        cases.append((f"miniature with its {steps}-step LoRA", with_lora, (steps,)))

    def rows() -> Iterator[list[object]]:
        for name, model, counts in cases:
            clips = Clips(model, count, sampler="euler")
            for steps in counts:
                block = clips.contest(ours, steps)
                whole = clips.contest(partial(wired, names=["cache"]), steps)
                ours_figures = [f"{steps / block.cost:.2f}×", pair(block.decibels), pair(block.fewer_steps)]
                yield [name, steps, *ours_figures, f"{steps / whole.cost:.2f}×", pair(whole.decibels)]

    table(
        f"euler, on {device_name()}, means of {count} clips. Speed-ups are in blocks, and dB of video / audio.",
        ["Weights", "Steps", "H3 Block Cache", "dB", "Fewer steps at that cost", "H3 Cache", "dB"],
        rows(),
    )
    step_cost.report(settings, {"block cache": ours})
