"""The two lines that a comparison's report opens with: how picture and sound fared, and what to do."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from .. import tuning
from .._common.node.advice import Advice
from .._common.node.report import size

STREAM_WORDS = ("picture", "sound")  # a video maker's words for the streams, in their order
_CLOSENESS = (
    (tuning.VERY_CLOSE_DB, "very close to the stock clip"),
    (tuning.CLOSE_DB, "close to the stock clip"),
    (-math.inf, "clearly different from the stock clip"),
)


class PatchKind(Enum):
    """What the patched model has beyond the stock one."""

    NONE = auto()
    CACHE = auto()  # of ours, and nothing else of ours
    OTHER = auto()


class Score(NamedTuple):
    """What the verdict needs of one run."""

    steps: int
    seconds: float
    decibels: Sequence[float]  # against the stock run, for each stream
    finite: Sequence[bool]  # for each stream. It has none if it ran out of memory.
    work: float = 0.0  # evaluations
    peak_bytes: int | None = None


def verdict(
    stock: Score, patched: Score, fewer: Score | None, same_cost: int, patch: PatchKind, title: str
) -> list[str]:
    """`same_cost` is the number of plain steps that cost what the patched run did. `title` is the node's."""
    if not all(stock.finite):
        return [
            f"No verdict: the stock run's {_broken(stock)} came out broken (NaN), even without the patch.",
            "Check your scheduler: its sigmas must get smaller at every step, and only the last may be 0. "
            "Also check that the model does not run in fp16.",
        ]
    if not all(patched.finite):
        return [
            f"The patch broke the clip: there are invalid numbers (NaN) in its {_broken(patched)}.",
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
    if patch is PatchKind.NONE:
        advice = "Both inputs have the same model. Take stock_model from before the node that you are testing."
    elif patch is PatchKind.CACHE and patched.work >= stock.work and same_cost >= stock.steps:
        advice = "The cache skipped nothing in this run, so it saved nothing. Its own summary says why."
    elif same_cost > stock.steps:
        advice = "The patched run did more work than stock. If the cache feeds stock_model, swap the two model inputs."
    elif is_same and patched.work == stock.work and not _memory(stock, patched):
        advice = "The patch changed neither the work nor the clip."
        advice += " This device does not measure whether it saved memory." * (patched.peak_bytes is None)
    elif same_cost == stock.steps:
        advice = gains
    elif fewer is None:
        switch_on = Advice(title, "compares with fewer steps", {"fewer_steps": True}, same_cost)
        advice = f"{gains} To see if {_plain(same_cost)} would do as well, {switch_on.give()}."
    else:
        advice = f"{gains} The run of {_plain(same_cost)} came out broken (NaN)."
    streams = zip(STREAM_WORDS, patched.decibels, strict=False)
    findings = " ".join(f"{word.capitalize()}: {_closeness(db)}." for word, db in streams)
    return [findings, advice]


def distance(decibels: float) -> float:
    """From the stock clip, as a share of that clip's own size."""
    return 10 ** (-decibels / 20)


def percent(decibels: float) -> str:
    """The same for people, in two digits."""
    value = 100 * distance(decibels)
    return "under 0.01%" if value < 0.01 else f"{float(f'{value:.2g}'):g}%"


def _against_fewer_steps(stock: Score, patched: Score, fewer: Score) -> list[str]:
    findings, wins, losses = [], [], []
    for word, ours, theirs in zip(STREAM_WORDS, patched.decibels, fewer.decibels, strict=False):
        outcome = "as close to the stock clip as"
        if ours > theirs + tuning.LEVEL_DB:
            outcome = "closer to the stock clip than"
            wins.append(word)
        elif ours < theirs - tuning.LEVEL_DB:
            outcome = "further from the stock clip than"
            losses.append(word)
        figures = (
            f"{percent(ours)} off, against {percent(theirs)}" if math.isfinite(ours - theirs) else _closeness(ours)
        )
        findings.append(f"{word.capitalize()}: {outcome} {_plain(fewer.steps)} ({figures}).")
    instead = Advice("BasicScheduler", "as close at the same cost", {"steps": fewer.steps})
    if wins and not losses and _is_clear(stock.seconds, patched.seconds):
        advice = f"Keep the patch: it beats fewer steps, and its run {_pace(stock, patched)}{_memory(stock, patched)}."
    elif wins and not losses:
        advice = "The patch beats fewer steps, but saved no time here. Compare again at the size that you work in."
    else:
        opening = f"If the {losses[0]} matters more, remove" if wins else "Remove"
        advice = f"{opening} the speed-up and {instead.give()}, which takes about as long."
    return [" ".join(findings), advice]


def _is_clear(more: float, less: float) -> bool:
    return more > tuning.CLEAR_RATIO * less


def _pace(stock: Score, patched: Score) -> str:
    if _is_clear(patched.seconds, stock.seconds):
        return f"took {patched.seconds / stock.seconds:.1f}× as long as stock"
    # The same work with the same result is the same arithmetic, so a gain would be the clock's noise.
    is_repeat = patched.work == stock.work and min(patched.decibels) == math.inf
    if _is_clear(stock.seconds, patched.seconds) and not is_repeat:
        return f"was {stock.seconds / patched.seconds:.1f}× as fast as stock"
    return "took about as long as stock"


def _memory(stock: Score, patched: Score) -> str:
    """The end of a sentence, where the patch has clearly lowered the peak."""
    before, after = stock.peak_bytes, patched.peak_bytes
    if not before or not after or not _is_clear(before, after):
        return ""
    return f", and needed {size(after)} of memory in place of {size(before)}"


def _closeness(decibels: float) -> str:
    if decibels == math.inf:
        return "the same as the stock clip"
    wording = next(wording for least, wording in _CLOSENESS if decibels >= least)
    return f"{wording} ({percent(decibels)} off)" if math.isfinite(decibels) else wording


def _plain(steps: int) -> str:
    return f"{steps} step{'s' * (steps != 1)} without the patch"


def _broken(result: Score) -> str:
    return " and ".join(word for word, finite in zip(STREAM_WORDS, result.finite, strict=False) if not finite)
