"""What replay costs on the longest clip: the memory of the kept answers, and the time of all replays.

The sampler, the guider and the cache work on latents of the real size. The network's own work is left out of that run,
and timed apart: on a GPU for one full-width block, and on a CPU by counting its operations.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import host, weights
from ..sampling import REAL_CLIPS, Job, Shape, sample
from ..summaries import collected
from . import Settings, device, device_name, seconds, table
from .step_cost import REAL_DEPTH

STEPS = 50


def run(settings: Settings) -> None:
    shape, steps = (Shape(), 10) if settings.quick else (REAL_CLIPS["1344×768, 362 frames"], STEPS)
    job, model = Job(shape=shape, steps=steps), without_network()
    evaluation = REAL_DEPTH * _block_seconds(shape)
    stock = seconds(partial(sample, model, job))

    def rows() -> Iterator[list[object]]:
        for place in ("auto", "cpu") if device().type == "cuda" else ("cpu",):
            cached = host.pack_node("h3-cache", "H3PacksCache").execute(model, device=place).result[0]
            with collected() as texts:
                extra = seconds(partial(sample, cached, job)) - stock
            found = re.search(r"work of (\d+) steps.*cache took (.*?) of", texts[-1], re.DOTALL)
            assert found is not None, texts[-1]
            evaluations, kept = int(found[1]), found[2]
            replays = steps - evaluations  # at the most: two skips in a row share one
            share = extra / (evaluations * evaluation + stock + extra)
            yield [place, evaluations, replays, kept, extra, extra / replays, f"{evaluation:,.0f}", f"{share:.3%}"]

    table(
        f"{steps} steps of res_multistep at {shape.rows:,} rows, on {device_name()}. The time is all that the cache "
        f"adds, with the rehearsal. An evaluation is projected to {REAL_DEPTH} blocks of the full width.",
        ["device", "Evaluations", "Replays", "Kept", "Added, s", "For each replay", "An evaluation, s", "Of the run"],
        rows(),
    )


def without_network() -> Any:
    """A MODEL whose answer costs nothing, and is smooth enough for every planned skip."""

    def forward(x: list[Tensor], *_: Any, **__: Any) -> list[Tensor]:
        return [0.01 * stream for stream in x]

    model = weights.random_model(weights.SMALL, blocks=1)
    model.add_object_patch("diffusion_model._forward", forward)
    return model


def _block_seconds(shape: Shape) -> float:
    full = weights.FULL
    if device().type == "cuda":
        model = weights.random_model(full, 1, torch.bfloat16)
        chunked = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram").result[0]
        one_step = partial(sample, chunked, Job(shape=shape, steps=1))
        return min(seconds(one_step) for _ in range(2))
    # A real block of this size would take a CPU an hour. This is the least that it could take: every operation at the
    # speed of a large matrix product.
    inner, square = full.heads * full.head_dim, torch.ones(2048, 2048)
    operations = 2 * shape.rows * (full.hidden * (4 * inner + 3 * full.ffn) + 2 * shape.rows * inner)
    return operations / (2 * 2048**3) * min(seconds(lambda: square @ square) for _ in range(3))
