"""The one search for a remedy. A change is advised only if sampling and decoding, planned again with it, fit.

No patch and no length mends an encoding, so that stage carries a remedy of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, product
from typing import Any, NamedTuple

import torch

from .. import chunking
from .._common.host.patches import replaced_parts
from .._common.memory.budget import Scenario
from .._common.memory.demand import Cache
from .._common.model.attention import owner
from .._common.model.detect import compute_dtype
from .._common.node.advice import Advice, rounded_up
from .._common.node.report import size
from .._common.run.declarations import Ways, declared
from ..policies.policy import GIB
from ..tuning import LIMIT_STEP_GIB, WORTH_SAYING
from .lengths import frames_of
from .stages import ENCODING, SAMPLING, WholeJob

FITS, HELPS = "fits", "needs less"  # what a change promises by itself, and as one of several


class Fix(NamedTuple):
    """A change to the workflow that keeps the clip's size and length."""

    advice: Advice | str  # a text where no node is changed
    applied: Callable[[Scenario], Scenario]
    of_settings: bool = False  # whether it changes only the mode and the reserve


@dataclass(frozen=True)
class Remedies:
    job: WholeJob
    options: dict[str, Any]  # the `model_options` in force

    def advice(self) -> list[str]:
        """For a job that does not fit: each alternative, the best first."""
        job, failed = self.job, self.job.failing
        if failed is None:  # only a policy's cap on its reserve stands in the way
            return [Advice("H3 Fit", FITS, action="add").give()]
        found = []
        if failed.name not in ENCODING:
            found = [self._said(fixes) for fixes in self._sufficient(self._fixes)]
            if frames := job.without_encoding().longest(frames_of(job.scenario.clip.latent_frames)):
                found.append(Advice("Empty MiniMax H3 AV Latent", FITS, {"length": frames}).give())
        found += self._higher_limit()
        if failed.remedy:
            return [*found, failed.remedy]
        card = job.scenario.card
        if (failed.need_bytes or 0) <= (failed.room_bytes or 0):
            return [*found, "free some system RAM"]
        if not card.offloads and card.weights >= card.available:  # so no change to the clip can help
            return [*found, f"load the model in a smaller format, as its weights alone take {size(card.weights)}"]
        least = replace(job.scenario.clip, frame_rows=1, text=1, reference_video=0, reference_audio=0)
        if found and not replace(job.scenario, clip=least).budget().fits:
            return found
        found += ["use fewer or smaller references"] * bool(job.scenario.clip.references)
        return [*found, "lower the width and height"]

    def smallest_change(self) -> dict[str, Any] | None:
        """For the report: the fastest strategy and mode with which the job fits, or else the most of its frames do."""
        scenario, modes = self.job.scenario, [*chunking.MODES, chunking.AUTO]
        if chunking.mode_set(self.options) in modes and chunking.installed():
            modes = modes[modes.index(chunking.mode_set(self.options)) + 1 :]
        jobs = {}
        for mode, strategy in product((None, *modes), (None, "auto")):
            changed = _demanding(scenario, ways=self._ways_in(mode)) if mode else scenario
            job = replace(self.job.without_encoding(), scenario=_fitted(changed) if strategy else changed)
            if not job.failing:
                return {"strategy": strategy, "memory_mode": mode, "frames": None}
            jobs[strategy, mode] = job
        lengths = {change: job.longest(frames_of(scenario.clip.latent_frames)) or 0 for change, job in jobs.items()}
        (strategy, mode), frames = max(lengths.items(), key=lambda item: item[1])
        return {"strategy": strategy, "memory_mode": mode, "frames": frames} if frames else None

    def foreign_peak(self) -> str | None:
        """Where another pack's attention cancels our saving: whose it is, and what the job gains without it."""
        if (removal := self._removal()) is None:
            return None
        lean = [fix for fix in self._fixes if fix.of_settings] if self.job.failing else []
        present, without = self._after(lean), self._after([*lean, removal])
        if WORTH_SAYING * without.budget.need > present.budget.need:
            return None
        gain = f"sampling needs {size(present.budget.need - without.budget.need)} less"
        if (longer := without.longest() or 0) > (longest := present.longest() or 0):
            gain += f", and {longer} frames fit in place of {longest}"
        return f"The attention node of {self._attention_pack} sets the peak: without it {gain}."

    def _sufficient(self, fixes: Sequence[Fix]) -> Iterator[Sequence[Fix]]:
        """Each set of changes that is enough, and has none to spare."""
        enough: list[set[int]] = []
        for count in range(1, len(fixes) + 1):
            for chosen in map(set, combinations(range(len(fixes)), count)):
                picked = [fixes[index] for index in sorted(chosen)]
                if not any(fewer <= chosen for fewer in enough) and not self._after(picked).failing:
                    enough.append(chosen)
                    yield picked

    def _after(self, fixes: Sequence[Fix]) -> WholeJob:
        scenario = self.job.scenario
        for fix in fixes:
            scenario = fix.applied(scenario)
        return replace(self.job.without_encoding(), scenario=scenario)

    def _said(self, fixes: Sequence[Fix]) -> str:
        def phrase(advice: Advice | str) -> str:
            if isinstance(advice, str):
                return advice
            given = replace(advice, promise=FITS if len(fixes) == 1 else HELPS).give()
            return f"{given} on {advice.node}" if advice.action == "set" else given

        return " and ".join(phrase(fix.advice) for fix in fixes)

    @cached_property
    def _fixes(self) -> list[Fix]:
        """From the one that costs least."""
        removal = self._removal()
        return [*self._settings(), *self._cache_fixes(), *([removal] if removal else [])]

    def _settings(self) -> Iterator[Fix]:
        model, options, packs = self.job.model, self.options, declared(self.options)
        has_fit, low_vram = any("memory_limit_bytes" in pack for pack in packs.values()), packs.get(chunking.PACK)
        if not has_fit:
            ways = self.job.scenario.demand.ways if low_vram else chunking.every_way(model=model, model_options=options)
            yield Fix(Advice("H3 Fit", FITS, action="add"), partial(_fitted, ways=ways), True)
        if low_vram and low_vram.get("memory_mode") != "auto":
            on_model = chunking.PACK in declared(model.model_options)
            node, name = (
                ("H3 Low VRAM", "memory_mode") if on_model else ("H3 Attention Chunking", "requested_memory_mode")
            )
            yield Fix(Advice(node, FITS, {name: "auto"}), partial(_demanding, ways=self._ways_in(chunking.AUTO)), True)
        elif not low_vram and not chunking.installed():
            advice = "install h3-attn-chunk" + " for H3 Fit to use" * (not has_fit)
            yield Fix(advice, partial(_demanding, ways=self._ways_in(chunking.LOW)), True)

    def _ways_in(self, mode: str) -> Ways:
        return chunking.ways_in(mode, self.job.model, self.options)

    def _cache_fixes(self) -> Iterator[Fix]:
        caches = [pack for pack in declared(self.options).values() if "cache_place" in pack]
        demand = self.job.scenario.demand
        if len(caches) != 1:
            return
        node, name = ("H3 Block Cache", "cache_device") if "profile" in caches[0] else ("H3 Cache", "device")
        if demand.cache_place == "model":
            movable = tuple(Cache("auto", cache.memory) for cache in demand.caches)
            yield Fix(Advice(node, FITS, {name: "auto"}), partial(_demanding, caches=movable))
        yield Fix(Advice(node, FITS, action="remove"), partial(_demanding, caches=()))

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {kind: owner(patch) for kind, patch in replaced_parts(self.job.model).items()}

    @property
    def _attention_pack(self) -> str:
        return self._owners.get("attn", "").partition(".")[0]

    def _removal(self) -> Fix | None:
        """Only of a replaced `attn.forward`: never of the host's sparse attention, which a checkpoint may need."""
        demand, pack = self.job.scenario.demand, self._attention_pack
        if not pack or compute_dtype(self.job.model) is torch.float16:  # there it may be what prevents an overflow
            return None
        theirs = {kind for kind, owner in self._owners.items() if owner.partition(".")[0] == pack}
        gone: dict[str, Any] = {f"own_{kind}": 0 for kind in ("block", "mlp") if kind in theirs}
        sizes = replace(demand.sizes, own_attention=demand.sizes.sparse, **gone)
        return Fix(Advice(f"the attention node of {pack}", FITS, action="remove"), partial(_demanding, sizes=sizes))

    def _higher_limit(self) -> Iterator[str]:
        job, card = self.job, self.job.scenario.card
        # Where weights can stay off the device, sampling makes them. The other stages take what the host loads.
        needs = [
            stage.need_bytes or 0 if stage.name == SAMPLING and card.offloads else stage.peak_bytes
            for stage in job.stages
        ]
        gib = rounded_up(max(needs) / GIB, LIMIT_STEP_GIB)
        raised = replace(job.scenario, card=card.within(round(gib * GIB)))
        if card.limit and not replace(job, scenario=raised).failing:
            yield f"{Advice('H3 Fit', FITS, {'memory_limit_gib': gib}).give()} on H3 Fit"


def _demanding(scenario: Scenario, **changes: Any) -> Scenario:
    return replace(scenario, demand=replace(scenario.demand, **changes))


def _fitted(scenario: Scenario, **changes: Any) -> Scenario:
    return replace(_demanding(scenario, **changes), adjusts=True)
