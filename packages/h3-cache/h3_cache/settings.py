"""The node's settings."""

from dataclasses import dataclass

from ._common.caching.skip_plan import SkipLimits
from ._common.caching.tuning import DEFAULT_THRESHOLD
from ._common.run.storage import Place

PLACES: dict[str, Place] = {"auto": "auto", "cpu": "cpu", "cuda": "model"}
REUSES = ("forecast", "hold")


@dataclass(frozen=True)
class CacheSettings:
    reuse_threshold: float = DEFAULT_THRESHOLD
    start_percent: float = 0.10
    end_percent: float = 0.90
    max_steps: int = 2
    device: str = "auto"
    verbose: bool = False
    reuse: str = "forecast"

    def __post_init__(self) -> None:
        if self.start_percent > self.end_percent:
            raise ValueError(
                f"start_percent ({self.start_percent}) is above end_percent ({self.end_percent}), "
                "so the window is empty. Lower start_percent or raise end_percent."
            )

    @property
    def limits(self) -> SkipLimits:
        return SkipLimits(self.reuse_threshold, (self.start_percent, self.end_percent), self.max_steps)
