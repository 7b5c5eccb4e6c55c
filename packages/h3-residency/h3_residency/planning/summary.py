"""H3 Residency Strategy's summary: one verdict, what to do about it, a bar for each stage, and the details."""

from collections.abc import Iterator
from typing import Any

from .._common.node.report import size
from .._common.run.declarations import STOCK
from ..job import words
from ..job.lengths import LENGTHS
from ..job.stages import SAMPLING, VIDEO, JobStage
from ..policies import gate
from ..policies.policy import GIB, REPORT_ONLY
from .wiring import ADD_MEMORY


def summary(report: dict[str, Any]) -> str:
    stages = [JobStage(**stage) for stage in report["stages"]]
    first, second, *more = _opening(report, stages)
    lines = [first, " ".join([second, *report["causes"]]), *words.chart(stages), *more, *report["notes"]]
    return "\n".join([*lines, *_other_stages(report, stages), _reserve(report), *_state_of_the_machine(report)])


def _opening(report: dict[str, Any], stages: list[JobStage]) -> list[str]:
    fit, prediction, unseen = report["fit"], report["prediction"], report["wiring"]["unseen_nodes"]
    if report["rows"] is None:
        device = report["telemetry"]["device"]
        free = "The card's memory is not read: " + str(device["reason"])
        if device["total_bytes"] is not None:
            free = f"{size(device['free_bytes'])} of the card's {size(device['total_bytes'])} is free now"
        return [f"No plan: {prediction['reason']}.", f"{free}."]
    clip, doubts = words.length(prediction["frames"]), words.doubts(report["uncounted"])
    if fit["fits"] is None:
        return [f"No verdict: {fit['reason']}.", f"Sampling {clip} needs {size(fit['need_bytes'])} beside the weights."]
    by_name = {stage.name: stage for stage in stages}
    later = f"{' and '.join(unseen)}, wired after this node, {'is' if len(unseen) == 1 else 'are'} not counted."
    if fit["fits"]:
        verdict = words.fits([*report["uncounted"], *ADD_MEMORY.intersection(unseen)])
        scope = f"sampling{' and decoding' * bool(by_name[VIDEO].fits)} {clip}"
        place = words.place(by_name[SAMPLING], fit["limited"])
        return [f"{verdict} in {place}: {scope}.{doubts}", later if unseen else _outlook(report, by_name)]
    failed = by_name[fit["failing_stage"]]
    sure = fit["certain"] and not (unseen and failed.name == SAMPLING)
    verdict = words.misfit(failed, prediction["frames"], fit["limited"], sure) + doubts
    if unseen and failed.name == SAMPLING:
        return [verdict, f"{later} Wire {'it' if len(unseen) == 1 else 'them'} before this node."]
    best, others = words.mending(fit["remedies"])
    also = [stage for stage in stages if stage.fits is False and stage is not failed]
    too = [f"{words.STAGE_NAMES[s.name].capitalize()} is short of {s.short_of} too: {s.remedy}." for s in also]
    return [verdict, " ".join([best, *too]), *others]


def _outlook(report: dict[str, Any], stages: dict[str, JobStage]) -> str:
    text = "Nothing to change."
    if longest := report["fit"]["longest_frames"]:
        limit = ", the most that ComfyUI makes" if longest == LENGTHS[-1] else ""
        stock = report["prediction"]["memory_mode"] == STOCK
        could_grow = not limit and stock and longest == stages[SAMPLING].longest_frames
        text = f"Longest at this size: {words.length(longest)}{limit}{', and more with H3 Fit' * could_grow}."
    return text + " Connect vae to check the decoding too." * ("not connected" in (stages[VIDEO].reason or ""))


def _other_stages(report: dict[str, Any], stages: list[JobStage]) -> Iterator[str]:
    if report["fit"]["fits"] is None:
        return
    # Where the device's memory is the RAM, the bars have said it.
    if peaks := [f"{words.STAGE_NAMES[s.name]} {size(s.ram_bytes or 0)}" for s in stages if s.memory == "VRAM"]:
        scope = ", without the weights that Dynamic VRAM reads from their files"
        yield f"System RAM{scope * report['telemetry']['model']['dynamic']}: {', '.join(peaks)}."
    for reason in dict.fromkeys(stage.reason for stage in stages if stage.reason):
        names = " and ".join(words.STAGE_NAMES[stage.name] for stage in stages if stage.reason == reason)
        yield f"No plan for {names}: {reason}."


def _reserve(report: dict[str, Any]) -> str:
    strategy, asked = report["strategy"], report["recommended_reserve_gib"] * GIB
    total, own = report["telemetry"]["device"]["total_bytes"], report["telemetry"]["host_reserve_bytes"]
    amount = "all of the card" if total and asked >= total else size(asked)
    if strategy == REPORT_ONLY:
        return f"{strategy} changes nothing, and recommends {amount}."
    if own > asked:
        return f"{strategy} asks for {amount}, so the {size(own)} already reserved stays in force."
    match report["wiring"]["policy_applied"]:
        case True:
            return f"{strategy} reserves {amount} while the model samples."
        case False:
            return f"{strategy} asks for {amount}, but no node takes vram_policy, so the plan is without it."
    return f"{strategy} asks for {amount}, which takes effect only through H3 Apply Policy."


def _state_of_the_machine(report: dict[str, Any]) -> Iterator[str]:
    """The policy's minimums say nothing about this clip, so they are never worded as a second verdict."""
    if faults := gate.faults(report["gate"]["conditions"][: gate.MINIMUMS]):
        yield f"Apart from this clip, the policy's own minimums are not met, so its third output is false: {faults}."
