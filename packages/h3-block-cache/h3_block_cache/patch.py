"""Put the span cache on a model, declare it to the other packs, and end each of its runs with a summary."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from . import span, tuning
from ._common.caching import cache, memory_use, rivals, samples, summary
from ._common.caching.advice import Adviser
from ._common.caching.outcome import Outcome
from ._common.memory.storage import Place, Store, require_gpu
from ._common.model.detect import require_h3
from ._common.model.schedule import Schedule
from ._common.node.inputs import require_choice
from ._common.node.report import Reporter
from ._common.run.declarations import CacheMemory
from ._common.run.patch import Run, patch_model
from ._common.run.stages import Stage
from .profiles import AUTO, FOUR_STEP, PROFILES, choose
from .skipper import SpanSkipper

PACK = "h3-block-cache"
PROFILE_NAMES = (AUTO, *PROFILES)
PLACES: dict[str, Place] = {"auto": "auto", "gpu": "model", "cpu": "cpu"}
_BYTES_TO_SAMPLE_A_VALUE = 24  # its index, itself, and the temporaries of a comparison


def apply_block_cache(model: Any, profile: str, cache_device: str, reporter: Reporter) -> Any:
    net = require_h3(model, reporter.title)
    require_choice("profile", profile, PROFILE_NAMES)
    require_choice("cache_device", cache_device, PLACES)
    if cache_device == "gpu":
        require_gpu(model, "cache_device 'gpu'")
    return patch_model(
        model,
        PACK,
        reporter,
        partial(_scope, profile, PLACES[cache_device], reporter),
        title=reporter.title,
        profile=profile,
        cache_claim=partial(_claim, profile),
        cache_saving=partial(_saving, profile),
        cache_memory=partial(cache_memory, profile, len(net.blocks), net.hidden_size),
        cache_place=PLACES[cache_device],
    )


def _saving(asked: str, *, schedule: dict[str, Any], traits: dict[str, Any], depth: int, **_: Any) -> float:
    limits = choose(asked, Schedule(**schedule))[0].limits
    return cache.planned_skips(limits, schedule, traits) * len(span.widest(depth)) / depth


def _claim(asked: str, steps: int) -> int:
    plans = cache.usual_plan(choose(asked, Schedule.even(steps))[0].limits, steps).steps
    return tuning.CLAIM_IN_FEW_STEPS if plans and steps <= tuning.FEW_STEPS else tuning.CLAIM


def cache_memory(
    asked: str,
    depth: int,
    hidden: int,
    *,
    rows: int,
    target_rows: int,
    row_bytes: int,
    latent_bytes: int,
    steps: int,
    conditions: int,
    audio_rows: int = 0,
    schedule: dict[str, Any] | None = None,
    **_: int,
) -> CacheMemory:
    """Beside the answers, the residuals. One more hidden state exists while a residual is replaced or fetched."""
    limits = choose(asked, Schedule(**schedule) if schedule else Schedule.even(steps))[0].limits
    memory = memory_use.replay_memory(limits, latent_bytes, steps, conditions, schedule)
    hidden_state = rows * row_bytes if memory["kept_bytes"] else 0
    memory["kept_bytes"] += tuning.RESIDUALS * conditions * hidden_state
    if hidden_state:  # Each condition keeps a sample of both streams, and a model call makes one more.
        sampled = sum(samples.sample_count((stream, hidden)) for stream in (target_rows - audio_rows, audio_rows))
        memory["working_bytes"] += (conditions + 1) * 4 * sampled
        memory["skipping_bytes"] = max(memory["skipping_bytes"], hidden_state + _BYTES_TO_SAMPLE_A_VALUE * sampled)
    return memory


@contextmanager
def _scope(asked: str, place: Place, reporter: Reporter, run: Run) -> Iterator[None]:
    (profile, why), store, depth = choose(asked, run.schedule), Store.for_run(run, place), len(run.net.blocks)
    skipper = SpanSkipper(run.schedule, depth, store)
    refusal = rivals.refusal_before_sampling(run, PACK, tuning.KNOWN_CACHES)
    if not skipper.span:
        refusal = f"a model of {depth} blocks has none to skip between its first and its last"
    if refusal is None:
        run.add_layer(Stage.SPAN_CACHE, skipper, steady=True)  # while it is at work, `cached` turns the graph off
    cached = cache.CachedSampling(run, PACK, profile.limits, store, skipper, refusal)
    lines = [summary.STOPPED_EARLY]
    try:
        with cached.in_force():
            yield
        outcome = cached.outcome
        lines = summary.opening("Shortened", outcome, Adviser(run, reporter.title))
        if outcome.skipped and profile is FOUR_STEP:
            lines[1] = "In our tests, 3 plain steps were as good as this, and faster."
        lines += [f"Profile {profile.name}: {why}.", _blocks(outcome, skipper.span, depth)]
        lines += summary.details(outcome, store)
    finally:
        reporter.show("\n".join(lines))


def _blocks(outcome: Outcome, skipped: range, depth: int) -> str:
    if not outcome.skipped:
        return "0% of blocks saved."
    saved = len(outcome.skipped) * len(skipped) / depth / outcome.steps
    return (
        f"A shortened step skips blocks {skipped[0]}–{skipped[-1]} of {depth}: {saved:.0%} of blocks saved, "
        f"or {1 / (1 - saved):.2f}× if only the model's work counts."
    )
