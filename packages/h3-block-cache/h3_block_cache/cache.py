"""H3 Block Cache: in a shortened step the blocks of a span do not run, and their residual is forecast instead."""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._common.caching.cache import ReplayingCache, patch_cache, replay_memory
from ._common.caching.forecast import sample_count, sample_of
from ._common.caching.skip_plan import TOO_EARLY, Verdict
from ._common.caching.skipper import ByCondition
from ._common.host.sampling import ConditionsCall
from ._common.model.detect import require_h3
from ._common.model.rows import Rows
from ._common.model.schedule import Schedule
from ._common.node.facts import Facts
from ._common.node.report import Reporter
from ._common.run.declarations import CachedRun, CacheMemory
from ._common.run.layer import BlockArgs, Call, Layer, Lesson, rows_of, snapshot
from ._common.run.patch import Run
from ._common.run.stages import Stage
from ._common.run.storage import Place, Store, require_gpu
from .profiles import AUTO, MOST_DRIFT, PROFILES, RESIDUALS, choose

UNSTABLE = Verdict(False, "the work of the blocks that it would leave out changed too much from step to step")

PACK = "h3-block-cache"
PROFILE_NAMES = (AUTO, *PROFILES)
PLACES: dict[str, Place] = {"auto": "auto", "gpu": "model", "cpu": "cpu"}
_BYTES_TO_SAMPLE_A_VALUE = 24  # its index, itself, and the temporaries of a comparison


class SpanResiduals:
    """All rows are kept, because the blocks after the span attend to text and references too."""

    def __init__(self, name: Hashable, store: Store) -> None:
        self.name, self._store = name, store
        self._slots: dict[int, int] = {}  # computed step, oldest first, to its place in the store
        self._open_slot = 0
        self._absent: set[int] = set()  # steps that were answered from disk, and so left nothing in their place
        self.samples: list[Tensor] = []  # of each stream of the latest residual, on the CPU
        self.drift = 0.0  # how much the residual changed a step between the last two computed ones, in the worse stream

    @property
    def steps(self) -> list[int]:
        return list(self._slots)

    @property
    def can_forecast(self) -> bool:
        return bool(self._slots) and self._absent.isdisjoint(self._slots)

    def enter(self, hidden: Tensor) -> None:
        """Keep the span's input, which its blocks overwrite, where the oldest residual was."""
        self._open_a_slot()
        self._store.put((self.name, self._open_slot), hidden.clone())

    def leave(self, step: int, hidden: Tensor, rows: Rows) -> None:
        residual = self._store.get((self.name, self._open_slot)).neg_().add_(hidden)
        if not residual.sum(dtype=torch.float32).isfinite():
            self.drop()
            return
        samples = [sample_of(stream) for stream in rows.streams(residual)]
        self._store.put((self.name, self._open_slot), residual)
        self._note(step, samples)

    def relearn(self, step: int, samples: list[Tensor]) -> None:
        """As after `enter` and `leave`, but for the residual itself. One that was not finite left no samples."""
        if not samples:
            self.drop()
            return
        self._open_a_slot()
        self._absent.add(step)
        self._note(step, samples)

    def add_forecast(self, hidden: Tensor, rows: Rows, schedule: Schedule, step: int, sound_trend: float) -> None:
        """Add the line through the two residuals, in place and one at a time. The sound takes a share of its slope."""
        for weight, (known, slot) in zip(schedule.weights(self.steps, step), self._slots.items(), strict=True):
            residual, if_held = self._store.get((self.name, slot)), float(known == self.steps[-1])
            hidden.add_(residual, alpha=weight)
            rows.split(hidden)[1].add_(rows.split(residual)[1], alpha=(1 - sound_trend) * (if_held - weight))
            del residual  # which may be a copy from RAM

    def drop(self) -> None:
        self._slots.clear()
        for slot in range(RESIDUALS):
            self._store.drop((self.name, slot))

    def _open_a_slot(self) -> None:
        if len(self._slots) == RESIDUALS:
            del self._slots[self.steps[0]]
        self._open_slot = min(set(range(RESIDUALS)) - set(self._slots.values()))

    def _note(self, step: int, samples: list[Tensor]) -> None:
        if self._slots:
            pairs = zip(samples, self.samples, strict=True)
            changes = (float((new - old).abs().sum() / old.abs().sum().clamp(min=1e-30)) for new, old in pairs)
            self.drift = max(changes) / (step - self.steps[-1])
        self._slots[step], self.samples = self._open_slot, samples


