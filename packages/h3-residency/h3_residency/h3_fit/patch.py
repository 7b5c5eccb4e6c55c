"""H3 Fit: at the start of each run, take the fastest settings that fit, or stop."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from .. import chunking
from .._common import host
from .._common.memory.plan import adopt, scenario_of
from .._common.node.inputs import require_choice, require_range
from .._common.node.report import Reporter
from .._common.run.declarations import PACKS_KEY, declared
from .._common.run.patch import Run, patch_model
from ..planning import inputs
from ..policies.policy import GIB
from .summary import FitSummary

PACK = "h3-residency (H3 Fit)"  # apart from a policy's patch, which it does not replace
STOP, TRY_ANYWAY = WHEN_TOO_LARGE = ("stop", "try anyway")
MOST_LIMIT_GIB = float(2**30)  # a widget needs a largest value


def apply_fit(model: Any, limit_gib: float, when_too_large: str, reporter: Reporter) -> Any:
    require_range("memory_limit_gib", limit_gib, 0, MOST_LIMIT_GIB)
    require_choice("when_too_large", when_too_large, WHEN_TOO_LARGE)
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
    texts = [condition.get("cross_attn") for listed in run.guider.conds.values() for condition in listed]
    inputs.require_text_width(run.model, {text.shape[-1] for text in texts if text is not None})
    scenario = scenario_of(run)
    budget = scenario.budget()
    plan = adopt(run, scenario, budget)
    summary = FitSummary(run, scenario, budget, has_low_vram_node=chunking.PACK in declared(run.model_options))
    if not budget.fits and when_too_large == STOP:
        reporter.show(summary.text(stopped=True))
        raise RuntimeError(f"{reporter.title}: {summary.refusal()}")
    reporter.show(summary.text(stopped=False))
    raised = plan["reserve_bytes"] > scenario.card.own_reserve
    with host.reserves.reserved(plan["reserve_bytes"], scenario.card.taken) if raised else nullcontext():
        yield
    if whole_parts := chunking.whole_parts(run.model_options):
        reporter.show(replace(summary, whole_parts=whole_parts).text(stopped=False))
