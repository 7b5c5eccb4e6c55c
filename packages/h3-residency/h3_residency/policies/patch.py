"""Put a policy in force for each run of a model, and say what of it applied."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .. import chunking
from .._common import host
from .._common.node.facts import Facts
from .._common.node.report import Reporter, size
from .._common.run.patch import Run, patch_model
from ..host import default_device, unload_others
from ..job.report import planned
from ..job.summary import brief, summary, verdict
from . import gate, telemetry
from .policy import EXTERNAL, REPORT_ONLY, Policy

PACK = "h3-residency"


def apply_policy(model: Any, policy: Policy, reporter: Reporter) -> Any:
    chunking.require_same_protocol()  # a remedy would count on it
    return patch_model(
        model, PACK, reporter, partial(_scope, policy, reporter), reserve_bytes=partial(_reserve_bytes, policy)
    )


def load_with_policy(load: Callable[[], Any], policy: Policy, reporter: Reporter) -> Any:
    # With --highvram the loader itself moves the weights to the device.
    with _in_force(policy, default_device(), None) as account:
        reporter.show("\n".join(["Loading the model. Whether a clip fits is known when it is sampled.", *account]))
        model = load()
    return apply_policy(model, policy, reporter)


def _reserve_bytes(policy: Policy, device: torch.device) -> int:
    return policy.reserve_bytes(telemetry.used_by_others(device) or 0)


@contextmanager
def _scope(policy: Policy, reporter: Reporter, run: Run) -> Iterator[None]:
    report = planned(run).report
    need, goes_on = report["fit"]["need_bytes"], " The run goes on." * (not report["fit"]["fits"])
    with _in_force(policy, run.model.load_device, run.model) as (reserve, *details):
        text = summary(report, verdict(report) + goes_on, reserve, details)
        reporter.show(text, Facts(planned_bytes=need) if need else None)
        yield


@contextmanager
def _in_force(policy: Policy, device: torch.device, model: Any) -> Iterator[list[str]]:
    """Gives the lines that say what it did."""
    if policy.mode == REPORT_ONLY:
        yield ["The policy is report_only: nothing is reserved or changed."]
        return
    if policy.clean_before_load:
        unload_others(device, model)
    count = _reserve_bytes(policy, device)
    account = list(_account(policy, count, device))
    with host.memory.reserved(count):
        yield account


def _account(policy: Policy, count: int, device: torch.device) -> Iterator[str]:
    vram, own, dynamic = telemetry.vram(device), host.memory.loading_rules().reserve, host.memory.aimdo()
    if vram["total_bytes"] is not None and max(count, own) >= vram["total_bytes"]:
        yield f"Reserving all {size(vram['total_bytes'])} of the card until the run ends, so no weights stay on it."
    else:
        yield f"Keeping {size(max(count, own))} of the card free of weights until the run ends."
    if own > count:
        yield f"That is the reserve already set, which is never lowered: the policy asks for {size(count)}."
    if policy.clean_before_load:
        yield "The other models were unloaded from the card, as the policy's clean_before_load asks."
    if policy.require_dynamic_vram and not dynamic:
        yield gate.WITHOUT_DYNAMIC_VRAM
    if vram["total_bytes"] is None and policy.mode == EXTERNAL:
        yield f"Only external_margin_gib applies, as other programs' VRAM is unknown: {brief(vram['reason'] or '')}."
    if faults := gate.faults(gate.present_state(policy, vram, telemetry.commit())):
        yield f"Whatever the clip, {faults}. The run goes on."
