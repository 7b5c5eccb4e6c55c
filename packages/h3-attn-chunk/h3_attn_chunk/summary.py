"""What a run did, as facts and in words, and what the user should do next."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ._common.memory.tuning import ALLOWANCE
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from ._common.node.report import size
from ._common.run.declarations import STOCK
from .chunked.block_check import UPDATE
from .planning.cuts import Grade, cut
from .planning.hindrances import THEIRS, in_force
from .planning.hindrances import Hindrance as H
from .planning.ways import grades, peak_bytes
from .run import ChunkedRun
from .settings import AUTO, LEAST_TOKENS, LOW, NORMAL, ChunkSettings
from .state import ChunkState, fresh
from .tuning import ADVICE_MARGIN, WORTHWHILE_SHARE


def facts(state: ChunkState) -> Facts:
    found = Facts(mode=state["mode"] or AUTO, recoveries=state["recoveries"])
    if state["peak_bytes"]:
        found["peak_bytes" if state["peak_measured"] else "planned_bytes"] = state["peak_bytes"]
    return found


def describe(state: Any) -> str:
    """The original pack's node feeds the same socket, with fewer keys."""
    if not isinstance(state, dict) or "chunk_tokens" not in state:
        raise TypeError(
            f"Expected the state output of H3 Attention Chunking or H3 Low VRAM, but got {type(state).__name__}. "
            "Connect that output."
        )
    found: dict[str, Any] = {**fresh(AUTO, 0), **state}
    if "mode" not in state:
        happened = f"Another pack's node split {found['chunked_calls']} of {found['calls']} attention calls."
        return "\n".join([happened, "For a figure of the memory saved, use H3 Low VRAM.", *_details(found)])
    mode = f"Mode: {found['mode'] or 'not chosen'} ({found['mode_reason']})"
    return "\n".join([_what_happened(found), found["advice"], mode, *_details(found)])


