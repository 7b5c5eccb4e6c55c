"""The model calls of one run. Each is set up anew for the mode in force, which may therefore change between two."""

import math
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common import host
from .._common.host.model import uncompiled
from .._common.host.options import is_compiled
from .._common.memory import footprint
from .._common.memory.demand import STOCK
from .._common.memory.sizes import UNKNOWN, Sizes
from .._common.memory.tuning import ALLOWANCE
from .._common.model.attention import OVERRIDE_SLOT, owner
from .._common.node.report import Reporter
from .._common.run import loop
from .._common.run.declarations import CHUNKED_CALL_KEY, Plan, declared
from .._common.run.patch import Run
from .._common.run.stages import Stage
from ..chunked.ends import with_chunked_ends
from ..chunked.queries import QueryChunks, foreign_override
from ..ladder import obstacles
from ..ladder.kernel_check import KernelCheck
from ..planning import costs, ways
from ..planning.costs import Cost
from ..planning.cuts import cut
from ..planning.peak import peak_bytes
from ..settings import LOW, NORMAL, ULTRA, Settings
from ..state import OWN_KERNEL, SLOT_TAKEN, State
from .layers import InnermostLayer, ReplacementLayer
from .notes import Notes
from .router import BlockRouter


def slot_is_free(net: Any, options: host.Options, settings: Settings, state: State, reporter: Reporter) -> bool:
    """Whether query chunking may take the override slot. If not, the state and the log say why."""
    if theirs := foreign_override(options):
        reason, detail = SLOT_TAKEN, f" ({theirs})"
    elif host.attention.prefers_attention(net.blocks):
        reason, detail = OWN_KERNEL, ""
    else:
        return True
    if state["enabled"] and settings.mode == NORMAL:
        reporter.warn(f"Mode normal has no effect: {reason}{detail}. Use low_vram, which works with it.")
    elif state["enabled"]:
        reporter.info(f"Keeping the model's attention: {reason}{detail}. low_vram calls it a few heads at a time.")
    state["enabled"], state["reason"] = False, reason
    return False


