"""The one summary of a report: the verdict, what to do about it, a bar for each stage, and the details."""

from collections.abc import Iterable, Sequence

from .._common.node.report import size
from .chart import chart
from .lengths import FPS
from .report import Report
from .stages import ENCODING, SAMPLING, VIDEO, JobStage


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
    return {stage["name"]: JobStage(**stage) for stage in report["stages"]}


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
