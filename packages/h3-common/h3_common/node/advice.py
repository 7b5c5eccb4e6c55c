"""What a summary or a refusal tells the user to do, as a value that a test can follow."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

log = logging.getLogger("h3_packs.advice")

WidgetValue = str | int | float | bool


@dataclass(frozen=True)
class Advice:
    """A change to one node of the workflow, and what the next run will then do."""

    node: str  # its display name, such as "KSamplerSelect"
    promise: str  # what following it brings, such as "fits". Each has its check in `tests/advice/`.
    settings: Mapping[str, WidgetValue] = field(default_factory=dict)  # by input, each as its widget would take it
    amount: float | None = None  # the figure that is promised, if the sentence names one
    action: Literal["set", "add", "remove"] = "set"

    def give(self) -> str:
        """The words for it, to put in a sentence. The log gets the value, which is how a test hears of it."""
        log.debug("%s", self, extra={"advice": self})
        return str(self)

    def __str__(self) -> str:
        pairs = [(name, _typed(value)) for name, value in self.settings.items()]
        if self.action == "set":
            return "set " + " and ".join(f"{name} to {value}" for name, value in pairs)
        settings = " and ".join(f"{name} {value}" for name, value in pairs)
        return f"{self.action} {self.node}" + (f" with {settings}" if settings else "")


def rounded_up(value: float, step: float) -> float:
    """The least setting from `value` on that a number widget with this `step` keeps as it is typed."""
    return round(math.ceil(round(value / step, 9)) * step, 9)


def _typed(value: WidgetValue) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)
