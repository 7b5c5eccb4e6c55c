"""From the node's inputs to its report. The report's format is public: fields may be added, never changed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from .. import chunking
from .._common import host
from .._common.memory.budget import Scenario
from .._common.memory.plan import cause_of
from .._common.model.detect import require_h3
from .._common.node.inputs import require_choice
from .._common.node.report import size
from ..job import words
from ..job.lengths import frames_of, longest_sampled
from ..job.remedies import Remedies
from ..job.speed import Speed
from ..job.stages import AUDIO, NAMES, SAMPLING, VIDEO, JobStage, WholeJob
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
    limited: bool | None = None  # whether `total_bytes` is a limit that is set on H3 Fit
    remedies: list[str] | None = None  # alternatives, the best first
    certain: bool | None = None  # of a job that does not fit: false if it is still worth a try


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
    missing = [name for name, given in needed.items() if given is None]
    predicted = _no_prediction(f"connect {', '.join(missing)} for a prediction", strategy)
    if not missing:
        shapes = inputs.latent_shapes(model.model.diffusion_model, latent)
        packed = inputs.clip_of(model.model.diffusion_model, shapes, conditioning)
        inputs.require_text_width(model, {text.shape[-1] for text, _ in conditioning})
        conditions = [values for _, values in conditioning]
        try:
            scenario = Scenario.of(model, model.model_options, packed, conditions)
            predicted = _prediction(WholeJob(scenario, model, shapes[0], conditions, clip, vae), strategy, wiring)
        except Exception as error:  # noqa: BLE001  (other packs can change anything that a plan reads)
            predicted = _no_prediction(f"the model cannot be read ({cause_of(error)})", strategy)
    reserve, notes = predicted["recommended_reserve_gib"], predicted["notes"]

    policy = Policy.make(REPORT_ONLY if strategy == REPORT_ONLY else FIXED, reserve, epoch)
    if policy.mode != REPORT_ONLY and not state["aimdo"]["active"]:
        notes.append(f"require_dynamic_vram cannot apply: {state['aimdo']['reason']}. A run goes on without it.")
    gates = gate.present_state(policy, state["device"], state["host_commit"])
    gates += [] if missing else _conditions(predicted)
    return {
        "schema": FORMAT,
        "strategy": strategy,
        "policy": policy.signed(),
        "current_gate_pass": gate.passes(gates),
        "gate": {"conditions": gates, "note": gate.NO_GUARANTEE},
        **predicted,
        "wiring": {
            "policy_applied": wiring.policy_applied,
            "unseen_nodes": list(wiring.unseen),
            "chunking_installed": chunking.installed(),
        },
        "telemetry": state,
    }


def _no_prediction(reason: str, strategy: str) -> dict[str, Any]:
    reserve = PRESET_GIB[_FALLBACK if strategy == AUTO else strategy]
    return dict.fromkeys(("rows", "predicted_activation_bytes", "predicted_cache_bytes", "needed_reserve_gib")) | {
        "recommended_reserve_gib": reserve,
        "prediction": asdict(Prediction(reason=reason)),
        "fit": asdict(Fit(reason=reason)),
        "stages": [asdict(JobStage(name, reason=reason)) for name in NAMES],
        "uncounted": [],
        "speed": None,
        "causes": [],
        "notes": [f"Without a prediction, auto asks for {reserve:g} GiB as {_FALLBACK} does."] * (strategy == AUTO),
    }


def _prediction(bare: WholeJob, strategy: str, wiring: Wiring) -> dict[str, Any]:
    """`bare` is the job without this strategy's policy."""
    planned = StrategyPlan(bare.scenario, strategy, applied=wiring.policy_applied is not False)
    job, searched = (replace(bare, scenario=each) for each in (planned.in_force(), planned.for_any_length()))
    clip, demand, budget, speed = job.scenario.clip, job.scenario.demand, job.budget, Speed(job)
    remedies = Remedies(searched, job.model.model_options)
    prediction = Prediction(
        frames=frames_of(clip.latent_frames),
        text_rows=clip.text,
        reference_rows=clip.references,
        audio_rows=clip.audio,
        video_rows=clip.video,
        memory_mode=chunking.mode_set(job.model.model_options),
        expected_mode=budget.way["mode"],
        chunk_tokens=budget.way["chunk_tokens"] or None,
        sampler_bytes=budget.sampler,
        cache_place=demand.cache_place,
    )
    notes = [
        *words.sampling_details(job.scenario, budget),
        *speed.details(wiring.unseen),
        *words.uncounted_notes(list(demand.uncounted)),
    ]
    return {
        "rows": clip.rows,
        "predicted_activation_bytes": budget.activations,
        "predicted_cache_bytes": replace(demand, conditions=1).cache_memory(clip)["kept_bytes"],
        "needed_reserve_gib": planned.needed_reserve() / GIB,
        "recommended_reserve_gib": planned.reserve_gib(),
        "prediction": asdict(prediction),
        "fit": asdict(_fit(job, remedies)),
        "stages": [asdict(_with_longest(stage, searched)) for stage in job.stages],
        "uncounted": list(demand.uncounted),
        "speed": speed.figures(),
        "causes": [*filter(None, [remedies.foreign_peak()]), *speed.causes(), *speed.estimate()],
        "notes": [*notes, *_caveats(job, strategy, wiring)],
    }


