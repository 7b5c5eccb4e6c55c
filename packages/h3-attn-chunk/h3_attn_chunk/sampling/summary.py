"""A run's state as facts, and in words: two plain lines, and then the details."""

from collections.abc import Mapping
from typing import Any

from .._common.node.facts import Facts
from .._common.node.report import size
from .._common.run.declarations import STOCK
from ..planning.cuts import cut
from ..planning.hindrances import Hindrance as H
from ..planning.hindrances import in_force
from ..settings import AUTO
from ..state import ChunkState, fresh
from ..tuning import WORTHWHILE_SHARE
from .run import ChunkedRun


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
