"""What a run's attention was, as text and as a fingerprint. The first two lines are in a video maker's words."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from ..choosing.fastest import FastestOverride, Override
from ..evidence.reference import Errors, worst
from ..evidence.tally import Findings
from ..evidence.trials import Comparison, Measurement

Settings = dict[str, str]  # All that decides the attention's arithmetic, and nothing of the clip, seed or prompt.


@dataclass
class Counts:
    calls: int = 0
    blocks: int = 0
    skipped: int = 0  # blocks, by foreign replacements
    past_limit: int = 0  # calls
    steps: int = 0


def fingerprint(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Receipt:
    override: Override
    settings: Settings
    counts: Counts
    findings: Findings
    previous: Settings | None  # of this node's last finished run
    int8_at_risk: bool = False

    def text(self) -> str:
        return "\n".join([self._what_happened(), self._what_to_do(), *self._details(), *self._trial()])

    def change(self) -> str | None:
        """How the settings differ from this node's previous run, if they do."""
        if not (changed := self._changed()) or self.previous is None:
            return None
        changes = "; ".join(f"{key} changed from {self.previous[key]} to {self.settings[key]}" for key in changed)
        return f"The fingerprint differs from this node's previous run ({fingerprint(self.previous)}): {changes}."

    def _changed(self) -> list[str]:
        return [key for key, now in self.settings.items() if self.previous and now != self.previous[key]]

    def _what_happened(self) -> str:
        steps, choice = self.counts.steps, self.findings.choice
        sampled = f"Sampled {steps} step{'s' * (steps != 1)} with {self.settings['backend']} attention"
        if choice is None:
            return f"{sampled}, and nothing fell back to another."
        if choice.held:
            return f"{sampled}, chosen by an earlier segment's trial."
        return f"{sampled}, the fastest here that is accurate enough."

    def _what_to_do(self) -> str:
        """The most urgent advice only. The details hold the facts behind all of it."""
        mode, errors = self.settings["backend"], self.findings.errors
        if self.int8_at_risk:
            return "A clip this long can turn to noise in ComfyUI's int8 layers. Add H3 Low VRAM, which splits them."
        if self.previous and (changed := self._changed()):
            if "backend" in changed:
                return f"This segment may not match the last one. To match it, set mode to {self.previous['backend']}."
            return f"This segment may not match the last one, as the {changed[0]} changed. Check them side by side."
        if isinstance(self.override, FastestOverride) and errors and worst(errors) > self.override.max_error:
            return "On this clip it is less accurate than max_error allows. Check the result, or set mode to pytorch."
        if "SDPA math" in self.settings["kernel"]:
            return "Long clips will run out of memory with it on this device. For those, set mode to sub_quad."
        if self.findings.choice and self.counts.past_limit:
            return f"This clip is too long for {mode} by itself, and was made safe. To repeat it, set mode to {mode}."
        if self.findings.choice:
            return f"To repeat this run exactly, set mode to {mode}."
        if self.counts.past_limit:
            return f"This clip is too long for {mode} by itself, and was made safe. There is nothing to do."
        return f"Other segments match this one if they show fingerprint {fingerprint(self.settings)}."

    def _details(self) -> Iterator[str]:
        settings, counts = self.settings, self.counts
        yield f"Backend {settings['backend']}, fingerprint {fingerprint(settings)}"
        if change := self.change():
            yield change
        yield f"{counts.calls} attention calls verified, in {counts.blocks} blocks over {counts.steps} steps"
        yield f"Kernel: {settings['kernel']}"
        if self.findings.errors:
            yield f"Error in the first block: {_errors(self.findings.errors)}"
        yield f"Device: {settings['device']}, {settings['type']}, {settings['heads']}"
        yield f"torch {settings['torch']}, comfy-kitchen {settings['comfy-kitchen']}, ComfyUI {settings['ComfyUI']}"
        yield f"Token refiner, not verified: {settings['token refiner']}"
        if counts.past_limit:
            yield f"{counts.past_limit} calls were too long for the kernel's 32-bit limit, and were made safe"
        if counts.skipped:
            yield f"{counts.skipped} blocks were skipped by another pack"
        if "SDPA math" in settings["kernel"]:
            yield "The math kernel builds the whole attention matrix: long clips will run out of memory"

    def _trial(self) -> Iterator[str]:
        choice, override = self.findings.choice, self.override
        if not (isinstance(override, FastestOverride) and choice and choice.comparison):
            return
        yield _heading(choice.comparison, choice.held, override.max_error)
        for found in sorted(choice.comparison.measurements, key=lambda found: (bool(found.failure), found.seconds)):
            yield _candidate(found, choice.mode, override.max_error)
        for mode, lack in override.unavailable.items():
            yield f"{mode}: passed over, as {lack.constraint.splitlines()[0]}"
        yield f"To repeat this run, set mode to {choice.mode}"


def _heading(comparison: Comparison, held: bool, max_error: float) -> str:
    length = f"{comparison.rows:,} of {comparison.of_rows:,} rows"
    whose = "An earlier run's trial" if held else "The trial"
    return f"{whose} took {_time(comparison.seconds)} on {length}. Time a block, and error (max_error {max_error:g}):"


def _candidate(found: Measurement, chosen: str, max_error: float) -> str:
    if found.failure:
        return f"{found.mode}: passed over, as {found.failure.splitlines()[0]}"
    line = f"{found.mode}: {_time(found.seconds)}, {_errors(found.errors)}"
    if not found.within(max_error):
        return f"{line}, passed over: above max_error"
    return f"{line}, chosen" if found.mode == chosen else line


def _errors(errors: Errors) -> str:
    return ", ".join(f"{name} {error:.2g}" for name, error in errors.items())


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
