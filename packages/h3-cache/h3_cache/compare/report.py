"""A comparison as text: two lines of verdict, and the figures. It holds no path and no prompt.

It reads as it is on the node, and as Markdown in an issue.
"""

import math
import platform
from enum import Enum, auto
from typing import Any

import torch

from .. import tuning
from .._common import host
from .._common.model.attention import OVERRIDE_SLOT, owner
from .._common.model.detect import compute_dtype
from .._common.model.rows import STREAM_WORDS
from .._common.node.advice import Advice
from .._common.node.facts import Facts
from .._common.node.report import log, size
from .._common.run.declarations import Declaration, declared
from .clips import ClipRequest, SampledClip
from .comparison import ComparedClips, Score

_CLOSENESS = (
    (tuning.VERY_CLOSE_DB, "very close to the stock clip"),
    (tuning.CLOSE_DB, "close to the stock clip"),
    (-math.inf, "clearly different from the stock clip"),
)

_PATCHED = "patched"
# Only these are listed with their settings, because a pack that we do not know may declare a path.
_OUR_PACKS = ("h3-attn-chunk", "h3-block-cache", "h3-cache", "h3-residency", "h3-strict-backend")
_NO_SETTINGS = ("protocol", "title", "cache_place", "cache_place_input")


class PatchKind(Enum):
    """What the patched model has beyond the stock one."""

    NONE = auto()
    CACHE = auto()  # of ours, and nothing else of ours
    OTHER = auto()


def describe(comparison: ComparedClips, stock: Any, patched: Any, request: ClipRequest, title: str) -> str:
    """The verdict, the figures, and what they were measured on."""
    every = {"stock": comparison.stock, _PATCHED: comparison.patched, "fewer steps": comparison.fewer}
    clips = {name: clip for name, clip in every.items() if clip is not None}
    results = {name: comparison.score(clip) for name, clip in clips.items()}
    patch = _kind_of_patch(stock, patched)
    function = getattr(request.sampler, "sampler_function", type(request.sampler))
    sampler = getattr(function, "__name__", "custom").removeprefix("sample_")
    lines = [
        *verdict(results["stock"], results[_PATCHED], results.get("fewer steps"), comparison.same_cost, patch, title),
        "",
        "| Run | Steps | Work | Seconds | Picture change | Sound change |",
        "|---|---|---|---|---|---|",
        *(_row(name, result, results["stock"]) for name, result in results.items() if result.finite),
        "",
        f"- Peak memory, stock: {_peak_memory(comparison.stock)}",
        f"- Peak memory, patched: {_peak_memory(comparison.patched)}",
        f"- Patches on stock: {_patches(stock)}",
        f"- Patches on patched: {_patches(patched)}",
        f"- Sampling: {sampler}, seed {request.noise.seed}, cfg {request.cfg:g}",
        f"- Size: {_shape(comparison.patched)}",
        f"- Model: {comparison.patched.depth} blocks, {size(stock.model_size())} of weights, computing in "
        f"{str(compute_dtype(stock)).removeprefix('torch.')}{', Dynamic VRAM' * stock.is_dynamic()}",
        f"- Device: {_device(stock.load_device)}, {size(host.memory.system_ram()[0])} of RAM, {platform.system()}",
        f"- Versions: {host.installed.versions_line()}",
        "- Work is counted in whole steps. A change is the distance from the stock clip, before it is decoded.",
        "- Peak memory leaves out the model's weights.",
    ]
    if reused := [name for name, clip in clips.items() if clip.reused]:
        lines.append(f"- Kept from an earlier comparison, and timed then: {', '.join(reused)}")
    return "\n".join(lines)


def facts(comparison: ComparedClips) -> Facts:
    """Of the patched run."""
    score = comparison.score(comparison.patched)
    found = Facts(evaluations=score.work)
    if comparison.stock.streams:
        found["error"] = dict(zip(STREAM_WORDS, map(distance, score.decibels), strict=False))
    if score.peak_bytes is not None:
        found["peak_bytes"] = score.peak_bytes
    return found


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


def _kind_of_patch(stock: Any, patched: Any) -> PatchKind:
    if stock is patched:
        return PatchKind.NONE
    before = declared(stock.model_options)
    added = [theirs for pack, theirs in declared(patched.model_options).items() if theirs != before.get(pack)]
    return PatchKind.CACHE if added and all("cache_memory" in theirs for theirs in added) else PatchKind.OTHER


def _row(name: str, result: Score, stock: Score) -> str:
    def cell(closeness: float, finite: bool) -> str:
        if not finite:
            return "NaN"
        if result is stock or closeness == -math.inf:  # a stock run that is missing, NaN or all zeros
            return "–"
        return "same" if closeness == math.inf else percent(closeness)

    picture, sound, *_ = *map(cell, result.decibels, result.finite), "–"
    work = f"{result.work:.4g}" if result.work else "–"
    return f"| {name} | {result.steps} | {work} | {result.seconds:.1f} | {picture} | {sound} |"


def _peak_memory(clip: SampledClip) -> str:
    if clip.samples is None:
        return "ran out of memory"
    measured = "not measured on this device" if clip.peak_bytes is None else f"measured {size(clip.peak_bytes)}"
    return f"planned {size(clip.planned_bytes)}, {measured}" if clip.planned_bytes else measured


def _patches(model: Any) -> str:
    """Ours with their settings, and other packs' by the names of their code."""

    def with_settings(pack: str, declares: Declaration) -> str:
        every = {**declares, **declares.get("inputs", {})} if pack.startswith(_OUR_PACKS) else {}
        plain = {key: value for key, value in every.items() if isinstance(value, str | int | float)}
        settings = ", ".join(f"{key}={value}" for key, value in plain.items() if key not in _NO_SETTINGS)
        return f"{pack} ({settings})" if settings else pack

    options, patches = model.model_options["transformer_options"], host.patches
    named = [with_settings(pack, theirs) for pack, theirs in declared(model.model_options).items()]
    named += [f"a LoRA or the like on {len(model.patches)} weights"] * bool(model.patches)
    try:
        code = [*patches.call_wrappers(model), *patches.slot_replacements(options), options.get(OVERRIDE_SLOT)]
        code += [patches.replaced_forward(model), *patches.replaced_parts(model).values()]
        named += ["a bypass LoRA"] * bool(patches.bypass_adapters(model)[0])
        named += sorted({owner(each) for each in code if each is not None})
    except Exception:  # noqa: BLE001  (other packs can change anything that this reads)
        log.debug("The patches cannot be read.", exc_info=True)
        named.append("others that cannot be read")
    return "; ".join(named) or "none"


def _shape(clip: SampledClip) -> str:
    video, *audio = clip.streams
    parts = [f"video latent {'×'.join(map(str, video.shape[2:]))}", *(f"{a.shape[-1]} audio ticks" for a in audio)]
    if clip.rows:
        parts.append(f"{clip.rows:,} tokens with text and references")
    return ", ".join(parts)


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type.upper()
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} (capability {card.major}.{card.minor}), {size(card.total_memory)} of VRAM"
