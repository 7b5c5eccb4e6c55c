"""Is either cache ever worse than fewer steps at its cost? By steps, sampler, scheduler, guidance, size and noise."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from .. import host, judge, miniature, rough
from ..sampling import Shape
from ..stack import CACHES, wired
from . import Settings, device_name, table
from .fidelity import TOLERATED_LOSS, Clips, Contest, miniatures, pair

STEPS = (8, 10, 12)  # No cache skips in fewer. In more, fewer steps fall far behind: see `samplers.py`.
SHAPE = Shape(2, 8, 8, 8)  # the smallest that the miniatures were trained on
CLIPS = 2
_VARIANTS: dict[str, dict[str, Any]] = {
    "CFG 3": {"cfg": 3.0},
    "CFG 3, then 1": {"cfg": 3.0, "cfg_until": 0.22},
    "split in half": {"in_halves": True},
    "14×14": {"shape": Shape(2, 14, 14, 8)},  # this size and the next are new to the miniatures
    "3×6×10": {"shape": Shape(3, 6, 10, 13)},
    "3% noise": {"noise": 0.03},
    "5% noise": {"noise": 0.05},
}
_USUAL_SAMPLERS = ("euler", "res_multistep")
_SCHEDULED = [
    *itertools.product(_USUAL_SAMPLERS, ("simple", "beta", "normal")),
    *itertools.product(("ipndm", "er_sde", "heun"), ("simple",)),
    ("ipndm", "beta"),
]
SET_UPS: dict[str, dict[str, Any]] = {
    **{f"{sampler}, {scheduler}": {"sampler": sampler, "scheduler": scheduler} for sampler, scheduler in _SCHEDULED},
    **{
        f"{sampler}, {name}": {"sampler": sampler, **job}
        for sampler in _USUAL_SAMPLERS
        for name, job in _VARIANTS.items()
    },
}
# An evaluation of the judge takes as long as forty of a miniature, and its clips vary more from seed to seed.
_JUDGED = {"euler": (8,), "res_multistep": (8, 20)}
_JUDGED_SEEDS = 2


class Cell(NamedTuple):
    weights: str
    steps: int
    contest: Contest


def clips_of(model: Any, count: int, noise: float = 0.0, shape: Shape = SHAPE, **job: Any) -> Clips:
    """From the keywords of a set-up."""
    return Clips(rough.with_noise(model, noise) if noise else model, count, shape=shape, **job)


def run(settings: Settings) -> None:
    models = miniatures(settings, miniature.NAMES)
    set_ups = dict(list(SET_UPS.items())[:1]) if settings.quick else SET_UPS
    steps, count = ((8,), 1) if settings.quick else (STEPS, CLIPS)

    def rows() -> Iterator[list[object]]:
        for name, set_up in set_ups.items():
            clips = {weights: clips_of(model, count, **set_up) for weights, model in models.items()}
            for cache in CACHES:
                patch = partial(wired, names=[cache])
                cells = [Cell(weights, n, each.contest(patch, n)) for weights, each in clips.items() for n in steps]
                yield [name, cache, *_summed_up(cells, steps)]

    table(
        f"Against fewer steps at the same cost, on {device_name()}: {' and '.join(models)} weights, means of {count} "
        "clips. Speed-ups are in evaluations, on the weights that gain less. A lead is in the worse stream.",
        ["Set-up", "Cache", *map(str, steps), "Least lead, dB", "Cells behind"],
        rows(),
    )
    if not settings.quick:
        _judge()


def _summed_up(cells: Sequence[Cell], steps: Sequence[int]) -> list[object]:
    speed_ups = (min(n / cell.contest.cost for cell in cells if cell.steps == n) for n in steps)
    changed = [cell for cell in cells if cell.contest.changed]
    worst = min(changed, key=lambda cell: cell.contest.lead, default=None)
    behind = [f"{cell.weights} at {cell.steps}" for cell in changed if cell.contest.lead < -TOLERATED_LOSS]
    return [
        *("–" if speed_up == 1 else f"{speed_up:.2f}" for speed_up in speed_ups),
        "–" if worst is None else f"{worst.contest.lead:+.1f} ({worst.weights} at {worst.steps})",
        ", ".join(behind) or "none",
    ]


def _judge() -> None:
    try:
        model = judge.load()
    except host.UsageError as error:
        print(f"\nThe judge of real photographs is skipped. {error}")
        return

    def rows() -> Iterator[list[object]]:
        for sampler, counts in _JUDGED.items():
            clips = Clips(model, _JUDGED_SEEDS, shape=judge.SHAPE, sampler=sampler)
            for steps in counts:
                found = clips.contest(partial(wired, names=["cache"]), steps)
                yield [sampler, steps, found.cost, found.changed, pair(found.decibels), pair(found.fewer_steps)]

    table(
        f"H3 Cache on {judge.NAME}, on {device_name()}, {_JUDGED_SEEDS} seeds. The dB are of the changed clips.",
        ["Sampler", "Steps", "Evaluations", "Clips changed", "Video / audio dB", "Fewer steps"],
        rows(),
    )
