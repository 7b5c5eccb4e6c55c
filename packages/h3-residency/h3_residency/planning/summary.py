"""H3 Residency Strategy's summary: one verdict, what to do about it, a bar for each stage, and the details."""

from collections.abc import Iterator
from typing import Any

from .._common.memory.clip import LENGTHS
from .._common.memory.demand import STOCK
from .._common.node.report import size
from ..job import words
from ..job.stages import SAMPLING, VIDEO, JobStage
from ..policies import gate
from ..policies.policy import GIB, REPORT_ONLY
from .wiring import ADD_MEMORY


def summary(report: dict[str, Any]) -> str:
    stages = [JobStage(**stage) for stage in report["stages"]]
    lines = [*_opening(report, stages), *words.chart(stages), *_details(report, stages), _reserve(report)]
    return "\n".join([*lines, *_state_of_the_machine(report), *report["notes"]])


def _opening(report: dict[str, Any], stages: list[JobStage]) -> tuple[str, str]:
    fit, prediction = report["fit"], report["prediction"]
    if report["rows"] is None:
        device = report["telemetry"]["device"]
        free = "The card's memory is not read: " + str(device["reason"])
        if device["total_bytes"] is not None:
            free = f"{size(device['free_bytes'])} of the card's {size(device['total_bytes'])} is free now"
        return f"No prediction: {prediction['reason']}.", f"{free}."
    clip = words.length(prediction["frames"])
    if fit["fits"] is None:
        return f"No verdict: {fit['reason']}.", f"Sampling {clip} needs {size(fit['need_bytes'])} beside the weights."
    place, doubts = f"{size(fit['total_bytes'])} of {fit['memory']}", words.doubts(report["uncounted"])
    if fit["fits"]:
        decoded = any(stage.fits and stage.name == VIDEO for stage in stages)
        scope = f"sampling{' and decoding' * decoded} {clip}"
        unknown = [*report["uncounted"], *ADD_MEMORY.intersection(report["wiring"]["unseen_nodes"])]
        return f"{words.fits(unknown)} in {place}: {scope}.{doubts}", _outlook(report, stages)
    failed = next(stage for stage in stages if stage.name == fit["failing_stage"])
    need, room = failed.need_bytes or 0, failed.room_bytes or 0
    place = f"{size(failed.total_bytes or 0)} of {failed.memory}"
    short_of_ram = need <= room
    if short_of_ram:
        need, room, place = failed.ram_need_bytes or 0, failed.ram_room_bytes or 0, "the system's RAM"
    verdict = f"Does not fit in {place}: {words.STAGE_NAMES[failed.name]} {words.shortage(need, room)}.{doubts}"
    if failed.name != SAMPLING:
        return verdict, _remedy(failed)
    if short_of_ram and fit["smallest_change"] is None:
        return verdict, "To mend it, free some system RAM, or load the models in a smaller format."
    return verdict, _change(report)


def _outlook(report: dict[str, Any], stages: list[JobStage]) -> str:
    if unseen := report["wiring"]["unseen_nodes"]:
        return _move(unseen)
    longest = report["fit"]["longest_frames"]
    text, (sampling,) = "Nothing to change.", (stage for stage in stages if stage.name == SAMPLING)
    if longest:
        limit = ", the most that ComfyUI makes" if longest == LENGTHS[-1] else ""
        could_grow = not limit and report["prediction"]["memory_mode"] == STOCK and longest == sampling.longest_frames
        text = f"Longest at this size: {words.length(longest)}{limit}{', and more with H3 Fit' * could_grow}."
    unplanned = any(stage.name == VIDEO and "not connected" in (stage.reason or "") for stage in stages)
    return text + " Connect vae to check the decoding too." * unplanned


def _move(unseen: list[str]) -> str:
    return f"{' and '.join(unseen)}, wired after this node, {'is' if len(unseen) == 1 else 'are'} not counted."


def _change(report: dict[str, Any]) -> str:
    change, unseen = report["fit"]["smallest_change"], report["wiring"]["unseen_nodes"]
    if unseen:
        return f"{_move(unseen)} Wire {'it' if len(unseen) == 1 else 'them'} before this node."
    if change is None:
        return "No length would do: lower the width and height, use fewer references, or free some memory."
    guessed = " (install h3-attn-chunk)" * (not report["wiring"]["chunking_installed"])
    steps = [
        change["strategy"] and "H3 Fit on the model",
        change["memory_mode"] and f"H3 Low VRAM in {change['memory_mode']}{guessed}",
        change["frames"] and f"length {change['frames']}",
    ]
    return f"Sampling would go through with {' and '.join(filter(None, steps))}."


def _remedy(stage: JobStage) -> str:
    options = [stage.longest_frames and f"set length to {stage.longest_frames}", stage.remedy]
    return f"To mend it, {words.either([str(option) for option in options if option] or ['free some memory'])}."


def _details(report: dict[str, Any], stages: list[JobStage]) -> Iterator[str]:
    fit, prediction = report["fit"], report["prediction"]
    if report["rows"] is None:
        return
    yield (
        f"Sampling {report['rows']:,} rows in mode {prediction['expected_mode']} needs {size(fit['need_bytes'])} "
        f"beside the weights, of which {size(report['predicted_activation_bytes'])} is for one model call."
    )
    if fit["fits"] is None:
        return
    if fit["memory"] == "VRAM":
        yield f"{fit['resident_weights_bytes'] / fit['weights_bytes']:.0%} of the weights stay on the card."
    if fit["cache_offloaded_bytes"]:
        yield f"The cache keeps up to {size(fit['cache_offloaded_bytes'])} in system RAM."
    peaks = (f"{words.STAGE_NAMES[s.name]} {size(s.ram_bytes)}" for s in stages if s.ram_bytes is not None)
    scope = ", without the weights that Dynamic VRAM reads from their files" * report["telemetry"]["model"]["dynamic"]
    yield f"System RAM{scope}: {', '.join(peaks)}."
    for reason in dict.fromkeys(stage.reason for stage in stages if stage.reason):
        names = " and ".join(words.STAGE_NAMES[stage.name] for stage in stages if stage.reason == reason)
        yield f"No plan for {names}: {reason}."
    for stage in stages:
        if stage.fits is False and stage.name != fit["failing_stage"]:
            yield f"{words.STAGE_NAMES[stage.name].capitalize()} is short of {stage.short_of} too. {_remedy(stage)}"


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
