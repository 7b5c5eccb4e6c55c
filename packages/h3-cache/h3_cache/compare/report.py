"""A comparison as text. It reads as it is on the node, and as Markdown in an issue. It holds no path and no prompt."""

import math
import platform
from collections.abc import Mapping
from typing import Any

import torch

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT, owner
from .._common.model.detect import compute_dtype
from .._common.node.report import log, size
from .._common.run.declarations import Declaration, declared
from .comparison import Comparison
from .trial import Task, Trial
from .verdict import Patch, Result, verdict

_PATCHED = "patched"
_SETTINGS = Declaration.__annotations__.keys() - {"protocol", "title"}  # a pack that we do not know may declare a path


def describe(comparison: Comparison, stock: Any, patched: Any, task: Task, title: str) -> str:
    """The verdict, the figures, and what they were measured on."""
    every = {"stock": comparison.stock, _PATCHED: comparison.patched, "fewer steps": comparison.fewer}
    trials = {name: trial for name, trial in every.items() if trial is not None}
    results = {name: comparison.result(trial) for name, trial in trials.items()}
    patch = _kind_of_patch(stock, patched)
    function = getattr(task.sampler, "sampler_function", type(task.sampler))
    sampler = getattr(function, "__name__", "custom").removeprefix("sample_")
    lines = [
        *verdict(results["stock"], results[_PATCHED], results.get("fewer steps"), comparison.same_cost, patch, title),
        "",
        "| Run | Steps | Work | Seconds | Picture dB | Sound dB |",
        "|---|---|---|---|---|---|",
        *(_row(name, result, results["stock"]) for name, result in results.items() if result.finite),
        "",
        f"- Peak memory, stock: {_memory(comparison.stock)}",
        f"- Peak memory, patched: {_memory(comparison.patched)}",
        f"- Patches on stock: {_patches(stock)}",
        f"- Patches on patched: {_patches(patched)}",
        f"- Sampling: {sampler}, seed {task.noise.seed}, cfg {task.cfg:g}",
        f"- Size: {_clip(comparison.patched)}",
        f"- Model: {comparison.patched.depth} blocks, {size(stock.model_size())} of weights, computing in "
        f"{str(compute_dtype(stock)).removeprefix('torch.')}{', Dynamic VRAM' * stock.is_dynamic()}",
        f"- Device: {_device(stock.load_device)}, {size(host.memory.system_ram()[0])} of RAM, {platform.system()}",
        f"- Versions: {', '.join(f'{name} {version}' for name, version in _versions().items())}",
        "- Work counts passes through the whole model, and peak memory leaves out the weights.",
    ]
    return "\n".join(lines)


def _kind_of_patch(stock: Any, patched: Any) -> Patch:
    if stock is patched:
        return Patch.NONE
    before = declared(stock.model_options)
    added = [theirs for pack, theirs in declared(patched.model_options).items() if theirs != before.get(pack)]
    return Patch.CACHE if added and all("cache_memory" in theirs for theirs in added) else Patch.OTHER


def _row(name: str, result: Result, stock: Result) -> str:
    def cell(closeness: float, finite: bool) -> str:
        if not finite:
            return "NaN"
        if result is stock or closeness == -math.inf:  # a stock run that is missing, NaN or all zeros
            return "–"
        return "same" if closeness == math.inf else f"{closeness:.1f}"

    picture, sound, *_ = *map(cell, result.decibels, result.finite), "–"
    work = f"{result.work:.4g}" if result.work else "–"
    return f"| {name} | {result.steps} | {work} | {result.seconds:.1f} | {picture} | {sound} |"


def _memory(trial: Trial) -> str:
    reading, plan = trial.reading, trial.plan
    planned = f"planned {size(reading.planned_bytes)}" if reading.planned_bytes else "no plan"
    if plan and plan["mode"] != "stock":
        planned += f" in {plan['mode']} with chunk_tokens {plan['chunk_tokens']}"
    if trial.latent is None:
        return f"{planned}, ran out of memory"
    if reading.peak_bytes is None:
        return f"{planned}, not measured on this device"
    return f"{planned}, measured {size(reading.peak_bytes)}"


def _patches(model: Any) -> str:
    """Ours with their settings, and other packs' by the names of their code."""

    def settings(declares: Mapping[str, Any]) -> str:
        known = ((key, value) for key, value in declares.items() if key in _SETTINGS)
        return ", ".join(f"{key}={value}" for key, value in known if isinstance(value, str | int | float))

    options, patches = model.model_options["transformer_options"], host.patches
    named = [f"{pack} ({settings(theirs)})" for pack, theirs in declared(model.model_options).items()]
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


def _clip(trial: Trial) -> str:
    video, *audio = trial.streams
    parts = [f"video latent {'×'.join(map(str, video.shape[2:]))}", *(f"{a.shape[-1]} audio ticks" for a in audio)]
    if trial.plan and trial.plan["rows"]:
        parts.append(f"{trial.plan['rows']:,} tokens with text and references")
    return ", ".join(parts)


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type.upper()
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} (capability {card.major}.{card.minor}), {size(card.total_memory)} of VRAM"


def _versions() -> dict[str, str]:
    kernels = {name: host.installed.package_version(name) for name in ("comfy_aimdo", "sageattention", "flash_attn")}
    found = {name: version for name, version in kernels.items() if version != "unknown"}
    return host.installed.pack_versions() | host.installed.versions() | found | {"Python": platform.python_version()}
