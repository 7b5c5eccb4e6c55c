"""The one plan of a run, which each pack's `auto` reads."""

from dataclasses import replace

from ..host.patches import second_models
from ..host.sampling import is_sampler
from ..node.report import log, size
from ..run.declarations import PLAN_KEY, Plan
from ..run.patch import Run
from ..run.plan import current_plan, identity
from . import tuning
from .budget import Budget, Scenario
from .clip import Clip
from .footprint import stock_way
from .sizes import Sizes


def plan_for(run: Run) -> Plan:
    """Call it on entering a run's scope: the outermost caller makes the plan, and those inside it inherit that one."""
    if plan := current_plan(run):
        return plan
    try:
        scenario = scenario_of(run)
        return adopt(run, scenario, scenario.budget())
    except Exception as error:  # noqa: BLE001  (other packs can change anything that a plan reads)
        return do_without(run, error)


def cause_of(error: Exception) -> str:
    """Why there is no plan, for a report. A summary, which users share, gets only the part before the colon."""
    log.debug("No memory plan.", exc_info=error)
    return f"{type(error).__name__}: {error}".splitlines()[0]


def do_without(run: Run, error: Exception) -> Plan:
    """A plan that changes nothing, for a run whose model cannot be read."""
    log.warning("There is no memory plan for this run: %s", cause_of(error))
    cause, nothing = type(error).__name__, Sizes(rows=0, hidden=0, heads=1, head_dim=0, ffn=0, itemsize=0)
    plan = _keep(run, Budget(stock_way(nothing)), f"no plan ({cause})")
    plan["cache_place"], plan["failure"] = "cpu", cause
    return plan


def scenario_of(run: Run) -> Scenario:
    conditions = [condition for listed in run.guider.conds.values() for condition in listed]
    texts = [(0 if (text := each.get("cross_attn")) is None else text.shape[1], each) for each in conditions]
    clip = Clip.of(run.net, run.latent_shapes, texts)
    scenario = Scenario.of(run.model, run.model_options, clip, conditions, second_models(run.guider))
    tree_in_ram = not scenario.card.shared and is_sampler(run.sampler, tuning.BROWNIAN_SAMPLERS)
    demand = replace(
        scenario.demand,
        steps=run.schedule.steps,
        schedule=run.schedule,
        calls=next((n for n, names in tuning.SAMPLERS_BY_CALLS.items() if is_sampler(run.sampler, names)), 1),
        sampler_latents=_sampler_latents(run.sampler, scenario.card.shared) + tuning.MASK_LATENTS * run.masked,
        ram_latents=tuning.BROWNIAN_LATENTS * tree_in_ram,
    )
    return replace(scenario, demand=demand)


def adopt(run: Run, scenario: Scenario, budget: Budget) -> Plan:
    """Make the plan of this run from the scenario's `budget`."""
    budget, card, clip = scenario.first_try(budget), scenario.card, scenario.clip
    there = "the free memory is not known" if card.unread else f"{size(max(0, budget.room))} is there"
    reason = f"{budget.way['mode']} needs {size(budget.need)} for {clip.rows:,} rows, and {there}"
    plan = _keep(run, budget, reason + ", so it may not fit" * (not budget.fits))
    plan["reserve_bytes"] += card.withheld * card.offloads
    plan["rows"], plan["sizes"] = clip.rows, scenario.demand.sized(clip)
    plan["uncounted"] += scenario.demand.uncounted
    return plan


def _keep(run: Run, budget: Budget, reason: str) -> Plan:
    plan = run.model_options[PLAN_KEY] = Plan(
        made_for=identity(run),
        way=budget.way,
        mode=budget.way["mode"],
        chunk_tokens=budget.way["chunk_tokens"],
        cache_place="cpu" if budget.cache_offloaded else "model",
        reserve_bytes=budget.reserve,
        peak_bytes=budget.activations,
        need_bytes=budget.need,
        margin_bytes=budget.margin,
        room_bytes=budget.room,
        free_bytes=budget.room - budget.need + budget.activations,
        fits=budget.fits,
        rows=0,
        sizes=None,
        reason=reason,
        uncounted=[],
        planned_bytes=budget.need + budget.optional_cache,
        failure="",
    )
    return plan


def _sampler_latents(sampler: object, shared: bool) -> int:
    trees = [f"{name}_gpu" for name in tuning.BROWNIAN_SAMPLERS] + [*tuning.BROWNIAN_SAMPLERS] * shared
    if is_sampler(sampler, trees):
        return tuning.BROWNIAN_LATENTS
    counts = (count for count, names in tuning.SAMPLERS_BY_LATENTS.items() if is_sampler(sampler, names))
    return next(counts, tuning.OTHER_SAMPLER_LATENTS)
