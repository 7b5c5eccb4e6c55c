"""A cache's part in one run: the scope that all of ours share, the choice between them, and the memory they need.

Two caches would each learn from the other's guesses, so only one may run. Ours meet in one wrapper of the sampler,
which lets the one run that would save most. Beside another pack's they stand down.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import host
from ..host.sampling import SamplerCall
from ..model.detect import compute_dtype
from ..model.rows import Rows
from ..model.schedule import Schedule
from ..node.advice import Advice
from ..node.facts import Facts
from ..node.report import Reporter, size
from ..run.declarations import CachedRun, CacheMemory, Declaration, Saving
from ..run.patch import Run, current_plan, patch_model
from ..run.random_state import StartingPoint
from ..run.recovery import recovered, recovering
from ..run.stages import SavingRank, Stage
from ..run.storage import Place, Store
from . import summary, tuning
from .rehearsal import SamplerTraits, Unsuitable, rehearse
from .replay import ANOTHER_PROCESS, STRAY_CALL, Replay
from .skip_plan import SkipLimits, SkipPlan
from .skipper import BlockWatch, Skipper
from .summary import SkipRecord

if TYPE_CHECKING:
    from typing_extensions import Unpack  # in `typing` only from Python 3.11

OWN_GUIDER = "this guider runs its sampler in a way of its own. Use BasicGuider or CFGGuider"
SEVERAL_GPUS = "it cannot follow prompts that run on several GPUs at once"
_KEY = "h3_packs.caches"  # of the sampler's wrapper, and in a run's `transformer_options` of each pack's `Cache`

# Other packs' caches, by a word in the keys of their wrappers. `BlockWatch` finds any other, at its first skip.
_KNOWN_CACHES = {"easycache": "EasyCache", "lazycache": "LazyCache", "spectrum": "Spectrum"}
_RAYLIGHTS_CACHE = "minimax_h3_block_cache_config"  # It shortens the list of blocks itself, which no watch sees.

# Beside a model call, the sampler's copy of the noise. Between calls, for each condition, a sum, a fetched answer, a
# guess and its correction.
_LATENTS_IN_A_CALL, _LATENTS_BETWEEN_CALLS = 1, 4
_RANDOM_STATE_BYTES = 5056


@dataclass
class Sampling:
    """One call of the sampler, as each cache on the model gets to see it."""

    sampler: SamplerCall
    schedule: Schedule
    start: StartingPoint
    _watch: BlockWatch
    _agree: Callable[[float], float]
    _found: SamplerTraits | str | None = None

    def traits(self) -> SamplerTraits | str:
        """From one rehearsal, or else why no replay can be right, here or in a process that samples with this one."""
        # Before Python 3.12, a `cached_property` would hold one lock for all instances while this waits for the others.
        self._found = self._found or self._rehearsed()
        return self._found

    def _rehearsed(self) -> SamplerTraits | str:
        traits, refusal = SamplerTraits(self.schedule.sigmas[:-1]), None
        if self.schedule.steps < 3:  # an audit needs two computed steps, and a skip one after it
            return traits
        try:
            with self._watch.forbidding_calls():
                traits = rehearse(self.sampler, self.start)
        except Unsuitable as reason:
            refusal = str(reason)
        if self._agree(float(refusal is not None)):
            return refusal or ANOTHER_PROCESS
        return replace(
            traits,
            leverage=self._agree(traits.leverage),
            sensitive_levels=int(self._agree(traits.sensitive_levels)),
            fresh_noise=self._agree(traits.fresh_noise),
        )


class Cache(Skipper):
    """One cache in one run. A subclass says what it would save, how it skips a step, and how it went."""

    verb = "Skipped"
    recovers = True  # whether work that runs out of memory may be done again, after the cache has moved to RAM

    def __init__(self, run: Run, title: str, store: Store, span: range | None = None) -> None:
        """`span` has the blocks that it leaves out, if the model runs at all in a skipped step."""
        self.run, self.title, self.store, self.span = run, title, store, span
        self.watch = BlockWatch()
        self.outcome = SkipRecord(run.schedule.steps, _refusal_before_sampling(run))
        depth = len(run.net.blocks)
        self.blocks = range(depth) if span is None else span  # that a skipped step leaves out
        self.share = len(self.blocks) / depth

    def begin(self) -> None:
        """Adds its layers to the run. It is called unless `outcome` has a refusal by then."""

    def saving(self, sampling: Sampling) -> float:
        """The evaluations that it expects to save. It is asked before each call of the sampler."""
        return 0

    def sample(self, sampling: Sampling) -> Tensor:
        return sampling.sampler.run()

    def opening(self, facts: Facts) -> list[str]:
        """The summary's first two lines, and any details of its own."""
        raise NotImplementedError

    def summary(self) -> tuple[str, Facts]:
        outcome, facts = self.outcome, self.outcome.facts(self.share)
        lines = self.opening(facts)
        if outcome.skipped:
            patches = (name for index, name in self.watch.patches.items() if index in self.blocks)
            lines += summary.details(self.verb, outcome, facts, patches)
            lines.append(
                f"The cache took {size(self.store.peak_bytes)} of {'RAM' if self.store.spilled else 'memory'}."
            )
        recovery = recovered(self.run)
        if recovery["failures"]:
            facts["recoveries"] = recovery["failures"]
        return "\n".join(lines + recovery["said"]), facts

    def find_a_place(self) -> None:
        """Moves an `auto` store to RAM unless the device has room. Ask once the host has loaded the weights."""
        plan = current_plan(self.run)
        if not (plan["cache_place"] == "model" if plan else _has_room(self.run)):
            self.store.give_way()


