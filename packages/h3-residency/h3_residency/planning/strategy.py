"""What a strategy reserves for a clip. Numbers only."""

import math
from dataclasses import dataclass, replace

from .._common.memory.budget import Scenario
from ..policies.policy import GIB, MIB, MOST_GIB, REPORT_ONLY
from ..tuning import PRESET_GIB

AUTO = "auto"
STRATEGIES = (*PRESET_GIB, AUTO)


@dataclass(frozen=True)
class StrategyPlan:
    scenario: Scenario  # without this strategy's policy
    strategy: str
    applied: bool = True  # whether a node applies the policy

    def reserve_gib(self) -> float:
        """What the strategy recommends. `auto` never asks for more than there is."""
        most = min(MOST_GIB, self.scenario.card.available // MIB * MIB / GIB)
        return PRESET_GIB.get(self.strategy) or min(most, self.needed_reserve() / GIB)

    def needed_reserve(self) -> int:
        return math.ceil(replace(self.scenario, adjusts=True).budget().need / MIB) * MIB

    @property
    def reserves(self) -> bool:
        return self.applied and self.strategy != REPORT_ONLY

    def in_force(self) -> Scenario:
        """The scenario as the run will find it."""
        return replace(self.scenario, reserve=round(self.reserve_gib() * GIB)) if self.reserves else self.scenario

    def for_any_length(self) -> Scenario:
        """The same for a search among other clips and settings, which the reserve of `auto` would follow."""
        return replace(self.scenario, adjusts=True) if self.reserves and self.strategy == AUTO else self.in_force()
