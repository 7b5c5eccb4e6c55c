"""What H3 Resume adds to a step. Its work on the CPU is measured at real size, and the step is modelled."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from h3_common.host.options import add_wrapper

from .. import gpu_time, summaries, weights
from ..resuming import resuming
from ..sampling import REAL_CLIPS, Job, Shape, sample
from . import Settings, clock, table

_STEPS, _OTHER_RUNS = 5, 180  # So many runs of 20 steps of the smallest clip fill the default 10 GiB.
_FASTEST = gpu_time.RTX_4090


def _seconds_a_call(model: Any, job: Job) -> float:
    times = []

    def timed(executor: Any, *args: Any, **kwargs: Any) -> Any:
        started = clock()
        answer = executor(*args, **kwargs)
        times.append(clock() - started)
        return answer

    add_wrapper(model.model_options["transformer_options"], "diffusion_model", "timed", timed)
    sample(model, job)
    return median(times)


def _rows(shapes: list[Shape], user_folder: Path) -> Iterator[list[object]]:
    (folder := user_folder / "__h3_resume").mkdir()
    for number in range(20 * _OTHER_RUNS):
        (folder / f"{number // 20:064x}.{number % 20}.safetensors").touch()
    hollow = weights.random_model(weights.SMALL, 1)
    hollow.set_model_compute_dtype(torch.bfloat16)  # as on a GPU
    # On the class, because H3 Resume keeps nothing of a model whose forward a node has replaced.
    at_once = patch.object(type(hollow.model.diffusion_model), "_forward", lambda _, latents, *__, **___: list(latents))
    for shape in shapes:
        job = Job(shape=shape, sampler="euler", steps=_STEPS)
        with at_once, summaries.collected_facts() as facts:
            keeping, reading = (_seconds_a_call(resuming(hollow), job) for _ in range(2))
        size = facts[-1]["kept_bytes"] / _STEPS
        copying = (
            2 * size / (_FASTEST.link_gigabytes_a_second * 1e9)
        )  # The latent and the answer come over from the GPU.
        step = gpu_time.trace(job=replace(job, steps=2), gpu=_FASTEST, blocks=3).evaluations()[-1].seconds()
        milliseconds = [round(1000 * each) for each in (keeping, copying, reading)]
        yield [f"{shape.rows:,}", size / 2**20, *milliseconds, step, f"{(keeping + copying) / step:.2%}"]


def run(settings: Settings) -> None:
    import folder_paths

    shapes = list(REAL_CLIPS.values())[: 1 if settings.quick else None]
    with tempfile.TemporaryDirectory() as scratch, patch.object(folder_paths, "user_directory", scratch):
        table(
            f"H3 Resume on latents of real size in bf16, beside {_OTHER_RUNS} other runs. Keeping and reading are "
            f"measured, in processor time. Copying and the step are modelled, for an {_FASTEST.name}.",
            ["Rows", "MiB a step", "Keeping, ms", "Copying, ms", "Reading, ms", "Step, s", "Cost"],
            _rows(shapes, Path(scratch)),
        )
