"""Put a policy in force for each run of a model, and say what of it applied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .._common import host
from .._common.memory.card import UNLIMITED
from .._common.memory.plan import plan_for
from .._common.node.report import Reporter, size
from .._common.run.declarations import Plan
from .._common.run.patch import Run, patch_model
from ..job import words
from . import gate, telemetry
from .policy import EXTERNAL, REPORT_ONLY, Policy

PACK = "h3-residency"


def apply_policy(model: Any, policy: Policy, reporter: Reporter) -> Any:
    return patch_model(
        model, PACK, reporter, partial(_scope, policy, reporter), reserve_bytes=partial(_reserve_bytes, policy)
    )


def load_with_policy(load: Callable[[], Any], policy: Policy, reporter: Reporter) -> Any:
    # With --highvram the loader itself moves the weights to the device.
    with _in_force(policy, host.memory.default_device(), None) as account:
        reporter.show("\n".join(["Loading the model. Whether a clip fits is known when it is sampled.", *account]))
        model = load()
    return apply_policy(model, policy, reporter)


def _reserve_bytes(policy: Policy, *, device: torch.device, **_: Any) -> int:
    return policy.reserve_bytes(telemetry.used_by_others(device) or 0)


@contextmanager
def _scope(policy: Policy, reporter: Reporter, run: Run) -> Iterator[None]:
    plan = plan_for(run)
    with _in_force(policy, run.model.load_device, run.model) as account:
        reporter.show("\n".join([_verdict(plan), *account, *words.uncounted_notes(plan["uncounted"])]))
        yield


@contextmanager
def _in_force(policy: Policy, device: torch.device, model: Any) -> Iterator[list[str]]:
    """Gives the lines that say what it did."""
    if policy.mode == REPORT_ONLY:
        yield ["The policy is report_only: nothing is reserved or changed."]
        return
    if policy.clean_before_load:
        host.memory.unload_others(device, model)
    count = _reserve_bytes(policy, device=device)
    account = list(_account(policy, count, device))
    with host.memory.reserved(count):
        yield account


def _verdict(plan: Plan) -> str:
    if cause := plan["failure"]:
        return f"No plan: the model cannot be read ({cause}). The run goes on."
    need, room, doubts = plan["need_bytes"], plan["room_bytes"], words.doubts(plan["uncounted"])
    if room > UNLIMITED // 2:
        return f"No verdict, as the device's memory cannot be read: sampling needs {size(need)} beside the weights."
    shortage = f"beside the weights {words.shortage(need, room)}"
    if plan["fits"]:
        return f"{words.fits(plan['uncounted'])}: sampling {shortage}.{doubts}"
    cause = shortage if need > room else "needs more of the system's RAM than is free"
    verdict = "Does not fit" if need - plan["margin_bytes"] > room and not doubts else "May not fit"
    return f"{verdict}: sampling {cause}. The run goes on; H3 Fit says what would help.{doubts}"


def _account(policy: Policy, count: int, device: torch.device) -> Iterator[str]:
    vram, own, dynamic = telemetry.vram(device), host.memory.loading_rules().reserve, host.memory.aimdo()
    places = "ComfyUI and comfy-aimdo" if dynamic else "ComfyUI"
    if vram["total_bytes"] is not None and max(count, own) >= vram["total_bytes"]:
        yield f"Reserving all {size(vram['total_bytes'])} of the card until the run ends, so no weights stay on it."
    else:
        yield f"Reserving {size(max(count, own))} in {places} until the run ends."
    if own > count:
        yield f"That is the reserve already set, which is never lowered: the policy asks for {size(count)}."
    if policy.clean_before_load:
        yield "clean_before_load: the other models on the device were unloaded."
    if policy.require_dynamic_vram and not dynamic:
        yield f"require_dynamic_vram cannot apply: {vram['reason'] or 'Dynamic VRAM is off'}. The run goes on."
    if vram["total_bytes"] is None and policy.mode == EXTERNAL:
        yield f"Other programs' use of VRAM cannot be read, so only external_margin_gib applies: {vram['reason']}."
    if faults := gate.faults(gate.present_state(policy, vram, telemetry.commit())):
        yield f"Apart from this clip, the policy's own minimums are not met: {faults}. The run goes on."
