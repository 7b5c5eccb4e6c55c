"""The mode `fastest`: choose a backend at a run's first attention call, and hold that choice for later runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._common.model.bounds import CallSize
from .._common.model.rows import Rows
from .._common.node.advice import Advice, rounded_up
from .._common.node.report import duration
from ..evidence.reference import Errors, stream_spans, worst
from ..tuning import MAX_ERROR_STEP, TITLE
from .backends import Unavailable
from .contest import Contest, Measurement, Ranking
from .kernel import Kernel
from .needs import Lack, Target, device_name

FASTEST = "fastest"

# The first contest for each device, type and head size. Later runs choose from its figures and time nothing, so the
# noise in timings cannot make two segments differ, whichever nodes sample them.
RankingsByDevice = dict[tuple[str, torch.dtype, int], Ranking]


@dataclass(frozen=True, eq=False)
class Fastest:
    candidates: dict[str, Kernel]
    unavailable: dict[str, Lack]  # the other backends
    max_error: float
    heads: int  # of a whole block
    rankings: RankingsByDevice
    target: Target  # as the node found it

    def workspace(self, size: CallSize) -> int:
        """Of the backend that will run. Before the contest, of the hungriest that is likely to win it."""
        ranking = self.rankings.get(_key(self.target))
        if ranking and (best := ranking.best(self.max_error)) and best.mode in self.candidates:
            return self.candidates[best.mode].workspace(size)
        fused = [one for one in self.candidates.values() if one.backend.queries_per_score != 1]
        return max(candidate.workspace(size) for candidate in fused or self.candidates.values())

    def kernel(self, mode: str) -> Kernel:
        if lack := self.unavailable.get(mode):
            constraint = f"earlier segments ran on {mode}, but now {lack.constraint}"
            raise Unavailable(FASTEST, lack._replace(constraint=constraint))
        return self.candidates[mode]

    def choose(self, inputs: Iterable[Tensor], heads: int, rows: Rows | None) -> tuple[str, bool, str]:
        """The winner, whether an earlier run found it, and the receipt's lines on the contest."""
        q, k, v = (x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2) for x in inputs)
        key = _key(Target(q.device, q.dtype, q.shape[-1]))
        if held := key in self.rankings:
            ranking = self.rankings[key]
        else:
            streams = stream_spans(rows, q.shape[2], k.shape[2])
            ranking = Contest(list(self.candidates.values()), (q, k, v), streams, self.heads).run(self.max_error)
        # A backend that ran out of memory may have room the next time, so such a ranking is for this run only.
        if ranking.best(self.max_error) and not ranking.ran_out_of_memory:
            # With several GPUs, each has a thread that may get here. The first ranking to arrive holds for all.
            ranking = self.rankings.setdefault(key, ranking)
        best = ranking.best(self.max_error)
        if best is None and ranking.ran_out_of_memory:
            raise torch.OutOfMemoryError("The trial of the attention backends ran out of memory.")
        if best is None:
            raise Unavailable(FASTEST, self._none_is_good_enough(ranking))
        return best.mode, held, "\n".join(self._lines(ranking, best, held))

    def _lines(self, ranking: Ranking, best: Measurement, held: bool) -> Iterator[str]:
        whose = "An earlier run's trial" if held else "The trial"
        yield (
            f"{whose} took {duration(ranking.seconds)} on {ranking.rows:,} of {ranking.of_rows:,} rows. Each backend's "
            f"time for one block, and its error (max_error is {self.max_error:g}):"
        )
        for found in sorted(ranking.measurements, key=lambda found: (bool(found.failure), found.seconds)):
            if found.failure:
                yield f"{found.mode}: passed over, as {found.failure}"
                continue
            verdict = ", chosen" * (found is best) if found.within(self.max_error) else ", passed over: above max_error"
            yield f"{found.mode}: {duration(found.seconds)}, {listed(found.errors)}{verdict}"
        for mode, lack in self.unavailable.items():
            yield f"{mode}: passed over, as {lack.constraint}"

    def _none_is_good_enough(self, ranking: Ranking) -> Lack:
        errors = {found.mode: worst(found.errors) for found in ranking.measurements if not found.failure}
        closest = min(errors, key=errors.__getitem__, default=None)
        if closest is None or errors[closest] >= 1:
            failures = "; ".join(f"{m.mode}: {m.failure or 'it gave noise'}" for m in ranking.measurements)
            return Lack(f"every backend failed its trial ({failures})", "Update torch and the GPU driver.")
        wider = Advice(TITLE, "runs", {"max_error": min(1.0, rounded_up(2 * errors[closest], MAX_ERROR_STEP))})
        return Lack(
            f"no backend's error is within max_error {self.max_error:g}. The closest is {closest}, at "
            f"{errors[closest]:.2g}",
            f"To admit it, {wider.give()}, or {Advice(TITLE, 'runs', {'mode': closest}).give()}.",
        )


def listed(errors: Errors) -> str:
    return ", ".join(f"{name} {error:.2g}" for name, error in errors.items())


def _key(target: Target) -> tuple[str, torch.dtype, int]:
    return device_name(target.device), target.dtype, target.head_dim
