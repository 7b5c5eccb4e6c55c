"""h3-block-cache against fewer steps at the same cost, with and without a speed LoRA."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from .. import host, miniature, weights
from . import Settings, device_name, step_cost, table
from .fidelity import Clips, miniatures


def ours(model: Any, profile: str = "auto") -> Any:
    return host.pack_node("h3-block-cache", "H3PacksBlockCache").execute(model, profile).result[0]


def run(settings: Settings) -> None:
    models, count = miniatures(settings), 1 if settings.quick else 6
    cases = [(name, model, steps) for name, model in models.items() for steps in (4, 8, 20)]
    cases += [
        (
            f"miniature with its {steps}-step LoRA",
            weights.with_lora(models[miniature.MINIATURE], miniature.speed_lora(steps)),
            steps,
        )
        for steps in miniature.SPEED_STEPS
    ]

    def rows() -> Iterator[list[object]]:
        for name, model, steps in cases:
            clips = Clips(model, count, sampler="euler", steps=steps)
            # By name, because from ComfyUI 0.31 `auto` declines the hit that this row measures.
            score = clips.score(partial(ours, profile="4-step LoRA" if steps == 4 else "auto"))
            yield [
                name,
                steps,
                f"{steps / score.evaluations:.2f}×",
                *score[1:],
                *clips.fewer_steps(score.evaluations)[1:],
            ]

    table(
        f"euler, against fewer steps at the same cost, on {device_name()}, means of {count} clips",
        ["Weights", "Steps", "Speed-up in blocks", "Video dB", "Audio dB", "Fewer steps: video", "audio"],
        rows(),
    )
    step_cost.report(settings, {"block cache": ours})
