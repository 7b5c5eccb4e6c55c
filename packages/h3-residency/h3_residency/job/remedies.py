"""The search for a remedy: each change is made to a copy of the job, and advised only if that copy fits."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import torch

from .. import chunking
from .._common import host
from .._common.memory.card import Card
from .._common.memory.demand import DeclaredCache, demand_of
from .._common.model.attention import owner
from .._common.model.detect import compute_dtype
from .._common.node.advice import Advice, rounded_up
from .._common.node.report import size
from .._common.run.declarations import Declaration, declared
from ..policies.policy import GIB
from ..tuning import WORTH_SAYING
from . import codec_memory
from .stages import ENCODING, PIXELS_A_ROW, SAMPLING, TEXT, VIDEO, JobStage, WholeJob

FITS, HELPS = "fits", "needs less"  # what a change promises by itself, and as one of several
_FIT, _LATENT = "H3 Fit", "Empty MiniMax H3 AV Latent"
T = TypeVar("T")


class Change(NamedTuple):
    """A change to the workflow that keeps the clip as it is."""

    advice: Advice | str  # a text where no node is changed
    made: Callable[[WholeJob], WholeJob]


@dataclass(frozen=True)
class Remedies:
    job: WholeJob

    def alternatives(self, failed: JobStage) -> list[str]:
        """Each way to make the job fit, the one that costs the user least first."""
        job = self.job
        found = [_said(changes) for changes in self._sufficient()] if failed.name == SAMPLING else []
        if failed.name not in ENCODING and (frames := job.longest(job.frames)):
            found.append(Advice(_LATENT, FITS, {"length": frames}).give())
        found += [*self._more_room(failed), *self._smaller_inputs(failed)]
        return found or [self._larger_device(failed)]

    def smallest_change(self) -> dict[str, Any] | None:
        """The same for a script, which can set a strategy, the mode of H3 Low VRAM and the length."""
        job, modes = self.job, chunking.leaner_modes(self.job.options)
        in_modes = {mode: self._with(job, mode=mode) for mode in (None, *modes)}
        tried = [(strategy, mode) for mode in in_modes for strategy in (None, "auto")]
        jobs = {(strategy, mode): self._with(in_modes[mode], adjusts=bool(strategy)) for strategy, mode in tried}
        fitting = next((change for change in tried if not jobs[change].failing), None)
        lengths = {fitting: None} if fitting else {change: jobs[change].longest(job.frames) for change in tried}
        (strategy, mode), frames = max(lengths.items(), key=lambda item: item[1] or 0)
        return {"strategy": strategy, "memory_mode": mode, "frames": frames} if fitting or frames else None

    def foreign_peak(self) -> str | None:
        """Where another pack's attention cancels our saving: whose it is, and what the job gains without it."""
        if (removal := self._removal) is None:
            return None
        settings = list(self._settings()) if self.job.failing else []
        present, without = _after(self.job, settings), _after(self.job, [*settings, removal])
        if WORTH_SAYING * without.budget.need > present.budget.need:
            return None
        gain = f"sampling needs {size(present.budget.need - without.budget.need)} less"
        if (longer := without.longest() or 0) > (longest := present.longest() or 0):
            gain += f", and {longer} frames fit in place of {longest}"
        return f"The attention node of {self._attention_pack} needs the most memory. Without it, {gain}."

    def _sufficient(self) -> Iterator[Sequence[Change]]:
        """Each set of changes that is enough, and has none to spare."""
        changes = [*self._settings(), *self._cache_changes(), *filter(None, [self._removal])]
        enough: list[set[str]] = []
        for count in range(1, len(changes) + 1):
            for chosen in combinations(changes, count):
                named = {repr(change.advice) for change in chosen}
                if not any(fewer <= named for fewer in enough) and not _after(self.job, chosen).failing:
                    enough.append(named)
                    yield chosen

    def _settings(self) -> Iterator[Change]:
        packs = declared(self.job.options)
        has_fit, low_vram = any("memory_limit_bytes" in pack for pack in packs.values()), packs.get(chunking.PACK)
        automatic = partial(self._with, mode=chunking.AUTO)
        if not has_fit:
            mode = chunking.AUTO if chunking.installed() and not low_vram else None
            yield Change(Advice(_FIT, FITS, action="add"), partial(self._with, adjusts=True, mode=mode))
        if low_vram and low_vram.get("memory_mode") != chunking.AUTO:
            on_model = chunking.PACK in declared(self.job.model.model_options)
            node, name = chunking.MODEL_INPUT if on_model else chunking.GUIDER_INPUT
            yield Change(Advice(node, FITS, {name: chunking.AUTO}), automatic)
        elif not low_vram and not chunking.installed():
            yield Change("install h3-attn-chunk" + " for H3 Fit to use" * (not has_fit), automatic)

    def _with(self, job: WholeJob, adjusts: bool = False, mode: str | None = None) -> WholeJob:
        """With a reserve that follows the need, and with H3 Low VRAM in `mode`."""
        job = job.demanding(ways=chunking.ways_in(mode, job.model, job.options)) if mode else job
        return replace(job, scenario=replace(job.scenario, adjusts=True)) if adjusts else job

    def _cache_changes(self) -> Iterator[Change]:
        caches: list[Declaration] = [pack for pack in declared(self.job.options).values() if "cache_place" in pack]
        demand = self.job.scenario.demand
        if len(caches) != 1 or "cache_place_input" not in caches[0]:
            return
        node, name = caches[0]["title"], caches[0]["cache_place_input"]
        if demand.cache_place == "model":
            movable = tuple(DeclaredCache("auto", cache.memory) for cache in demand.caches)
            yield Change(Advice(node, FITS, {name: "auto"}), lambda job: job.demanding(caches=movable))
        yield Change(Advice(node, FITS, action="remove"), lambda job: job.demanding(caches=()))

    @cached_property
    def _attention_pack(self) -> str | None:
        """Whose node replaces `attn.forward`. Never the host's sparse attention, which a checkpoint may need."""
        patches = self.job.model.object_patches.items()
        return next((_pack_of(patch) for path, patch in patches if path.endswith((".attn", ".attn.forward"))), None)

    @cached_property
    def _removal(self) -> Change | None:
        job, pack = self.job, self._attention_pack
        if pack is None or compute_dtype(job.model) is torch.float16:  # there it may be what prevents an overflow
            return None
        model = job.model.clone()
        model.object_patches = {path: patch for path, patch in model.object_patches.items() if _pack_of(patch) != pack}
        without = demand_of(model, job.options)
        advice = Advice(f"the attention node of {pack}", FITS, action="remove")
        return Change(advice, lambda job: replace(job, model=model).demanding(sizes=without.sizes, ways=without.ways))

    def _more_room(self, failed: JobStage) -> Iterator[str]:
        job, card = self.job, self.job.scenario.card
        if card.limit and failed.name == SAMPLING:
            # Where weights can stay off the device, sampling makes them.
            least = (job.budget.need + card.weights * (not card.offloads)) / GIB
            gib = rounded_up(least, 0.1 if least > 1 else 0.001)
            if not replace(job, scenario=replace(job.scenario, card=card.within(round(gib * GIB)))).failing:
                yield f"{Advice(_FIT, FITS, {'memory_limit_gib': gib}).give()} on {_FIT}"
        others, (total, free) = failed.used_by_others_bytes or 0, host.memory.system_ram()
        if failed.memory == "VRAM" and others and not job.on(partial(_freed, vram=others)).failing:
            yield f"close other programs, which hold {size(others)} of VRAM"
        amounts = range(0, total - free, GIB // 10)  # as they are printed, of what other programs hold
        if (freed := _first(amounts, lambda amount: not job.on(partial(_freed, ram=amount)).failing)) is not None:
            yield f"free {size(freed)} of system RAM"

    def _smaller_inputs(self, failed: JobStage) -> Iterator[str]:
        job, (height, width) = self.job, (side // 2 for side in self.job.latent[-2:])
        if job.scenario.clip.references and not job.without_references().failing:
            yield "use fewer or smaller references"
        if failed.name == TEXT and failed.short_of == "VRAM":
            yield "run the text encoder on the cpu (device, in Load CLIP)"
        longer = max(height, width)
        sizes = [(max(1, round(height * n / longer)), max(1, round(width * n / longer))) for n in range(longer, 0, -1)]
        if failed.name not in ENCODING and (fitting := _first(sizes, lambda rows: not job.framed(*rows).failing)):
            yield f"lower the width and height to {fitting[1] * PIXELS_A_ROW}×{fitting[0] * PIXELS_A_ROW}"
            if failed.name == VIDEO and (leaner := codec_memory.leaner_decoding(job.vae)):
                yield leaner

    def _larger_device(self, failed: JobStage) -> str:
        """Where no change to the clip or to a setting is enough."""
        weights, available = failed.resident_weights_bytes or 0, (failed.total_bytes or 0)
        if weights >= available - (failed.used_by_others_bytes or 0):
            return f"load {failed.network} in a smaller format, as its weights alone take {size(weights)}"
        if not failed.overflows_device:
            return f"run it with {size(failed.ram_need_bytes or 0)} of free system RAM"
        return f"run it with {size(failed.peak_bytes)} of free {failed.memory}"


def _after(job: WholeJob, changes: Sequence[Change]) -> WholeJob:
    for change in reversed(changes):  # a removal is said last, but the settings must see its model
        job = change.made(job)
    return job


def _freed(card: Card, vram: int = 0, ram: int = 0) -> Card:
    """Once other programs have given this much back."""
    whole = card.within(0)
    available = min(whole.total, whole.available + (ram if card.shared else vram))
    return replace(whole, available=available, free_ram=card.free_ram + ram).within(card.limit)


def _pack_of(patch: Any) -> str:
    return owner(patch).partition(".")[0]


def _said(changes: Sequence[Change]) -> str:
    def phrase(advice: Advice | str) -> str:
        if isinstance(advice, str):
            return advice
        given = replace(advice, promise=FITS if len(changes) == 1 else HELPS).give()
        return f"{given} on {advice.node}" if advice.action == "set" else given

    return " and ".join(phrase(change.advice) for change in changes)


def _first(steps: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """The first of ever larger steps with which the job fits, or None if not even the last is enough."""
    if not steps or not fits(steps[-1]):
        return None
    return steps[bisect_left(steps, True, hi=len(steps) - 1, key=fits)]
