"""One sampling run: how far it cuts now, what it has met, and what it took."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from .._common.host.options import is_compiled
from .._common.memory import footprint
from .._common.memory.sizes import UNKNOWN, Sizes
from .._common.memory.tuning import ALLOWANCE
from .._common.model.detect import compute_dtype
from .._common.node.report import Reporter
from .._common.run.declarations import STOCK, Plan
from .._common.run.patch import Run
from ..chunked.block_check import HostDifferences
from ..chunked.heads import PinnedPages
from ..chunked.setup import BlockSetup
from ..host import kernels
from ..ladder.findings import Findings
from ..planning import ways
from ..planning.cuts import Grade
from ..planning.hindrances import foreseen, left_behind
from ..planning.peak import peak_bytes
from ..settings import AUTO, LOW, NORMAL, ULTRA, ChunkSettings
from ..state import ChunkState
from ..tuning import RECOVERY_SHARE, WORTHWHILE_SHARE


class ChunkedRun:
    """Each model call is set up anew for `grade`, which may therefore change between two."""

    def __init__(self, settings: ChunkSettings, state: ChunkState, reporter: Reporter, run: Run, plan: Plan) -> None:
        self.settings, self.state, self.reporter, self.plan = settings, state, reporter, plan
        self.sizes: Sizes = plan["sizes"]
        self.findings = Findings(
            reporter,
            trusts_override=kernels.is_declared(run.model_options),
            builds_scores=bool(self.sizes.scores),
            hindrances=foreseen(run.model, run.model_options),
        )
        self.left_behind = left_behind(run.model)
        self.in_fp16 = compute_dtype(run.model) == torch.float16
        self.compiled = is_compiled(run.model_options)
        self.pages = PinnedPages(reporter)
        self.host_changes: dict[Hashable, HostDifferences] = {}  # by the kind of block
        self.in_a_call = False  # stays so if a call fails
        self.computed = False  # whether any call has reached the model, and was not answered by another pack
        self.grade = ways.grade_of(plan["way"])
        self.mode_reason = _mode_reason(plan, settings)
        self.peak = self.stock_peak = 0
        self.peak_measured = False
        # The plan's figure includes what other packs hold, so ours only tells how that has changed since.
        self._planned_peak = self.peak_at(self.grade, self.sizes)

    def setup(self, index: int | None, rows: int) -> BlockSetup:
        return BlockSetup(replace(self.sizes, rows=rows), self.grade, self.findings, self.state, self.pages, index)

    def sizes_seen(self) -> Sizes:
        """A sampler may enlarge the latent within a run, and a node may set an override only in the model call."""
        sizes = replace(self.sizes, rows=max(self.sizes.rows, self.state["max_sequence_tokens"]))
        if self.state["enabled"] or self.grade.mode != NORMAL:
            return sizes
        return replace(sizes, override=sizes.override or UNKNOWN)

    def peak_at(self, grade: Grade, sizes: Sizes | None = None) -> int:
        sizes = sizes or self.sizes_seen()
        return (
            footprint.peak_bytes(sizes) if grade.mode == STOCK else peak_bytes(sizes, grade, self.findings.hindrances)
        )

    def cut_more(self) -> str | None:
        """A saving after running out of memory. It leaves other packs' code whole."""
        before = self.grade
        if not self._go_leaner(cuts_theirs=False):
            return None
        if self.grade.mode == ULTRA != before.mode:
            return "kept a part of its work in system RAM"
        return "worked in smaller parts" if before.chunks_blocks else "worked on the clip in parts"

    def cut_theirs(self) -> str | None:
        """The saving that comes after those."""
        return "gave another pack's code the clip in parts" if self._go_leaner(cuts_theirs=True) else None

    def note_peak(self, measured: int | None) -> None:
        """After a model call. `measured` is None where the device does not tell."""
        self.stock_peak = math.ceil(ALLOWANCE * footprint.peak_bytes(self.sizes_seen()))
        if measured is not None:
            self.peak, self.peak_measured = max(self.peak * self.peak_measured, measured), True
        elif not self.peak_measured:
            change = self.peak_at(self.grade) - self._planned_peak
            self.peak = self.plan["peak_bytes"] + math.ceil(ALLOWANCE * change)

    def publish(self, **more: Any) -> None:
        """Bring the state up to date. Only its counts are written elsewhere, as the calls are made."""
        values = {
            "mode": self.grade.mode,
            "mode_reason": self.mode_reason,
            "chunk_tokens": self.grade.chunk_tokens,
            "peak_bytes": self.peak,
            "peak_measured": self.peak_measured,
            "stock_peak_bytes": self.stock_peak,
            "stock_parts": self.findings.stock_parts(),
            "wrappers": sorted(self.findings.wrappers),
            "unproved": sorted(self.findings.sampled),
            "uncounted": list(self.plan["uncounted"]),
            "pauses_compile": self.grade.chunks_blocks and self.compiled,
        }
        self.state.update(values | more)  # type: ignore[typeddict-item]

    def _go_leaner(self, cuts_theirs: bool) -> bool:
        settings = self.settings
        if settings.mode != AUTO and not cuts_theirs:
            return False
        now, offered = self.peak_at(self.grade), ways.grades(settings, self.sizes_seen(), self.findings.hindrances)
        peaks = {
            grade: peak for grade, peak in offered.items() if grade.chunks_blocks and grade.cuts_theirs == cuts_theirs
        }
        clearly_less = [grade for grade, peak in peaks.items() if peak <= RECOVERY_SHARE * now]
        # Chunks need less than none, even where another pack's patch makes the formula doubt it.
        less = [
            grade for grade, peak in peaks.items() if peak <= WORTHWHILE_SHARE * now or not self.grade.chunks_blocks
        ]
        if not less:
            return False
        self.grade, self.peak_measured = clearly_less[0] if clearly_less else less[-1], False
        self.mode_reason = f"{settings.mode}: the planned way ran out of memory"
        self.findings.spared.clear()
        return True


def _mode_reason(plan: Plan, settings: ChunkSettings) -> str:
    if settings.mode == AUTO:
        return f"{AUTO}: {plan['reason']}"
    if settings.mode == plan["way"]["mode"]:
        return "as requested"
    return f"{ULTRA} equals {LOW} where the model is on the CPU: there is nothing to move"
