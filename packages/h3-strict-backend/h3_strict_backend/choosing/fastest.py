"""The mode `fastest`: choose a backend at a run's first attention call, and hold that choice for later runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..evidence.reference import stream_spans, worst
from ..evidence.tally import Tally
from ..evidence.trials import Choice, Comparison, Trials
from ..kernels.backends import Unavailable
from ..kernels.needs import Lack, device_name
from ..kernels.override import StrictOverride
from ..kernels.workspace import CallSize
from .comparison import Contest

FASTEST = "fastest"


@dataclass(frozen=True, eq=False)
class FastestOverride:
    candidates: dict[str, StrictOverride]
    unavailable: dict[str, Lack]  # the other backends
    max_error: float
    heads: int  # of a whole block
    trials: Trials
    mode = FASTEST

    @torch.compiler.disable
    def __call__(self, default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        return self._chosen([q, k, v], heads, kwargs)(default, q, k, v, heads, *args, **kwargs)

    @torch.compiler.disable
    def container_function(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        chosen = self._chosen([q.peek(), k.peek(), v.peek()], heads, kwargs)
        return chosen.container_function(q, k, v, heads, *args, **kwargs)

    def workspace(self, size: CallSize) -> int:
        return max(candidate.workspace(size) for candidate in self.candidates.values())

    def _chosen(self, inputs: list[Tensor], heads: int, kwargs: dict[str, Any]) -> StrictOverride:
        tally = Tally.of_call(kwargs)
        if tally.findings.choice is None:
            by_head = [x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2) for x in inputs]
            tally.findings.choice = self._choose(by_head, tally)
        return self.candidates[tally.findings.choice.mode]

    def _choose(self, inputs: list[Tensor], tally: Tally) -> Choice:
        q, k, _ = inputs
        key = device_name(q.device), q.dtype, q.shape[-1]
        held = key in self.trials
        if held:
            comparison = self.trials[key]
        else:
            streams = stream_spans(tally.rows, q.shape[2], k.shape[2])
            comparison = Contest(list(self.candidates.values()), inputs, streams, self.heads).run(self.max_error)
        if comparison.best(self.max_error):
            # With several GPUs, each has a thread that may get here. The first comparison to arrive holds for all.
            comparison = self.trials.setdefault(key, comparison)
        best = comparison.best(self.max_error)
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
        return Lack(
            f"no backend's error is within max_error {self.max_error:g}. The closest is {closest}, at "
            f"{errors[closest]:.2g}",
            f"Set max_error to {min(1, max(0.001, 2 * errors[closest])):.1g}, or mode to {closest}.",
        )


Override = StrictOverride | FastestOverride
