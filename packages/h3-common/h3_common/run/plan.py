"""Read the plan of a run. Only the packs that ship the memory room can make one."""

from typing import Any

from .declarations import PLAN_KEY, Plan
from .patch import Run


def current_plan(run: Run) -> Plan | None:
    """None if no pack on the model plans. Ask once the sampler has started: its scope may be inside this one."""
    return plan_in(run.guider.model_options, identity(run))


def plan_in(model_options: dict[str, Any], made_for: str) -> Plan | None:
    plan: Plan | None = model_options.get(PLAN_KEY)
    # A sampler may start a run of its own, on another latent, with the options of the run that it is in.
    return plan if plan is not None and plan["made_for"] == made_for else None


def identity(run: Run) -> str:
    return repr(([tuple(shape) for shape in run.latent_shapes], run.schedule.sigmas))
