"""The packs together against stock: time and peak memory of a whole 20-step run."""

from functools import partial
from typing import Any

import torch

from .. import host, memory, miniature, weights
from ..sampling import REAL_CLIPS, Job, Shape, sample, sample_counted
from ..stack import wired
from . import Settings, clock, device, device_name, table


def run(settings: Settings) -> None:
    _compare(
        "The miniature", weights.load(miniature.checkpoint()), Shape() if settings.quick else Shape(7, 24, 24, 37), 256
    )
    if settings.quick:
        return
    if device().type == "cuda":
        model = weights.random_model(weights.FULL, 4, torch.bfloat16)
        _compare("Full-width random weights, 4 blocks, bf16", model, REAL_CLIPS["1344×768, 124 frames"], 8192)
    else:
        _compare(
            "Quarter-width random weights, 1 block", weights.random_model(weights.QUARTER, 1), Shape(7, 24, 24, 37), 256
        )


def _compare(name: str, model: Any, shape: Shape, chunk_tokens: int) -> None:
    low_vram = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    stacked = low_vram.execute(wired(model, ["cache", "strict", "policy"]), "low_vram", chunk_tokens).result[0]
    job = Job(shape=shape)
    sample(model, Job(shape=shape, steps=1))  # loads the weights

    def measure(sampled: Any) -> tuple[float, float, int]:
        started = clock()
        evaluations = sample_counted(sampled, job)[1]
        return evaluations, clock() - started, memory.peak_bytes(partial(sample, sampled, job), device())

    stock, ours = measure(model), measure(stacked)
    table(
        f"{name}, {shape.rows:,} rows, 20 steps of res_multistep, on {device_name()}",
        ["Run", "Evaluations", "Seconds", "Peak MiB, without weights", "Speed", "Memory"],
        (
            [label, evaluations, took, peak / 2**20, f"{stock[1] / took:.2f}×", f"{peak / stock[2]:.0%}"]
            for label, (evaluations, took, peak) in (("stock", stock), ("cache + low_vram + strict + policy", ours))
        ),
    )
