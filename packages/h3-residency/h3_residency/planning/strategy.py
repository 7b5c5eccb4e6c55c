"""What a strategy reserves for a clip, and the smallest change that would make the clip fit. Numbers only."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._common.memory.budget import Budget, Scenario
from .._common.run.declarations import Ways
from ..policies.policy import GIB, MIB, MOST_GIB, REPORT_ONLY
from ..tuning import PRESET_GIB

AUTO = "auto"
STRATEGIES = (*PRESET_GIB, AUTO)


class Change(NamedTuple):
    """Only what differs from the plan is set."""

    strategy: str | None = None
    memory_mode: str | None = None
    frames: int | None = None


@dataclass(frozen=True)
class StrategyPlan:
    scenario: Scenario  # without this strategy's policy
    strategy: str
    modes: Mapping[str, Ways] = field(default_factory=dict)  # of H3 Low VRAM, that could be set: the fastest first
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

    def budget(self) -> Budget:
        return self.in_force().budget()

    def longest(self) -> int | None:
        """The most frames that fit at this resolution, or None if no length does."""
        follows_the_length = self.reserves and self.strategy == AUTO
        return (replace(self.scenario, adjusts=True) if follows_the_length else self.in_force()).longest()

    def smallest_change(self) -> Change | None:
        """For a clip that does not fit. None if nothing does at this resolution."""
        for change in self._changes():
            if self.changed(change).budget().fits:
                return change
        # With fewer frames, as many as can be had, and of the ways to have them the smallest.
        lengths = [(self.changed(change).longest(), change) for change in (Change(), *self._changes())]
        present = self.scenario.clip.frames
        shorter = [change._replace(frames=frames) for frames, change in lengths if frames and frames < present]
        return max(shorter, key=lambda change: change.frames or 0, default=None)

    def changed(self, change: Change) -> "StrategyPlan":
        scenario = self.scenario.lasting(change.frames) if change.frames else self.scenario
        if mode := change.memory_mode:
            scenario = replace(scenario, demand=replace(scenario.demand, ways=self.modes[mode], memory_mode=mode))
        return StrategyPlan(
            scenario, change.strategy or self.strategy, self.modes, self.applied or bool(change.strategy)
        )

    def _changes(self) -> Iterator[Change]:
        """Those that keep the clip, from the one that costs least speed."""
        strategies = (None,) if self.reserves and self.strategy == AUTO else (None, AUTO)
        modes = list(self.modes)
        if (present := self.scenario.demand.memory_mode) in modes:
            modes = modes[modes.index(present) + 1 :]
        changes = (Change(strategy, mode) for mode in (None, *modes) for strategy in strategies)
        return (change for change in changes if any(change))
