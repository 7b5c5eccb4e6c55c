"""One sampling run: how far it cuts now, its wrappers of a model call, and what it has met and taken."""

import math
from collections.abc import Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._common import host
from ._common.host.model import uncompiled
from ._common.host.options import is_compiled
from ._common.memory import footprint
from ._common.memory.sizes import UNKNOWN, Sizes
from ._common.memory.tuning import ALLOWANCE
from ._common.model.attention import OVERRIDE_SLOT, owner
from ._common.model.detect import compute_dtype
from ._common.node.report import Reporter
from ._common.run.declarations import STOCK, Plan
from ._common.run.patch import Run
from .chunked.block_check import HostDifferences
from .chunked.ends import with_chunked_ends
from .chunked.queries import QueryChunks
from .chunked.setup import BlockSetup, PinnedPages
from .host import modules
from .ladder import obstacles
from .ladder.findings import Findings
from .planning import ways
from .planning.cuts import Grade
from .planning.hindrances import Hindrance as H
from .planning.hindrances import foreseen, left_behind
from .planning.ways import peak_bytes
from .settings import AUTO, LOW, NORMAL, ULTRA, ChunkSettings
from .state import OWN_KERNEL, SLOT_TAKEN, fresh
from .tuning import RECOVERY_SHARE, WORTHWHILE_SHARE


class LowMemory:
    """What one node puts on a model. It outlives runs, and its `state` tells of the latest.

    The host's clones copy every dict in `model_options`, so the state may lie there only inside this object.
    """

    def __init__(self, settings: ChunkSettings, reporter: Reporter) -> None:
        self.settings, self.reporter = settings, reporter
        self.state = fresh(settings.mode, settings.chunk_tokens)

    def slot_is_free(self, net: Any, options: host.Options) -> bool:
        """Whether query chunking may take the override slot. If not, the state and the log say why."""
        if theirs := modules.chosen_override(options):
            reason, detail = SLOT_TAKEN, f" ({owner(theirs)})"
        elif host.attention.prefers_attention(net.blocks):
            reason, detail = OWN_KERNEL, ""
        else:
            return True
        if self.state["enabled"] and self.settings.mode == NORMAL:
            self.reporter.warn(f"Mode normal has no effect: {reason}{detail}. Use low_vram, which works with it.")
        elif self.state["enabled"]:
            self.reporter.info(f"Keeping the model's attention: {reason}{detail}.")
        self.state["enabled"], self.state["reason"] = False, reason
        return False