def cuts(run: ChunkedRun) -> str:
    """How far the blocks were cut."""
    if not run.grade.chunks_blocks:
        return ""
    sizes = run.sizes_seen()
    hindrances = in_force(sizes, run.findings.hindrances, run.grade.cuts_theirs)
    parts = 1 if H.WHOLE_MLP in hindrances else -(-sizes.rows // cut(sizes, run.grade, hindrances).mlp_rows)
    attention, others = (f"in {n} parts" if n > 1 else "whole" for n in (run.state["max_chunks_per_call"], parts))
    return f"In each block of the model, attention ran {attention}, and the layers after it ran {others}"


def unproved(state: Mapping[str, Any]) -> str:
    if not state["unproved"]:
        return ""
    return (
        "The clip did not fit with another pack's code left whole, so that code was called more often, on parts. It "
        "cannot be proved that the clip is the same. To be sure, make it shorter, or remove that pack's node."
    )


def _what_happened(state: dict[str, Any]) -> str:
    peak, stock = state["peak_bytes"], state["stock_peak_bytes"]
    if not state["finished"]:
        return "The run did not finish." if state["started"] else "The model has not run yet."
    if state["mode"] == STOCK:
        return "The model ran as it would without this node."
    if not peak:
        return "The run had no step to compute."
    used = f"Sampling took {'' if state['peak_measured'] else 'an estimated '}{size(peak)} of working memory"
    if peak > WORTHWHILE_SHARE * stock:
        return f"{used}, as it would without this node."
    return f"{used}, in place of about {size(stock)}."


def _details(state: dict[str, Any]) -> list[str]:
    lines = [state["cuts"]] if state["cuts"] and state["streamed_blocks"] else []
    if state["peak_bytes"]:
        lines.append(f"Peak: {size(state['peak_bytes'])} ({'measured' if state['peak_measured'] else 'computed'})")
    if state["peak_bytes"] and not state["peak_measured"]:
        lines += [f"May take more than is computed: {patch}" for patch in state["uncounted"]]
    if state["calls"]:
        lines.append(
            f"Attention was split in {state['chunked_calls']} of {state['calls']} calls. The clip is "
            f"{state['max_sequence_tokens']:,} tokens long, and chunk_tokens was {state['chunk_tokens']}"
        )
    idle = state["finished"] and not state["peak_bytes"]
    if not state["enabled"] and not state["streamed_blocks"] and not idle:
        lines.append(f"Splitting attention is off: {state['reason']}")
    if state["pauses_compile"]:
        lines.append("torch.compile is paused for this run, as blocks that run in parts are not compiled")
    lines += [f"Another pack's code was tested on small pieces only: {code}" for code in state["unproved"]]
    lines += [f"Was given the clip in parts: {wrapper}" for wrapper in state["wrappers"]]
    return lines + [f"Ran whole: {part}" for part in state["stock_parts"]]


def next_step(run: ChunkedRun) -> str:
    """The summary's second line."""
    state = run.state
    if not state["finished"]:
        return "If it ran out of memory, the error says what to change."
    if state["peak_bytes"] and run.grade.mode == NORMAL and not state["recovered"]:
        if run.sizes.overflows:
            return against_overflow(run.settings)
        if run.settings.mode == AUTO:
            return "Nothing to change: there was enough memory. It will save more when a clip needs that."
        return f"To save more memory, {_to_low_vram(run.settings)}."
    named = [_attention_at_the_peak(run), left_behind(run)]
    hindered = named if any(named) else [_whole_parts(run)]
    return " ".join(filter(None, [*state["recovered"], unproved(state), *hindered])) or "Nothing to change."


def against_overflow(settings: ChunkSettings) -> str:
    return f"A clip this long may come out spoilt on a GPU unless it is split: {_to_low_vram(settings)}."


def left_behind(run: ChunkedRun) -> str:
    """Hooks and forwards that are on the loaded model itself outlast the workflow that put them there."""
    if not (run.left_behind and run.grade.chunks_blocks and run.findings.stock_parts()):
        return ""
    return (
        f"Less was saved, because another pack has left its code on the loaded model ({run.left_behind}). If this "
        "workflow does not use that pack, loading the model again brings the saving back: restart ComfyUI."
    )


def after_running_out(run: ChunkedRun) -> str:
    """The error: a setting that needs less than the one that failed, or else how much shorter the clip must be."""
    settings, grade, failed = run.settings, run.grade, run.peak_at(run.grade)
    room = max(0, min(run.plan["free_bytes"], failed))
    said = [f"MiniMax H3 ran out of memory in {grade.mode} with chunk_tokens {grade.chunk_tokens}."]
    # Under a ceiling of low_vram, `auto` offers just what the node can be set to.
    offered = grades(replace(settings, mode=AUTO, ceiling=LOW), run.sizes_seen(), run.findings.hindrances)
    better = {other: peak for other, peak in offered.items() if peak <= WORTHWHILE_SHARE * failed and settings.node}
    fitting = [other for other, peak in better.items() if ADVICE_MARGIN * peak < room]
    if better:
        grade = fitting[0] if fitting else min(better, key=better.__getitem__)
        # Only `auto` cuts other packs' code after a failure, whether or not the plan has foreseen that code.
        mode = AUTO if grade.cuts_theirs else grade.mode
        change = Advice(settings.node, "lower peak", {settings.mode_input: mode, "chunk_tokens": grade.chunk_tokens})
        outlook = "which should fit" if fitting else "which may still be too much"
        said.append(f"On {settings.node}, {change.give()}. That needs about {size(better[grade])}, {outlook}.")
    elif settings.node:
        said.append("No other setting would need less.")
    if not fitting:
        said.append(_shorter(run, grade, room))
    said += [_attention_at_the_peak(run), left_behind(run)]
    if parts := "; ".join(run.findings.stock_parts()):
        said.append(f"These parts may take more than is counted: {parts}.")
    return " ".join(filter(None, said))


def _shorter(run: ChunkedRun, grade: Grade, room: float) -> str:
    sizes = run.sizes_seen()
    for percent in range(95, 0, -5):
        if (rows := sizes.rows * percent // 100) < LEAST_TOKENS:
            break
        if ADVICE_MARGIN * run.peak_at(grade, replace(sizes, rows=rows)) < room:
            return f"Free some memory, or make a shorter or smaller clip: about {percent}% of this one would fit."
    return "Close other programs that use the GPU's memory."


def _attention_at_the_peak(run: ChunkedRun) -> str:
    """Names a node that has replaced the attention, and says what going without it gains."""
    if (replaced := run.findings.replaced_attention) is None or not run.grade.chunks_blocks:
        return ""
    if run.in_fp16:  # where that is how packs keep H3's large values from overflowing
        return (
            f"Another pack's attention ({replaced.owner}) takes the most memory. Keep it if it is what makes fp16 work."
        )
    sizes, gone = run.sizes_seen(), H.WHOLE_ATTENTION | (H.THEIR_BLOCK if replaced.with_block else H.NONE)
    bare = replace(sizes, own_attention=False, own_block=sizes.own_block and not replaced.with_block)
    leanest = Grade(run.grade.mode, run.settings.chunk_tokens)
    without = math.ceil(ALLOWANCE * peak_bytes(bare, leanest, run.findings.hindrances & ~gone))
    removal = Advice(f"the node that sets {replaced.owner}", "lower peak", amount=without, action="remove")
    return (
        f"Another pack's attention takes the most memory. To need as little as {size(without)}, {removal.give()}. "
        "If it is there for Sage, H3 Strict Attention runs that with the full saving."
    )


def _whole_parts(run: ChunkedRun) -> str:
    findings = run.findings
    if any(part.endswith(UPDATE) for part in findings.stock_parts()):
        return f"This ComfyUI runs the model in a way that this node does not know, so it saved less. {UPDATE}."
    if findings.first_obstacle:
        return f"Less was saved, as a part of the model needed the whole clip at once ({findings.first_obstacle})."
    if findings.spared and findings.hindrances & THEIRS:
        return "Nothing to change. Another pack's code got the whole clip, as there was room for that."
    if findings.stock_parts():
        return "Nothing to change here. Parts that could not be split or counted may take more: see the details."
    return ""


def _to_low_vram(settings: ChunkSettings) -> str:
    return Advice(settings.node, "lower peak", {settings.mode_input: LOW}).give()
