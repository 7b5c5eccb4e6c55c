"""What a run's attention was, as facts, as text and as a fingerprint. The first two lines are for a video maker."""

import hashlib
import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from . import tuning
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from .kernels.fastest import FASTEST, Fastest, listed
from .override import Override, RunRecord
from .reference import PICTURE, REFERENCE_VIDEO, SOUND, worst
from .sparse import call
from .sparse.call import SparseSettings
from .tuning import TITLE

Arithmetic = dict[str, str]  # All that decides the attention's arithmetic, and nothing of the clip, seed or prompt.

REPLACES_PREFERRED = "This checkpoint or LoRA prefers its own attention kernel, and this node replaces it."

# Up to this error, a stream's attention differs from exact by no more than the rounding of a 16-bit type.
_ROUNDING = 0.01
_FRAMES_A_SECOND = 24
_WHY_DENSE = {
    call.SHORT: "the clip is too short to gain from it",
    call.NO_ALLOWANCE: "max_sparse_error 0 allows nothing",
    call.TOO_ROUGH: "max_sparse_error {ceiling:g} allows too little on this clip to save time",
    call.DENSE_START: "the start of a clip is always computed in full, and this run went no further",
    call.NO_GAIN: "too much of this job is prompt, sound and references, which stay exact",
    call.UNKNOWN_ROWS: "another node changes the clip's length inside the model, so the picture cannot be found",
    call.MASKED: "another node gives the attention a mask or a scale of its own",
    call.IN_PARTS: "another node computes the attention in parts",
    call.IN_GROUPS: "on this GPU the clip is too short to gain from it while H3 Low VRAM works in small parts",
}
_FORMS = {tuning.PLAIN: "by place", tuning.EXTRA_KEYS: "by place with extra detail", tuning.REGROUPED: "by likeness"}


def fingerprint(settings: Arithmetic) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Receipt:
    override: Override
    record: RunRecord
    steps: int
    settings: Arithmetic
    earlier: Sequence[Arithmetic]  # of this node's finished runs, with the latest last
    int8_at_risk: bool
    replaces_preferred: bool  # whether the checkpoint names an attention kernel, which any override turns off

    @cached_property
    def facts(self) -> Facts:
        record = self.record
        facts = Facts(mode=self.settings["backend"], fingerprint=fingerprint(self.settings))
        if measured := [answer["errors"] for answer in record.answers] or list(record.dense_errors.values()):
            streams = dict.fromkeys(stream for errors in measured for stream in errors)
            facts["error"] = {stream: max(errors.get(stream, 0) for errors in measured) for stream in streams}
        if record.answers:
            facts["attention_left_out"] = record.left_out / record.queries
            if record.dense_paces and not self._on_cpu:
                at_dense_pace = statistics.median(record.dense_paces) * record.sparse_queries
                facts["seconds_saved"] = at_dense_pace - record.sparse_seconds
        elif self.override.sparse:
            facts["stood_down"] = _why_dense(self.override.sparse, record)
        return facts

    def text(self) -> str:
        lines = [self._what_happened(), self._what_to_do(), *self._details()]
        if self.replaces_preferred:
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
    def _on_cpu(self) -> bool:
        return self.settings["device"] == "cpu"

    def _what_happened(self) -> str:
        sampled = f"Sampled {self.steps} step{'s' * (self.steps != 1)} with {self.facts['mode']} attention"
        if self.record.answers:
            return _what_was_left_out(self.facts, self._on_cpu)
        if reason := self.facts.get("stood_down"):
            return f"Nothing was left out, as {reason}. {sampled}."
        if self.override.mode != FASTEST:
            return f"{sampled}, and nothing fell back to another."
        if self.record.held:
            return f"{sampled}, which was the fastest when an earlier run timed each kind."
        return f"{sampled}, the fastest here that is accurate enough."

    def _what_to_do(self) -> str:
        """The most urgent advice only. The details hold the facts behind all of it."""
        mode, record, dense, sparse = self.facts["mode"], self.record, self.override.dense, self.override.sparse
        if self.int8_at_risk:
            add = Advice("H3 Low VRAM", "runs", action="add")
            return f"A clip this long can turn to noise in ComfyUI's int8 layers. To prevent that, {add.give()}."
        # In mode sparse, a short first pass and its upscale differ by design.
        if self._changed() and not (sparse and "backend" in self._changed()):
            return self._how_to_match()
        if sparse and record.answers:
            return _after_sparse_steps(sparse, self.facts)
        if isinstance(dense, Fastest) and worst(self.facts.get("error") or {"": 0}) > dense.max_error:
            exact = _set_mode("pytorch", "runs")
            return f"On this clip it is less accurate than max_error allows. Check the result, or {exact}."
        if "SDPA math" in self.settings["kernel"]:
            lean = _set_mode("sub_quad", "runs")
            return f"Long clips will run out of memory with it on this device. For those, {lean}."
        if size := _sparse_from_what_size(record):
            return size
        too_long = bool(record.past_limit) * (
            f"This clip is long enough to turn to noise with {mode} alone. This node protected the "
            "attention from that. "
        )
        if self.override.mode == FASTEST:
            return f"{too_long}To repeat this run exactly, {_set_mode(mode, 'repeats the run')}."
        faster = " Mode sparse is faster on long clips." * (not sparse)
        return f"{too_long}Other segments match this one if they show fingerprint {self.facts['fingerprint']}.{faster}"

    def _how_to_match(self) -> str:
        changed, last = self._changed(), self.earlier[-1]["backend"]
        if self.settings in self.earlier:  # Perhaps on our advice, which must not lead back again.
            return f"This segment matches earlier ones (fingerprint {self.facts['fingerprint']}), but not the last."
        if "backend" in changed and last != self.override.mode:
            return f"This segment may not match the last one. To match it, {_set_mode(last, 'matches the last')}."
        return f"This segment may not match the last one, as its {changed[0]} changed. Check them side by side."

    def _details(self) -> Iterator[str]:
        settings, record = self.settings, self.record
        if self.override.sparse and record.answers:
            yield from _sparse_details(self.override.sparse, record, self.facts)
        yield f"Backend {self.facts['mode']}, fingerprint {self.facts['fingerprint']}"
        if change := self.change():
            yield change
        yield f"{record.calls} attention calls verified, in {record.blocks} blocks over {self.steps} steps"
        yield f"Kernel: {settings['kernel']}"
        if errors := record.dense_errors:
            block, mode = max(errors, key=lambda block: worst(errors[block])), record.backend or self.override.mode
            yield f"Worst error of {mode}, of {len(errors)} blocks checked: {listed(errors[block])}, in block {block}"
        yield f"Device: {settings['device']}, {settings['type']}, {settings['heads']}"
        yield f"torch {settings['torch']}, comfy-kitchen {settings['comfy-kitchen']}, ComfyUI {settings['ComfyUI']}"
        yield f"ComfyUI reads the prompt with its own attention, which is not checked: {settings['prompt attention']}"
        if record.past_limit:
            yield f"{record.past_limit} calls were past the kernel's 32-bit limit, and were copied or split to fit"
        if record.skipped:
            yield f"{record.skipped} blocks were skipped by another pack"
        if "SDPA math" in settings["kernel"]:
            yield "The math kernel builds the whole attention matrix: long clips will run out of memory"
        yield from record.trial.splitlines()


