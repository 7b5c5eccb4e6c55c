"""H3 Fit: at the start of each run, take the fastest settings that fit. Stop only if that is certain to fail."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from .. import chunking
from .._common import host
from .._common.host.out_of_memory import is_out_of_memory
from .._common.memory.plan import adopt, do_without, scenario_of
from .._common.memory.recovery import recovering
from .._common.node.inputs import require_choice, require_range
from .._common.node.report import Reporter
from .._common.run.declarations import PACKS_KEY
from .._common.run.gauge import gauge
from .._common.run.patch import Run, patch_model
from ..job.speed import Speed
from ..job.stages import WholeJob
from ..planning import inputs
from ..policies.policy import GIB
from .summary import FitSummary

PACK = "h3-residency (H3 Fit)"  # apart from a policy's patch, which it does not replace
STOP = "stop"
WHEN_TOO_LARGE = (STOP, "try anyway")
MOST_LIMIT_GIB = float(2**30)  # a widget needs a largest value


def apply_fit(model: Any, limit_gib: float, when_too_large: str, reporter: Reporter) -> Any:
    require_range("memory_limit_gib", limit_gib, 0, MOST_LIMIT_GIB)
    require_choice("when_too_large", when_too_large, WHEN_TOO_LARGE)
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
    conditions = [condition for listed in run.guider.conds.values() for condition in listed]
    texts = [condition.get("cross_attn") for condition in conditions]
    inputs.require_text_width(run.model, {text.shape[-1] for text in texts if text is not None})
    try:
        job = WholeJob(scenario_of(run), run.model, run.latent_shapes[0], conditions)
        plan, summary = adopt(run, job.scenario, job.budget), FitSummary(job, run.model_options)
    except Exception as error:  # noqa: BLE001  (other packs can change anything that a plan reads)
        plan = do_without(run, error)
    if cause := plan["failure"]:
        reporter.show(f"No plan: the model cannot be read ({cause}).\nIt samples as it is, and no limit is kept.")
        yield
        return
    stops = summary.must_stop and when_too_large == STOP
    reporter.show(summary.before(stops))
    if stops:
        raise RuntimeError(f"{reporter.title}: {summary.refusal()}")
    card, reading = job.scenario.card, gauge(run)
    raised = plan["reserve_bytes"] > card.own_reserve
    reserve = host.memory.reserved(plan["reserve_bytes"], card.taken) if raised else nullcontext()
    with reserve, recovering(run) as account:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                reporter.show(f"Does not fit: sampling ran out of memory.\n{' '.join([*account(), str(error)])}")
            raise
    Speed(job).learn(reading)
    reporter.show(summary.after(reading, chunking.whole_parts(run.model_options), account()))
