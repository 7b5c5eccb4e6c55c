"""Patch a clone, and give each of its sampling runs a scope of its own, in which the pack sees that `Run`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import host
from ..model.detect import require_h3
from ..model.schedule import Schedule
from ..node.report import Reporter
from ..node.summaries import one_pass
from . import loop
from .declarations import PACKS_KEY, PLAN_KEY, PROTOCOL, SAVINGS_KEY, Declaration, Plan, Saving, declared
from .layer import Layer
from .stages import Stage

if TYPE_CHECKING:
    from typing_extensions import Unpack  # in `typing` only from Python 3.11

# In `model_options`, by pack: for each of its nodes on the model, a function that tells the node that it was ignored.
_NODES_KEY = f"{PACKS_KEY}.nodes"


@dataclass
class Run:
    """One sampling run, from before the weights are loaded until it ends."""

    model: Any  # the ModelPatcher
    model_options: dict[str, Any]  # this run's own copy
    schedule: Schedule
    sampler: Any  # a pack may put another in its place
    _exits: ExitStack
    guider: Any  # with this run's conditions in `conds`
    latent_shapes: Sequence[Sequence[int]]  # of the video, and of the audio if there is any
    masked: bool  # whether a denoise mask keeps a part of the latent

    @property
    def net(self) -> Any:
        return self.model.model.diffusion_model

    @property
    def options(self) -> host.Options:
        return self.model_options["transformer_options"]

    @property
    def conditions(self) -> list[dict[str, Any]]:
        return [condition for listed in self.guider.conds.values() for condition in listed]

    def add_layer(self, rank: int, layer: Layer, *, steady: bool = False) -> None:
        """Add a `Layer` to the block loop of this run, at the `Stage` given as `rank`.

        The host's malloc graph stays on for a `steady` one: it allocates the same in each call, and keeps no tensor.
        """
        loop.install(self.options, rank, layer)
        if not steady and rank != Stage.COUNT:
            self._exits.enter_context(host.memory.without_malloc_graph())

    def offer_saving(self, saving: Saving) -> None:
        """It is taken if a model call runs out of memory, in a run in which some pack recovers from that."""
        self.options[SAVINGS_KEY] = (*self.options.get(SAVINGS_KEY, ()), saving)


Scope = Callable[[Run], AbstractContextManager[Any]]  # makes a run's state, and drops it on any exit


def patch_model(model: Any, pack: str, reporter: Reporter, scope: Scope, **declares: "Unpack[Declaration]") -> Any:
    """A clone of `model` whose every run is inside `scope`. It takes the place of an earlier patch by `pack`."""
    require_h3(model, reporter.title)
    clone = model.clone()
    clone.model_options = _attach(clone.model_options, pack, reporter, scope, declares)
    return clone


def patch_guider(guider: Any, pack: str, reporter: Reporter, scope: Scope, **declares: "Unpack[Declaration]") -> Any:
    """The same for a GUIDER: a new one, sharing the old one's model and conditions."""
    require_h3(getattr(guider, "model_patcher", guider), reporter.title)
    duplicate = copy.copy(guider)
    duplicate.original_conds = dict(guider.original_conds)
    duplicate.model_options = _attach(guider.model_options, pack, reporter, scope, declares)
    return duplicate


def _attach(
    model_options: dict[str, Any], pack: str, reporter: Reporter, scope: Scope, declares: Declaration
) -> dict[str, Any]:
    declared(model_options, pack)  # refuses a pack of another protocol
    model_options = host.options.clone_model_options(model_options)
    supersede_earlier_nodes(model_options, pack, reporter)
    model_options.setdefault(PACKS_KEY, {})[pack] = {"protocol": PROTOCOL, **declares}
    options = model_options.setdefault("transformer_options", {})
    host.options.add_wrapper(options, "outer_sample", f"{PACKS_KEY}.{pack}", run_wrapper(scope))
    return model_options


def run_wrapper(scope: Scope) -> Callable[..., Any]:
    """An OUTER_SAMPLE wrapper that puts each run inside `scope`."""
    return partial(_scoped, scope)


def _scoped(
    scope: Scope, executor: Any, noise: Any, latent_image: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any
) -> Any:
    guider = executor.class_obj
    outer_options = guider.model_options
    guider.model_options = own = host.options.clone_model_options(outer_options)
    try:
        shifts = host.model.sigma_shifts(guider.model_patcher.model.diffusion_model, own["transformer_options"])
        shapes = kwargs.get("latent_shapes") or [noise.shape]
        masked = (args[0] if args else kwargs.get("denoise_mask")) is not None
        schedule = Schedule(tuple(sigmas.tolist()), *shifts)
        with one_pass(schedule.steps), ExitStack() as exits:
            run = Run(guider.model_patcher, own, schedule, sampler, exits, guider, shapes, masked)
            exits.enter_context(scope(run))
            return executor(noise, latent_image, run.sampler, sigmas, *args, **kwargs)
    finally:
        guider.model_options = outer_options
        # What packs keep in a run's options refers back to them, and such a cycle would hold the run's tensors.
        own["transformer_options"].clear()
        own.clear()


def supersede_earlier_nodes(model_options: dict[str, Any], pack: str, reporter: Reporter) -> None:
    """Of two nodes of `pack` on one model only the later applies. The earlier one says so, in each run."""
    nodes = model_options.setdefault(_NODES_KEY, {})
    earlier = nodes.get(pack, ())
    nodes[pack] = (*earlier, reporter.show_ignored)

    def tell_earlier(executor: Any, *args: Any, **kwargs: Any) -> Any:
        """It waits for a run, because the earlier node may also feed another sampler."""
        for show_ignored in earlier:
            show_ignored(reporter.title)
        return executor(*args, **kwargs)

    if earlier:
        reporter.warn(f"This model already has a node of {pack}: only this later one applies.")
        options = model_options.setdefault("transformer_options", {})
        host.options.add_wrapper(options, "outer_sample", f"{_NODES_KEY}.{pack}", tell_earlier)


def current_plan(run: Run) -> Plan | None:
    """None if no pack on the model plans. Ask once the sampler has started: its scope may be inside this one."""
    return plan_in(run.guider.model_options, identity(run))


def plan_in(model_options: dict[str, Any], made_for: str) -> Plan | None:
    plan: Plan | None = model_options.get(PLAN_KEY)
    # A sampler may start a run of its own, on another latent, with the options of the run that it is in.
    return plan if plan is not None and plan["made_for"] == made_for else None


def identity(run: Run) -> str:
    return repr(([tuple(shape) for shape in run.latent_shapes], run.schedule.sigmas))
