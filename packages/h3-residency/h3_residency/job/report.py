"""The one report on a job, from which every node's summary is made.

It is the larger part of `report_json`, whose format is public: fields may be added, never changed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from .. import chunking
from .._common.node.report import size
from .lengths import longest_sampled
from .remedies import Remedies
from .speed import Speed
from .stages import AUDIO, ENCODING, NAMES, SAMPLING, VIDEO, JobStage, WholeJob, resident_beside

Report = dict[str, Any]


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
    unchunked_need_bytes: int | None = None  # what `need_bytes` would be without H3 Low VRAM


def no_report(reason: str) -> Report:
    return dict.fromkeys(("rows", "predicted_activation_bytes", "predicted_cache_bytes")) | {
        "prediction": asdict(Prediction(reason=reason)),
        "fit": asdict(Fit(reason=reason)),
        "stages": [asdict(JobStage(name, reason=reason)) for name in NAMES],
        "uncounted": [],
        "speed": None,
        "causes": [],
        "notes": [],
    }


def report_on(job: WholeJob, searched: WholeJob | None = None, wired_later: Sequence[str] = ()) -> Report:
    """`searched` is the same job for a search among other clips, where a policy's reserve would follow the clip."""
    searched = searched or job
    clip, demand, budget, speed = job.scenario.clip, job.scenario.demand, job.budget, Speed(job)
    prediction = Prediction(
        frames=job.frames,
        text_rows=clip.text,
        reference_rows=clip.references,
        audio_rows=clip.audio,
        video_rows=clip.video,
        memory_mode=chunking.mode_set(job.options),
        expected_mode=budget.way["mode"],
        chunk_tokens=budget.way["chunk_tokens"] or None,
        sampler_bytes=budget.sampler,
        cache_place=demand.cache_place,
    )
    return {
        "rows": clip.rows,
        "predicted_activation_bytes": budget.activations,
        "predicted_cache_bytes": replace(demand, conditions=1).cache_memory(clip)["kept_bytes"],
        "prediction": asdict(prediction),
        "fit": asdict(_fit(job, searched)),
        "stages": [asdict(_completed(stage, searched)) for stage in job.stages],
        "uncounted": list(demand.uncounted),
        "speed": speed.figures(),
        "causes": [*filter(None, [Remedies(searched.only(SAMPLING)).foreign_peak()]), *speed.causes()],
        "notes": [*_notes(job), *speed.notes(wired_later)],
    }


def _fit(job: WholeJob, searched: WholeJob) -> Fit:
    card, budget, failed = job.scenario.card, job.budget, job.failing
    if card.unread:
        return Fit(need_bytes=budget.need, reason="the device's memory cannot be read")
    # No patch and no length mends an encoding, which has run by the time that it is planned.
    later = searched.only(SAMPLING, VIDEO, AUDIO)
    remedies = Remedies(searched.only(failed.name) if failed and failed.name in ENCODING else later)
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
        longest_frames=later.longest(),
        smallest_change=None if budget.fits else remedies.smallest_change(),
        failing_stage=failed.name if failed else None,
        cache_offloaded_bytes=budget.cache_offloaded,
        limited=bool(card.withheld),
        remedies=remedies.alternatives() if failed else [],
        certain=job.certain if failed else None,
        unchunked_need_bytes=job.demanding(ways=None).budget.need,
    )


def _completed(stage: JobStage, job: WholeJob) -> JobStage:
    if stage.name == SAMPLING:
        return replace(stage, longest_frames=longest_sampled(job.scenario) if job.scenario.clip.audio else None)
    if stage.fits is not False:
        return stage
    alone = job.only(stage.name)
    longest = None if stage.name in ENCODING else alone.longest(job.frames)
    return replace(stage, longest_frames=longest, remedy=", or ".join(Remedies(alone).alternatives()))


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
    for stage in replace(job, limits_every_stage=True).stages if card.withheld else ():
        if stage.name != SAMPLING and stage.overflows_device:
            yield (
                f"The limit holds for sampling alone. On a device of that size, {stage.title} would be short of "
                f"memory: it needs {size(stage.peak_bytes)}."
            )
    yield from (f"Not counted: {entry}." for entry in job.scenario.demand.uncounted)
