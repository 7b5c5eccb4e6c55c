"""A cache's part in one run, from the rehearsal to the last replay."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .. import host
from ..host.sampling import SamplerCall
from ..memory.storage import Store
from ..model.schedule import Schedule
from ..run.patch import Run
from ..run.random_state import StartingPoint
from ..run.stages import Stage
from . import rivals
from .outcome import Outcome
from .rehearsal import SamplerTraits, Unsuitable, rehearse
from .replay import ANOTHER_PROCESS, Replay
from .skip_plan import SkipLimits, SkipPlan
from .skipper import Skipper

OWN_GUIDER = "this guider runs its sampler in a way of its own. Use BasicGuider or CFGGuider"


class CachedSampling:
    """Wraps the sampler for one run. Make it on entering the run's scope, and read `outcome` when the run has ended."""

    def __init__(
        self, run: Run, pack: str, limits: SkipLimits, store: Store, skipper: Skipper, refusal: str | None
    ) -> None:
        """With a `refusal` the run is left alone."""
        self._run, self._pack, self._limits = run, pack, limits
        self._store, self._skipper, self._refusal = store, skipper, refusal
        self._watch = rivals.BlockWatch()
        self._outcomes: list[Outcome] = []

    @property
    def outcome(self) -> Outcome:
        """Where a node calls the sampler several times in a run, that of the call which skipped most."""
        never_called = Outcome(self._run.schedule.steps, self._refusal or OWN_GUIDER)
        return max(reversed(self._outcomes), key=lambda outcome: len(outcome.skipped), default=never_called)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        if self._refusal is not None:
            yield
            return
        self._run.add_layer(Stage.COUNT, self._watch)
        # Innermost, so that other nodes' wrappers of the sampler see one run of it.
        host.options.add_wrapper(self._run.options, "sampler_sample", self._pack, self._sample)
        try:
            yield
        finally:
            del self._run.options["wrappers"]["sampler_sample"][self._pack]  # or the options and we form a cycle

    def _sample(self, *arguments: Any, moved_inside: bool = False, **keywords: Any) -> Tensor:
        sampler, started = SamplerCall(*arguments, **keywords), time.perf_counter()
        if sampler.has_inner_wrappers and not moved_inside:  # A node wired after ours added one when the run began.
            return sampler.run_with_innermost(partial(self._sample, moved_inside=True))
        self._outcomes.append(outcome := Outcome(len(sampler.sigmas) - 1))
        if sampler.is_replayed:
            outcome.refusal = rivals.runs_instead(self._run, rivals.other_cache(self._run, self._pack))
            return sampler.run()
        start = StartingPoint(sampler.noise.device)
        plan = outcome.plan = self._agreed_plan(sampler, start, outcome)
        if plan is None or not plan.steps:
            return sampler.run()
        outcome.steps = plan.schedule.steps
        if len(plan.traits.levels) > self._run.schedule.steps or plan.traits.gap_moves or sampler.mask_changes:
            self._store.give_way()  # more will be kept than the plan has counted
        try:
            with host.memory.without_malloc_graph():
                return Replay(sampler, start, plan, self._store, self._skipper, self._watch, outcome).run()
        finally:
            self._skipper.rest()
            self._store.close()
            outcome.seconds = time.perf_counter() - started

    def _agreed_plan(self, sampler: SamplerCall, start: StartingPoint, outcome: Outcome) -> SkipPlan | None:
        """None if the cache stands down, here or in any process that samples with this one."""
        schedule = replace(self._run.schedule, sigmas=tuple(sampler.sigmas.tolist()))
        traits, agree = SamplerTraits(schedule.sigmas[:-1]), self._skipper.agree
        if schedule.steps < 3:  # an audit needs two computed steps, and a skip one after it
            return SkipPlan(schedule, traits, self._limits)
        try:
            traits = self._traits(sampler, start)
        except Unsuitable as reason:
            outcome.refusal = str(reason)
        if agree(float(outcome.refusal is not None)):
            outcome.refusal = outcome.refusal or ANOTHER_PROCESS
            return None
        traits = replace(traits, leverage=agree(traits.leverage), fresh_noise=agree(traits.fresh_noise))
        return SkipPlan(schedule, traits, self._limits)

    def _traits(self, sampler: SamplerCall, start: StartingPoint) -> SamplerTraits:
        if sampler.on_several_gpus and self._skipper.runs_the_model:
            raise Unsuitable(rivals.SEVERAL_GPUS)
        with self._watch.forbidding_calls():
            traits = rehearse(sampler, start)
        if better := rivals.better_cache(self._run, self._pack, traits):
            raise Unsuitable(rivals.runs_instead(self._run, better))
        return traits


def planned_skips(limits: SkipLimits, schedule: dict[str, Any], traits: dict[str, Any]) -> int:
    """From the keywords of a `cache_saving` declaration, which may come from another release and have other fields."""
    known = {name: value for name, value in traits.items() if name in SamplerTraits.__dataclass_fields__}
    return len(SkipPlan(Schedule(**schedule), SamplerTraits(**known), limits).steps)


def usual_plan(limits: SkipLimits, steps: int, parts: int = 1) -> SkipPlan:
    """For Euler and the scheduler `simple`, in the first of the `parts` that a whole schedule is split into."""
    schedule = Schedule(Schedule.even(parts * max(steps, 1)).sigmas[: max(steps, 1) + 1])
    return SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1]), limits)
