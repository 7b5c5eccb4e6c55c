"""The phrases and the bars that this pack's nodes share, so that they speak with one voice."""

from collections.abc import Iterable, Iterator, Sequence

from .._common.memory.budget import Budget, Scenario
from .._common.node.report import size
from .lengths import FPS
from .stages import AUDIO, REFERENCES, SAMPLING, TEXT, VIDEO, JobStage

BAR_CELLS = 24
STAGE_NAMES = {
    TEXT: "text encoding",
    REFERENCES: "reference encoding",
    SAMPLING: "sampling",
    VIDEO: "video decoding",
    AUDIO: "audio decoding",
}
_SHADES = {"weights": "█", "activations": "▓", "caches": "▒", "others": "▚", "free": "░"}


def length(frames: int) -> str:
    return f"{frames} frame{'s' * (frames != 1)} ({frames / FPS:.1f} s)"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.{0 if seconds >= 10 else 2}f} s"


def fits(uncounted: Sequence[str]) -> str:
    return "Probably fits" if uncounted else "Fits"


def doubts(uncounted: Sequence[str]) -> str:
    """To follow a verdict. The owners' names, which stand in brackets, are left to the details."""
    kinds = list(dict.fromkeys(entry.partition(" (")[0] for entry in uncounted))
    more = f" and {len(kinds) - 2} more" if len(kinds) > 2 else ""
    return f" Not counted: {', '.join(kinds[:2])}{more}." if kinds else ""


def uncounted_notes(uncounted: Iterable[str]) -> Iterator[str]:
    for entry in uncounted:
        assumed = (
            " It is taken to need as much as ComfyUI's own." if entry.startswith("another pack's attention") else ""
        )
        yield f"Not counted: {entry}.{assumed}"


def shortage(need: int, room: int) -> str:
    return f"needs {size(need)}, and {size(max(0, room))} is there"


def place(stage: JobStage, limited: bool) -> str:
    return f"{'the limit of ' * limited}{size(stage.total_bytes or 0)} of {stage.memory}"


def misfit(stage: JobStage, frames: int, limited: bool, sure: bool) -> str:
    """The verdict on a stage that does not fit."""
    verdict, what = "Does not fit" if sure else "May not fit", f"{STAGE_NAMES[stage.name]} {length(frames)}"
    what = what if stage.name in (SAMPLING, VIDEO, AUDIO) else STAGE_NAMES[stage.name]
    if (stage.need_bytes or 0) <= (stage.room_bytes or 0):
        return (
            f"{verdict} in the system's RAM: {what} {shortage(stage.ram_need_bytes or 0, stage.ram_room_bytes or 0)}."
        )
    weights, others = stage.resident_weights_bytes, stage.used_by_others_bytes
    parts = f", {size(weights)} of it for weights" if weights else ""
    parts += f", and other programs hold {size(others)}" if others else ""
    return f"{verdict} in {place(stage, limited)}: {what} needs {size(stage.peak_bytes)}{parts}."


def mending(alternatives: Sequence[str]) -> tuple[str, list[str]]:
    """The sentence with the best alternatives, and the lines for the others."""
    return f"To mend it, {either(alternatives[:2])}.", [f"Or {either(alternatives[2:])}."] if alternatives[2:] else []


def sampling_details(scenario: Scenario, budget: Budget) -> Iterator[str]:
    card, sizes, chunked = scenario.card, scenario.demand.sized(scenario.clip), budget.way["chunked"]
    mode = budget.way["mode"] + f" with chunk_tokens {budget.way['chunk_tokens']}" * chunked
    yield (
        f"Sampling {sizes.rows:,} rows in mode {mode} needs {size(budget.need)} beside the weights, "
        f"of which {size(budget.activations)} is for one model call."
    )
    if card.offloads and not card.unread and budget.fits:
        yield f"{card.beside(budget.resident, budget.need) / card.weights:.0%} of the weights stay on the card."
    if budget.cache_offloaded:
        yield f"The cache keeps up to {size(budget.cache_offloaded)} in system RAM."
    if not chunked and sizes.overflows:
        yield "At this length ComfyUI's own block crosses GPU kernels' 32-bit limits, which can spoil the clip."


def either(options: Sequence[str]) -> str:
    return options[0] if len(options) == 1 else f"{', '.join(options[:-1])}, or {options[-1]}"


def bar(parts: Sequence[tuple[str, int]]) -> str:
    """BAR_CELLS cells, of which every part that is there at all gets at least one."""
    total = max(1, sum(count for _, count in parts))
    cells = [max(count > 0, round(BAR_CELLS * count / total)) for _, count in parts]
    cells[cells.index(max(cells))] += BAR_CELLS - sum(cells)
    return "".join(_SHADES[name] * count for (name, _), count in zip(parts, cells, strict=True))


def chart(stages: Sequence[JobStage]) -> Iterator[str]:
    """A bar for each planned stage against its device's size, and a legend of what is drawn."""
    lines = [_stage_bar(stage) for stage in stages if stage.total_bytes is not None]
    if not lines:
        return
    yield from lines
    others = max((stage.used_by_others_bytes or 0 for stage in stages if stage.name == SAMPLING), default=0)
    names = "weights", "work", "cache", f"others {size(others)}" if others else "others", "free"
    legend = zip(_SHADES.values(), names, strict=True)
    yield "  ".join(f"{shade} {name}" for shade, name in legend if any(shade in line for line in lines))


def _stage_bar(stage: JobStage) -> str:
    weights, cache, need = stage.resident_weights_bytes or 0, stage.cache_bytes or 0, stage.need_bytes or 0
    used = {"weights": weights, "activations": need - cache, "caches": cache, "others": stage.used_by_others_bytes or 0}
    too_large = need > (stage.room_bytes or 0)
    free = 0 if too_large else max(0, (stage.total_bytes or 0) - sum(used.values()))
    available = (stage.total_bytes or 0) - (stage.used_by_others_bytes or 0)
    figure = size(stage.peak_bytes) + f" > {size(available)}" * too_large
    return f"{bar([*used.items(), ('free', free)])} {STAGE_NAMES[stage.name]} {figure}"
