"""Put the cache on a model, and declare it to the other packs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ._common.caching.cache import Cache, patch_cache, replay_memory
from ._common.model.detect import require_h3
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from ._common.node.report import Reporter
from ._common.run.declarations import CachedRun, CacheMemory
from ._common.run.patch import Run
from ._common.run.storage import Store, require_gpu
from .forecast import Agree, Forecast
from .hold import Hold
from .settings import PLACES, CacheSettings

PACK = "h3-cache"


class TurnedOff(Cache):
    def __init__(self, reporter: Reporter, run: Run, store: Store) -> None:
        super().__init__(run, reporter.title, store)
        self.outcome.refusal = "reuse_threshold is 0, which turns the cache off"

    def opening(self, facts: Facts) -> list[str]:
        advice = Advice(self.title, "turns on", {"reuse_threshold": CacheSettings.reuse_threshold})
        return [f"No step was skipped: {facts['stood_down']}.", f"To turn it on, {advice.give()}."]


def apply_cache(model: Any, settings: CacheSettings, reporter: Reporter, agree: Agree | None = None) -> Any:
    """Processes that sample together give `agree`, which returns the largest of their values, and then skip alike."""
    require_h3(model, reporter.title)
    if settings.device == "cuda":
        require_gpu(model, "device 'cuda'")
    make: Callable[[Run, Store], Cache]
    if settings.reuse_threshold == 0:
        make = partial(TurnedOff, reporter)
    elif settings.reuse == "hold":
        make = partial(Hold, settings, reporter)
    else:
        make = partial(Forecast, settings, reporter, agree)
    return patch_cache(
        model,
        PACK,
        reporter,
        PLACES[settings.device],
        make,
        inputs=dict(vars(settings)),
        cache_place_input="device",
        cache_memory=partial(cache_memory, settings),
    )


def cache_memory(settings: CacheSettings, run: CachedRun) -> CacheMemory:
    if settings.reuse == "forecast":
        return replay_memory(settings.limits, run)
    residual = (run.video_rows + run.audio_rows) * run.hidden * run.itemsize * (settings.reuse_threshold > 0)
    return CacheMemory(kept_bytes=run.conditions * residual, working_bytes=0, skipping_bytes=residual)
