"""How workers that wait for each other in every evaluation come to the same decisions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


@functools.cache  # A process group lasts as long as the worker.
def agreement(clips: tuple[int, ...], shares_weights: bool) -> Callable[[float], float]:
    """A function that gives each of those workers the largest of their figures, so the most careful one decides.

    `clips` has, for each rank, the clip that it works on. Under FSDP the ranks fetch weights from each other, and so
    must keep step even on different clips.
    """
    teams = [[rank for rank, its in enumerate(clips) if its == clip] for clip in sorted(set(clips))]
    if shares_weights or len(teams) == 1 < len(clips):
        return functools.partial(_largest, dist.group.WORLD)
    if len(teams) == len(clips):
        return float
    own, _ = dist.new_subgroups_by_enumeration(teams)
    return functools.partial(_largest, own)


def _largest(group: Any, figure: float) -> float:
    figures = [0.0] * dist.get_world_size(group)
    # As an object, because torch then chooses the device that the group's backend needs.
    dist.all_gather_object(figures, math.inf if math.isnan(figure) else float(figure), group)
    return max(figures)
