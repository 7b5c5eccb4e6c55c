"""Put the span cache on a model, and declare it to the other packs."""

from functools import partial
from typing import Any

from . import tuning
from ._common.caching.cache import ReplayingCache, patch_cache, replay_memory
from ._common.caching.forecast import sample_count
from ._common.model.detect import require_h3
from ._common.model.schedule import Schedule
from ._common.node.facts import Facts
from ._common.node.inputs import require_choice
from ._common.node.report import Reporter
from ._common.run.declarations import CacheMemory
from ._common.run.patch import Run
from ._common.run.stages import Stage
from ._common.run.storage import Place, Store, require_gpu
from .profiles import AUTO, PROFILES, choose
from .skipper import SpanSkipper

PACK = "h3-block-cache"
PROFILE_NAMES = (AUTO, *PROFILES)
PLACES: dict[str, Place] = {"auto": "auto", "gpu": "model", "cpu": "cpu"}
_BYTES_TO_SAMPLE_A_VALUE = 24  # its index, itself, and the temporaries of a comparison


class BlockCache(ReplayingCache):
    skipper: SpanSkipper

    def __init__(self, asked: str, title: str, run: Run, store: Store) -> None:
        (self._profile, self._why), depth = choose(asked, run.schedule), len(run.net.blocks)
        skipper = SpanSkipper(run.schedule, self._profile.span(depth), self._profile.shortening, store)
        super().__init__(run, title, store, skipper, self._profile.limits)
        if not self.blocks:
            self.outcome.refusal = f"a model of {depth} blocks has none to skip between its first and its last"

    def begin(self) -> None:
        super().begin()
        self.run.add_layer(Stage.SPAN_CACHE, self.skipper, steady=True)  # at work, the cache turns the graph off

    def opening(self, facts: Facts) -> list[str]:
        facts["mode"] = self._profile.name
        lines = [*super().opening(facts), f"It used the profile {facts['mode']}, {self._why}."]
        if self.outcome.skipped:
            lines.append(
                f"A shortened step leaves out {len(self.blocks)} of the model's {len(self.run.net.blocks)} blocks."
            )
        return lines


def apply_block_cache(model: Any, profile: str, cache_device: str, reporter: Reporter) -> Any:
    net = require_h3(model, reporter.title)
    require_choice("profile", profile, PROFILE_NAMES)
    require_choice("cache_device", cache_device, PLACES)
    if cache_device == "gpu":
        require_gpu(model, "cache_device 'gpu'")
    return patch_cache(
        model,
        PACK,
        reporter,
        PLACES[cache_device],
        partial(BlockCache, profile, reporter.title),
        inputs={"profile": profile, "cache_device": cache_device},
        cache_place_input="cache_device",
        cache_memory=partial(cache_memory, profile, net.hidden_size),
    )


def cache_memory(
    asked: str,
    hidden: int,
    *,
    rows: int,
    target_rows: int,
    row_bytes: int,
    latent_bytes: int,
    steps: int,
    conditions: int,
    audio_rows: int = 0,
    run_schedule: Schedule | None = None,
    **_: Any,
) -> CacheMemory:
    """Beside the answers, the residuals. One more hidden state exists while a residual is replaced or fetched."""
    limits = choose(asked, run_schedule or Schedule.even(steps))[0].limits
    memory = replay_memory(limits, latent_bytes, steps, conditions, run_schedule)
    hidden_state = rows * row_bytes if memory["kept_bytes"] else 0
    memory["kept_bytes"] += tuning.RESIDUALS * conditions * hidden_state
    if hidden_state:  # Each condition keeps a sample of both streams, and a model call makes one more.
        sampled = sum(sample_count((stream, hidden)) for stream in (target_rows - audio_rows, audio_rows))
        memory["working_bytes"] += (conditions + 1) * 4 * sampled
        memory["skipping_bytes"] = max(memory["skipping_bytes"], hidden_state + _BYTES_TO_SAMPLE_A_VALUE * sampled)
    return memory
