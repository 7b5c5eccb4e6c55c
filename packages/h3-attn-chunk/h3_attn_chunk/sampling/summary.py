"""A run's state in words: two plain lines, and then the details."""

import math
from dataclasses import replace
from typing import Any

from .._common.memory.demand import STOCK
from .._common.memory.sizes import Sizes
from .._common.memory.tuning import ALLOWANCE
from .._common.node.advice import Advice
from .._common.node.report import size
from ..chunked.block_check import UPDATE
from ..planning.costs import Cost
from ..planning.peak import peak_bytes
from ..settings import AUTO, LOW, NORMAL, Settings
from ..state import State, fresh
from ..tuning import WORTHWHILE_SHARE
from .notes import Notes


def describe(state: Any) -> str:
    """The original pack's node feeds the same socket, with fewer keys."""
    if not isinstance(state, dict) or "chunk_tokens" not in state:
        raise TypeError(
            f"Expected the state output of H3 Attention Chunking or H3 Low VRAM, but got {type(state).__name__}. "
            "Connect that output."
        )
    found: dict[str, Any] = {**fresh(None, 0), **state}
    if "mode" not in state:
        happened = f"Another pack's node split {found['chunked_calls']} of {found['calls']} attention calls."
        return "\n".join([happened, "For a figure of the memory saved, use H3 Low VRAM.", *_details(found)])
    mode = f"Mode: {found['mode'] or 'not chosen'} ({found['mode_reason']})"
    return "\n".join([_what_happened(found), found["advice"], mode, *_details(found)])


def overflow(settings: Settings) -> str:
    return f"A clip this long may come out spoilt on a GPU unless it is split: {_to_low_vram(settings)}."


def next_step(settings: Settings, state: State, sizes: Sizes, notes: Notes, in_fp16: bool) -> str:
    """The summary's second line."""
    if not state["finished"]:
        return "If it ran out of memory, the error says what to change."
    if not state["peak_bytes"]:
        return "Nothing to change."
    if state["mode"] == NORMAL and not state["recovered"]:
        if sizes.overflows:
            return overflow(settings)
        if settings.mode == AUTO:
            return "Nothing to change: there was enough memory. It will save more when a clip needs that."
        return f"To save more memory, {_to_low_vram(settings)}."
    found = [*state["recovered"], attention_at_the_peak(state, sizes, notes, in_fp16) or _whole_parts(state, notes)]
    return " ".join(filter(None, found)) or "Nothing to change."


def attention_at_the_peak(state: State, sizes: Sizes, notes: Notes, in_fp16: bool) -> str | None:
    """Names a node that has replaced the attention, and says what going without it gains."""
    if (replaced := notes.replaced_attention) is None:
        return None
    if in_fp16:  # where that is how packs keep H3's large values from overflowing
        return f"Another pack's attention ({replaced.owner}) is the peak. Keep it if it is what makes fp16 work."
    costs = notes.findings.costs & ~(Cost.OWN_ATTENTION | (Cost.OWN_BLOCK if replaced.with_block else Cost.NONE))
    bare = replace(sizes, own_attention=0, own_block=sizes.own_block and not replaced.with_block)
    without = math.ceil(ALLOWANCE * peak_bytes(bare, state["mode"], state["chunk_tokens"], costs))
    removal = Advice(f"the node that sets {replaced.owner}", "lower peak", amount=without, action="remove")
    return (
        f"Another pack's attention is the peak. To need about {size(without)}, {removal.give()}. "
        "If it is there for Sage, H3 Strict Attention runs that with the full saving."
    )


def _whole_parts(state: State, notes: Notes) -> str | None:
    if any(part.endswith(UPDATE) for part in state["stock_parts"]):
        return f"This ComfyUI runs the model in a way that this node does not know, so it saved less. {UPDATE}."
    if notes.first_obstacle:
        return f"Less was saved, as a part had to run whole ({notes.first_obstacle})."
    if state["stock_parts"]:
        return "Nothing to change here. Parts that could not be split or counted may take more: see the details."
    return None


def _to_low_vram(settings: Settings) -> str:
    return Advice(settings.node or "", "lower peak", {settings.mode_input: LOW}).give()


def _what_happened(state: dict[str, Any]) -> str:
    peak, stock = state["peak_bytes"], state["stock_peak_bytes"]
    if not state["finished"]:
        return "The run did not finish." if state["started"] else "The model has not run yet."
    if state["mode"] == STOCK:
        return "The model ran as it is."
    if not peak:
        return "The run had no step to compute."
    used = f"Sampling took {'' if state['peak_measured'] else 'an estimated '}{size(peak)} of working memory"
    if peak > WORTHWHILE_SHARE * stock:
        return f"{used}, as it would without this node."
    return f"{used}, in place of about {size(stock)}."


def _details(state: dict[str, Any]) -> list[str]:
    lines = []
    if state["peak_bytes"]:
        lines.append(f"Peak: {size(state['peak_bytes'])} ({'measured' if state['peak_measured'] else 'computed'})")
    if state["peak_bytes"] and not state["peak_measured"]:
        lines += [f"May take more than is computed: {patch}" for patch in state["uncounted"]]
    if state["streamed_blocks"]:
        lines.append(f"Blocks chunked: {state['streamed_blocks']}")
    if state["calls"]:
        lines.append(
            f"Attention: {state['chunked_calls']} of {state['calls']} calls split, into up to "
            f"{state['max_chunks_per_call']} chunks; up to {state['max_sequence_tokens']} rows, "
            f"chunk_tokens {state['chunk_tokens']}"
        )
    if not state["enabled"] and not state["streamed_blocks"]:
        lines.append(f"Query chunking is off: {state['reason']}")
    elif not state["enabled"] and state["chunked_calls"]:
        lines.append("The attention kernel that was chosen elsewhere ran a few heads at a time, with the full saving")
    if state["pauses_compile"]:
        lines.append("torch.compile is paused for this run: chunked blocks are not compiled")
    lines += [f"Chunked through its own forward: {wrapper}" for wrapper in state["wrappers"]]
    return lines + [f"Ran stock: {part}" for part in state["stock_parts"]]
