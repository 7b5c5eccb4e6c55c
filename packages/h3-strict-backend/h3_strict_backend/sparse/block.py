"""One block's sparse attention, with its check and its trial of the forms.

H3 Low VRAM hands the heads over in groups, and the clip must not depend on how many. So all that is done with a head
follows from earlier steps and from the heads before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import tuning
from ..evidence.reference import PICTURE, REFERENCE_VIDEO, SOUND, Errors, Reference, Sample, fused, root_mean
from . import sol
from .choice import Choice, Roughness, roughness
from .order import Order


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
    # Squared errors by stream: each head's as the kernel answered, and in the trial of each form.
    _answered: list[list[float]] = field(default_factory=list)
    _tried: dict[str, list[list[float]]] = field(default_factory=dict)
    _spent: dict[str, float] = field(default_factory=dict)  # their sum over the heads that stay sparse

    @property
    def heads_left(self) -> int:
        return len(self.sample.rows) - self.heads_seen

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """The next heads, from `[1, heads, rows, head_dim]` to `[1, rows, heads × head_dim]`."""
        assert self.choice
        reference = self._reference(q, k, v)
        self.try_forms(q, k, v)
        result = self._sparse(q, k, v, self.choice.form, self.choice.kept)
        for head, squared_errors in enumerate(reference.squared_errors(result).tolist()):
            if not self._admits(squared_errors):
                result.unflatten(2, (q.shape[1], -1))[:, :, head] = dense(*(x[:, head : head + 1] for x in (q, k, v)))
                self.dense_heads += 1
        return result

    def try_forms(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Call this once for each group of heads. The block's first few stand for all."""
        heads = min(q.shape[1], math.ceil(len(self.sample.rows) / tuning.TRIED_ONE_IN) - self.heads_seen)
        count = q.shape[1]
        if self.to_try and heads > 0:
            q, k, v = (x[:, :heads] for x in (q, k, v))
            reference = self._reference(q, k, v)
            tried = [reference.squared_errors(self._sparse(q, k, v, form, tuning.TRIED_KEPT)) for form in self.to_try]
            for form, squared_errors in zip(self.to_try, torch.stack(tried).tolist(), strict=True):
                self._tried.setdefault(form, []).extend(squared_errors)
        self.heads_seen += count

    def outcome(self, known: Roughness) -> tuple[Roughness, Errors]:
        """What is now known of the block, and the errors of its answer. They are infinite if the kernel gave noise."""
        streams, learnt = self.sample.counts, {form: value for form, value in known.items() if form not in self._tried}
        for form, squared_errors in self._tried.items():
            if not _is_noise(errors := root_mean(streams, squared_errors)):
                learnt[form] = roughness(_in_the_videos(errors), tuning.TRIED_KEPT)
        if not self.choice:
            return learnt, {}
        if _is_noise(errors := root_mean(streams, self._answered)):
            return learnt, dict.fromkeys(streams, math.inf)
        # All heads have now told how rough the block is. The trial still says how the forms compare.
        measured = roughness(_in_the_videos(errors), self.choice.kept)
        factor = measured / learnt.get(self.choice.form, measured)
        left = {stream: math.sqrt(self._spent.get(stream, 0) / self.heads_seen) for stream in streams}
        return {form: value * factor for form, value in learnt.items()}, left

    def _reference(self, q: Tensor, k: Tensor, v: Tensor) -> Reference:
        return Reference(q, k, v, self.sample.of_heads(self.heads_seen, q.shape[1]), fused)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor, form: str, kept: float) -> Tensor:
        return sol.attend(q, k, v, form, kept, self.order.exact_tiles, self.copies)

    def _admits(self, squared_errors: list[float]) -> bool:
        """Whether the next head's error fits the block's allowance, less what is held back for the later heads."""
        self._answered.append(squared_errors)
        heads, later = len(self.sample.rows), len(self.sample.rows) - len(self._answered)
        allowance = (heads - tuning.HELD_BACK * later) * (tuning.CEILING_SLACK * self.ceiling) ** 2
        by_stream = zip(self.sample.counts, squared_errors, strict=True)
        spent = {stream: self._spent.get(stream, 0) + error for stream, error in by_stream}
        if fits := max(spent.values()) <= allowance:
            self._spent = spent
        return fits


def _is_noise(errors: Errors) -> bool:
    """The sound's queries see every key, so their error is the kernel's own."""
    return errors.get(SOUND, 0) > tuning.NOISE_ERROR or math.inf in errors.values()


def _in_the_videos(errors: Errors) -> float:
    return max(error for stream, error in errors.items() if stream != SOUND)