class ModelCalls:
    def __init__(self, settings: Settings, state: State, reporter: Reporter, run: Run, plan: Plan) -> None:
        self._settings, self._state, self._reporter, self._plan = settings, state, reporter, plan
        self._compiled = is_compiled(run.model_options)
        self.sizes, self.notes = ways.as_run(Sizes.known(**plan["sizes"]), run.model), Notes(state, reporter)
        self.notes.findings.costs = costs.of_weights(run.model)
        strict = any("attention_workspace" in pack for pack in declared(run.model_options).values())
        self._router = BlockRouter(
            self.sizes, state, self.notes, reporter, KernelCheck(strict, bool(self.sizes.scores))
        )
        self._layers = {
            Stage.OUTSIDE_REPLACEMENT: ReplacementLayer(self._router, run.model),
            Stage.LOW_MEMORY: InnermostLayer(self._router),
        }
        self.under_way = False  # stays so if a call fails
        self._take(plan["mode"], plan["chunk_tokens"], plan["peak_bytes"])

    def close(self) -> None:
        self._router.close()

    def beyond_plan(self) -> int:
        return self._expected - self._plan["peak_bytes"]

    def go_leaner(self) -> str | None:
        known, tokens = self.notes.findings.costs, self._state["chunk_tokens"]
        if (way := ways.leaner_way(self._settings, self.sizes_seen(), known, self.mode, tokens)) is None:
            return None
        same_mode = way["mode"] == self.mode
        self._take(way["mode"], way["chunk_tokens"], math.ceil(ALLOWANCE * way["peak_bytes"]))
        self._state["mode_reason"] = "auto: the planned way ran out of memory"
        return f"made chunks of {way['chunk_tokens']}" if same_mode else f"took mode {way['mode']}"

    def sizes_seen(self) -> Sizes:
        """A sampler may enlarge the latent within a run, and a node may set an override only in the model call."""
        sizes = replace(self.sizes, rows=max(self.sizes.rows, self._state["max_sequence_tokens"]))
        if self._state["enabled"] or self.mode != NORMAL:
            return sizes
        return replace(sizes, override=sizes.override or UNKNOWN)

    def install(self, run: Run) -> None:
        host.options.add_wrapper(run.options, "apply_model", CHUNKED_CALL_KEY, self._prepare)
        loop.wrap_model(run.options, CHUNKED_CALL_KEY, self._call)
        loop.wrap_model(run.options, loop.LAYERS_KEY, loop._model_call)

    def _prepare(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        with host.memory.without_malloc_graph() if self._chunks_blocks else nullcontext():
            return executor(*args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _call(
        self, executor: Any, x: Any, timestep: Tensor, context: Tensor, options: host.Options, *rest: Any, **kwargs: Any
    ) -> Any:
        layers = tuple(self._layers.items()) if self._chunks_blocks else ()
        options = {**options, loop.LAYERS_KEY: (*options.get(loop.LAYERS_KEY, ()), *layers)}
        self._router.kernels.begin_call()
        self.under_way, before = True, _allocated(x[0].device)
        if self.mode == STOCK:
            output = executor(x, timestep, context, options, *rest, **kwargs)
        else:
            # Chunked code runs as it is written. A compiler would trace every chunk of every block.
            run = torch.compiler.disable(self._run, recursive=self._chunks_blocks)
            output = run(executor, x, timestep, context, options, *rest, **kwargs)
            self._report_peak(x[0].device, *before)
        self.under_way = False
        return output

    def _take(self, mode: str, chunk_tokens: int, expected: int) -> None:
        state = self._state
        self.mode, self._expected, self._chunks_blocks = mode, expected, mode in (LOW, ULTRA)
        state["mode"], state["chunk_tokens"], state["peak_measured"] = mode, chunk_tokens, False
        state["pauses_compile"] = self._chunks_blocks and self._compiled
        if mode != STOCK:
            self._foreseen = peak_bytes(self.sizes, mode, chunk_tokens, self.notes.findings.costs)
            self._reporter.info(f"Working in mode {mode}.")

    def _run(
        self, executor: Any, x: Any, timestep: Tensor, context: Tensor, options: host.Options, *rest: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as casts:
            model = self._with_chunked_ends(executor, casts)
            return model(x, timestep, context, self._surveyed(executor.class_obj, options), *rest, **kwargs)

    @torch.compiler.disable
    def _surveyed(self, net: Any, options: host.Options) -> host.Options:
        """Name other packs' code, and take the override slot if it is free. Only now has each pack had its turn."""
        for (_, index), replacement in options.get("patches_replace", {}).get("dit", {}).items():
            why = f"{owner(replacement)} runs in its slot, and what that allocates cannot be counted"
            self.notes.add(Cost.NONE, "another pack's patch", index, why)
        # Where blocks are chunked, the router names what it meets in them.
        for index, block in enumerate(() if self._chunks_blocks else map(uncompiled, net.blocks)):
            if obstacle := obstacles.of_kind(block, "DiTBlock"):
                self.notes.add(Cost.NONE, "whole block", index, f"it {obstacle}")
            else:
                self.notes.note_attention(block, index)
        if not slot_is_free(net, options, self._settings, self._state, self._reporter):
            return options
        return {**options, OVERRIDE_SLOT: QueryChunks(self._state["chunk_tokens"], self._state)}

    @torch.compiler.disable
    def _with_chunked_ends(self, executor: Any, casts: ExitStack) -> Any:
        if not self._chunks_blocks:
            return executor
        net, chunk = executor.class_obj, cut(self.sizes, self._state["chunk_tokens"], self.mode == ULTRA).rows
        source = partial(self.notes.source, Cost.WHOLE_ENDS, chunk_rows=chunk)
        forward = with_chunked_ends(net, executor.original, chunk, source, casts)
        return executor.new_class_executor(forward, net, executor.wrappers, executor.idx)

    def _report_peak(self, device: torch.device, before: int, record: int) -> None:
        """Resetting the allocator's peak would spoil other tools' figures, so it tells only when we set a record."""
        state, sizes = self._state, self.sizes_seen()
        state["stock_peak_bytes"] = math.ceil(ALLOWANCE * footprint.peak_bytes(sizes))
        if (peak := _allocated(device)[1]) > record:
            earlier = state["peak_bytes"] if state["peak_measured"] else 0
            state["peak_bytes"], state["peak_measured"] = max(earlier, peak - before), True
        elif not state["peak_measured"]:
            # It is the plan's figure, unless the run has met something that the plan could not foresee.
            growth = peak_bytes(sizes, self.mode, state["chunk_tokens"], self.notes.findings.costs) / self._foreseen
            state["peak_bytes"] = math.ceil(self._expected * max(1, growth))


def _allocated(device: torch.device) -> tuple[int, int]:
    """What CUDA's allocator holds now, and the most that it has held. Other devices do not tell."""
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
