"""The policy: a signed dict that users store and that the T8 pack's nodes also make and take. Its format is frozen."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

SCHEMA = "t8.minimax_h3.vram_policy.v1"
REPORT_ONLY, FIXED, EXTERNAL = MODES = ("report_only", "fixed_total_reserved_exp", "external_usage_plus_margin_exp")
MIB, GIB = 2**20, 2**30
MOST_GIB, LAST_EPOCH = 64.0, 2**31 - 1

_RANGES = {
    "fixed_total_reserved_gib": (0.0, MOST_GIB),
    "external_margin_gib": (0.0, MOST_GIB),
    "maximum_reserved_gib": (0.25, MOST_GIB),
    "minimum_current_headroom_mib": (0.0, sys.float_info.max / MIB),
    "minimum_commit_headroom_gib": (0.0, sys.float_info.max / GIB),
}
_SWITCHES = ("clean_before_load", "require_dynamic_vram", "block_when_commit_below_gate")


@dataclass(frozen=True)
class Policy:
    mode: str
    fixed_total_reserved_gib: float
    policy_epoch: int = 0
    external_margin_gib: float = 1.0
    maximum_reserved_gib: float = 8.0
    clean_before_load: bool = False
    require_dynamic_vram: bool = True
    minimum_current_headroom_mib: float = 512.0
    minimum_commit_headroom_gib: float = 16.0
    block_when_commit_below_gate: bool = True
    schema: str = SCHEMA

    @classmethod
    def make(cls, mode: str, reserve_gib: float, epoch: int) -> "Policy":
        return cls(mode, reserve_gib, epoch, maximum_reserved_gib=max(cls.maximum_reserved_gib, reserve_gib))

    @classmethod
    def read(cls, given: Any) -> "Policy":
        """From a socket or a script. A refusal names every field at fault."""
        way_out = "Make the policy again with H3 Residency Strategy."
        if not isinstance(given, Mapping):
            raise ValueError(f"vram_policy must be a dict of schema {SCHEMA}, not {type(given).__name__}. {way_out}")
        names = [field.name for field in fields(cls)]
        if given.get("schema") != SCHEMA:
            faults = [f"schema must be {SCHEMA!r}, not {given.get('schema')!r}"]
        elif missing := [name for name in (*names, "fingerprint") if name not in given]:
            faults = [f"it lacks {', '.join(missing)}"]
        else:
            policy = cls(**{name: given[name] for name in names})
            faults = list(policy._faults())
            if not policy._signed_with(given["fingerprint"]):
                faults.append("fingerprint does not match the other fields, so one of them was changed")
            if not faults:
                return policy
        raise ValueError(f"vram_policy is refused: {'; '.join(faults)}. {way_out}")

    def signed(self) -> dict[str, Any]:
        values = asdict(self)
        text = json.dumps(values, sort_keys=True, separators=(",", ":"), default=repr)
        return values | {"fingerprint": hashlib.sha256(text.encode()).hexdigest()}

    def reserve_bytes(self, used_by_others: int = 0) -> int:
        if self.mode == EXTERNAL:
            return round(min(used_by_others + self.external_margin_gib * GIB, self.maximum_reserved_gib * GIB))
        return round(self.fixed_total_reserved_gib * GIB) if self.mode == FIXED else 0

    def _signed_with(self, fingerprint: Any) -> bool:
        # JavaScript writes 4.0 as 4, so a policy that was stored by a browser has lost its floats.
        values = vars(self)
        floats: dict[str, Any] = {name: float(values[name]) for name in _RANGES if _in_range(name, values[name])}
        return any(fingerprint == form.signed()["fingerprint"] for form in (self, replace(self, **floats)))

    def _faults(self) -> Iterator[str]:
        values = vars(self)
        if self.mode not in MODES:
            yield f"mode must be one of {', '.join(MODES)}, not {self.mode!r}"
        wrong = [name for name in _RANGES if not _in_range(name, values[name])]
        for name in wrong:
            low, high = _RANGES[name]
            span = f"from {low:g} to {high:g}" if high == MOST_GIB else f"of {low:g} or more"
            yield f"{name} must be a finite number {span}, not {values[name]!r}"
        for name in _SWITCHES:
            if not isinstance(values[name], bool):
                yield f"{name} must be true or false, not {values[name]!r}"
        if type(self.policy_epoch) is not int or not 0 <= self.policy_epoch <= LAST_EPOCH:
            yield f"policy_epoch must be a whole number from 0 to {LAST_EPOCH}, not {self.policy_epoch!r}"
        if self.mode == FIXED and not wrong and self.fixed_total_reserved_gib > self.maximum_reserved_gib:
            yield (
                f"fixed_total_reserved_gib ({self.fixed_total_reserved_gib:g}) is above "
                f"maximum_reserved_gib ({self.maximum_reserved_gib:g})"
            )
        if self.mode == EXTERNAL and not self.clean_before_load:
            yield f"mode {EXTERNAL} needs clean_before_load"


def _in_range(name: str, value: Any) -> bool:
    low, high = _RANGES[name]
    return type(value) in (int, float) and low <= value <= high
