"""What a run's attention was, as text and as a fingerprint. The first two lines are in a video maker's words."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._common.node.advice import Advice
from ..choosing.fastest import FastestOverride
from ..evidence.reference import Errors, worst
from ..evidence.tally import Findings
from ..evidence.trials import Comparison, Measurement
from ..kernels.override import TITLE
from ..modes import Override
from ..sparse.ledger import Ledger
from ..sparse.override import SparseOverride
from ..sparse.sol import SPARSE
from . import sparse_words

Settings = dict[str, str]  # All that decides the attention's arithmetic, and nothing of the clip, seed or prompt.

REPLACES_PREFERRED = "This checkpoint or LoRA prefers its own attention kernel, and this node replaces it."


@dataclass
class Counts:
    calls: int = 0
    blocks: int = 0
    skipped: int = 0  # blocks, by foreign replacements
    past_limit: int = 0  # calls
    steps: int = 0


def fingerprint(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


class Risks(NamedTuple):
    int8_overflow: bool = False
    preferred_kernel: bool = False  # whether the checkpoint names an attention kernel, which any override turns off


@dataclass(frozen=True)
class Receipt:
    override: Override
    settings: Settings
    counts: Counts
    findings: Findings
    ledger: Ledger
    earlier: Sequence[Settings]  # of this node's finished runs, with the latest last
    risks: Risks

    def text(self) -> str:
        lines = [self._what_happened(), self._what_to_do(), *self._sparse_details(), *self._details(), *self._trial()]
        if self.risks.preferred_kernel:
            remove = Advice(TITLE, "runs", action="remove")
            lines[:0] = REPLACES_PREFERRED, f"For the clip that its makers intend, {remove.give()}."
        return "\n".join(lines)

    def change(self) -> str | None:
        """How the settings differ from this node's previous run, if they do."""
        if not (changed := self._changed()):
            return None
        previous = self.earlier[-1]
        changes = "; ".join(f"{key} changed from {previous[key]} to {self.settings[key]}" for key in changed)
        return f"The fingerprint differs from this node's previous run ({fingerprint(previous)}): {changes}."

    def _changed(self) -> list[str]:
        previous = self.earlier[-1] if self.earlier else {}
        return [key for key, now in self.settings.items() if now != previous.get(key, now)]

    @property
    def _fastest(self) -> FastestOverride | None:
        dense = self.override.dense if isinstance(self.override, SparseOverride) else self.override
        return dense if isinstance(dense, FastestOverride) else None

    def _what_happened(self) -> str:
        steps, choice = self.counts.steps, self.findings.choice
        sampled = f"Sampled {steps} step{'s' * (steps != 1)} with {self.settings['backend']} attention"
        if choice is None:
            return f"{sampled}, and nothing fell back to another."
        if isinstance(self.override, SparseOverride):
            if self.ledger.left_out:
                return sparse_words.what_happened(self.ledger, on_cpu=self._on_cpu)
            return f"Nothing was left out, as {sparse_words.why_dense(self.override, self.ledger)}. {sampled}."
        if choice.held:
            return f"{sampled}, chosen by an earlier segment's trial."
        return f"{sampled}, the fastest here that is accurate enough."

    @property
    def _on_cpu(self) -> bool:
        return all(layout.device.type == "cpu" for layout in self.findings.kernels)

    def _what_to_do(self) -> str:
        """The most urgent advice only. The details hold the facts behind all of it."""
        mode, fastest = self.settings["backend"], self._fastest
        if self.risks.int8_overflow:
            add = Advice("H3 Low VRAM", "runs", action="add")
            return f"A clip this long can turn to noise in ComfyUI's int8 layers. To split them, {add.give()}."
        # In mode sparse, a short first pass and its upscale differ by design.
        by_length = self.override.mode == SPARSE and "backend" in self._changed()
        if self._changed() and not by_length:
            return self._how_to_match()
        if isinstance(self.override, SparseOverride) and self.ledger.left_out:
            return sparse_words.what_to_do(self.override, self.ledger, on_cpu=self._on_cpu)
        if fastest and any(worst(errors) > fastest.max_error for errors in self.findings.errors.values()):
            exact = _set_mode("pytorch", "runs")
            return f"On this clip it is less accurate than max_error allows. Check the result, or {exact}."
        if "SDPA math" in self.settings["kernel"]:
            return (
                f"Long clips will run out of memory with it on this device. For those, {_set_mode('sub_quad', 'runs')}."
            )
        too_long = f"This clip is too long for {mode} by itself, and was made safe. " * bool(self.counts.past_limit)
        if self.override is fastest:
            return f"{too_long}To repeat this run exactly, {_set_mode(mode, 'repeats the run')}."
        return f"{too_long}Other segments match this one if they show fingerprint {fingerprint(self.settings)}."

    def _how_to_match(self) -> str:
        changed, last = self._changed(), self.earlier[-1]["backend"]
        if self.settings in self.earlier:  # Perhaps on our advice, which must not lead back again.
            return f"This segment matches earlier ones (fingerprint {fingerprint(self.settings)}), but not the last."
        if "backend" in changed and last != self.override.mode:
            return f"This segment may not match the last one. To match it, {_set_mode(last, 'matches the last')}."
        return f"This segment may not match the last one, as its {changed[0]} changed. Check them side by side."

    def _sparse_details(self) -> Iterator[str]:
        if isinstance(self.override, SparseOverride) and self.ledger.left_out:
            yield from sparse_words.details(
                self.override, self.ledger, self.settings["dense backend"], on_cpu=self._on_cpu
            )

    def _details(self) -> Iterator[str]:
        settings, counts = self.settings, self.counts
        yield f"Backend {settings['backend']}, fingerprint {fingerprint(settings)}"
        if change := self.change():
            yield change
        yield f"{counts.calls} attention calls verified, in {counts.blocks} blocks over {counts.steps} steps"
        yield f"Kernel: {settings['kernel']}"
        if errors := self.findings.errors:
            block = max(errors, key=lambda block: worst(errors[block]))
            mode = settings.get("dense backend", settings["backend"])
            yield f"Worst error of {mode}, of {len(errors)} blocks checked: {_errors(errors[block])}, in block {block}"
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
        choice, fastest = self.findings.choice, self._fastest
        if not (fastest and choice and choice.comparison):
            return
        yield _heading(choice.comparison, choice.held, fastest.max_error)
        for found in sorted(choice.comparison.measurements, key=lambda found: (bool(found.failure), found.seconds)):
            yield _candidate(found, choice.mode, fastest.max_error)
        for mode, lack in fastest.unavailable.items():
            yield f"{mode}: passed over, as {lack.constraint.splitlines()[0]}"
        if self.override is fastest:
            yield f"Mode {choice.mode} repeats this run"


def _set_mode(mode: str, promise: str) -> str:
    return Advice(TITLE, promise, {"mode": mode}).give()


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
