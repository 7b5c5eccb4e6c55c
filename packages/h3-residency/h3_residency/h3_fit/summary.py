"""What H3 Fit says: its verdict, what it set or what would mend the clip, and after the run what was measured."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import chunking
from .._common.node.report import size
from .._common.run.declarations import declared
from .._common.run.gauge import Reading
from ..job import words
from ..job.lengths import frames_of
from ..job.remedies import Remedies
from ..job.speed import Speed
from ..job.stages import SAMPLING, WholeJob


class FitSummary:
    """It works out all that it says before the run, whose weights and options change what a plan reads."""

    def __init__(self, job: WholeJob, options: dict[str, Any]) -> None:
        self._job, self._options = job, options
        remedies, speed = Remedies(job, options), Speed(job)
        self._uncounted = job.scenario.demand.uncounted
        self.must_stop = job.certain
        (self._stage,) = (stage for stage in job.stages if stage.name == SAMPLING)
        self._alternatives = remedies.advice() if job.failing else []
        self._causes = [*filter(None, [remedies.foreign_peak()]), *speed.causes()]
        self._action = "" if job.failing else self._settings()
        self._details = [*words.sampling_details(job.scenario, job.budget), *speed.details()]
        self._estimate = list(speed.estimate())

    def before(self, stopped: bool) -> str:
        outcome = " Stopped before the first step." if stopped else " Trying anyway." * bool(self._alternatives)
        return self._text(self._verdict() + outcome, self._uncounted, self._estimate * (not stopped))

    def after(self, reading: Reading, whole_parts: Sequence[str], recovered: Sequence[str]) -> str:
        """`whole_parts` are what H3 Low VRAM could not chunk, and `recovered` what was done after running out."""
        took = f"It took {words.duration(reading.seconds_a_step)} a step"
        if reading.peak_bytes is not None:
            took += f" and {size(reading.peak_bytes)} beside the weights, of {size(reading.planned_bytes or 0)} planned"
        verdict = self._verdict()
        if recovered or self._alternatives:
            verdict = f"Sampled {words.length(frames_of(self._job.scenario.clip.latent_frames))}"
            verdict += " after running out of memory." if recovered else ", though the plan said that it might not fit."
        uncounted = [
            *self._uncounted,
            *(f"what H3 Low VRAM could not split ({p})" for p in whole_parts),
        ]
        second = " ".join(recovered) or self._action or "Nothing to change."
        return self._text(f"{verdict} {took}.", uncounted, [], second)

    def refusal(self) -> str:
        lines = [f"This clip {self._verdict().replace('Does', 'does', 1)}", *self._causes]
        lines += [
            f"To mend it, {words.either(self._alternatives)}.",
            *words.uncounted_notes(self._uncounted),
        ]
        return " ".join([*lines, "With when_too_large at try anyway, it runs all the same."])

    def _text(self, first: str, uncounted: Sequence[str], estimate: Sequence[str], second: str = "") -> str:
        more: list[str] = []
        if not second:
            second, more = words.mending(self._alternatives) if self._alternatives else (self._action, [])
        lines = [first + words.doubts(uncounted), " ".join([second, *self._causes, *estimate])]
        lines += [*words.chart([self._stage]), *more, *self._details, *words.uncounted_notes(uncounted)]
        return "\n".join([*lines, "This is the plan for sampling. H3 Residency Strategy also plans the decoding."])

    def _verdict(self) -> str:
        job = self._job
        card, frames = job.scenario.card, frames_of(job.scenario.clip.latent_frames)
        if card.unread:
            return (
                f"No verdict on {words.length(frames)}: the device's memory cannot be read, so give memory_limit_gib."
            )
        if job.failing:
            return words.misfit(self._stage, frames, bool(card.withheld), sure=self.must_stop)
        place = words.place(self._stage, bool(card.withheld))
        return f"{words.fits(job.scenario.demand.uncounted)} in {place}: sampling {words.length(frames)}."

    def _settings(self) -> str:
        budget, scenario, card = self._job.budget, self._job.scenario, self._job.scenario.card
        done = []
        if budget.way["chunked"]:
            wired = chunking.PACK in declared(self._options)
            who = "H3 Low VRAM works" if wired else "Switched on H3 Low VRAM, which works"
            done.append(f"{who} in mode {budget.way['mode']}: the same clip in less memory.")
        if budget.reserve > max(card.own_reserve, scenario.reserve):
            done.append(f"Reserved {size(budget.reserve)} for this run.")
        if not chunking.installed() and (scenario.demand.sized(scenario.clip).overflows or self._crowded()):
            done.append("Install h3-attn-chunk, and H3 Fit will need much less memory for this clip.")
        unchanged = "There is room to spare" if budget.resident == card.weights else "ComfyUI leaves enough room"
        return " ".join(done) or f"{unchanged}, so the model runs as it is."

    def _crowded(self) -> bool:
        """Whether chunking would keep more of the weights or the cache on the device."""
        job, ways = self._job, chunking.ways_in(chunking.LOW, self._job.model, self._options)
        chunked = replace(job.scenario, demand=replace(job.scenario.demand, ways=ways)).budget()
        return chunked.resident > job.budget.resident or chunked.cache > job.budget.cache
