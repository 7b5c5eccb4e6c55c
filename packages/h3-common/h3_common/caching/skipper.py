"""What a pack brings to a cached run."""

from collections.abc import Callable

from torch import Tensor

from ..host.sampling import ConditionsCall
from ..model.schedule import Schedule
from .skip_plan import Verdict


class Skipper:
    """How a step is skipped. This one skips all of it. A subclass may have the model compute a cheaper guess."""

    runs_the_model = False

    def agree(self, value: float) -> float:
        """The largest of the values that the processes which sample together give here. They then skip alike."""
        return value

    def objection(self, step: int) -> Verdict | None:
        """Why `step` cannot be skipped, though the plan and the audits allow it."""
        return None

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        """Comes before the model calls of each step, for as long as a step may still be skipped."""

    def guess(self, call: ConditionsCall, forecast: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The conditions' answers in a skipped step."""
        return forecast()

    def rest(self) -> None:
        """Nothing more will be skipped, so all that was kept can go."""
