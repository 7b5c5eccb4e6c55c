"""What the user should do next: after a run, and after running out of memory."""

import math
from dataclasses import replace

from .._common.memory.tuning import ALLOWANCE
from .._common.node.advice import Advice
from .._common.node.report import size
from ..chunked.block_check import UPDATE
from ..planning.cuts import Grade
from ..planning.hindrances import THEIRS
from ..planning.hindrances import Hindrance as H
from ..planning.peak import peak_bytes
from ..planning.ways import grades
from ..settings import AUTO, LEAST_TOKENS, LOW, NORMAL, ChunkSettings
from ..tuning import ADVICE_MARGIN, WORTHWHILE_SHARE
from .run import ChunkedRun
from .summary import unproved


def next_step(run: ChunkedRun) -> str:
    """The summary's second line."""
    state = run.state
    if not state["finished"]:
        return "If it ran out of memory, the error says what to change."
    if run.peak and run.grade.mode == NORMAL and not state["recovered"]:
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