def _with_longest(stage: JobStage, job: WholeJob) -> JobStage:
    if stage.name == SAMPLING:
        return replace(stage, longest_frames=longest_sampled(job.scenario) if job.scenario.clip.audio else None)
    if stage.fits is False and stage.name in (VIDEO, AUDIO):
        return replace(stage, longest_frames=job.longest_in([stage.name], frames_of(job.scenario.clip.latent_frames)))
    return stage


def _fit(job: WholeJob, remedies: Remedies) -> Fit:
    card, budget, failed = job.scenario.card, job.budget, job.failing
    if card.unread:
        return Fit(need_bytes=budget.need, reason="the device's memory cannot be read")
    return Fit(
        fits=not failed,
        memory=card.memory,
        total_bytes=card.total,
        used_by_others_bytes=card.total - card.available,
        reserve_in_force_bytes=budget.reserve,
        need_bytes=budget.need,
        room_bytes=budget.room,
        weights_bytes=card.weights,
        resident_weights_bytes=budget.resident,
        cache_on_device_bytes=budget.cache,
        longest_frames=remedies.job.longest(),
        smallest_change=None if budget.fits else remedies.smallest_change(),
        failing_stage=failed.name if failed else None,
        cache_offloaded_bytes=budget.cache_offloaded,
        limited=bool(card.withheld),
        remedies=remedies.advice() if failed else [],
        certain=job.certain if failed else None,
    )


def _conditions(predicted: dict[str, Any]) -> Iterator[gate.Condition]:
    fit = predicted["fit"]
    yield gate.condition("room_for_the_clip", fit["need_bytes"], fit["room_bytes"], fit["reason"])
    for stage in predicted["stages"]:
        if stage["fits"] is not None and stage["name"] != SAMPLING:
            yield gate.condition(f"room_for_{stage['name']}", stage["need_bytes"], stage["room_bytes"])
        if stage["ram_need_bytes"]:
            yield gate.condition(f"ram_for_{stage['name']}", stage["ram_need_bytes"], stage["ram_room_bytes"])


def _caveats(job: WholeJob, strategy: str, wiring: Wiring) -> Iterator[str]:
    card, demand, budget = job.scenario.card, job.scenario.demand, job.budget
    if wiring.unseen:
        yield f"Not counted, being wired after this node: {', '.join(wiring.unseen)}."
    elif demand.ways is None and wiring.policy_applied is None:
        yield "Only what is on the model input counts. H3 Low VRAM wired after this node is not counted."
    if demand.caches:
        yield f"The cache is counted for {demand.steps} steps without CFG. H3 Fit counts those of the real run."
    estimate = card.host_estimate(demand.called(job.scenario.clip))
    if not card.dynamic and budget.resident < card.weights and estimate > budget.need:
        yield f"ComfyUI itself keeps weights out of {size(estimate)} for this clip, on top of any reserve."
    if strategy == AUTO and card.dynamic:
        yield "Under Dynamic VRAM a reserve stays free on top of the need: H3 Fit keeps more weights on the card."
