"""The node's settings."""

from dataclasses import dataclass

from ._common.caching.skip_plan import SkipLimits
from ._common.caching.tuning import DEFAULT_THRESHOLD
from ._common.node.inputs import require_choice, require_range
from ._common.run.storage import Place

PLACES: dict[str, Place] = {"auto": "auto", "cpu": "cpu", "cuda": "model"}
REUSES = ("forecast", "hold")


@dataclass(frozen=True)
class Settings:
    reuse_threshold: float = DEFAULT_THRESHOLD
    start_percent: float = 0.10
    end_percent: float = 0.90
    max_steps: int = 2
    device: str = "auto"
    verbose: bool = False
    reuse: str = "forecast"

    def __post_init__(self) -> None:
        require_range("reuse_threshold", self.reuse_threshold, 0, 1)
        require_range("start_percent", self.start_percent, 0, 1)
        require_range("end_percent", self.end_percent, 0, 1)
        require_range("max_steps", self.max_steps, 1, 10, whole=True)
        require_choice("device", self.device, PLACES)
        require_choice("reuse", self.reuse, REUSES)
        if self.start_percent > self.end_percent:
            raise ValueError(
                f"start_percent ({self.start_percent}) is above end_percent ({self.end_percent}), "
                "so the window is empty. Lower start_percent or raise end_percent."
            )

    @property
    def limits(self) -> SkipLimits:
        return SkipLimits(self.reuse_threshold, (self.start_percent, self.end_percent), self.max_steps)
