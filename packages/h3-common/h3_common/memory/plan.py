"""The one plan of a run. Every `auto` of every pack is decided here, together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..host.patches import second_models
from ..host.sampling import is_sampler
from ..node.report import log, size
from ..run.declarations import PLAN_KEY, Plan, Way, declared
from ..run.patch import Run, current_plan, identity
from . import tuning
from .card import Card
from .demand import Demand, demand_of
from .footprint import stock_way
from .sizes import Clip, Sizes

MIB = 2**20


class Budget(NamedTuple):
    """The device at the peak of a run, in bytes."""

    way: Way
    reserve: int = 0  # in force, of the memory that the run may use
    activations: int = 0
    sampler: int = 0
    cache: int = 0  # the part that lies on the device
    cache_offloaded: int = 0
    need: int = 0  # all that must be there besides resident weights
    margin: int = 0  # the part of that which is no predicted tensor
    room: int = 0  # what is there for it
    resident: int = 0
    ram_need: int = 0  # what the run offloads to the system's RAM
    ram_room: int = 0
    optional_cache: int = 0  # the part of `cache` that is there only because there is room, and so is not in `need`

    @property
    def fits(self) -> bool:
        return self.need <= self.room and self.ram_need <= self.ram_room


@dataclass(frozen=True)
class Scenario:
    """One clip on one card: which way it runs, where its cache lies, what is reserved, and whether it fits."""

    card: Card
    demand: Demand
    clip: Clip
    reserve: int = 0  # a policy's
    adjusts: bool = False  # whether the reserve is raised to what the run needs, where the room is too small for that
    reserves_need_up_to: int = 0  # for a policy that will be made for this clip, and reserves its need in any case

    @classmethod
    def of(
        cls,
        model: Any,
        model_options: dict[str, Any],
        clip: Clip,
        conditions: Sequence[Mapping[str, Any]] = (),
        others: Sequence[Any] = (),
    ) -> "Scenario":
        """From the model as it is patched, what our packs declare, and the device now. `others` are loaded with it."""
        packs = declared(model_options).values()
        limits = [pack["memory_limit_bytes"] for pack in packs if "memory_limit_bytes" in pack]
        reserves = [pack["reserve_bytes"](model.load_device) for pack in packs if "reserve_bytes" in pack]
        card = Card.for_sampling(model, others).within(min(filter(None, limits), default=0))
        demand = demand_of(model, model_options)
        uncounted = ["a hook LoRA on the conditioning"] * any(each.get("hooks") is not None for each in conditions)
        uncounted += ["the work of the guider's second model"] * bool(others)
        demand = replace(demand, conditions=max(1, len(conditions)), uncounted=(*demand.uncounted, *uncounted))
        return cls(card, demand, clip, max(reserves, default=0), adjusts=bool(limits))

    def budget(self) -> Budget:
        """Of the fastest way that fits, or else of the one that needs least."""
        budgets = self.budgets()
        on_device = [budget for budget in budgets if budget.need <= budget.room]
        if not on_device:
            return min(budgets, key=lambda budget: budget.need)
        fitting = [budget for budget in on_device if budget.fits] or on_device  # then no way mends the RAM

        def cost(budget: Budget) -> tuple[bool, bool, float]:
            """The same clip goes before a faster one."""
            return budget.way["last_resort"], self.moves_a_lora(budget), self._seconds(budget, fitting[0])

        return min(fitting, key=cost)

    def first_try(self, budget: Budget) -> Budget:
        """What a run starts with. Another pack's code may save memory itself, so it is cut only once memory runs out.

        Under a limit nothing would fail, so there it is cut from the start. In the system's RAM a shortage may end
        the process, so there only the plan's allowance and margin are risked.
        """
        if not budget.way["last_resort"] or self.card.limit:
            return budget
        whole = [each for each in self.budgets() if not each.way["last_resort"] and each.ram_need <= each.ram_room]
        leanest, s = min(whole, key=lambda each: each.need, default=budget), self.demand.sized(self.clip)
        # However lean an override is, it is given all of q, k and v, and returns as much as one of them.
        certain = leanest.way["lasting_bytes"] + 4 * s.rows * s.inner * s.itemsize * bool(s.override)
        call = leanest.way["peak_bytes"] if self.card.shared else certain
        return leanest if leanest.need - leanest.margin - leanest.activations + call <= leanest.room else budget

    def moves_a_lora(self, budget: Budget) -> bool:
        """Whether a raised reserve sends weights to RAM, for which the host merges a LoRA with another rounding."""
        card = self.card
        raised = budget.reserve > max(self.reserve, card.own_reserve) or bool(card.withheld and not card.dynamic)
        return raised and self.demand.merging_bytes > 0 and budget.resident < card.weights

    def budgets(self) -> list[Budget]:
        """One for each way, the fewest cuts first."""
        return [self._budget(way) for way in self.demand.ways_for(self.clip)]

    def _seconds(self, budget: Budget, least_cut: Budget) -> float:
        """A model call on a fast card. Weights arrive while earlier blocks compute, so the slower of the two counts.

        More cuts than those of `least_cut` pay only where the weights that they keep on the card are late otherwise.
        """
        card, way = self.card, budget.way
        computing = 2 * card.blocks * self.demand.sized(self.clip).multiplications / tuning.OPERATIONS_A_SECOND
        moved = card.weights - budget.resident
        from_disk = max(0, moved - card.free_ram) if card.dynamic else 0  # otherwise all weights are in RAM already
        moving = moved / tuning.BUS_BYTES_A_SECOND + from_disk / tuning.DISK_BYTES_A_SECOND
        more_traffic = max(0, way["extra_bytes"] - least_cut.way["extra_bytes"]) / tuning.DEVICE_BYTES_A_SECOND
        cutting = 0 if budget is least_cut else card.blocks * (tuning.CUTTING_SECONDS + more_traffic)
        return max(computing, moving) + cutting

    def _budget(self, way: Way) -> Budget:
        card, demand, clip = self.card, self.demand, self.clip
        activations, sampler = demand.activation_bytes(clip, way), demand.sampler_bytes(clip)
        memory, place = demand.cache_memory(clip), demand.cache_place
        kept = memory["kept_bytes"]
        bound = memory["working_bytes"] + (kept if card.shared or place == "model" else 0)
        # Dynamic VRAM merges a LoRA during a model call. Otherwise the host does it as it loads, or leaves room for it.
        calling = activations + demand.merging_bytes * (card.dynamic or demand.merges_at_each_use)
        # The loading and the refining of the text are over before a cache keeps anything.
        working = sampler + max(
            demand.loading_bytes, demand.patch_bytes + max(calling + bound, demand.refining_bytes(clip))
        )
        # The room for passing weights counts even when all are in: reserving the need may be what pushes some out.
        margin = demand.margin_bytes(clip) + card.passing_room + (0 if demand.sizes.on_cpu else tuning.SLACK)
        need = working + margin

        wanted, called = min(card.available, math.ceil(need / MIB) * MIB), demand.called(clip)
        reserve = max(self.reserve, card.own_reserve, min(wanted, self.reserves_need_up_to))
        stay_put = card.offloads and not card.dynamic  # under Dynamic VRAM weights give way unasked
        if self.adjusts and stay_put and need > card.available - card.loads(called, reserve):
            reserve = max(reserve, wanted)
        room, resident = card.available - card.loads(called, reserve), card.resident(called, reserve, working)

        offloaded = 0 if card.shared or place == "model" else kept
        if place == "auto" and need + offloaded + reserve <= card.available - resident:
            offloaded = 0  # it pushes out no weight, and leaves the reserve free
        on_device = memory["working_bytes"] + kept - offloaded
        return Budget(
            way=way,
            reserve=reserve,
            activations=activations,
            sampler=sampler,
            cache=on_device,
            cache_offloaded=offloaded,
            need=need,
            margin=margin,
            room=room,
            resident=resident,
            ram_need=offloaded + way["host_bytes"] + demand.ram_latents * demand.latent_bytes(clip),
            ram_room=card.free_ram,
            optional_cache=on_device - bound,
        )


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
    texts = [(0 if (text := each.get("cross_attn")) is None else text.shape[1], each) for each in run.conditions]
    clip = Clip.of(run.net, run.latent_shapes, texts)
    scenario = Scenario.of(run.model, run.model_options, clip, run.conditions, second_models(run.guider))
    tree_in_ram = not scenario.card.shared and is_sampler(run.sampler, tuning.BROWNIAN_SAMPLERS)
    demand = replace(
        scenario.demand,
        schedule=run.schedule,
        calls=next((n for n, names in tuning.SAMPLERS_BY_CALLS.items() if is_sampler(run.sampler, names)), 1),
        sampler_latents=_sampler_latents(run.sampler, scenario.card.shared) + tuning.MASK_LATENTS * run.masked,
        ram_latents=tuning.BROWNIAN_LATENTS * tree_in_ram,
    )
    return replace(scenario, demand=demand)


def adopt(run: Run, scenario: Scenario, budget: Budget) -> Plan:
    """Make the plan of this run from the scenario's `budget`."""
    planned, budget, card, clip = budget, scenario.first_try(budget), scenario.card, scenario.clip
    there = "the free memory is not known" if card.unread else f"{size(max(0, budget.room))} is there"
    reason = f"{budget.way['mode']} needs {size(budget.need)} for {clip.rows:,} rows, and {there}"
    reason += ", so it may not fit" * (not budget.fits) + ". Other packs' code is tried whole" * (budget != planned)
    plan = _keep(run, budget, reason)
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
