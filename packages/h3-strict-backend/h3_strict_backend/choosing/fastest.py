"""The mode `fastest`: choose a backend at a run's first attention call, and hold that choice for later runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._common.node.advice import Advice, rounded_up
from ..evidence.reference import stream_spans, worst
from ..evidence.tally import Tally
from ..evidence.trials import Choice, Comparison, Trials
from ..kernels.backends import Unavailable
from ..kernels.needs import Lack, Target, device_name
from ..kernels.override import TITLE, StrictOverride
from ..kernels.workspace import CallSize
from ..tuning import MAX_ERROR_STEP
from .comparison import Contest

FASTEST = "fastest"


@dataclass(frozen=True, eq=False)
class FastestOverride:
    candidates: dict[str, StrictOverride]
    unavailable: dict[str, Lack]  # the other backends
    max_error: float
    heads: int  # of a whole block
    trials: Trials
    target: Target  # as the node found it
    mode = FASTEST

    @torch.compiler.disable
    def __call__(self, default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        return self.chosen([q, k, v], heads, kwargs)(default, q, k, v, heads, *args, **kwargs)

    @torch.compiler.disable
    def container_function(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        chosen = self.chosen([q.peek(), k.peek(), v.peek()], heads, kwargs)
        return chosen.container_function(q, k, v, heads, *args, **kwargs)

    def workspace(self, size: CallSize) -> int:
        """Of the backend that will run. Before the trial, of the hungriest that is likely to win it."""
        comparison = self.trials.get(_trial_key(self.target))
        if comparison and (best := comparison.best(self.max_error)) and best.mode in self.candidates:
            return self.candidates[best.mode].workspace(size)
        fused = [one for one in self.candidates.values() if one.backend.queries_per_score != 1]
        return max(candidate.workspace(size) for candidate in fused or self.candidates.values())

    def chosen(self, inputs: list[Tensor], heads: int, kwargs: dict[str, Any]) -> StrictOverride:
        tally = Tally.of_call(kwargs)
        if tally.findings.choice is None:
            by_head = [x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2) for x in inputs]
            tally.findings.choice = self._choose(by_head, tally)
        return self.candidates[tally.findings.choice.mode]

    def _choose(self, inputs: list[Tensor], tally: Tally) -> Choice:
        q, k, _ = inputs
        key = _trial_key(Target(q.device, q.dtype, q.shape[-1]))
        held = key in self.trials
        if held:
            comparison = self.trials[key]
        else:
            streams = stream_spans(tally.rows, q.shape[2], k.shape[2])
            comparison = Contest(list(self.candidates.values()), inputs, streams, self.heads).run(self.max_error)
        # A backend that ran out of memory may have room the next time, so such a trial is for this run only.
        if comparison.best(self.max_error) and not comparison.ran_out_of_memory:
            # With several GPUs, each has a thread that may get here. The first comparison to arrive holds for all.
            comparison = self.trials.setdefault(key, comparison)
        best = comparison.best(self.max_error)
        if best is None and comparison.ran_out_of_memory:
            raise torch.OutOfMemoryError("The trial of the attention backends ran out of memory.")
        if best is None:
            raise Unavailable(FASTEST, self._none_is_good_enough(comparison))
        if best.mode in self.unavailable:
            constraint = f"earlier segments ran on {best.mode}, but now {self.unavailable[best.mode].constraint}"
            raise Unavailable(FASTEST, Lack(constraint, self.unavailable[best.mode].way_out))
        return Choice(best.mode, comparison, held)

    def _none_is_good_enough(self, comparison: Comparison) -> Lack:
        errors = {found.mode: worst(found.errors) for found in comparison.measurements if not found.failure}
        closest = min(errors, key=errors.__getitem__, default=None)
        if closest is None or errors[closest] >= 1:
            failures = "; ".join(f"{m.mode}: {m.failure or 'it gave noise'}" for m in comparison.measurements)
            return Lack(f"every backend failed its trial ({failures})", "Update torch and the GPU driver.")
        wider = Advice(TITLE, "runs", {"max_error": min(1.0, rounded_up(2 * errors[closest], MAX_ERROR_STEP))})
        return Lack(
            f"no backend's error is within max_error {self.max_error:g}. The closest is {closest}, at "
            f"{errors[closest]:.2g}",
            f"To admit it, {wider.give()}, or {Advice(TITLE, 'runs', {'mode': closest}).give()}.",
        )


def _trial_key(target: Target) -> tuple[str, torch.dtype, int]:
    return device_name(target.device), target.dtype, target.head_dim
