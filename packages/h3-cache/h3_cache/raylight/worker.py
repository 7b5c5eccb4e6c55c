"""What runs inside a Raylight worker. Each function's `actor` is that worker's own object."""

import functools
import hashlib
import math
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._common.model.detect import require_h3
from .._common.node.facts import Facts
from .._common.node.report import Reporter
from ..patch import apply_cache
from ..settings import CacheSettings

PACK_FOLDER = Path(__file__).absolute().parents[1]


@dataclass(frozen=True)
class Collector(Reporter):
    """Keeps the summaries for the node, which is in another process."""

    summaries: list[tuple[str, Facts | None]] = field(default_factory=list)

    def show(self, text: str, facts: Facts | None = None) -> None:
        self.summaries.append((text, facts))


def fingerprint() -> str:
    """Of this copy's code. Workers with different code could decide differently, and then wait for each other."""
    tree = os.walk(PACK_FOLDER, followlinks=True)
    files = (Path(folder, name) for folder, _, names in tree for name in names if name.endswith(".py"))
    texts = sorted(file.read_text(encoding="utf-8") for file in files)
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def check(actor: Any, title: str, expected_fingerprint: str) -> int:
    """Which clip this worker samples, or an error if it cannot run the cache."""
    if fingerprint() != expected_fingerprint:
        raise RuntimeError(
            f"The machine {platform.node()} has another version of h3-cache, in {PACK_FOLDER}. "
            "Install the same version on every machine, and restart ComfyUI."
        )
    require_h3(_model(actor), title)
    # Where Raylight does not say, all workers decide together, which cannot hang.
    return actor.get_exec_group_info()["dp_rank"] if hasattr(actor, "get_exec_group_info") else 0


def join(actor: Any, clips: tuple[int, ...]) -> None:
    """Make the process groups in which the workers agree. All of them must call this at once."""
    agreement(clips, _shares_weights(actor))


def sample(
    actor: Any, title: str, settings: dict[str, Any], clips: tuple[int, ...], method: str, /, *args: Any, **kwargs: Any
) -> tuple[Any, list[tuple[str, Facts | None]]]:
    """Call the worker's own `method` with the cache on its model. Returns the result and the summaries."""
    model, collector = _model(actor), Collector(title)
    stock_options, agree = model.model_options, agreement(clips, _shares_weights(actor))
    # Under FSDP the worker's own patcher shards the weights and then drops its whole copy of them. So that patcher
    # must sample, and the clone must go at once: it would keep that copy in memory.
    model.model_options = apply_cache(model, CacheSettings(**settings), collector, agree).model_options
    try:
        return getattr(actor, method)(*args, **kwargs), collector.summaries
    finally:
        model.model_options = stock_options


def _model(actor: Any) -> Any:
    return actor.model_function_runner_get_values(lambda model: model)


def _shares_weights(actor: Any) -> bool:
    return hasattr(actor, "get_parallel_dict") and bool(actor.get_parallel_dict().get("is_fsdp"))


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
