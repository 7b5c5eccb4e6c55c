"""The policy's gate: each condition with its figures."""

from typing import TYPE_CHECKING, TypedDict

from .._common.node.report import size
from ..job.summary import brief
from .policy import GIB, MIB, Policy

if TYPE_CHECKING:
    from .telemetry import Memory

NO_GUARANTEE = "A pass is no guarantee: other programs need memory too, and so does what `uncounted` names."
MINIMUMS = 2  # the first conditions, which are those of `present_state`
WITHOUT_DYNAMIC_VRAM = "The policy asks for Dynamic VRAM, which is off here. Sampling goes on without it."
_WORDS = {"free_vram": "free VRAM", "commit_headroom": "RAM or swap space that no program has claimed"}


class GateCondition(TypedDict):
    name: str
    required_bytes: int | None
    available_bytes: int | None
    passed: bool | None  # None: it could not be read, which is not a pass
    reason: str | None


def condition(name: str, required: int | None, available: int | None, reason: str | None = None) -> GateCondition:
    passed = None if required is None or available is None else available >= required
    return GateCondition(name=name, required_bytes=required, available_bytes=available, passed=passed, reason=reason)


def present_state(policy: Policy, vram: "Memory", commit: "Memory") -> list[GateCondition]:
    minimums = round(policy.minimum_current_headroom_mib * MIB), round(policy.minimum_commit_headroom_gib * GIB)
    return [
        condition(name, least, memory["free_bytes"], memory["reason"])
        for name, least, memory in zip(("free_vram", "commit_headroom"), minimums, (vram, commit), strict=True)
    ]


def faults(conditions: list[GateCondition]) -> str:
    """Those of the `present_state` that are not met, with their figures. Empty if all are."""
    return "; ".join(_fault(each) for each in conditions if not each["passed"])


def _fault(failed: GateCondition) -> str:
    asked = f"the policy asks for {size(failed['required_bytes'] or 0)} of {_WORDS[failed['name']]}"
    if failed["available_bytes"] is None:
        return f"{asked}, but {brief(failed['reason'] or '')}"
    return f"{asked}, and there is {size(max(0, failed['available_bytes']))}"
