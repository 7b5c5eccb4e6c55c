"""What H3 Fit says: its verdict, what it set, and for a clip that is too large, each change that would mend it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from .. import chunking
from .._common.memory.budget import Budget, Scenario
from .._common.memory.demand import chunks_blocks
from .._common.node.report import size
from .._common.run.declarations import Way
from .._common.run.patch import Run
from ..job import words
from ..job.stages import SAMPLING, JobStage
from ..policies.policy import GIB


@dataclass(frozen=True)
class FitSummary:
    run: Run
    scenario: Scenario
    budget: Budget
    has_low_vram_node: bool
    whole_parts: tuple[str, ...] = ()  # what H3 Low VRAM reported after the run

    def text(self, stopped: bool) -> str:
        if self.budget.fits:
            opening, more = [self._verdict(), self._action()], []
        else:
            outcome = "Stopped before the first step." if stopped else "Trying anyway."
            best, *others = self._remedies
            verdict = f"Does not fit: {self._shortage()}. {outcome}{words.doubts(self._uncounted)}"
            opening, more = [verdict, self._advice([best])], [f"Or {words.either(others)}."] if others else []
        return "\n".join([*opening, *words.chart([self._stage()]), *more, *self._details(stopped)])

    def refusal(self) -> str:
        lines = [f"This clip does not fit: {self._shortage()}.", self._advice(self._remedies)]
        lines += words.uncounted_notes(self._uncounted)
        return " ".join([*lines, "To run it all the same, set when_too_large to try anyway."])

    @property
    def _uncounted(self) -> list[str]:
        whole = (f"what H3 Low VRAM could not split ({part})" for part in self.whole_parts)
        return [*self.budget.uncounted, *whole]

    def _verdict(self) -> str:
        card, clip = self.scenario.card, words.length(self.scenario.clip.frames)
        if card.unread:
            return f"No verdict on {clip}, as the device's memory cannot be read. Set memory_limit_gib to its size."
        place = f"{'the limit of ' * bool(card.withheld)}{size(card.total)} of {card.memory}"
        return f"{words.fits(self._uncounted)} in {place}: sampling {clip}.{words.doubts(self._uncounted)}"

    def _action(self) -> str:
        budget, card = self.budget, self.scenario.card
        done = []
        if chunks_blocks(budget.way):
            who = "H3 Low VRAM works" if self.has_low_vram_node else "Switched on H3 Low VRAM, which works"
            done.append(f"{who} in mode {budget.way['mode']}: the same clip in less memory.")
        if budget.reserve > max(card.own_reserve, self.scenario.reserve):
            done.append(f"Reserved {size(budget.reserve)} for this run.")
        if not chunking.installed() and (self.scenario.demand.sized(self.scenario.clip).overflows or self._crowded()):
            done.append("Install h3-attn-chunk, and H3 Fit will need much less memory for this clip.")
        unchanged = "There is room to spare" if budget.resident == card.weights else "ComfyUI leaves enough room"
        return " ".join(done) or f"{unchanged}, so the model runs as it is."

    def _crowded(self) -> bool:
        """Whether chunking would keep more of the weights or the cache on the device."""
        chunked = self._chunked().budget()
        return chunked.resident > self.budget.resident or chunked.cache > self.budget.cache

    def _shortage(self) -> str:
        budget, card, clip = self.budget, self.scenario.card, words.length(self.scenario.clip.frames)
        if budget.need <= budget.room:
            return f"sampling {clip} needs {size(budget.ram_need)} of system RAM, and {size(budget.ram_room)} is free"
        # Weights that cannot give way are a part of what is needed, as they are of what the limit allows.
        need = budget.need + card.available - budget.room
        there = f"{'memory_limit_gib allows' if card.withheld else 'there is'} {size(card.available)}"
        return f"sampling {clip} needs {size(need)} of {card.memory}, and {there}"

    def _advice(self, remedies: list[str]) -> str:
        if longest := self._longest:
            shorter = f"The longest clip that would is {words.length(longest)}: set length to {longest}."
            return f"{shorter} Or {words.either(remedies)}."
        return f"Not even the shortest clip, of 5 frames, would. Instead, {words.either(remedies)}."

    @cached_property
    def _longest(self) -> int | None:
        return self.scenario.longest(self.scenario.clip.frames)

    @cached_property
    def _remedies(self) -> list[str]:
        return list(self._each_remedy())

    def _each_remedy(self) -> Iterator[str]:
        scenario, budget = self.scenario, self.budget
        card, demand = scenario.card, scenario.demand
        weights_fit = card.offloads or card.weights < card.available
        if not chunks_blocks(budget.way) and not chunking.installed():
            yield "install h3-attn-chunk, which H3 Fit then switches on to need much less memory"
        elif self.has_low_vram_node and (freely := self._chunked().budget()).fits:
            yield _low_vram_advice(budget.way, freely.way)
        enough = budget.need + card.weights * (not card.offloads)
        if card.available < enough <= card.available + card.withheld:
            yield f"raise memory_limit_gib to {_rounded_up(enough / GIB):g}"
        if not weights_fit:  # so no change to the clip can help
            yield f"load the model in a smaller format, as its weights alone take {size(card.weights)}"
            return
        if demand.caches and replace(scenario, demand=replace(demand, caches=())).budget().fits:
            movable = demand.cache_place == "model"
            yield "set the cache's device to auto" if movable else "remove the cache node"
        if demand.sizes.own_attention:
            yield "choose the attention kernel with H3 Strict Attention in place of the node that replaces it"
        if scenario.clip.references:
            yield "use fewer or smaller references"
        if not card.offloads and card.weights > budget.need:
            yield "load the model in a smaller format"
        yield "lower the width and height"

    def _chunked(self) -> Scenario:
        """The scenario if H3 Fit were free to choose the mode, and had the pack for it."""
        model, options = self.run.model, self.run.model_options
        if chunking.installed():
            ways = chunking.every_way(model=model, model_options=options)
        else:
            ways = chunking.ways_in(chunking.LOW, model, options)
        return replace(self.scenario, demand=replace(self.scenario.demand, ways=ways))

    def _stage(self) -> JobStage:
        budget, card = self.budget, self.scenario.card
        if card.unread:
            return JobStage(SAMPLING)
        return JobStage(
            SAMPLING,
            total_bytes=card.total,
            used_by_others_bytes=card.total - card.available,
            resident_weights_bytes=card.beside(budget.resident, budget.need),
            cache_bytes=budget.cache,
            need_bytes=budget.need,
            room_bytes=budget.room,
        )

    def _details(self, stopped: bool) -> Iterator[str]:
        budget, card, clip = self.budget, self.scenario.card, self.scenario.clip
        chunks = f" with chunk_tokens {budget.way['chunk_tokens']}" * chunks_blocks(budget.way)
        yield (
            f"{clip.rows:,} rows in mode {budget.way['mode']}{chunks} need {size(budget.need)} beside the weights, "
            f"of which {size(budget.activations)} is for one model call."
        )
        if card.offloads and not card.unread and not stopped:
            yield f"{budget.resident / card.weights:.0%} of the weights stay on the card."
        if budget.cache_offloaded:
            yield f"The cache keeps up to {size(budget.cache_offloaded)} in system RAM."
        if not chunks_blocks(budget.way) and self.scenario.demand.sized(clip).overflows:
            yield "At this length ComfyUI's own block crosses GPU kernels' 32-bit limits, which can spoil the clip."
        yield from words.uncounted_notes(self._uncounted)
        yield "This is the plan for sampling. H3 Residency Strategy also plans the decoding."


def _low_vram_advice(present: Way, fitting: Way) -> str:
    """Only the inputs that must change."""
    if not chunks_blocks(fitting):
        return "remove H3 Low VRAM"
    changes = [f"memory_mode to {fitting['mode']}"] * (fitting["mode"] != present["mode"])
    changes += [f"chunk_tokens to {fitting['chunk_tokens']}"] * (fitting["chunk_tokens"] != present["chunk_tokens"])
    return f"set H3 Low VRAM's {' and '.join(changes)}"


def _rounded_up(value: float) -> float:
    """To three significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return round(math.ceil(value / unit) * unit, 12)
