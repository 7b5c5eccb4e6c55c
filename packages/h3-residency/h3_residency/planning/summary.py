"""What H3 Residency Strategy adds to the summary of a job: the outlook, the other stages, and its policy."""

from collections.abc import Iterator

from .._common.node.report import size
from .._common.run.declarations import STOCK
from ..job import summary as job_summary
from ..job.lengths import LENGTHS
from ..job.report import Report
from ..job.stages import SAMPLING, VIDEO
from ..job.summary import brief, length, stages_of, verdict
from ..policies import gate
from ..policies.policy import GIB, REPORT_ONLY
from .wiring import ADD_MEMORY


def summary(report: Report) -> str:
    fit, unseen = report["fit"], report["wiring"]["unseen_nodes"]
    may_mend = bool(unseen) and fit["failing_stage"] == SAMPLING
    first = verdict(report, doubtful=may_mend or bool(fit["fits"] and ADD_MEMORY.intersection(unseen)))
    action = _outlook(report)
    if may_mend or (unseen and fit["fits"]):
        action = f"{' and '.join(unseen)}, wired after this node, {'is' if len(unseen) == 1 else 'are'} not counted."
        action += f" Wire {'it' if len(unseen) == 1 else 'them'} before this node." * may_mend
        report = report | {"fit": fit | {"remedies": []}}  # they would be for another workflow than the one that runs
    own = [*_other_stages(report), _reserve(report)]
    # The policy's minimums say nothing about this clip, so they are never worded as a second verdict.
    if faults := gate.faults(report["gate"]["conditions"][: gate.MINIMUMS]):
        own.append(f"current_gate_pass is false, though the clip may still run: {faults}.")
    return job_summary.summary(report, first, action, own)


def _outlook(report: Report) -> str:
    stages, device = stages_of(report), report["telemetry"]["device"]
    if report["rows"] is None and device["total_bytes"] is None:
        return f"The card's memory is not read: {brief(device['reason'])}."
    if report["rows"] is None:
        return f"{size(device['free_bytes'])} of the card's {size(device['total_bytes'])} is free now."
    if report["fit"]["fits"] is None:
        return "For a verdict, add H3 Fit before this node, and set its memory_limit_gib to the size of the card."
    if not report["fit"]["fits"]:
        return ""
    text = "Nothing to change."
    if longest := report["fit"]["longest_frames"]:
        limit = ", the most that ComfyUI makes" if longest == LENGTHS[-1] else ""
        stock = report["prediction"]["memory_mode"] == STOCK and not report["wiring"]["fit_connected"]
        could_grow = not limit and stock and longest == stages[SAMPLING].longest_frames
        text = f"Longest at this size: {length(report, longest)}{limit}{', and more with H3 Fit' * could_grow}."
    return text + " Connect vae to check the decoding too." * ("not connected" in (stages[VIDEO].reason or ""))


def _other_stages(report: Report) -> Iterator[str]:
    stages = stages_of(report).values()
    if report["fit"]["fits"] is None:
        return
    # Where the device's memory is the RAM, the bars have said it.
    if peaks := [f"{stage.title} {size(stage.ram_bytes or 0)}" for stage in stages if stage.memory == "VRAM"]:
        scope = ", without the weights that Dynamic VRAM reads from their files"
        yield f"System RAM{scope * report['telemetry']['model']['dynamic']}: {', '.join(peaks)}."
    for reason in dict.fromkeys(stage.reason for stage in stages if stage.reason):
        titles = " and ".join(stage.title for stage in stages if stage.reason == reason)
        yield f"No plan for {titles}: {brief(reason)}."


def _reserve(report: Report) -> str:
    strategy, asked = report["strategy"], report["recommended_reserve_gib"] * GIB
    total, own = report["telemetry"]["device"]["total_bytes"], report["telemetry"]["host_reserve_bytes"]
    amount = "all of the card" if total and asked >= total else size(asked)
    if strategy == REPORT_ONLY:
        return f"The strategy {strategy} changes nothing, and recommends {amount} as a reserve."
    if own > asked:
        return f"The strategy {strategy} asks for {amount}, so the {size(own)} already reserved stays in force."
    match report["wiring"]["policy_applied"]:
        case True:
            return f"The strategy {strategy} reserves {amount} while the model samples."
        case False:
            return f"The strategy {strategy} asks for {amount}, but no node takes vram_policy to apply it."
    return f"The strategy {strategy} asks for {amount}, which takes effect only if a node applies vram_policy."
