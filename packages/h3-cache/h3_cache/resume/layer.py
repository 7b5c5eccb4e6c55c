"""The layer that answers a model call from disk, or else keeps its answer there.

Other packs' wrappers, the guider and the sampler lie outside it, so they see every call and build up their state as in
the first run. Our own layers lie inside it. Each is told what a kept call had taught it: see `Layer.lesson`.
Another pack's patch of the blocks lies inside too, and cannot be told. So a call that it would see is never kept.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._common.model.schedule import Schedule
from .._common.run.declarations import LAYERS_KEY
from .._common.run.layer import Call, Layer, snapshot
from .._common.run.stages import Stage
from . import host
from .digest import digest
from .job import JobIdentity
from .store import RUN, KeptFile, StepFolder

_ANSWER = "answer"  # The other tensors of a file are named after the layer whose lesson they belong to.


@dataclass
class Progress:
    """How far a run has come. Steps count from 1."""

    step: int = 0  # of the latest call
    calls: int = 0  # that have ended
    reused: int = 0  # of those, the ones that were not computed
    repeated: int = 0  # the ones that were kept, and computed again for a cache's sake
    new: int = 0  # the ones that were not kept
    on_disk: int = 0  # the ones that a later run would find
    last_kept_step: int = 0
    resumed_at: int | None = None  # the step of the first new call after the reused ones
    seconds_saved: float = 0.0
    learner: str | None = None  # another node's code, for whose sake calls were not kept
    lacks_lessons: bool = False  # whether a cache had to go on without what it had learnt


class KeptCalls(Layer):
    def __init__(
        self, job: JobIdentity, store: StepFolder, schedule: Schedule, on_news: Callable[[Progress], None]
    ) -> None:
        self._job, self._store, self._schedule, self._on_news = job, store, schedule, on_news
        self.progress = Progress()
        self._inputs = self._past_inputs = ""  # a digest of all calls' latents and sigmas, with and without this one's
        self._first_taught: dict[Hashable, int] = {}  # for each large lesson, the call after which it appeared
        self._answered: set[int] = set()
        self._began = 0.0
        self._learner: str | None = None  # in the present call
        # For each sound file, the calls whose large lessons the next call may use.
        self._needs = {number: kept.record["needs"] for number in store.calls() if (kept := store.read(number))}
        run = store.read(RUN)
        self._run = run.record if run else {"calls": None, "under_way": None}
        if (under_way := self._run["under_way"]) and under_way["call"] - 1 in self._needs:
            self._needs[under_way["call"] - 1] = under_way["needs"]
        # A call that is to be computed follows each of these.
        before_a_gap = [n for n in self._needs if n + 1 not in self._needs and n + 1 != self._run["calls"]]
        self._to_repeat = {needed for number in before_a_gap for needed in self._needs[number]}
        self._note_run(self._run["calls"], self._run["under_way"])

    @property
    def finds_kept_calls(self) -> bool:
        return bool(self._needs)

    def finish(self) -> None:
        if self.progress.on_disk and not self.progress.lacks_lessons:
            self._note_run(self.progress.calls)
        self._store.sweep()

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self, self.progress)

    def watches_blocks(self, call: Call) -> bool:
        return False

    def before_call(self, call: Call) -> list[Tensor] | None:
        progress, number, timestep = self.progress, self.progress.calls, call["timestep"].cpu()
        progress.step = self._schedule.step_of(float(timestep.flatten()[0]) / 1000) + 1
        self._inputs = digest(self._past_inputs, call["latents"], timestep, call["options"].get("cond_or_uncond"))
        self._learner = host.possible_learner(call)  # Later, our own layers are in the slots too.
        if self._learner:
            self._needs.pop(number, None)
            if progress.learner is None:
                progress.learner = self._learner
                self._on_news(progress)
        if number not in self._to_repeat and (kept := self._kept(number)):
            return self._reuse(call, kept)
        if number not in self._needs:
            needed_before, needed = self._needed, self._note_large_lessons(call)
            if needed != needed_before:  # A cache has now decided on this step, and may need less than it could tell.
                self._note_run(None, {"call": number, "needs": needed})
            progress.lacks_lessons |= not self._answered.isdisjoint(needed)
            if progress.reused and progress.resumed_at is None:
                progress.resumed_at = progress.step
                self._on_news(progress)
        self._began = time.perf_counter()
        return None

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        self._note_large_lessons(call)
        if kept := self._kept(self.progress.calls):
            # The later files follow from the first answer, and a GPU may not repeat that to the bit.
            for stream, first in zip(_streams(output), _answer(kept), strict=True):
                stream.copy_(first)
            self.progress.repeated += 1
        else:
            self.progress.new += 1
        self._end(on_disk=kept is not None or self._keep(call, output))

    def _kept(self, number: int) -> KeptFile | None:
        kept = self._store.read(number) if number in self._needs else None
        if kept and kept.record["inputs"] != self._inputs:  # another latent, from which other calls will follow
            self._store.forget(number)
            self._note_run(None)
            self._needs, kept = {}, None
        if kept is None:
            self._needs.pop(number, None)
        return kept

    def _reuse(self, call: Call, kept: KeptFile) -> Any:
        for name, layer in _inner_layers(call).items():
            layer.relearn(call, kept.record["lessons"].get(name, {}) | _tensors_of(name, kept))
        self._note_large_lessons(call)
        self._answered.add(self.progress.calls)
        self.progress.reused += 1
        self.progress.seconds_saved += kept.record["seconds"]
        self.progress.resumed_at = None
        self._end(on_disk=True)
        answer = [stream.to(call["latents"][0].device) for stream in _answer(kept)]
        return answer[0] if isinstance(call["latents"], Tensor) else answer

    def _keep(self, call: Call, output: list[Tensor]) -> bool:
        if self._learner:
            return False
        tensors = {f"{_ANSWER}/{index}": _copy(stream) for index, stream in enumerate(_streams(output))}
        seconds = time.perf_counter() - self._began  # The copy has waited for the device.
        # A fault of the moment must not come back in every later run.
        if self.progress.lacks_lessons or not all(
            each.sum(dtype=torch.float32).isfinite() for each in tensors.values()
        ):
            return False
        lessons: dict[str, dict[str, Any]] = {}
        for name, layer in _inner_layers(call).items():
            for part, value in layer.lesson(call).items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{part}"] = _copy(value)
                else:
                    lessons.setdefault(name, {})[part] = value
        if self._run["calls"] is not None:
            self._note_run(None)
        record = {"inputs": self._inputs, "seconds": seconds, "lessons": lessons, "needs": self._needed}
        return self._store.write(self.progress.calls, KeptFile(record, tensors))

    @property
    def _needed(self) -> list[int]:
        """The calls whose large lessons may still be used."""
        return sorted({*self._first_taught.values()})

    def _note_large_lessons(self, call: Call) -> list[int]:
        names = [(name, each) for name, layer in _inner_layers(call).items() for each in layer.large_lessons()]
        self._first_taught = {name: self._first_taught.get(name, self.progress.calls) for name in names}
        return self._needed

    def _end(self, on_disk: bool) -> None:
        self._past_inputs = self._inputs
        self.progress.calls += 1
        if on_disk:
            self.progress.on_disk += 1
            self.progress.last_kept_step = self.progress.step

    def _note_run(self, calls_when_finished: int | None, under_way: dict[str, Any] | None = None) -> None:
        """Writing it also makes this job the newest in the folder."""
        self._run = {"calls": calls_when_finished, "under_way": under_way}
        self._store.write(RUN, KeptFile(self._run | {"workflow": self._job.workflow, "seeds": self._job.seeds}, {}))


def _inner_layers(call: Call) -> dict[str, Layer]:
    """The innermost first, as they leave a call. Their names hold in another process, which may have other layers."""
    found, counts = {}, Counter[str]()
    for stage, layer in sorted(call["options"][LAYERS_KEY], key=lambda entry: -entry[0]):
        if stage > Stage.KEPT:
            counts[kind := type(layer).__name__] += 1
            found[f"{kind} {counts[kind]}"] = layer
    return found


def _streams(output: list[Tensor] | Tensor) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else output  # H3's image model takes and gives one tensor.


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).contiguous()


def _tensors_of(owner: str, kept: KeptFile) -> dict[str, Tensor]:
    prefix = f"{owner}/"
    return {name.removeprefix(prefix): tensor for name, tensor in kept.tensors.items() if name.startswith(prefix)}


def _answer(kept: KeptFile) -> list[Tensor]:
    streams = _tensors_of(_ANSWER, kept)
    return [streams[str(index)] for index in range(len(streams))]
