"""From the node's inputs to its report. The report's format is public: fields may be added, never changed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from .. import chunking
from .._common import host
from .._common.memory.budget import Budget, Scenario
from .._common.memory.demand import chunks_blocks
from .._common.memory.sizes import FUSED
from .._common.model.detect import require_h3
from .._common.node.inputs import require_choice
from .._common.node.report import size
from ..job import words
from ..job.stages import NAMES, SAMPLING, JobStage, WholeJob
from ..policies import gate, telemetry
from ..policies.policy import FIXED, GIB, REPORT_ONLY, Policy
from ..tuning import PRESET_GIB
from . import inputs
from .strategy import AUTO, STRATEGIES, StrategyPlan
from .wiring import Wiring

FORMAT = "h3_packs.residency_report.v1"
_FALLBACK = "balanced"


@dataclass(frozen=True)
class Prediction:
    frames: int | None = None
    text_rows: int | None = None
    reference_rows: int | None = None
    audio_rows: int | None = None
    video_rows: int | None = None
    memory_mode: str | None = None
    expected_mode: str | None = None
    chunk_tokens: int | None = None
    sampler_bytes: int | None = None
    cache_place: str | None = None
    reason: str | None = None  # why there is none


@dataclass(frozen=True)
class Fit:
    fits: bool | None = None  # every planned stage. The figures below are those of sampling.
    memory: str | None = None
    total_bytes: int | None = None
    used_by_others_bytes: int | None = None
    reserve_in_force_bytes: int | None = None
    need_bytes: int | None = None
    room_bytes: int | None = None
    weights_bytes: int | None = None
    resident_weights_bytes: int | None = None
    cache_on_device_bytes: int | None = None
    longest_frames: int | None = None
    smallest_change: dict[str, Any] | None = None
    reason: str | None = None  # why there is no verdict
    failing_stage: str | None = None
    cache_offloaded_bytes: int | None = None


def plan(
    title: str,
    strategy: str,
    epoch: int,
    model: Any,
    clip: Any,
    latent: Any,
    conditioning: Any,
    vae: Any = None,
    wiring: Wiring | None = None,
) -> dict[str, Any]:
    wiring = wiring or Wiring()
    require_choice("strategy", strategy, STRATEGIES)
    if model is not None:
        require_h3(model, title)
    inputs.require_h3_clip(clip)
    inputs.require_h3_vae(vae)
    state = telemetry.snapshot(host.memory.default_device() if model is None else model.load_device, model, clip)

    needed = {"model": model, "latent": latent, "conditioning": conditioning}
    if missing := [name for name, given in needed.items() if given is None]:
        predicted = _no_prediction(f"connect {', '.join(missing)} for a prediction")
        reserve = PRESET_GIB[_FALLBACK if strategy == AUTO else strategy]
        notes = [f"Without a prediction, auto asks for {reserve:g} GiB as {_FALLBACK} does."] * (strategy == AUTO)
    else:
        shapes = inputs.latent_shapes(model.model.diffusion_model, latent)
        packed = inputs.clip_of(model.model.diffusion_model, shapes, conditioning)
        inputs.require_text_width(model, {text.shape[-1] for text, _ in conditioning})
        planned = _plan(model, Scenario.of(model, model.model_options, packed), len(conditioning), strategy, wiring)
        job, budget = WholeJob(planned.in_force(), model, shapes[0], conditioning, clip, vae), planned.budget()
        predicted, reserve = _prediction(planned, job, budget), planned.reserve_gib()
        notes = [*words.uncounted_notes(predicted["uncounted"]), *_caveats(planned, budget, wiring)]

    policy = Policy.make(REPORT_ONLY if strategy == REPORT_ONLY else FIXED, reserve, epoch)
    if policy.mode != REPORT_ONLY and not state["aimdo"]["active"]:
        notes.append(f"require_dynamic_vram cannot apply: {state['aimdo']['reason']}. A run goes on without it.")
    conditions = gate.present_state(policy, state["device"], state["host_commit"])
    conditions += [] if missing else _conditions(predicted)
    return {
        "schema": FORMAT,
        "strategy": strategy,
        "policy": policy.signed(),
        "recommended_reserve_gib": reserve,
        "current_gate_pass": gate.passes(conditions),
        "gate": {"conditions": conditions, "note": gate.NO_GUARANTEE},
        **predicted,
        "wiring": {
            "policy_applied": wiring.policy_applied,
            "unseen_nodes": list(wiring.unseen),
            "chunking_installed": chunking.installed(),
        },
        "notes": notes,
        "telemetry": state,
    }


def _plan(model: Any, scenario: Scenario, conditions: int, strategy: str, wiring: Wiring) -> StrategyPlan:
    scenario = replace(scenario, demand=replace(scenario.demand, conditions=conditions))
    planned = StrategyPlan(scenario, strategy, applied=wiring.policy_applied is not False)
    if planned.budget().fits:
        return planned
    modes = chunking.MODES[: 1 if scenario.demand.sizes.on_cpu or not chunking.installed() else 2]
    return replace(planned, modes={mode: chunking.ways_in(mode, model, model.model_options) for mode in modes})


def _no_prediction(reason: str) -> dict[str, Any]:
    return dict.fromkeys(("rows", "predicted_activation_bytes", "predicted_cache_bytes", "needed_reserve_gib")) | {
        "prediction": asdict(Prediction(reason=reason)),
        "fit": asdict(Fit(reason=reason)),
        "stages": [asdict(JobStage(name, reason=reason)) for name in NAMES],
        "uncounted": [],
    }


def _prediction(planned: StrategyPlan, job: WholeJob, budget: Budget) -> dict[str, Any]:
    clip, demand, longest = job.scenario.clip, job.scenario.demand, planned.longest()
    stages = job.stages(budget, longest)
    prediction = Prediction(
        frames=clip.frames,
        text_rows=clip.text,
        reference_rows=clip.references,
        audio_rows=clip.audio,
        video_rows=clip.video,
        memory_mode=demand.memory_mode,
        expected_mode=budget.way["mode"],
        chunk_tokens=budget.way["chunk_tokens"] or None,
        sampler_bytes=budget.sampler,
        cache_place=demand.cache_place,
    )
    return {
        "rows": clip.rows,
        "predicted_activation_bytes": budget.activations,
        "predicted_cache_bytes": replace(demand, conditions=1).cache_memory(clip)["kept_bytes"],
        "needed_reserve_gib": planned.needed_reserve() / GIB,
        "prediction": asdict(prediction),
        "fit": asdict(_fit(planned, budget, stages, job.longest_decoded(longest))),
        "stages": [asdict(stage) for stage in stages],
        "uncounted": budget.uncounted,
    }


def _fit(planned: StrategyPlan, budget: Budget, stages: list[JobStage], longest: int | None) -> Fit:
    card = planned.scenario.card
    if card.unread:
        return Fit(need_bytes=budget.need, reason="the device's memory cannot be read")
    change = None if budget.fits else planned.smallest_change()
    # Sampling goes first: it is the stage that the other nodes of this pack can mend.
    failing = sorted((stage.name for stage in stages if stage.fits is False), key=lambda name: name != SAMPLING)
    return Fit(
        fits=not failing,
        memory=card.memory,
        total_bytes=card.total,
        used_by_others_bytes=card.total - card.available,
        reserve_in_force_bytes=budget.reserve,
        need_bytes=budget.need,
        room_bytes=budget.room,
        weights_bytes=card.weights,
        resident_weights_bytes=budget.resident,
        cache_on_device_bytes=budget.cache,
        longest_frames=longest,
        smallest_change=change._asdict() if change else None,
        failing_stage=failing[0] if failing else None,
        cache_offloaded_bytes=budget.cache_offloaded,
    )


def _conditions(predicted: dict[str, Any]) -> Iterator[gate.Condition]:
    fit = predicted["fit"]
    yield gate.condition("room_for_the_clip", fit["need_bytes"], fit["room_bytes"], fit["reason"])
    for stage in predicted["stages"]:
        if stage["fits"] is not None and stage["name"] != SAMPLING:
            yield gate.condition(f"room_for_{stage['name']}", stage["need_bytes"], stage["room_bytes"])
        if stage["ram_need_bytes"]:
            yield gate.condition(f"ram_for_{stage['name']}", stage["ram_need_bytes"], stage["ram_room_bytes"])


def _caveats(planned: StrategyPlan, budget: Budget, wiring: Wiring) -> Iterator[str]:
    card, demand, clip = planned.scenario.card, planned.scenario.demand, planned.scenario.clip
    if wiring.unseen:
        yield f"Not counted, being wired after this node: {', '.join(wiring.unseen)}."
    elif demand.ways is None and wiring.policy_applied is None:
        yield "Only what is on the model input counts. H3 Low VRAM wired after this node is not counted."
    if demand.sizes.scores and demand.sizes.override != FUSED:
        yield "The attention in force builds score matrices. --use-pytorch-cross-attention usually needs far less."
    if not chunks_blocks(budget.way) and demand.sized(clip).overflows:
        yield "At this length ComfyUI's own block crosses the 32-bit limits of GPU kernels: use low_vram."
    if demand.caches:
        yield f"The cache is counted for {demand.steps} steps without CFG. H3 Fit counts those of the real run."
    if not card.dynamic and budget.resident < card.weights and card.host_estimate(clip) > budget.need:
        estimate = size(card.host_estimate(clip))
        yield f"ComfyUI itself keeps weights out of {estimate} for this clip, on top of any reserve."
    if planned.strategy == AUTO and card.dynamic:
        yield "Under Dynamic VRAM a reserve stays free on top of the need: H3 Fit keeps more weights on the card."
