"""Put the cache on a model, declare it to the other packs, and end each of its runs with a summary."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from . import tuning
from ._common.caching import cache, memory_use, summary
from ._common.memory.storage import require_gpu
from ._common.model.detect import require_h3
from ._common.node.advice import Advice
from ._common.node.report import Reporter
from ._common.run.declarations import CacheMemory
from ._common.run.patch import Run, patch_model
from .forecast import PACK, Agree, evaluations, forecasting
from .hold import holding
from .settings import PLACES, Settings


def apply_cache(model: Any, settings: Settings, reporter: Reporter, agree: Agree | None = None) -> Any:
    """Processes that sample together give `agree`, which returns the largest of their values, and then skip alike."""
    require_h3(model, reporter.title)
    if settings.device == "cuda":
        require_gpu(model, "device 'cuda'")
    # `hold` decides from the hidden state as it goes, so it cannot plan.
    planned: dict[str, Any] = {"cache_saving": partial(_saving, settings)} if settings.reuse == "forecast" else {}
    return patch_model(
        model,
        PACK,
        reporter,
        partial(_scope, settings, reporter, agree),
        title=reporter.title,
        **asdict(settings),
        **planned,
        cache_claim=partial(_claim, settings),
        cache_memory=partial(cache_memory, settings),
        cache_place=PLACES[settings.device],
    )


def _saving(settings: Settings, *, schedule: dict[str, Any], traits: dict[str, Any], **_: Any) -> float:
    return cache.planned_skips(settings.limits, schedule, traits)


def _claim(settings: Settings, steps: int) -> int:
    """None unless this cache could skip a step."""
    if settings.reuse == "forecast":
        return tuning.FORECAST_CLAIM if cache.usual_plan(settings.limits, steps).steps else 0
    in_window = any(settings.limits.in_window(step + 1, steps) for step in range(1, steps))
    return tuning.HOLD_CLAIM if in_window and settings.reuse_threshold > 0 else 0


def cache_memory(
    settings: Settings,
    *,
    target_rows: int,
    row_bytes: int,
    latent_bytes: int,
    steps: int,
    conditions: int,
    schedule: dict[str, Any] | None = None,
    **_: int,
) -> CacheMemory:
    if settings.reuse == "forecast":
        return memory_use.replay_memory(settings.limits, latent_bytes, steps, conditions, schedule)
    residual = target_rows * row_bytes if settings.reuse_threshold > 0 else 0
    return CacheMemory(kept_bytes=conditions * residual, working_bytes=0, skipping_bytes=residual)


@contextmanager
def _scope(settings: Settings, reporter: Reporter, agree: Agree | None, run: Run) -> Iterator[None]:
    text, steps = summary.STOPPED_EARLY, run.schedule.steps
    try:
        if settings.reuse_threshold == 0:
            yield
            advice = Advice(reporter.title, "turns on", {"reuse_threshold": Settings.reuse_threshold})
            lines = [
                "No step was skipped: reuse_threshold is 0, which turns the cache off.",
                f"To turn it on, {advice.give()}.",
                evaluations(steps, steps),
            ]
        else:
            scope = partial(forecasting, agree=agree) if settings.reuse == "forecast" else holding
            with scope(settings, reporter, run) as lines:
                yield
        text = "\n".join(lines)
    finally:
        reporter.show(text)
