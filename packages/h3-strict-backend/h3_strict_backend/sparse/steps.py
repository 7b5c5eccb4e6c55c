"""Which model calls of a run are sparse, and the state of one that is."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from .. import tuning
from .._common.model.schedule import Schedule
from .._common.run.layer import Call
from ..evidence.tally import Tally
from .allocation import Allocation
from .ledger import Ledger, timed
from .order import Grid, Order

SPARSE_KEY = "h3_strict_backend.sparse"


def dense_steps(schedule: Schedule) -> int:
    """The first fifth of a whole schedule. Of a part of one, the steps that start in the first fifth of its time."""
    if schedule.whole:
        return math.ceil(schedule.steps / tuning.DENSE_START_PARTS)
    early = (round(1 - schedule.time(step), 4) < 1 / tuning.DENSE_START_PARTS for step in range(schedule.steps))
    return next((step for step, is_early in enumerate(early) if not is_early), schedule.steps)


@dataclass
class SparseCall:
    """One model call in mode `sparse`. It travels in the call's options."""

    step: int
    past_dense_start: bool
    grid: Grid
    sound_rows: int
    condition: object
    run: Ledger  # of the calls that have ended
    ledger: Ledger = field(default_factory=Ledger)
    _orders: dict[int, Order] = field(default_factory=dict)

    @classmethod
    def begin(cls, call: Call, schedule: Schedule, tally: Tally, run: Ledger) -> None:
        sigma, options = float(call["timestep"].flatten()[0]) / 1000, call["options"]
        first = dense_steps(schedule)
        reached = first < schedule.steps and (sigma < schedule.sigmas[first] or schedule.is_at(first, sigma))
        past_dense_start = first == 0 or reached
        sizes = zip(call["latents"][0].shape[2:], call["net"].patch_size, strict=True)
        frames, lines, columns = (math.ceil(size / patch) for size, patch in sizes)
        condition, sound_rows = tuple(options.get("uuids", ())), tally.rows.audio if tally.rows else 0
        step, grid = schedule.step_of(sigma), (frames, lines, columns)
        own = options[SPARSE_KEY] = cls(step, past_dense_start, grid, sound_rows, condition, run)
        if not past_dense_start:
            tally.timer = partial(timed, own.ledger.dense_timings)

    @staticmethod
    def of(kwargs: dict[str, Any]) -> "SparseCall | None":
        """From an attention call's keywords. A call outside a run has none."""
        return (kwargs.get("transformer_options") or {}).get(SPARSE_KEY)

    def end(self, tally: Tally) -> None:
        self.ledger.queries = tally.queries
        self.run.add(self.ledger)

    def order(self, q: Tensor) -> Order:
        rows = q.shape[-2]
        if rows not in self._orders:
            self._orders[rows] = Order.of(self.grid, self.sound_rows, rows, q.device)
        return self._orders[rows]

    def allocation(self, block: int, heads: int, all_heads: int, max_error: float, dense_is_exact: bool) -> Allocation:
        """The one that the next `heads` heads belong to. A control network's attention in the slot gets its own."""
        made = self.ledger.allocations
        in_slot = [allocation for (_, index, _), allocation in made.items() if index == block]
        if in_slot and in_slot[-1].free >= heads:
            return in_slot[-1]
        key = self.condition, block, len(in_slot)
        neighbour = next(reversed(made.values()), None)
        made[key] = Allocation(all_heads, max_error, self.run.allocations.get(key), neighbour, dense_is_exact)
        return made[key]
