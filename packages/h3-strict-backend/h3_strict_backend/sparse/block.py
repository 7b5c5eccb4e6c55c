"""One block's sparse attention, with its check and its trial of the forms.

H3 Low VRAM hands the heads over in groups, and the clip must not depend on how many. So all that is done with a head
follows from earlier steps and from the heads before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .. import tuning
from ..evidence.reference import PICTURE, REFERENCE_VIDEO, SOUND, Errors, Reference, Sample, fused, root_mean
from . import sol
from .choice import Choice, Roughness, roughness
from .order import Order

_AS_GIVEN, _MENDED = "as the kernel gave it", "after mending"


def checked_queries(order: Order, heads: int) -> Sample:
    """Places in the order. Reference video takes its share from the picture's, so that the check costs no more."""
    sound = tuning.CHECKED_SOUND_QUERIES
    video = tuning.CHECKED_QUERIES // heads - sound
    reference = video // 3 * (REFERENCE_VIDEO in order.streams)
    most = {PICTURE: video - reference, REFERENCE_VIDEO: reference, SOUND: sound}
    return Sample.of(order.streams, heads, order.device, most)


@dataclass
class SparseBlock:
    order: Order
    sample: Sample  # rows of q, for all of the block's heads
    copies: Tensor | None  # the rows in the kernel's order, if q, k and v do not come in it
    ceiling: float
    choice: Choice | None  # None if the block is dense, and only tries the forms
    to_try: Sequence[str]
    heads_seen: int = 0
    dense_heads: int = 0  # that were computed again, as their error did not fit under the ceiling
    squared_errors: dict[str, list[Tensor]] = field(default_factory=dict)  # of the answer and of each trial, by group
    _spent: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # the squared errors so far, by stream

    @property
    def heads_left(self) -> int:
        return len(self.sample.rows) - self.heads_seen

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """The next heads, from `[1, heads, rows, head_dim]` to `[1, rows, heads × head_dim]`."""
        assert self.choice
        first, reference = self.heads_seen, self._reference(q, k, v)
        self.try_forms(q, k, v)
        result = self._sparse(q, k, v, self.choice.form, self.choice.kept)
        errors = self._note(_AS_GIVEN, reference.squared_errors(result))
        if too_rough := [
            head for head, streams in enumerate(errors.tolist()) if not self._admits(first + head, streams)
        ]:
            for head in too_rough:
                result.unflatten(2, (q.shape[1], -1))[:, :, head] = dense(*(x[:, head : head + 1] for x in (q, k, v)))
            self.dense_heads += len(too_rough)
            errors = reference.squared_errors(result)
        self._note(_MENDED, errors)
        return result

    def try_forms(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Call this once for each group of heads. The block's first few stand for all."""
        heads = min(q.shape[1], math.ceil(len(self.sample.rows) / tuning.TRIED_ONE_IN) - self.heads_seen)
        count = q.shape[1]
        if self.to_try and heads > 0:
            q, k, v = (x[:, :heads] for x in (q, k, v))
            reference = self._reference(q, k, v)
            for form in self.to_try:
                self._note(form, reference.squared_errors(self._sparse(q, k, v, form, tuning.TRIED_KEPT)))
        self.heads_seen += count

    def outcome(self, known: Roughness, read: Callable[[list[Tensor]], Any]) -> tuple[Roughness, Errors]:
        """What is now known of the block, and the errors of its answer. `read` joins groups into a list of heads."""
        found = {name: root_mean(self.sample.counts, read(groups)) for name, groups in self.squared_errors.items()}
        learnt = {form: value for form, value in known.items() if form not in found}
        for form in self.to_try:
            if not _is_noise(found[form]):
                learnt[form] = roughness(_in_the_videos(found[form]), tuning.TRIED_KEPT)
        if not self.choice:
            return learnt, {}
        if _is_noise(found[_AS_GIVEN]):
            return learnt, dict.fromkeys(found[_AS_GIVEN], math.inf)
        # All heads have now told how rough the block is. The trial still says how the forms compare.
        measured = roughness(_in_the_videos(found[_AS_GIVEN]), self.choice.kept)
        factor = measured / learnt.get(self.choice.form, measured)
        return {form: value * factor for form, value in learnt.items()}, found[_MENDED]

    def _reference(self, q: Tensor, k: Tensor, v: Tensor) -> Reference:
        return Reference(q, k, v, self.sample.of_heads(self.heads_seen, q.shape[1]), fused)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor, form: str, kept: float) -> Tensor:
        return sol.attend(q, k, v, form, kept, self.order.exact_tiles, self.copies)

    def _note(self, name: str, squared_errors: Tensor) -> Tensor:
        self.squared_errors.setdefault(name, []).append(squared_errors)
        return squared_errors

    def _admits(self, head: int, squared_errors: list[float]) -> bool:
        """Whether this head's error fits the block's allowance, of which a part is held back for the later heads."""
        heads = len(self.sample.rows)
        allowance = (heads - tuning.HELD_BACK * (heads - 1 - head)) * (tuning.CEILING_SLACK * self.ceiling) ** 2
        spent = [before + error for before, error in zip(self._spent, squared_errors, strict=False)]
        if fits := max(spent) <= allowance:
            self._spent = spent
        return fits


def _is_noise(errors: Errors) -> bool:
    """The sound's queries see every key, so their error is the kernel's own."""
    return errors.get(SOUND, 0) > tuning.NOISE_ERROR or math.inf in errors.values()


def _in_the_videos(errors: Errors) -> float:
    return max(error for stream, error in errors.items() if stream != SOUND)
