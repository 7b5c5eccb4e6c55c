"""H3 Fit: at the start of each run, take the fastest settings that fit. Stop only if that is certain to fail."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from . import chunking
from ._common import host
from ._common.host.out_of_memory import is_out_of_memory
from ._common.memory.plan import plan_for
from ._common.model.detect import require_h3_text
from ._common.node.advice import Advice
from ._common.node.facts import Facts
from ._common.node.report import Reporter, duration, size
from ._common.run.declarations import PACKS_KEY, declared
from ._common.run.gauge import Reading, gauge
from ._common.run.patch import Run, patch_model
from ._common.run.recovery import recovered, recovering
from ._common.run.stages import Stage
from .job.report import Report, planned
from .job.speed import DiskAnswerWatch, Speed
from .job.stages import SAMPLING, WholeJob
from .job.summary import either, length, place, stages_of, summary, verdict
from .policies.policy import GIB

PACK = "h3-residency (H3 Fit)"  # apart from a policy's patch, which it does not replace
STOP, TRY_ANYWAY = WHEN_TOO_LARGE = ("stop", "try anyway")
MOST_LIMIT_GIB = float(2**30)  # a widget needs a largest value
_SCOPE = ["This is the plan for sampling. H3 Residency Strategy also plans the decoding."]
_AFTER_FAILURE = "Make a shorter or smaller clip, or close other programs that use the GPU."


def apply_fit(model: Any, limit_gib: float, when_too_large: str, reporter: Reporter) -> Any:
    chunking.require_same_protocol()
    scope = partial(_scope, when_too_large, reporter)
    limit = math.ceil(limit_gib * GIB)
    clone = patch_model(model, PACK, reporter, scope, memory_limit_bytes=limit, ways_to_run=chunking.every_way)
    # Outside every other pack's scope: they then inherit this plan, and a refusal comes before they have begun.
    options, key = clone.model_options["transformer_options"], f"{PACKS_KEY}.{PACK}"
    (scoped,) = options["wrappers"]["outer_sample"][key]
    host.options.add_wrapper(options, "outer_sample", f"{key}.chunking", chunking.as_planned, outermost=True)
    host.options.add_wrapper(options, "outer_sample", key, scoped, outermost=True)
    return clone


@contextmanager
def _scope(when_too_large: str, reporter: Reporter, run: Run) -> Iterator[None]:
    texts = [condition.get("cross_attn") for condition in run.conditions]
    require_h3_text(run.model, (text for text in texts if text is not None))
    _, job, report = planned(run)
    if job is None:
        text = summary(report, verdict(report), "It samples as it is, and no limit is kept.")
        reporter.show(text, Facts(stood_down="the model cannot be read"))
        yield
        return
    plan, card, fit = plan_for(run), job.scenario.card, report["fit"]
    facts = Facts(mode=plan["mode"], planned_bytes=plan["planned_bytes"])
    if fit["certain"] and when_too_large == STOP:
        reporter.show(summary(report, f"{verdict(report)} Stopped before the first step.", own=_SCOPE), facts)
        raise RuntimeError(f"{reporter.title}: {_refusal(report)}")
    settings, first = _settings(job, report), verdict(report) + " Trying anyway." * bool(fit["remedies"])
    reporter.show(summary(report, first, f"{settings} {Speed(job).estimate()}".strip(), _SCOPE), facts)

    run.add_layer(Stage.MEASURE, kept := DiskAnswerWatch(), steady=True)
    reading, raised = gauge(run), plan["reserve_bytes"] > card.own_reserve
    with host.memory.reserved(plan["reserve_bytes"], card.taken) if raised else nullcontext(), recovering(run):
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                first = f"Does not fit: sampling {length(report)} ran out of memory."
                action = " ".join([*recovered(run)["said"], _AFTER_FAILURE])
                reporter.show(summary(report, first, action, _SCOPE), _facts(run, reading))
            raise
    if not kept.seen:
        Speed(job).learn(reading)
    (whole_parts, sentences), facts = chunking.outcome(run.model_options), _facts(run, reading)
    action = " ".join(filter(None, [*(recovered(run)["said"] or [settings]), *sentences]))
    whole = [f"what H3 Low VRAM could not split ({part})" for part in whole_parts]
    own = [*(f"Not counted: {entry}." for entry in whole), *_SCOPE]
    report = report | {"uncounted": [*report["uncounted"], *whole]}
    first = _outcome(report, facts) + _measured(reading, facts) * (not kept.seen)
    reporter.show(summary(report, first, action, own), facts)


def _facts(run: Run, reading: Reading) -> Facts:
    plan, recovery = plan_for(run), recovered(run)
    facts = Facts(planned_bytes=plan["planned_bytes"], recoveries=recovery["failures"])
    if not recovery["said"]:  # which may have left the planned mode
        facts["mode"] = plan["mode"]
    if reading.peak_bytes is not None:
        facts["peak_bytes"] = reading.peak_bytes
    return facts


def _settings(job: WholeJob, report: Report) -> str:
    """What H3 Fit changed for this run."""
    budget, card, fit = job.scenario.first_try(job.budget), job.scenario.card, report["fit"]
    done = []
    if budget != job.budget:
        done.append("H3 Low VRAM saves memory. Another pack's code gets the clip in parts only if memory runs out.")
    elif budget.way["chunked"]:
        who = "With H3 Low VRAM," if chunking.PACK in declared(job.options) else "Switched on H3 Low VRAM, so"
        saving = f"{size(fit['need_bytes'])} beside the weights in place of {size(fit['unchunked_need_bytes'])}"
        same = ", for the same clip" * (not budget.way["last_resort"] and not job.scenario.moves_a_lora(budget))
        done.append(f"{who} sampling needs {saving}{same}.")
    if budget.reserve > max(card.own_reserve, job.scenario.reserve):
        done.append(f"Kept {size(budget.reserve)} of the card free of weights for this run.")
    if job.scenario.moves_a_lora(budget):
        done.append("ComfyUI adds a LoRA to weights in RAM in another way, so the clip can differ a little.")
    if not chunking.installed() and job.scenario.demand.sized(job.scenario.clip).overflows:
        done.append("Install h3-attn-chunk, or a clip of this length may come out as noise.")
    if done or fit["remedies"]:
        return " ".join(done)
    if card.unread:
        return "Set memory_limit_gib to the size of the card, and H3 Fit will plan for that."
    unchanged = "There is room to spare" if budget.resident == card.weights else "ComfyUI leaves enough room"
    return f"{unchanged}, so the model runs as it is."


def _outcome(report: Report, facts: Facts) -> str:
    sampled, sampling = f"Sampled {length(report)}", stages_of(report)[SAMPLING]
    if facts["recoveries"]:
        return f"{sampled} after running out of memory."
    if report["fit"]["limited"] and sampling.overflows_device:
        return f"{sampled}, planned at {size(sampling.peak_bytes)}, over {place(report, sampling)}."
    return f"{sampled}, though the plan said that it might not fit." if report["fit"]["remedies"] else verdict(report)


def _measured(reading: Reading, facts: Facts) -> str:
    took = f" It took {duration(reading.seconds_a_step)} a step"
    if "peak_bytes" in facts:
        took += f" and {size(facts['peak_bytes'])} beside the weights, of {size(facts['planned_bytes'])} planned"
    return f"{took}."


def _refusal(report: Report) -> str:
    lines = [f"This clip {verdict(report).replace('Does', 'does', 1)}", *report["causes"]]
    lines.append(f"To make it fit, {either(report['fit']['remedies'])}.")
    lines += [f"Not counted: {entry}." for entry in report["uncounted"]]
    anyway = Advice("H3 Fit", "runs anyway", {"when_too_large": TRY_ANYWAY})
    return " ".join([*lines, f"To run it all the same, {anyway.give()}."])