class BlockCache(ReplayingCache, Layer):
    """The shared replay says which steps to shorten. This does it, and learns from the steps that are computed."""

    verb = "Shortened"
    span: range
    _residuals: SpanResiduals  # of the present model call

    def __init__(self, asked: str, title: str, run: Run, store: Store) -> None:
        (self._profile, self._why), depth = choose(asked, run.schedule), len(run.net.blocks)
        super().__init__(run, title, store, self._profile.limits, self._profile.span(depth))
        if not self.span:
            self.outcome.refusal = f"a model of {depth} blocks has none to skip between its first and its last"
        self._shortening, self.correction = self._profile.shortening, self._profile.shortening.correction
        self._schedule, self._step, self._last_computed = run.schedule, -1, -1
        self._conditions = ByCondition(lambda name: SpanResiduals(name, store), SpanResiduals.drop)
        self._learning = self._guessing = False
        self._later_skips = 0
        self._called: set[Hashable] = set()  # the conditions that the present step has come to

    def begin(self) -> None:
        super().begin()
        self.run.add_layer(Stage.SPAN_CACHE, self, steady=True)  # at work, the cache turns the graph off

    def opening(self, facts: Facts) -> list[str]:
        facts["mode"] = self._profile.name
        lines = [*super().opening(facts), f"It used the profile {facts['mode']}, {self._why}."]
        if self.outcome.skipped:
            lines.append(
                f"A shortened step leaves out {len(self.span)} of the model's {len(self.run.net.blocks)} blocks."
            )
        return lines

    def objection(self, step: int) -> Verdict | None:
        states = self._conditions.states()
        if not states or not all(residuals.steps[-1:] == [self._last_computed] for residuals in states):
            return TOO_EARLY
        drift = max(residuals.drift for residuals in states)
        return None if drift <= MOST_DRIFT else UNSTABLE._replace(figures=f"drift {drift:.2f}")

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        self._schedule, self._step, self._learning = schedule, step, not verdict.skip and later_skips > 0
        if not verdict.skip:
            self._last_computed = step
        self._later_skips, self._called = later_skips, set()
        self._conditions.begin_step()

    def guess(self, call: ConditionsCall, forecast: Callable[[], list[Tensor]]) -> list[Tensor]:
        self._guessing = True
        try:
            guesses = call.compute()
        finally:
            self._guessing = False
        if not (weight := self._shortening.forecast_weight):
            return guesses
        return [whole.lerp_(guess.float(), 1 - weight) for guess, whole in zip(guesses, forecast(), strict=True)]

    def rest(self) -> None:
        self._learning = False
        self._conditions.clear()

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self, self._conditions, *self._conditions.states())

    def before_call(self, call: Call) -> None:
        if self._learning or self._guessing:
            self._residuals = self._conditions.state_of(call)
            self._called.add(self._residuals.name)

    def watches_blocks(self, call: Call) -> bool:
        return self._learning or (self._guessing and self._residuals.can_forecast)

    def reads_rows(self, call: Call, index: int) -> bool:
        return index in (self.span.start, self.span.stop)

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        hidden = args["img"]
        if index == self.span.start:
            if self._guessing:
                trend = self._shortening.sound_trend
                self._residuals.add_forecast(hidden, rows_of(call), self._schedule, self._step, trend)
            else:
                self._residuals.enter(hidden)
        return {"img": hidden} if self._guessing and index in self.span else None

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        if index == self.span[-1]:
            self._residuals.leave(self._step, result["img"], rows_of(call))

    def lesson(self, call: Call) -> Lesson:
        learnt = self._learning and self._residuals.steps[-1:] == [self._step]
        return {str(stream): sample for stream, sample in enumerate(self._residuals.samples)} if learnt else {}

    def relearn(self, call: Call, lesson: Lesson) -> None:
        self.before_call(call)
        if self._learning:
            self._residuals.relearn(self._step, [lesson[stream] for stream in sorted(lesson)])

    def large_lessons(self) -> Collection[Hashable]:
        return [(each.name, step) for each in self._conditions.states() for step in self._still_needed(each)]

    def _still_needed(self, residuals: SpanResiduals) -> list[int]:
        waiting, shortened = residuals.name not in self._called, self._last_computed != self._step
        if waiting and shortened:
            return residuals.steps
        if not self._later_skips:
            return []
        return residuals.steps[1 - RESIDUALS :] if waiting else residuals.steps  # This step pushes one out.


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
        memory["kept_bytes"] += RESIDUALS * run.conditions * hidden_state
        memory["working_bytes"] += (run.conditions + 1) * 4 * sampled
        memory["skipping_bytes"] = max(memory["skipping_bytes"], hidden_state + _BYTES_TO_SAMPLE_A_VALUE * sampled)
    return memory
