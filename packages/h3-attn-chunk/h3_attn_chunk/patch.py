"""Put low-memory execution on a MODEL or a GUIDER, and give each of its runs a scope."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from . import summary
from ._common import host
from ._common.host.out_of_memory import is_out_of_memory
from ._common.memory.plan import plan_for
from ._common.model.attention import OVERRIDE_SLOT
from ._common.node.report import Reporter
from ._common.run import loop
from ._common.run.declarations import (
    CHUNKED_CALL_KEY,
    PROTOCOL,
    STOCK,
    ChunkingOffer,
    Declaration,
    Saving,
    require_protocol,
)
from ._common.run.patch import Run, patch_guider, patch_model, run_wrapper
from ._common.run.recovery import recovered, recovering
from ._common.run.stages import SavingRank, Stage
from .chunked.queries import QueryChunks
from .layers import InnermostLayer, ReplacementLayer
from .planning import ways
from .planning.hindrances import THEIRS
from .run import ChunkedRun, LowMemory
from .settings import AUTO, NORMAL, ChunkSettings
from .state import ChunkState, fresh
from .tuning import DEFAULT_TOKENS

PACK = "h3-attn-chunk"


def apply_to_model(model: Any, node: LowMemory) -> tuple[Any, ChunkState]:
    """The override slot stays empty until a run, so that an attention node wired later finds it free."""
    clone = patch_model(model, PACK, node.reporter, partial(_scope, node), **_declaration(node.settings))
    node.slot_is_free(clone.model.diffusion_model, clone.model_options["transformer_options"])
    return clone, node.state


def apply_to_guider(guider: Any, node: LowMemory) -> tuple[Any, ChunkState]:
    if not hasattr(guider, "original_conds"):
        raise TypeError(
            f"{node.reporter.title} needs the GUIDER of a MiniMax H3 model, but got {type(guider).__name__}. "
            "Connect a guider node, or use H3 Low VRAM on a MODEL."
        )
    new = patch_guider(guider, PACK, node.reporter, partial(_scope, node), **_declaration(node.settings))
    options = new.model_options["transformer_options"]
    if node.slot_is_free(new.model_patcher.model.diffusion_model, options):
        options[OVERRIDE_SLOT] = QueryChunks(node.settings.chunk_tokens, node.state)
    return new, node.state


def offer(
    *, mode: str, chunk_tokens: int = DEFAULT_TOKENS, asker: str = "h3-residency", protocol: int = 0, **_: Any
) -> ChunkingOffer:
    """For a pack that switches chunking on by itself. In `auto` a run stays stock for as long as its plan allows.

    One that does not tell its `protocol` is refused, like any of another protocol.
    """
    require_protocol(asker, protocol, PACK)
    node = LowMemory(ChunkSettings(mode, chunk_tokens, node=""), Reporter("H3 Low VRAM"))
    return ChunkingOffer(
        declaration={"protocol": PROTOCOL, **_declaration(node.settings)},
        run_wrapper=run_wrapper(partial(_scope, node)),
        whole_parts=lambda: list(node.state["stock_parts"]),
        remarks=lambda: [summary.unproved(node.state), node.state["left_behind"]],
    )


def _declaration(settings: ChunkSettings) -> Declaration:
    ways_to_run = partial(ways.ways_to_run, settings)
    return Declaration(memory_mode=settings.mode, chunk_tokens=settings.chunk_tokens, ways_to_run=ways_to_run)


@contextmanager
def _scope(node: LowMemory, run: Run) -> Iterator[None]:
    settings, state = node.settings, node.state
    state.update(fresh(settings.mode, settings.chunk_tokens))
    state["started"] = True
    try:
        if failure := (plan := plan_for(run))["failure"]:
            state["mode"], state["mode_reason"] = STOCK, f"{settings.mode}: {plan['reason']}"
            state["advice"] = f"The memory of this model could not be worked out, so nothing was split: {failure}."
        with nullcontext() if failure else _chunking(ChunkedRun(node, run, plan), run):
            yield
            state["finished"] = True
    finally:
        if settings.node:
            node.reporter.show(summary.describe(state), summary.facts(state))


@contextmanager
def _chunking(chunked: ChunkedRun, run: Run) -> Iterator[None]:
    settings = chunked.settings
    host.options.add_wrapper(run.options, "apply_model", CHUNKED_CALL_KEY, chunked.outside_malloc_graph)
    loop.wrap_model(run.options, CHUNKED_CALL_KEY, chunked.model_call)
    # They allocate nothing while the blocks are whole. For calls with chunks, the wrapper above pauses the graph.
    run.add_layer(Stage.OUTSIDE_REPLACEMENT, ReplacementLayer(chunked, run.model), steady=True)
    run.add_layer(Stage.LOW_MEMORY, InnermostLayer(chunked), steady=True)
    run.offer_saving(Saving(rank=SavingRank.CHUNKS, take=chunked.cut_more))
    run.offer_saving(Saving(rank=SavingRank.FOREIGN_CUTS, take=chunked.cut_theirs))
    # A mode that was set stays, but it too leaves other packs' code whole only for as long as that fits.
    recovers = settings.mode == AUTO or (settings.mode != NORMAL and chunked.findings.hindrances & THEIRS)
    if chunked.grade.mode == NORMAL and chunked.sizes.overflows:
        chunked.findings.reporter.warn(summary.against_overflow(settings))
    chunked.publish()
    try:
        with closing(chunked.pages), recovering(run) if recovers else nullcontext():
            yield
    except RuntimeError as error:
        if not (chunked.in_a_call and is_out_of_memory(error)):
            raise
        # It is of the same type, so that the host still unloads its models.
        raise torch.OutOfMemoryError(summary.after_running_out(chunked)) from error
    finally:
        recovery = recovered(run)
        chunked.publish(recovered=recovery["said"], recoveries=recovery["failures"], cuts=summary.cuts(chunked))
        chunked.publish(advice=summary.next_step(chunked), left_behind=summary.left_behind(chunked))
