"""The one report on a job, from which every node's summary is made.

It is the larger part of `report_json`, whose format is public: fields may be added, never changed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import chunking, host
from .._common.memory.plan import adopt, cause_of, do_without, scenario_of
from .._common.node.report import size
from .._common.run.patch import Run, current_plan, identity
from .lengths import longest_sampled
from .remedies import Remedies
from .speed import Speed
from .stages import AUDIO, ENCODING, NAMES, SAMPLING, VIDEO, JobStage, WholeJob, resident_beside

Report = dict[str, Any]

# Each field of these sections is there in every report, and is null where it is not known.
_PREDICTION = (
    *("frames", "text_rows", "reference_rows", "audio_rows", "video_rows"),
    *("memory_mode", "expected_mode", "chunk_tokens", "sampler_bytes", "cache_place", "reason"),
)
_FIT = (
    *("fits", "failing_stage", "certain", "longest_frames", "remedies", "smallest_change", "reason"),
    *("memory", "limited", "total_bytes", "used_by_others_bytes", "reserve_in_force_bytes", "room_bytes"),
    *("need_bytes", "unchunked_need_bytes", "weights_bytes", "resident_weights_bytes"),
    *("cache_on_device_bytes", "cache_offloaded_bytes"),
)

_KEY = "h3_residency.planned"  # of a run's own options


def no_report(reason: str) -> Report:
    return dict.fromkeys(("rows", "predicted_activation_bytes", "predicted_cache_bytes")) | {
        "prediction": dict.fromkeys(_PREDICTION) | {"reason": reason},
        "fit": dict.fromkeys(_FIT) | {"reason": reason},
        "stages": [JobStage(name, reason=reason) for name in NAMES],
        "uncounted": [],
        "speed": None,
        "causes": [],
        "notes": [],
    }


def report_on(job: WholeJob, wired_later: Sequence[str] = ()) -> Report:
    clip, demand, budget, speed = job.scenario.clip, job.scenario.demand, job.budget, Speed(job)
    return {
        "rows": clip.rows,
        "predicted_activation_bytes": budget.activations,
        "predicted_cache_bytes": replace(demand, conditions=1).cache_memory(clip)["kept_bytes"],
        "prediction": {
            "frames": job.frames,
            "text_rows": clip.text,
            "reference_rows": clip.references,
            "audio_rows": clip.audio,
            "video_rows": clip.video,
            "memory_mode": chunking.mode_set(job.options),
            "expected_mode": budget.way["mode"],
            "chunk_tokens": budget.way["chunk_tokens"] or None,
            "sampler_bytes": budget.sampler,
            "cache_place": demand.cache_place,
            "reason": None,
        },
        "fit": dict.fromkeys(_FIT) | _fit(job),
        "stages": [_completed(stage, job) for stage in job.stages],
        "uncounted": list(demand.uncounted),
        "speed": speed.figures(),
        "causes": [*filter(None, [Remedies(job.only(SAMPLING)).foreign_peak()]), *speed.causes()],
        "notes": [*_notes(job), *speed.notes(wired_later)],
    }


def _fit(job: WholeJob) -> Report:
    """The verdict is on every planned stage, and the figures are those of sampling."""
    card, budget, failed = job.scenario.card, job.budget, job.failing
    if card.unread:
        return {"need_bytes": budget.need, "reason": "the device's memory cannot be read"}
    # No patch and no length mends an encoding, which has run by the time that it is planned.
    later = job.only(SAMPLING, VIDEO, AUDIO)
    remedies = Remedies(job.only(failed.name) if failed and failed.name in ENCODING else later)
    return {
        "fits": not failed,
        "failing_stage": failed.name if failed else None,
        "certain": job.certain if failed else None,
        "longest_frames": later.longest(),
        "remedies": remedies.alternatives(failed) if failed else [],
        "smallest_change": None if budget.fits else remedies.smallest_change(),
        "memory": card.memory,
        "limited": bool(card.withheld),  # whether `total_bytes` is a limit that is set on H3 Fit
        "total_bytes": card.total,
        "used_by_others_bytes": card.total - card.available,
        "reserve_in_force_bytes": budget.reserve,
        "room_bytes": budget.room,
        "need_bytes": budget.need,
        "unchunked_need_bytes": job.demanding(ways=None).budget.need,
        "weights_bytes": card.weights,
        "resident_weights_bytes": budget.resident,
        "cache_on_device_bytes": budget.cache,
        "cache_offloaded_bytes": budget.cache_offloaded,
    }


def _completed(stage: JobStage, job: WholeJob) -> JobStage:
    if stage.name == SAMPLING:
        return replace(stage, longest_frames=longest_sampled(job.scenario) if job.scenario.clip.audio else None)
    if stage.fits is not False:
        return stage
    alone = job.only(stage.name)
    longest = None if stage.name in ENCODING else alone.longest(job.frames)
    return replace(stage, longest_frames=longest, remedy=", or ".join(Remedies(alone).alternatives(stage)))


def _notes(job: WholeJob) -> Iterator[str]:
    card, budget, way = job.scenario.card, job.budget, job.budget.way
    yield (
        f"Sampling needs {size(budget.need)} beside the weights, "
        f"of which {size(budget.activations)} is for the model's work on one step."
    )
    if card.offloads and not card.unread and budget.fits:
        staying = resident_beside(card, budget.resident, budget.need) / card.weights
        yield f"{staying:.0%} of the weights stay on the card."
    if budget.cache_offloaded:
        yield f"The cache keeps up to {size(budget.cache_offloaded)} in system RAM."
    if not way["chunked"] and job.scenario.demand.sized(job.scenario.clip).overflows:
        yield "This clip is too long for some GPU kernels, which can turn it into noise. H3 Low VRAM prevents that."
    smaller = job.on(lambda each: each.within(card.limit) if each.shared == card.shared else each)
    for stage in smaller.stages if card.withheld else ():
        if stage.name != SAMPLING and stage.overflows_device:
            yield (
                f"The limit holds for sampling alone. On a device of that size, {stage.title} would be short of "
                f"memory: it needs {size(stage.peak_bytes)}."
            )
    yield from (f"Not counted: {entry}." for entry in job.scenario.demand.uncounted)


class Planned(NamedTuple):
    made_for: str
    job: WholeJob | None  # None if the model cannot be read
    report: Report


def planned(run: Run) -> Planned:
    """The job of a run and its report. The outermost node makes both, and the others inherit them.

    Call it on entering the scope, as the weights and the reserves that come later change what a plan reads.
    """
    known: Planned | None = run.model_options.get(_KEY)
    if known is None or known.made_for != identity(run):
        known = run.model_options[_KEY] = Planned(identity(run), *_job_and_report(run))
    return known


def _job_and_report(run: Run) -> tuple[WholeJob | None, Report]:
    try:
        in_parts = host.may_sample_in_parts(run.model, run.guider, run.sampler)
        job = WholeJob(scenario_of(run), run.model, run.model_options, run.latent_shapes[0], run.conditions)
        job = replace(job.only(SAMPLING), may_be_split=in_parts)
        report = report_on(job)
        if current_plan(run) is None:
            adopt(run, job.scenario, job.budget)
    except Exception as error:  # noqa: BLE001  (other packs can change anything that a plan reads)
        do_without(run, error)
        return None, no_report(f"the model cannot be read ({cause_of(error)})")
    return job, report
