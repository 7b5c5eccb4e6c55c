"""A comparison as text. It reads as it is on the node, and as Markdown in an issue. It holds no path and no prompt."""

import math
import platform
from typing import Any

import torch

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT, owner
from .._common.model.detect import compute_dtype
from .._common.node.facts import Facts
from .._common.node.report import log, size
from .._common.run.declarations import Declaration, declared
from .comparison import ComparedClips
from .sampled_clip import ClipRequest, SampledClip
from .verdict import STREAM_WORDS, PatchKind, Score, distance, percent, verdict

_PATCHED = "patched"
# Only these are listed with their settings, because a pack that we do not know may declare a path.
_OUR_PACKS = ("h3-attn-chunk", "h3-block-cache", "h3-cache", "h3-residency", "h3-strict-backend")
_NO_SETTINGS = ("protocol", "title", "cache_place", "cache_place_input")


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
        f"- Peak memory, stock: {_memory(comparison.stock)}",
        f"- Peak memory, patched: {_memory(comparison.patched)}",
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


def _memory(clip: SampledClip) -> str:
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
