"""A bar of text for each stage, against the size of its device."""

from collections.abc import Iterator, Sequence

from .._common.node.report import size
from .stages import SAMPLING, JobStage

BAR_CELLS = 24
_SHADES = {"weights": "█", "work": "▓", "cache": "▒", "others": "▚", "free": "░"}


def chart(stages: Sequence[JobStage]) -> Iterator[str]:
    """The bars of the planned stages, and a legend of what is drawn."""
    lines = [_stage_bar(stage) for stage in stages if stage.total_bytes is not None]
    if not lines:
        return
    yield from lines
    others = max((stage.used_by_others_bytes or 0 for stage in stages if stage.name == SAMPLING), default=0)
    labels = {"others": f"other programs {size(others)}" if others else "other programs"}
    yield "  ".join(f"{shade} {labels.get(name, name)}" for name, shade in _SHADES.items() if shade in "".join(lines))


def bar(parts: Sequence[tuple[str, int]]) -> str:
    """BAR_CELLS cells, of which every part that is there at all gets at least one."""
    total = max(1, sum(count for _, count in parts))
    cells = [max(count > 0, round(BAR_CELLS * count / total)) for _, count in parts]
    cells[cells.index(max(cells))] += BAR_CELLS - sum(cells)
    return "".join(_SHADES[name] * count for (name, _), count in zip(parts, cells, strict=True))


def _stage_bar(stage: JobStage) -> str:
    weights, cache, need = stage.resident_weights_bytes or 0, stage.cache_bytes or 0, stage.need_bytes or 0
    used = {"weights": weights, "work": need - cache, "cache": cache, "others": stage.used_by_others_bytes or 0}
    free = 0 if stage.overflows_device else max(0, (stage.total_bytes or 0) - sum(used.values()))
    available = (stage.total_bytes or 0) - (stage.used_by_others_bytes or 0)
    figure = size(stage.peak_bytes) + f" > {size(available)}" * stage.overflows_device
    return f"{bar([*used.items(), ('free', free)])} {stage.title} {figure}"
