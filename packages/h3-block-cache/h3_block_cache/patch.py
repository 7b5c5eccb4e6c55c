"""Put the span cache on a model, and declare it to the other packs."""

from functools import partial
from typing import Any

from . import tuning
from ._common.caching.cache import patch_cache, replay_memory
from ._common.caching.forecast import sample_count
from ._common.model.detect import require_h3
from ._common.model.schedule import Schedule
from ._common.node.report import Reporter
from ._common.run.declarations import CachedRun, CacheMemory
from ._common.run.storage import Place, require_gpu
from .profiles import AUTO, PROFILES, choose
from .skipper import BlockCache

PACK = "h3-block-cache"
PROFILE_NAMES = (AUTO, *PROFILES)
PLACES: dict[str, Place] = {"auto": "auto", "gpu": "model", "cpu": "cpu"}
_BYTES_TO_SAMPLE_A_VALUE = 24  # its index, itself, and the temporaries of a comparison


def apply_block_cache(model: Any, profile: str, cache_device: str, reporter: Reporter) -> Any:
    require_h3(model, reporter.title)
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
        cache_memory=partial(cache_memory, profile),
    )


def cache_memory(asked: str, run: CachedRun) -> CacheMemory:
    """Beside the answers, the residuals. One more hidden state exists while a residual is replaced or fetched."""
    memory = replay_memory(choose(asked, run.schedule or Schedule.even(run.steps))[0].limits, run)
    if memory["kept_bytes"]:
        hidden_state = run.rows * run.hidden * run.itemsize
        # Each condition keeps a sample of both streams, and a model call makes one more.
        sampled = sum(sample_count((stream, run.hidden)) for stream in (run.video_rows, run.audio_rows))
        memory["kept_bytes"] += tuning.RESIDUALS * run.conditions * hidden_state
        memory["working_bytes"] += (run.conditions + 1) * 4 * sampled
        memory["skipping_bytes"] = max(memory["skipping_bytes"], hidden_state + _BYTES_TO_SAMPLE_A_VALUE * sampled)
    return memory
