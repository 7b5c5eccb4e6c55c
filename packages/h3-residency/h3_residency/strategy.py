"""H3 Residency Strategy: what it adds to a job's report and summary. That is the policy, its gate and the machine."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from . import chunking
from ._common.memory.plan import Scenario, cause_of
from ._common.model.detect import require_h3, require_h3_text
from ._common.node.report import size
from ._common.run.declarations import STOCK, declared
from .host import default_device, has_foreign_run_wrapper
from .job import inputs
from .job import summary as job_summary
from .job.lengths import LENGTHS
from .job.report import Report, no_report, report_on
from .job.speed import Speed
from .job.stages import SAMPLING, VIDEO, WholeJob
from .job.summary import brief, length, stages_of, verdict
from .policies import gate, telemetry
from .policies.policy import FIXED, GIB, MIB, MOST_GIB, REPORT_ONLY, Policy
from .tuning import PRESET_GIB
from .wiring import ADD_MEMORY, Wiring

FORMAT = "h3_packs.residency_report.v1"
AUTO, _FALLBACK = "auto", "balanced"
STRATEGIES = (*PRESET_GIB, AUTO)


def plan(
    title: str,
    strategy: str,
    epoch: int,
    model: Any,
    encoder: Any,
    latent: Any,
    conditioning: Any,
    vae: Any = None,
    wiring: Wiring | None = None,
) -> Report:
    wiring = wiring or Wiring()
    if model is not None:
        require_h3(model, title)
    chunking.require_same_protocol()
    inputs.require_h3_codecs(encoder, vae)
    packs = {} if model is None else declared(model.model_options, chunking.OWN_PACK)  # refuses another protocol
    state = telemetry.snapshot(default_device() if model is None else model.load_device, model, encoder)

    needed = {"model": model, "latent": latent, "conditioning": conditioning}
    missing = [name for name, given in needed.items() if given is None]
    predicted = _no_prediction(f"connect {', '.join(missing)} for a prediction", strategy)
    if not missing:
        shapes = inputs.latent_shapes(model.model.diffusion_model, latent)
        clip = inputs.clip_of(model.model.diffusion_model, shapes, conditioning)
        require_h3_text(model, (text for text, _ in conditioning))
        conditions = [values for _, values in conditioning]
        try:
            scenario = Scenario.of(model, model.model_options, clip, conditions)
            job = WholeJob(scenario, model, model.model_options, shapes[0], conditions, encoder, vae)
            predicted = _prediction(replace(job, may_be_split=has_foreign_run_wrapper(model)), strategy, wiring)
        except Exception as error:  # noqa: BLE001  (other packs can change anything that a plan reads)
            predicted = _no_prediction(f"the model cannot be read ({cause_of(error)})", strategy)

    policy = Policy.make(REPORT_ONLY if strategy == REPORT_ONLY else FIXED, predicted["recommended_reserve_gib"], epoch)
    if policy.mode != REPORT_ONLY and not state["aimdo"]["active"]:
        predicted["notes"].append(gate.WITHOUT_DYNAMIC_VRAM)
    gates = gate.present_state(policy, state["device"], state["host_commit"])
    gates += [] if missing else _conditions(predicted)
    return {
        "schema": FORMAT,
        "strategy": strategy,
        "policy": policy.signed(),
        "current_gate_pass": all(each["passed"] for each in gates),
        "gate": {"conditions": gates, "note": gate.NO_GUARANTEE},
        **predicted,
        "wiring": {
            "policy_applied": wiring.policy_applied,
            "unseen_nodes": list(wiring.unseen),
            "chunking_installed": chunking.installed(),
            "fit_connected": any("memory_limit_bytes" in pack for pack in packs.values()),
        },
        "telemetry": state,
    }


def _no_prediction(reason: str, strategy: str) -> Report:
    reserve, report = PRESET_GIB[_FALLBACK if strategy == AUTO else strategy], no_report(reason)
    report["notes"] += [f"Without a plan, auto asks for {reserve:g} GiB, as {_FALLBACK} does."] * (strategy == AUTO)
    return report | {"needed_reserve_gib": None, "recommended_reserve_gib": reserve}


def under(strategy: str, scenario: Scenario) -> Scenario:
    """As a run will find it where this strategy's policy is applied. `auto` never asks for more than there is."""
    if strategy == AUTO:
        most = min(int(MOST_GIB * GIB), scenario.card.available // MIB * MIB)
        return replace(scenario, reserve=0, reserves_need_up_to=most)
    return scenario if strategy == REPORT_ONLY else replace(scenario, reserve=round(PRESET_GIB[strategy] * GIB))


def _prediction(bare: WholeJob, strategy: str, wiring: Wiring) -> Report:
    """`bare` is the job without this strategy's policy."""
    job = bare if wiring.policy_applied is False else replace(bare, scenario=under(strategy, bare.scenario))
    report, auto = report_on(job, wiring.unseen), under(AUTO, bare.scenario)
    report["causes"] += filter(None, [Speed(job).estimate()])
    report["notes"] += _caveats(job, strategy, wiring)
    needed = math.ceil(auto.budget().need / MIB) * MIB
    recommended = PRESET_GIB.get(strategy) or min(needed, auto.reserves_need_up_to) / GIB
    return report | {"needed_reserve_gib": needed / GIB, "recommended_reserve_gib": recommended}


def _conditions(predicted: Report) -> Iterator[gate.GateCondition]:
    fit = predicted["fit"]
    yield gate.condition("room_for_the_clip", fit["need_bytes"], fit["room_bytes"], fit["reason"])
    for stage in predicted["stages"]:
        if stage.fits is not None and stage.name != SAMPLING:
            yield gate.condition(f"room_for_{stage.name}", stage.need_bytes, stage.room_bytes)
        if stage.ram_need_bytes:
            yield gate.condition(f"ram_for_{stage.name}", stage.ram_need_bytes, stage.ram_room_bytes)


def _caveats(job: WholeJob, strategy: str, wiring: Wiring) -> Iterator[str]:
    card, demand, budget = job.scenario.card, job.scenario.demand, job.budget
    if wiring.unseen:
        yield f"Not counted, being wired after this node: {', '.join(wiring.unseen)}."
    elif demand.ways is None and wiring.policy_applied is None:
        yield "Only the nodes before the model input count. H3 Low VRAM wired after this node is not counted."
    if demand.caches:
        yield f"The cache is counted for {demand.steps} steps without CFG. H3 Fit counts the steps of the real run."
    estimate = card.host_estimate(demand.called(job.scenario.clip))
    if not card.dynamic and budget.resident < card.weights and estimate > budget.need:
        yield f"ComfyUI itself keeps {size(estimate)} free of weights for this clip, on top of any reserve."
    if strategy == AUTO and card.dynamic:
        yield "With Dynamic VRAM a reserve stays empty on top of what sampling needs. H3 Fit puts that memory to use."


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
