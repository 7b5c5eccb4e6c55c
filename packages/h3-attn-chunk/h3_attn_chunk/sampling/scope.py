"""The scope of a run: take its way from the plan, wrap the model, offer leaner ways, and say what happened."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common import host
from .._common.host.model import uncompiled
from .._common.host.out_of_memory import is_out_of_memory
from .._common.memory.plan import plan_for
from .._common.model.attention import OVERRIDE_SLOT, owner
from .._common.node.report import Reporter
from .._common.run import loop
from .._common.run.declarations import CHUNKED_CALL_KEY, STOCK, Saving
from .._common.run.patch import Run
from .._common.run.recovery import recovered, recovering
from .._common.run.stages import SavingRank, Stage
from ..chunked.ends import with_chunked_ends
from ..chunked.queries import QueryChunks
from ..host import kernels
from ..ladder import obstacles
from ..planning.hindrances import THEIRS
from ..planning.hindrances import Hindrance as H
from ..settings import AUTO, NORMAL, ChunkSettings
from ..state import OWN_KERNEL, SLOT_TAKEN, ChunkState, fresh
from . import advice, summary
from .blocks import InnermostLayer, ReplacementLayer
from .run import ChunkedRun


@contextmanager
def low_memory(settings: ChunkSettings, state: ChunkState, reporter: Reporter, run: Run) -> Iterator[None]:
    state.update(fresh(settings.mode, settings.chunk_tokens))
    state["started"] = True
    try:
        if failure := (plan := plan_for(run))["failure"]:
            state["mode"], state["mode_reason"] = STOCK, f"{settings.mode}: {plan['reason']}"
            state["advice"] = f"The memory of this model could not be worked out, so nothing was split: {failure}."
        with nullcontext() if failure else _chunking(ChunkedRun(settings, state, reporter, run, plan), run):
            yield
            state["finished"] = True
    finally:
        if settings.node:
            reporter.show(summary.describe(state), summary.facts(state))


@contextmanager
def _chunking(chunked: ChunkedRun, run: Run) -> Iterator[None]:
    settings = chunked.settings
    host.options.add_wrapper(run.options, "apply_model", CHUNKED_CALL_KEY, partial(_outside_malloc_graph, chunked))
    loop.wrap_model(run.options, CHUNKED_CALL_KEY, partial(_model_call, chunked))
    # They allocate nothing while the blocks are whole. For calls with chunks, the wrapper above pauses the graph.
    run.add_layer(Stage.OUTSIDE_REPLACEMENT, ReplacementLayer(chunked, run.model), steady=True)
    run.add_layer(Stage.LOW_MEMORY, InnermostLayer(chunked), steady=True)
    run.offer_saving(Saving(rank=SavingRank.CHUNKS, take=chunked.cut_more))
    run.offer_saving(Saving(rank=SavingRank.FOREIGN_CUTS, take=chunked.cut_theirs))
    # A mode that was set stays, but it too leaves other packs' code whole only for as long as that fits.
    recovers = settings.mode == AUTO or (settings.mode != NORMAL and chunked.findings.hindrances & THEIRS)
    if chunked.grade.mode == NORMAL and chunked.sizes.overflows:
        chunked.reporter.warn(advice.against_overflow(settings))
    chunked.publish()
    try:
        with closing(chunked.pages), recovering(run) if recovers else nullcontext():
            yield
    except RuntimeError as error:
        if not (chunked.in_a_call and is_out_of_memory(error)):
            raise
        # It is of the same type, so that the host still unloads its models.
        raise torch.OutOfMemoryError(advice.after_running_out(chunked)) from error
    finally:
        recovery = recovered(run)
        chunked.publish(recovered=recovery["said"], recoveries=recovery["failures"], cuts=summary.cuts(chunked))
        chunked.publish(advice=advice.next_step(chunked), left_behind=advice.left_behind(chunked))


def slot_is_free(
    net: Any, options: host.Options, settings: ChunkSettings, state: ChunkState, reporter: Reporter
) -> bool:
    """Whether query chunking may take the override slot. If not, the state and the log say why."""
    if theirs := kernels.chosen_override(options):
        reason, detail = SLOT_TAKEN, f" ({owner(theirs)})"
    elif host.attention.prefers_attention(net.blocks):
        reason, detail = OWN_KERNEL, ""
    else:
        return True
    if state["enabled"] and settings.mode == NORMAL:
        reporter.warn(f"Mode normal has no effect: {reason}{detail}. Use low_vram, which works with it.")
    elif state["enabled"]:
        reporter.info(f"Keeping the model's attention: {reason}{detail}.")
    state["enabled"], state["reason"] = False, reason
    return False


def _outside_malloc_graph(chunked: ChunkedRun, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
    """An APPLY_MODEL wrapper, as the host starts its graph before any wrapper of the model runs."""
    with host.memory.without_malloc_graph() if chunked.grade.chunks_blocks else nullcontext():
        return executor(*args, **kwargs)


@torch.compiler.disable(recursive=False)  # where the blocks are whole, the model is still compiled
def _model_call(
    chunked: ChunkedRun,
    executor: Any,
    x: Any,
    t: Tensor,
    context: Tensor,
    options: host.Options,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    if chunked.grade.mode == STOCK:
        return executor(x, t, context, options, *rest, **kwargs)
    model, options, before = _begin_call(chunked, executor, options, context.device)
    output = model(x, t, context, options, *rest, **kwargs)
    _end_call(chunked, context.device, *before)
    return output


@torch.compiler.disable
def _begin_call(
    chunked: ChunkedRun, executor: Any, options: host.Options, device: torch.device
) -> tuple[Any, host.Options, tuple[int, int]]:
    """Name other packs' code, and take the override slot if it is free. Only now has each pack had its turn."""
    net, findings, grade, sizes = executor.class_obj, chunked.findings, chunked.grade, chunked.sizes
    chunked.in_a_call = True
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
    if slot_is_free(net, options, chunked.settings, chunked.state, chunked.reporter):
        splits = sizes.scores or sizes.overflows or (grade.mode == NORMAL and grade.groups != 1)
        options = {**options, OVERRIDE_SLOT: QueryChunks(grade.chunk_tokens if splits else None, chunked.state)}
    return partial(_in_chunks, chunked, executor) if grade.chunks_blocks else executor, options, _allocated(device)


@torch.compiler.disable  # a compiler would trace every chunk of every block
def _in_chunks(chunked: ChunkedRun, executor: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as casts:
        net = executor.class_obj
        forward = with_chunked_ends(chunked.setup(None, chunked.sizes.rows), net, executor.original, casts)
        return executor.new_class_executor(forward, net, executor.wrappers, executor.idx)(*args, **kwargs)


@torch.compiler.disable
def _end_call(chunked: ChunkedRun, device: torch.device, before: int, record: int) -> None:
    """Resetting the allocator's peak would spoil other tools' figures, so it tells only if this call sets a record."""
    peak = _allocated(device)[1]
    chunked.in_a_call = False
    if chunked.computed:
        chunked.note_peak(peak - before if peak > record else None)
    chunked.publish()


def _allocated(device: torch.device) -> tuple[int, int]:
    """What CUDA's allocator holds now, and the most that it has held. Other devices do not tell."""
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
