"""Put low-memory execution on a MODEL or a GUIDER."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ._common.model.attention import OVERRIDE_SLOT
from ._common.node.report import Reporter
from ._common.run.declarations import PROTOCOL, ChunkingOffer, Declaration, require_protocol
from ._common.run.patch import patch_guider, patch_model, run_wrapper
from .chunked.queries import QueryChunks
from .planning import ways
from .sampling.scope import low_memory, slot_is_free
from .sampling.summary import unproved
from .settings import ChunkSettings
from .state import ChunkState, fresh

PACK = "h3-attn-chunk"


def apply_to_model(model: Any, settings: ChunkSettings, reporter: Reporter) -> tuple[Any, ChunkState]:
    """The override slot stays empty until a run, so that an attention node wired later finds it free."""
    clone, state = _apply(patch_model, model, settings, reporter)
    slot_is_free(clone.model.diffusion_model, clone.model_options["transformer_options"], settings, state, reporter)
    return clone, state


def apply_to_guider(guider: Any, settings: ChunkSettings, reporter: Reporter) -> tuple[Any, ChunkState]:
    if not hasattr(guider, "original_conds"):
        raise TypeError(
            f"{reporter.title} needs the GUIDER of a MiniMax H3 model, but got {type(guider).__name__}. "
            "Connect a guider node, or use H3 Low VRAM on a MODEL."
        )
    new, state = _apply(patch_guider, guider, settings, reporter)
    options = new.model_options["transformer_options"]
    if slot_is_free(new.model_patcher.model.diffusion_model, options, settings, state, reporter):
        options[OVERRIDE_SLOT] = QueryChunks(settings.chunk_tokens, state)
    return new, state


def offer(
    *,
    mode: str,
    chunk_tokens: int = ChunkSettings.chunk_tokens,
    asker: str = "h3-residency",
    protocol: int = 0,
    **_: Any,
) -> ChunkingOffer:
    """For a pack that switches chunking on by itself. In `auto` a run stays stock for as long as its plan allows.

    One that does not tell its `protocol` is refused, like any of another protocol.
    """
    require_protocol(asker, protocol, PACK)
    settings = ChunkSettings(mode, chunk_tokens, node="")
    state = fresh(settings.mode, settings.chunk_tokens)
    return ChunkingOffer(
        declaration={"protocol": PROTOCOL, **_declaration(settings)},
        run_wrapper=run_wrapper(partial(low_memory, settings, state, Reporter("H3 Low VRAM"))),
        whole_parts=lambda: list(state["stock_parts"]),
        remarks=lambda: [unproved(state), state["left_behind"]],
    )


def _apply(
    patch: Callable[..., Any], target: Any, settings: ChunkSettings, reporter: Reporter
) -> tuple[Any, ChunkState]:
    state = fresh(settings.mode, settings.chunk_tokens)
    scope = partial(low_memory, settings, state, reporter)  # in a closure, because the host's clone copies dicts
    return patch(target, PACK, reporter, scope, **_declaration(settings)), state


def _declaration(settings: ChunkSettings) -> Declaration:
    return Declaration(
        memory_mode=settings.mode,
        chunk_tokens=settings.chunk_tokens,
        ways_to_run=partial(ways.ways_to_run, settings),
    )
