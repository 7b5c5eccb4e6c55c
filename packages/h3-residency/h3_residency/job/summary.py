"""The one summary of a report: the verdict, what to do about it, a bar for each stage, and the details."""

from collections.abc import Iterable, Iterator, Sequence

from .._common.node.report import size
from .lengths import FPS
from .report import Report
from .stages import ENCODING, SAMPLING, VIDEO, JobStage

BAR_CELLS = 24
_SHADES = {"weights": "█", "work": "▓", "cache": "▒", "others": "▚", "free": "░"}


def summary(report: Report, first: str, action: str = "", own: Iterable[str] = ()) -> str:
    """`first` is the `verdict`, or what came of it. `action` and `own` are the node's own sentences, and details."""
    remedies = report["fit"]["remedies"] or []
    second = [f"To make it fit, {either(remedies[:2])}."] if remedies else []
    second += [
        f"{stage.title.capitalize()} is short of {stage.short_of} too: {stage.remedy}."
        for stage in stages_of(report).values()
        if stage.fits is False and stage.name != report["fit"]["failing_stage"]
    ]
    lines = [first + _doubts(report["uncounted"]), " ".join(filter(None, [*second, action, *report["causes"]]))]
    lines += chart(list(stages_of(report).values()))
    lines += [f"Or {either(remedies[2:])}."] if remedies[2:] else []
    return "\n".join([*lines, *report["notes"], *own])


def verdict(report: Report, doubtful: bool = False) -> str:
    """`doubtful` says that something which the report does not know of may change it."""
    fit, stages = report["fit"], stages_of(report)
    if report["rows"] is None:
        return f"No plan: {brief(report['prediction']['reason'])}."
    if fit["fits"] is None:
        return f"No verdict on {length(report)}: {fit['reason']}."
    if fit["fits"]:
        both = " and decoding" * bool(VIDEO in stages and stages[VIDEO].fits and not fit["limited"])
        word = "Probably fits" if doubtful or report["uncounted"] else "Fits"
        return f"{word} in {place(report, stages[SAMPLING])}: sampling{both} {length(report)}."
    stage, word = stages[fit["failing_stage"]], "Does not fit" if fit["certain"] and not doubtful else "May not fit"
    what = stage.title if stage.name in ENCODING else f"{stage.title} {length(report)}"
    if not stage.overflows_device:
        need, room = size(stage.ram_need_bytes or 0), size(max(0, stage.ram_room_bytes or 0))
        return f"{word} in the system's RAM: {what} needs {need}, and {room} is free."
    weights, others = stage.resident_weights_bytes, stage.used_by_others_bytes
    parts = f", {size(weights)} of it for weights" if weights else ""
    parts += f", and other programs hold {size(others)}" if others else ""
    return f"{word} in {place(report, stage)}: {what} needs {size(stage.peak_bytes)}{parts}."


def stages_of(report: Report) -> dict[str, JobStage]:
    return {stage.name: stage for stage in report["stages"]}


def place(report: Report, stage: JobStage) -> str:
    limited = report["fit"]["limited"] and stage.name == SAMPLING
    return f"{'the limit of ' * limited}{size(stage.total_bytes or 0)} of {stage.memory}"


def length(report: Report, frames: int | None = None) -> str:
    """Of the clip, or of `frames`."""
    frames = frames or report["prediction"]["frames"]
    return f"{frames} frame{'s' * (frames != 1)} ({frames / FPS:.1f} s)"


def brief(reason: str) -> str:
    """Without the text of an error, which may hold a path, as users share summaries. The report has it whole."""
    start = reason.partition(": ")[0]
    return start + ")" * (start.count("(") - start.count(")"))


def either(options: Sequence[str]) -> str:
    return options[0] if len(options) == 1 else f"{', '.join(options[:-1])}, or {options[-1]}"


def _doubts(uncounted: Sequence[str]) -> str:
    """To follow a verdict. The owners' names, which stand in brackets, are left to the details."""
    kinds = list(dict.fromkeys(entry.partition(" (")[0] for entry in uncounted))
    more = f" and {len(kinds) - 2} more" if len(kinds) > 2 else ""
    return f" Not counted: {', '.join(kinds[:2])}{more}." if kinds else ""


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
