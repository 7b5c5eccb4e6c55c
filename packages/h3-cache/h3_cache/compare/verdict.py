"""The two lines that a comparison's report opens with: how picture and sound fared, and what to do."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from .. import tuning
from .._common.node.advice import Advice
from .._common.node.report import size

STREAM_WORDS = ("picture", "sound")  # a video maker's words for the streams, in their order
_HIGHER_IS_CLOSER = "A higher dB is closer to the stock clip."
_CLOSENESS = (
    (tuning.VERY_CLOSE_DB, "very close to stock"),
    (tuning.CLOSE_DB, "close to stock"),
    (-math.inf, "clearly different from stock"),
)


class Patch(Enum):
    """What the patched model has beyond the stock one."""

    NONE = auto()
    CACHE = auto()  # of ours, and nothing else of ours
    OTHER = auto()


class Result(NamedTuple):
    """What the verdict needs of one run."""

    steps: int
    seconds: float
    decibels: Sequence[float]  # against the stock run, for each stream
    finite: Sequence[bool]  # for each stream. It has none if it ran out of memory.
    work: float = 0.0  # evaluations
    planned_bytes: int | None = None
    peak_bytes: int | None = None


def verdict(
    stock: Result, patched: Result, fewer: Result | None, same_cost: int, patch: Patch, title: str
) -> list[str]:
    """`same_cost` is the number of plain steps that cost what the patched run did. `title` is the node's."""
    if not all(stock.finite):
        return [
            f"No verdict: the stock run's {_broken(stock)} came out as NaN (not a number), even without the patch.",
            "Check that sigmas falls at every step and ends in a single 0, and that the model does not run in fp16.",
        ]
    if not all(patched.finite):
        return [
            f"The patch broke the clip: its {_broken(patched)} came out as NaN (not a number).",
            "Remove the patch, or lower its strength and compare again.",
        ]
    if not stock.finite:
        return [
            "The stock run ran out of memory, and the patched run fits.",
            "Keep the patch. To see how close it stays to stock, compare a shorter clip.",
        ]
    if fewer is not None and all(fewer.finite):
        return _against_fewer_steps(stock, patched, fewer)
    is_same = min(patched.decibels) == math.inf
    gains = f"The patched run {_pace(stock, patched)}{_memory(stock, patched)}."
    if patch is Patch.NONE:
        advice = "Both inputs have the same model. Wire the patch to patched_model only."
    elif patch is Patch.CACHE and patched.work >= stock.work and same_cost >= stock.steps:
        advice = "The cache skipped nothing in this run, so it saved nothing. Its own summary says why."
    elif same_cost > stock.steps:
        advice = "The patched run did more work than stock. If the cache feeds stock_model, swap the two model inputs."
    elif is_same and patched.work == stock.work and not _memory(stock, patched):
        advice = "The patch changed nothing in this run: the work and the clip are the same."
    elif same_cost == stock.steps:
        advice = gains
    elif fewer is None:
        switch_on = Advice(title, "compares with fewer steps", {"fewer_steps": True}, same_cost)
        advice = f"{gains} To see if {_plain(same_cost)} would do as well, {switch_on.give()}."
    else:
        advice = f"{gains} The run of {_plain(same_cost)} came out as NaN (not a number)."
    streams = zip(STREAM_WORDS, patched.decibels, strict=False)
    findings = " ".join(f"{word.capitalize()}: {_closeness(db)}." for word, db in streams)
    return [findings, advice if is_same else f"{advice} {_HIGHER_IS_CLOSER}"]


def _against_fewer_steps(stock: Result, patched: Result, fewer: Result) -> list[str]:
    findings, wins, losses = [], [], []
    for word, ours, theirs in zip(STREAM_WORDS, patched.decibels, fewer.decibels, strict=False):
        outcome = "level with"
        if ours > theirs + tuning.LEVEL_DB:
            outcome = "better than"
            wins.append(word)
        elif ours < theirs - tuning.LEVEL_DB:
            outcome = "worse than"
            losses.append(word)
        figures = f"{ours:.1f} against {theirs:.1f} dB" if math.isfinite(ours - theirs) else _closeness(ours)
        findings.append(f"{word.capitalize()}: {outcome} {_plain(fewer.steps)} ({figures}).")
    instead = Advice("BasicScheduler", "as close at the same cost", {"steps": fewer.steps})
    if wins and not losses and _is_clear(stock.seconds, patched.seconds):
        advice = f"Keep the patch: it beats fewer steps, and its run {_pace(stock, patched)}{_memory(stock, patched)}."
    elif wins and not losses:
        advice = "The patch beats fewer steps, but saved no time here. Compare again at the size that you work in."
    else:
        opening = f"If the {losses[0]} matters more, remove" if wins else "Remove"
        advice = f"{opening} the speed-up and {instead.give()}, which costs about the same."
    return [" ".join(findings), f"{advice} {_HIGHER_IS_CLOSER}"]


def _is_clear(more: float, less: float) -> bool:
    return more > tuning.CLEAR_RATIO * less


def _pace(stock: Result, patched: Result) -> str:
    if _is_clear(patched.seconds, stock.seconds):
        return f"took {patched.seconds / stock.seconds:.1f}× as long as stock"
    # The same work with the same result is the same arithmetic, so a gain would be the clock's noise.
    is_repeat = patched.work == stock.work and min(patched.decibels) == math.inf
    if _is_clear(stock.seconds, patched.seconds) and not is_repeat:
        return f"was {stock.seconds / patched.seconds:.1f}× as fast as stock"
    return "took about as long as stock"


def _memory(stock: Result, patched: Result) -> str:
    """The end of a sentence, where the patch has clearly lowered the peak."""
    measured = stock.peak_bytes and patched.peak_bytes
    before, after = (run.peak_bytes if measured else run.planned_bytes for run in (stock, patched))
    if not before or not after or not _is_clear(before, after):
        return ""
    return f", and {'needed' if measured else 'is planned to need'} {size(after)} of memory in place of {size(before)}"


def _closeness(decibels: float) -> str:
    if decibels == math.inf:
        return "the same as stock"
    wording = next(wording for least, wording in _CLOSENESS if decibels >= least)
    return f"{wording} ({decibels:.1f} dB)" if math.isfinite(decibels) else wording


def _plain(steps: int) -> str:
    return f"{steps} plain step{'s' * (steps != 1)}"


def _broken(result: Result) -> str:
    return " and ".join(word for word, finite in zip(STREAM_WORDS, result.finite, strict=False) if not finite)
