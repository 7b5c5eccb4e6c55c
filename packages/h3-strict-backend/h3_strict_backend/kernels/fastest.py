"""The mode `fastest`: choose a backend at a run's first attention call, and hold that choice for later runs."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import tuning
from .._common.host.out_of_memory import is_out_of_memory
from .._common.model.bounds import CallSize
from .._common.model.limits import Span
from .._common.model.rows import Rows
from .._common.node.advice import Advice, rounded_up
from .._common.node.report import duration, log
from ..reference import SOUND, Errors, Reference, stream_spans, worst
from ..tuning import MAX_ERROR_STEP, TITLE
from ..watch import FellBack
from .backends import Unavailable
from .kernel import Kernel
from .needs import Lack, Target, device_name

FASTEST = "fastest"

# The first contest for each device, type and head size. Later runs choose from its figures and time nothing, so the
# noise in timings cannot make two segments differ, whichever nodes sample them.
RankingsByDevice = dict[tuple[str, torch.dtype, int], "Ranking"]


@dataclass
class Measurement:
    mode: str
    seconds: float = math.inf  # for the attention of a whole block, at the trial's length
    errors: Errors = field(default_factory=dict)
    failure: str | None = None
    ran_out_of_memory: bool = False

    def within(self, max_error: float) -> bool:
        return self.failure is None and worst(self.errors) <= max_error


@dataclass(frozen=True)
class Ranking:
    """What a contest found. It holds no tensor."""

    measurements: tuple[Measurement, ...]
    rows: int  # that the contest took
    of_rows: int  # that the run had
    seconds: float  # that the whole contest took

    @property
    def ran_out_of_memory(self) -> bool:
        return any(measured.ran_out_of_memory for measured in self.measurements)

    def best(self, max_error: float) -> Measurement | None:
        accurate = [measured for measured in self.measurements if measured.within(max_error)]
        least = min((measured.seconds for measured in accurate), default=0)
        return next((measured for measured in accurate if measured.seconds <= tuning.TIE_FACTOR * least), None)


class Contest:
    """Times each backend on a real block's q, k and v, and measures its error.

    Attention costs the same in each head, so a few heads at the run's own length stand for all. Every backend gets one
    head. Those that come close to the best then get as many as time and memory allow. It costs the same for each query
    too, so the backends that take their queries in many small calls start with only some of them.
    """

    def __init__(
        self, candidates: Sequence[Kernel], inputs: Sequence[Tensor], streams: dict[str, Span], all_heads: int
    ) -> None:
        """`inputs` are one call's q, k and v, `[1, heads, rows, head_dim]`. A whole block has `all_heads` heads."""
        self._candidates, self._all_heads = candidates, all_heads
        q, k, v = inputs
        self._size = CallSize.of(q, k)
        # Whichever backend wins, the call that the run is about to make takes at least this much.
        self._room = self._size.query_bytes + min(candidate.workspace(self._size) for candidate in candidates)
        self._copied = not all(candidate.backend.limit.admits(q, k, v, q.shape[1]) for candidate in candidates)
        self._rows = self._size.keys
        while self._rows > tuning.LEAST_TRIAL_ROWS and not self._fits(candidates, 1):
            self._rows = max(tuning.LEAST_TRIAL_ROWS, self._rows * 3 // 4)
        start = _window_start(streams, self._rows, self._size.keys)
        self._inputs = [tensor[:, :, start : start + self._rows] for tensor in inputs]
        self._streams = _in_window(streams, start, self._rows)
        self._queries = self._inputs[0].shape[2]

    def run(self, max_error: float) -> Ranking:
        _wait_for(self._inputs[-1].device)
        started = time.perf_counter()
        queries = {one.mode: self._first_queries(one) for one in self._candidates}
        measured = self._measure(self._candidates, 1, queries, tuning.FIRST_CALLS)
        accurate = {mode: found.seconds for mode, found in measured.items() if found.within(max_error)}
        if accurate:
            best = min(accurate.values())
            close = [one for one in self._candidates if accurate.get(one.mode, math.inf) <= tuning.CLOSE_FACTOR * best]
            timed = (found for found in measured.values() if not found.failure)
            spent = tuning.FIRST_CALLS * sum(found.seconds * self._share(1, queries[found.mode]) for found in timed)
            seconds_left = tuning.TRIAL_BLOCKS * best - spent
            seconds_a_head = tuning.FINAL_CALLS * sum(accurate[one.mode] for one in close) / self._all_heads
            # A winner with no rival is measured again only for its error, which needs no more than a few heads.
            most = self._size.heads if len(close) > 1 else min(self._size.heads, tuning.SAMPLED_HEADS)
            affordable = (heads for heads in range(most, 1, -1) if heads * seconds_a_head <= seconds_left)
            heads = next((heads for heads in affordable if self._fits(close, heads)), 1)
            measured |= self._measure(close, heads, {one.mode: self._queries for one in close}, tuning.FINAL_CALLS)
        return Ranking(tuple(measured.values()), self._rows, self._size.keys, time.perf_counter() - started)

    def _first_queries(self, candidate: Kernel) -> int:
        return min(self._queries, tuning.FIRST_QUERIES) if candidate.backend.queries_per_score == 1 else self._queries

    def _share(self, heads: int, queries: int) -> float:
        """How much of a whole block's attention a call on these heads and queries is."""
        return heads * queries / (self._all_heads * self._queries)

    def _fits(self, candidates: Sequence[Kernel], heads: int) -> bool:
        size = self._size._replace(heads=heads, queries=min(self._rows, self._size.queries), keys=self._rows)
        shared = size.query_bytes + self._copied * (size.query_bytes + 2 * size.key_bytes)
        own = (one.workspace(size) + one.backend.overwrites_keys * size.key_bytes for one in candidates)
        return shared + max(own) <= self._room

    def _sample(self, heads: int, queries: int) -> tuple[Tensor, Reference]:
        """That many queries of the last `heads` heads, and their right answers over all keys."""
        q, k, v = (tensor[:, -heads:] for tensor in self._inputs)
        start = _window_start(self._streams, queries, self._queries)
        q = q[:, :, start : start + queries]
        reference = Reference(q, k, v, _in_window(self._streams, start, queries))
        if not reference.finite:
            raise RuntimeError(
                "The first block's attention input is not finite (NaN or inf), so fastest has nothing to try the "
                "backends on. Check the starting latent, the conditioning, any LoRA and the checkpoint."
            )
        return q, reference

    def _measure(
        self, candidates: Sequence[Kernel], heads: int, queries: dict[str, int], calls: int
    ) -> dict[str, Measurement]:
        """`queries` says how many each mode gets."""
        k, v = (tensor[:, -heads:] for tensor in self._inputs[1:])
        samples = {count: self._sample(heads, count) for count in set(queries.values())}
        measured = {one.mode: Measurement(one.mode) for one in candidates}
        for _ in range(calls):  # They take turns, so that a busy moment of the machine slows all alike.
            for one in (one for one in candidates if not measured[one.mode].failure):
                found, keys = measured[one.mode], k.clone() if one.backend.overwrites_keys else k
                (q, reference), share = samples[queries[one.mode]], self._share(heads, queries[one.mode])
                try:
                    _wait_for(keys.device)
                    started = time.perf_counter()
                    result = one(q, keys, v, heads, skip_reshape=True)
                    _wait_for(result.device)
                    found.seconds = min(found.seconds, (time.perf_counter() - started) / share)
                    found.errors = found.errors or reference.errors(result)
                    del result
                except Exception as error:  # noqa: BLE001  (whatever a kernel raises is the result of its trial)
                    # The error's own words may hold a path, so only the log gets them.
                    log.info("[%s] %s failed its trial: %s", TITLE, one.mode, error)
                    failed = (
                        error.what_happened if isinstance(error, FellBack) else f"failed with {type(error).__name__}"
                    )
                    found.failure, found.ran_out_of_memory = f"it {failed}", is_out_of_memory(error)
                del keys
        return measured


def _window_start(streams: dict[str, Span], rows: int, of_rows: int) -> int:
    """A shortened trial takes the rows around the end of the sound, so that it has both streams."""
    sound_start, sound_stop = streams.get(SOUND, (0, 0))
    return min(of_rows - rows, max(sound_start, sound_stop - rows // 2))


def _in_window(streams: dict[str, Span], start: int, rows: int) -> dict[str, Span]:
    """Where the streams lie among the `rows` rows that begin at `start`."""
    return {name: (max(0, first - start), min(rows, last - start)) for name, (first, last) in streams.items()}


def _wait_for(device: torch.device) -> None:
    """Reading one value waits for all work queued before it, on any kind of device."""
    torch.zeros((), device=device).item()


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