def _set_mode(mode: str, promise: str) -> str:
    return Advice(TITLE, promise, {"mode": mode}).give()


def _what_was_left_out(facts: Facts, on_cpu: bool) -> str:
    if on_cpu:  # There the kernel is kitchen's reference, whose time says nothing of a GPU's.
        time = ", which saves no time on a CPU"
    elif (saved := facts.get("seconds_saved")) is None:
        time = ", with no full step to measure the time saved against"
    else:
        time = f", which {'saved' if saved > 0 else 'cost'} {abs(saved):.1f} s against this run's full steps"
    sound = facts["error"].get(SOUND, 0)
    exact = "exact" if sound <= _ROUNDING else f"exact, but for rounding ({sound:.0%} at worst)"
    return f"Left out {facts['attention_left_out']:.0%} of the attention{time}. The sound's attention was {exact}."


def _why_dense(settings: SparseSettings, record: RunRecord) -> str:
    return _WHY_DENSE[record.why_dense or call.DENSE_START].format(ceiling=settings.ceiling)


def _sparse_from_what_size(record: RunRecord) -> str | None:
    if record.why_dense != call.SHORT or not record.frames_to_be_sparse:
        return None
    frames = max(record.frames_to_be_sparse)
    return (
        f"At this width and height, sparse attention starts at {frames:,} frames "
        f"({frames / _FRAMES_A_SECOND:,.1f} seconds). With a larger picture it starts sooner."
    )


def _after_sparse_steps(settings: SparseSettings, facts: Facts) -> str:
    if facts.get("seconds_saved", 0) < 0:
        fastest = Advice(TITLE, "runs", {"mode": "fastest"})
        return f"On this GPU and clip, full attention is faster: {fastest.give()}."
    half = math.floor(round(50 * settings.ceiling, 6)) / 100
    closer = Advice(TITLE, "leaves out less", {"max_sparse_error": half})
    return f"The clip differs from the one with full attention. If you see ripples or flicker, {closer.give()}."


def _sparse_details(settings: SparseSettings, record: RunRecord, facts: Facts) -> Iterator[str]:
    answers = record.answers
    yield (
        f"Sparse from step {min(answer['step'] for answer in answers) + 1}: there at most "
        f"{1 - record.left_out / record.sparse_queries:.0%} of the attention was computed. "
        f"Full attention ran on {record.backend}"
    )
    for stream, name in ((PICTURE, "picture"), (REFERENCE_VIDEO, "reference video")):
        if (error := facts["error"].get(stream)) is not None:
            where = next(answer for answer in answers if answer["errors"].get(stream) == error)
            yield f"Worst {name} error: {error:.2g}, in block {where['block']} of step {where['step'] + 1}"
    forms = Counter(answer["form"] for answer in answers).most_common()
    shares = ", ".join(f"{_FORMS[form]} in {count / len(answers):.0%}" for form, count in forms)
    yield f"To find what could be left out, the picture's patches were grouped {shares} of the blocks"
    if mended := sum(answer["dense_heads"] > 0 for answer in answers):
        yield f"In {mended} of {len(answers)} blocks a part was computed again in full, to stay near max_sparse_error"
    if record.why_dense not in ("", call.DENSE_START):
        yield f"Some blocks were computed in full, as {_why_dense(settings, record)}"