class ChunkedRun:
    """Each model call is set up anew for `grade`, which may therefore change between two."""

    def __init__(self, node: LowMemory, run: Run, plan: Plan) -> None:
        self._node, self.settings, self.state, self.plan = node, node.settings, node.state, plan
        self.sizes: Sizes = plan["sizes"]
        self.findings = Findings(
            node.reporter,
            trusts_override=modules.is_declared(run.model_options),
            builds_scores=bool(self.sizes.scores),
            hindrances=foreseen(run.model, run.model_options),
        )
        self.left_behind = left_behind(run.model)
        self.in_fp16 = compute_dtype(run.model) == torch.float16
        self.compiled = is_compiled(run.model_options)
        self.pages = PinnedPages(node.reporter)
        self.host_changes: dict[Hashable, HostDifferences] = {}  # by the kind of block
        self.in_a_call = False  # stays so if a call fails
        self.computed = False  # whether any call has reached the model, and was not answered by another pack
        self.grade = ways.grade_of(plan["way"])
        self.state["mode_reason"] = _mode_reason(plan, node.settings)
        # The plan's figure includes what other packs hold, so ours only tells how that has changed since.
        self._planned_peak = self.peak_at(self.grade, self.sizes)

    def outside_malloc_graph(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """An APPLY_MODEL wrapper, as the host starts its graph before any wrapper of the model runs."""
        with host.memory.without_malloc_graph() if self.grade.chunks_blocks else nullcontext():
            return executor(*args, **kwargs)

    @torch.compiler.disable(recursive=False)  # where the blocks are whole, the model is still compiled
    def model_call(
        self, executor: Any, x: Any, t: Tensor, context: Tensor, options: host.Options, *rest: Any, **kwargs: Any
    ) -> Any:
        """A DIFFUSION_MODEL wrapper."""
        if self.grade.mode == STOCK:
            return executor(x, t, context, options, *rest, **kwargs)
        model, options, before = self._begin_call(executor, options, context.device)
        output = model(x, t, context, options, *rest, **kwargs)
        self._end_call(context.device, *before)
        return output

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

    def publish(self, **more: Any) -> None:
        """Bring the state up to date. Its counts, peaks and reason are written as they come about."""
        values = {
            "mode": self.grade.mode,
            "chunk_tokens": self.grade.chunk_tokens,
            "stock_parts": self.findings.stock_parts(),
            "wrappers": sorted(self.findings.wrappers),
            "unproved": sorted(self.findings.sampled),
            "uncounted": list(self.plan["uncounted"]),
            "pauses_compile": self.grade.chunks_blocks and self.compiled,
        }
        self.state.update(values | more)  # type: ignore[typeddict-item]

    @torch.compiler.disable
    def _begin_call(
        self, executor: Any, options: host.Options, device: torch.device
    ) -> tuple[Any, host.Options, tuple[int, int]]:
        """Name other packs' code, and take the override slot if it is free. Only now has each pack had its turn."""
        net, findings, grade, sizes = executor.class_obj, self.findings, self.grade, self.sizes
        self.in_a_call = True
        findings.tried_at_length.clear()
        for (_, index), replacement in options.get("patches_replace", {}).get("dit", {}).items():
            why = f"{owner(replacement)} runs in its slot, and what that allocates cannot be counted"
            findings.note(H.NONE, "another pack's patch", index, why)
        # Where blocks are chunked, the layers name what they meet in them.
        for index, block in enumerate(() if grade.chunks_blocks else map(uncompiled, net.blocks)):
            if obstacle := obstacles.of_kind(block, "DiTBlock"):
                findings.note(H.NONE, "whole block", index, f"it {obstacle}")
            else:
                findings.note_attention(block, index)
        if self._node.slot_is_free(net, options):
            splits = sizes.scores or sizes.overflows or (grade.mode == NORMAL and grade.groups != 1)
            options = {**options, OVERRIDE_SLOT: QueryChunks(grade.chunk_tokens if splits else None, self.state)}
        return partial(self._in_chunks, executor) if grade.chunks_blocks else executor, options, _allocated(device)

    @torch.compiler.disable  # a compiler would trace every chunk of every block
    def _in_chunks(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as casts:
            net = executor.class_obj
            forward = with_chunked_ends(self.setup(None, self.sizes.rows), net, executor.original, casts)
            return executor.new_class_executor(forward, net, executor.wrappers, executor.idx)(*args, **kwargs)

    @torch.compiler.disable
    def _end_call(self, device: torch.device, before: int, record: int) -> None:
        """Resetting the allocator's peak would spoil other tools' figures, so it tells only of a new record."""
        self.in_a_call, highest, state = False, _allocated(device)[1], self.state
        if self.computed:
            state["stock_peak_bytes"] = math.ceil(ALLOWANCE * footprint.peak_bytes(self.sizes_seen()))
            if highest > record:
                state["peak_bytes"] = max(state["peak_bytes"] * state["peak_measured"], highest - before)
                state["peak_measured"] = True
            elif not state["peak_measured"]:
                change = self.peak_at(self.grade) - self._planned_peak
                state["peak_bytes"] = self.plan["peak_bytes"] + math.ceil(ALLOWANCE * change)
        self.publish()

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
        self.grade, self.state["peak_measured"] = clearly_less[0] if clearly_less else less[-1], False
        self.state["mode_reason"] = f"{settings.mode}: the planned way ran out of memory"
        self.findings.spared.clear()
        return True


def _mode_reason(plan: Plan, settings: ChunkSettings) -> str:
    if settings.mode == AUTO:
        return f"{AUTO}: {plan['reason']}"
    if settings.mode == plan["way"]["mode"]:
        return "as requested"
    return f"{ULTRA} equals {LOW} where the model is on the CPU: there is nothing to move"


def _allocated(device: torch.device) -> tuple[int, int]:
    """What CUDA's allocator holds now, and the most that it has held. Other devices do not tell."""
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
