"""One condition's residuals of the span, from steps that were computed in full."""

from collections.abc import Hashable

import torch
from torch import Tensor

from . import tuning
from ._common.caching.forecast import sample_of
from ._common.model.rows import Rows
from ._common.model.schedule import Schedule
from ._common.run.storage import Store


class SpanResiduals:
    """All rows are kept, because the blocks after the span attend to text and references too."""

    def __init__(self, name: Hashable, store: Store) -> None:
        self.name, self._store = name, store
        self._slots: dict[int, int] = {}  # computed step, oldest first, to its place in the store
        self._open_slot = 0
        self._absent: set[int] = set()  # steps that were answered from disk, and so left nothing in their place
        self.samples: list[Tensor] = []  # of each stream of the latest residual
        self.drift = 0.0  # how much the residual changed a step between the last two computed ones, in the worse stream

    @property
    def steps(self) -> list[int]:
        return list(self._slots)

    @property
    def can_forecast(self) -> bool:
        return bool(self._slots) and self._absent.isdisjoint(self._slots)

    def enter(self, hidden: Tensor) -> None:
        """Keep the span's input, which its blocks overwrite, where the oldest residual was."""
        self._open_a_slot()
        self._store.put((self.name, self._open_slot), hidden.clone())

    def leave(self, step: int, hidden: Tensor, rows: Rows) -> None:
        residual = self._store.get((self.name, self._open_slot)).neg_().add_(hidden)
        if not residual.sum(dtype=torch.float32).isfinite():
            self.drop()
            return
        samples = [sample_of(stream) for stream in rows.streams(residual)]
        self._store.put((self.name, self._open_slot), residual)
        self._note(step, samples)

    def relearn(self, step: int, samples: list[Tensor]) -> None:
        """As after `enter` and `leave`, but for the residual itself. One that was not finite left no samples."""
        if not samples:
            self.drop()
            return
        self._open_a_slot()
        self._absent.add(step)
        self._note(step, samples)

    def add_forecast(self, hidden: Tensor, rows: Rows, schedule: Schedule, step: int, sound_trend: float) -> None:
        """Add the line through the two residuals, in place and one at a time. The sound takes a share of its slope."""
        for weight, (known, slot) in zip(schedule.weights(self.steps, step), self._slots.items(), strict=True):
            residual, if_held = self._store.get((self.name, slot)), float(known == self.steps[-1])
            hidden.add_(residual, alpha=weight)
            rows.split(hidden)[1].add_(rows.split(residual)[1], alpha=(1 - sound_trend) * (if_held - weight))
            del residual  # which may be a copy from RAM

    def drop(self) -> None:
        self._slots.clear()
        for slot in range(tuning.RESIDUALS):
            self._store.drop((self.name, slot))

    def _open_a_slot(self) -> None:
        if len(self._slots) == tuning.RESIDUALS:
            del self._slots[self.steps[0]]
        self._open_slot = min(set(range(tuning.RESIDUALS)) - set(self._slots.values()))

    def _note(self, step: int, samples: list[Tensor]) -> None:
        if self._slots:
            pairs = zip(samples, self.samples, strict=True)
            changes = (float((new - old).abs().sum() / old.abs().sum().clamp(min=1e-30)) for new, old in pairs)
            self.drift = max(changes) / (step - self.steps[-1])
        self._slots[step], self.samples = self._open_slot, samples
