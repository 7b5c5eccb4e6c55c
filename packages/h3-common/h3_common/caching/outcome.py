"""What one call of the sampler did under a cache, gathered for its summary."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from .skip_plan import SkipPlan, Verdict


@dataclass
class Outcome:
    steps: int  # once there is a plan, its steps: the noise levels at which the sampler calls the guider
    refusal: str | None = None  # why the cache stood down, before a skip or after some
    replayable: bool = True  # whether starting the sampler again would bring it back to where it is
    plan: SkipPlan | None = None
    skipped: list[int] = field(default_factory=list)
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    risks: dict[int, list[float]] = field(default_factory=dict)  # of each corrected step and stream, over the tolerance
    replays: int = 0
    seconds: float = 0.0  # of the sampler, all told
    step_seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # in the guider

    @property
    def seconds_saved(self) -> float:
        """Against computing each skipped step in the usual time. The first step is not usual: it loads weights."""
        computed = [seconds for step, seconds in self.step_seconds.items() if step not in self.skipped]
        usual = statistics.median(computed[1:] or computed or [0.0])
        return sum(computed) + usual * len(self.skipped) - self.seconds
