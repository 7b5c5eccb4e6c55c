"""Have the miniatures learnt? They follow their prompts, and more steps bring a sample closer to the 100-step one."""

from collections.abc import Iterator
from typing import Any

from ..miniature.clips import PROMPTS, describe
from ..sampling import Job, sample
from . import Settings, device_name, table
from .fidelity import Clips, miniatures


def run(settings: Settings) -> None:
    models = miniatures(settings)
    prompts = PROMPTS[:: 24 if settings.quick else 2]

    def followed(model: Any) -> list[str]:
        shown = [describe(*sample(model, Job(prompt, seed))) for seed, prompt in enumerate(prompts)]
        right = ([a == b for a, b in zip(*pair, strict=True)] for pair in zip(prompts, shown, strict=True))
        return [f"{sum(column)} of {len(prompts)}" for column in zip(*right, strict=True)]

    def convergence() -> Iterator[list[object]]:
        for name, model in models.items():
            clips = Clips(model, 1 if settings.quick else 2, steps=100)
            yield [name, *("{1:.1f} / {2:.1f}".format(*clips.fewer_steps(steps)) for steps in (5, 10, 20, 50))]

    title = f"Clips that show their prompt, on {device_name()}"
    table(title, ["Weights", "Colour", "Direction", "Pitch"], ([name, *followed(m)] for name, m in models.items()))
    title = f"Video / audio dB against 100 steps of res_multistep, on {device_name()}"
    table(title, ["Weights", "5 steps", "10", "20", "50"], convergence())