class ReplayingCache(Cache):
    """Plans its skips from a rehearsal, and corrects each by a replay."""

    def __init__(self, run: Run, title: str, store: Store, limits: SkipLimits, span: range | None = None) -> None:
        super().__init__(run, title, store, span)
        self._limits = limits
        self._outcomes: list[SkipRecord] = []  # a node may call the sampler several times in a run

    def begin(self) -> None:
        self.outcome.refusal = OWN_GUIDER  # until the sampler is called

    def saving(self, sampling: Sampling) -> float:
        self.outcome = outcome = SkipRecord(sampling.schedule.steps)
        self._outcomes.append(outcome)
        in_threads = sampling.sampler.on_several_gpus and self.span is not None
        traits = SEVERAL_GPUS if in_threads else sampling.traits()
        if isinstance(traits, str):
            outcome.refusal = traits
            return 0
        outcome.plan = SkipPlan(sampling.schedule, traits, self._limits)
        return len(outcome.plan.steps) * self.share

    def sample(self, sampling: Sampling) -> Tensor:
        sampler, outcome, plan, started = sampling.sampler, self.outcome, self.outcome.plan, time.perf_counter()
        if plan is None or not plan.steps:
            return sampler.run()
        outcome.steps = plan.schedule.steps
        self.find_a_place()
        if len(plan.traits.levels) > self.run.schedule.steps or plan.traits.gap_moves or sampler.mask_changes:
            self.store.give_way()  # more will be kept than was counted
        try:
            # A step that is skipped whole allocates nothing inside a model call, which is all that the graph records.
            with nullcontext() if self.span is None else host.memory.without_malloc_graph():
                return Replay(sampler, sampling.start, plan, self.store, self, self.watch, outcome).run()
        finally:
            self.rest()
            self.store.close()
            outcome.seconds = time.perf_counter() - started

    def summary(self) -> tuple[str, Facts]:
        """Of the call of the sampler that skipped most."""
        self.outcome = max(reversed(self._outcomes), key=lambda outcome: len(outcome.skipped), default=self.outcome)
        return super().summary()

    def opening(self, facts: Facts) -> list[str]:
        outcome, plan = self.outcome, self.outcome.plan
        if plan is None or (outcome.refusal and not outcome.skipped):
            return ["No step was skipped.", summary.switched_off(outcome)]
        if not outcome.skipped:
            reason = summary.main_reason(outcome.verdicts.values() if plan.steps else [plan.why_none()])
            return [f"No step was skipped: {reason}.", self.for_speed(plan) or summary.AS_WITHOUT]
        if (doubt := summary.doubt(outcome)) is None:
            course = f"Each guess agreed with the step computed after it. {summary.what_may_differ(plan)}"
        elif outcome.refusal in (None, summary.BAD_GUESS):
            course = f"{doubt} Check the clip, or {self.for_fewer_skips(plan).give()}."
        else:
            course = f"{doubt} The earlier skips remain, so check the clip."
        return [summary.gain(self.verb, outcome, facts), course]

    def for_speed(self, plan: SkipPlan) -> str | None:
        """A sentence, for a run that skipped nothing."""
        return None if plan.steps else summary.to_skip_more(summary.other_sampling(plan))

    def for_fewer_skips(self, plan: SkipPlan) -> Advice:
        return Advice(self.title, "skips fewer", action="remove")


def patch_cache(
    model: Any,
    pack: str,
    reporter: Reporter,
    place: Place,
    make: Callable[[Run, Store], Cache],
    **declares: "Unpack[Declaration]",
) -> Any:
    """A clone of `model` that has a cache from `make` in each run, and ends that run with its summary."""
    declares |= Declaration(title=reporter.title, cache_place=place)
    return patch_model(model, pack, reporter, partial(_scope, pack, reporter, place, make), **declares)


@contextmanager
def _scope(
    pack: str, reporter: Reporter, place: Place, make: Callable[[Run, Store], Cache], run: Run
) -> Iterator[None]:
    cache, text, facts = make(run, Store(place)), summary.STOPPED_EARLY, None
    try:
        with _taking_part(pack, cache) if cache.outcome.refusal is None else nullcontext():
            yield
        text, facts = cache.summary()
    finally:
        cache.store.close()
        reporter.show(text, facts)


