"""Which steps are sparse, and in which form and how far a block is. Numbers go in, and no clock is read.

A block's error falls about as the logarithm of the share that is kept, on real H3 as on other video transformers. So
one number tells it for every share: the *roughness*, which is the error divided by -ln(share).
"""

import math
from itertools import pairwise
from typing import NamedTuple

from .. import tuning
from .._common.model.attention import SPARSE_FROM_ROWS
from .._common.model.schedule import Schedule

Roughness = dict[str, float]  # of one block, for each form that passed its check there


class Choice(NamedTuple):
    form: str
    kept: float  # the share of the tiles
    error: float  # that is expected


def roughness(error: float, kept: float) -> float:
    return max(error, 1e-6) / -math.log(kept)


def choose(block: Roughness, ceiling: float, rows: int, sparse_pairs: float, idle_rows: int = 0) -> Choice | None:
    """The most accurate form at the least cost that keeps the ceiling, or None if dense attention is as fast.

    The cost never falls below `LEAST_COST`, so a block that is accurate by nature is not pushed up to the ceiling.
    """
    extra = {form: tuning.FORMS[form].share + _fixed_share(tuning.FORMS[form].rows, rows) for form in block}
    needs = {form: max(tuning.LEAST_KEPT, math.exp(-ceiling / block[form])) + extra[form] for form in block}
    cost = max(tuning.LEAST_COST, min(needs.values(), default=1))
    if not pays(cost, rows, sparse_pairs, idle_rows):
        return None
    kept = {form: cost - extra[form] for form in block if needs[form] <= cost}
    choices = (Choice(form, share, block[form] * -math.log(share)) for form, share in kept.items())
    return min(choices, key=lambda choice: choice.error)


def pays(cost: float, rows: int, sparse_pairs: float, idle_rows: int = 0) -> bool:
    """Whether a block at this cost, in shares of the tiles, is faster on a GPU than with the fastest dense kernel.

    Its further calls leave the card idle for as long as `idle_rows` more keys would take.
    """
    if cost > tuning.MOST_COST or not sparse_pairs:
        return False
    time = tuning.PAIR_TIME * (1 - sparse_pairs * (1 - cost)) + _fixed_share(tuning.CALL_ROWS + idle_rows, rows)
    return time < 1 or rows < SPARSE_FROM_ROWS


def dense_steps(schedule: Schedule, adds_noise: bool) -> int:
    """The first fifth of a clip's steps. A run may be only a part of them: one of two passes, or a light denoise."""
    parts, steps = tuning.DENSE_START_PARTS, schedule.steps
    if schedule.whole:
        return math.ceil(steps / parts)
    if adds_noise and schedule.falling and schedule.sigmas[0] > tuning.FRESH_START_SIGMA:
        return min(steps, math.ceil((steps + _steps_to_come(schedule)) / parts))
    return next((step for step in range(steps) if round(1 - schedule.time(step), 4) >= 1 / parts), steps)


def _steps_to_come(schedule: Schedule) -> int:
    """Of a later pass, if it goes on at this one's pace: in sigma or in time, whichever has the more even steps."""

    def unevenness(levels: list[float]) -> float:
        lengths = [before - after for before, after in pairwise(levels)]
        return max(lengths) / min(lengths)

    times = [schedule.time(step) for step in range(schedule.steps + 1)]
    *_, before, last = min(times, list(schedule.sigmas), key=unevenness)
    return round(last / (before - last))


def _fixed_share(keys: int, rows: int) -> float:
    """Work that grows only with the rows, as a share of the attention.

    A clip below the default `sparse_from_rows` cannot earn it back. Whoever lowers that setting asks for sparse
    attention all the same, so there it is not counted.
    """
    return keys / rows if rows >= SPARSE_FROM_ROWS else 0.0