@contextmanager
def _taking_part(pack: str, cache: Cache) -> Iterator[None]:
    run, store = cache.run, cache.store
    cache.begin()
    run.add_layer(Stage.COUNT, cache.watch)
    if run.model.load_device.type == "cuda":
        run.offer_saving(Saving(rank=SavingRank.CACHE, take=store.give_way))
    run.options.setdefault(_KEY, {})[pack] = cache
    # Whichever cache comes last provides the wrapper for all.
    host.options.add_wrapper(run.options, "sampler_sample", _KEY, partial(_sample, cache))
    with recovering(run) if cache.recovers else nullcontext():
        yield


def _sample(own: Cache, *arguments: Any, moved_inside: bool = False, **keywords: Any) -> Tensor:
    sampler = SamplerCall(*arguments, **keywords)
    if sampler.has_inner_wrappers and not moved_inside:  # so that other nodes' wrappers see one run of the sampler
        return sampler.run_with_innermost(partial(_sample, own, moved_inside=True))
    caches: list[Cache] = [cache for _, cache in sorted(sampler.options.get(_KEY, {"": own}).items())]
    if sampler.is_replayed:  # A node samples by itself, in the midst of a step.
        for cache in caches:
            cache.outcome.refusal = STRAY_CALL
        return sampler.run()
    schedule = replace(own.run.schedule, sigmas=tuple(sampler.sigmas.tolist()))
    sampling = Sampling(sampler, schedule, StartingPoint(sampler.noise.device), own.watch, own.agree)
    savings = {cache: cache.saving(sampling) for cache in caches}
    best = max(caches, key=savings.__getitem__)
    for cache in caches:
        if cache is not best and savings[best] > 0:
            cache.outcome.refusal = f"{best.title} is also on this model, and saves more in this run"
    return best.sample(sampling)


def _refusal_before_sampling(run: Run) -> str | None:
    keys = [str(key).lower() for keyed in run.options["wrappers"].values() for key in keyed]
    others = [name for word, name in _KNOWN_CACHES.items() if any(word in key for key in keys)]
    if run.options.get(_RAYLIGHTS_CACHE, {}).get("enabled"):
        others.append("Raylight's own block cache")
    if others:
        return f"{others[0]} is also on this model. Use one cache at a time"
    return None if run.schedule.falling else "the noise levels (sigmas) do not fall at every step"


def target_rows(run: Run) -> int:
    """Those of the picture and the sound, without text and references."""
    return sum(Rows.of([torch.empty(shape, device="meta") for shape in run.latent_shapes], run.net.patch_size))


def _has_room(run: Run) -> bool:
    """For all weights, a model call and the cache. Under Dynamic VRAM the weights have not arrived yet."""
    model = run.model
    width = target_rows(run) * run.net.hidden_size * compute_dtype(model).itemsize
    need = tuning.ROOMY_WIDTHS * width + model.model_size() - model.loaded_size()
    return bool(need <= host.memory.free_memory(model.load_device))


def usual_plan(limits: SkipLimits, steps: int, parts: int = 1) -> SkipPlan:
    """For Euler and the scheduler `simple`, in the first of the `parts` that a whole schedule is split into."""
    schedule = Schedule(Schedule.even(parts * max(steps, 1)).sigmas[: max(steps, 1) + 1])
    return SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1]), limits)


def replay_memory(limits: SkipLimits, run: CachedRun) -> CacheMemory:
    """The guider's answer in each step up to the one after the last skip, and each condition's in the latest few."""
    latent_bytes, steps, conditions = run.latent_bytes, run.steps, run.conditions
    # Without the run's schedule, assume the first half of a split one, which has skips up to its very end.
    plan = widest_plan(limits, run.schedule) if run.schedule else usual_plan(limits, steps, parts=2)
    if not plan.steps:
        return CacheMemory(kept_bytes=0, working_bytes=0, skipping_bytes=0)
    kept_steps = plan.last_open_step + 2  # Audits may put the skips off as far as the last open step.
    outputs = min(conditions, 2)  # Some samplers also read the negative answer.
    recent = min(kept_steps, tuning.INTERPOLATION_POINTS + limits.most_in_a_row)
    kept = kept_steps * outputs + recent * conditions + 1  # and the latent that a correction moves, or a preview
    # Each step leaves a sample of its latent and of each answer, in two streams of fp32, and torch's random state.
    sample = min(latent_bytes, 2 * 4 * tuning.SAMPLED_VALUES)
    samples = (kept_steps + 1) * (1 + outputs + conditions) * sample + 2 * steps * _RANDOM_STATE_BYTES
    return CacheMemory(
        kept_bytes=kept * latent_bytes,
        working_bytes=_LATENTS_IN_A_CALL * latent_bytes + samples,
        skipping_bytes=_LATENTS_BETWEEN_CALLS * conditions * latent_bytes,
    )


def widest_plan(limits: SkipLimits, schedule: Schedule) -> SkipPlan:
    """One that opens every step which the plan of any sampler with one call a step could open."""
    share = tuning.LARGEST_SHARE_EULER if limits.asked_share is None else limits.asked_share
    return SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1]), replace(limits, asked_share=share))
