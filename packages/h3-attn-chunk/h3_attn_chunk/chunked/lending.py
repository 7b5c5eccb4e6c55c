"""Chunk the parts of a block that another pack's code runs, by lending those parts a chunked forward.

Such code holds on to the modules, so it cannot be handed copies. Each forward is taken back when the block has run.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from .._common.model.limits import spans
from ..host import adapters
from ..host.modules import shadowed, without_hooks
from ..ladder.obstacles import LentForward
from ..ladder.parts import ATTENTION, MLP, PartSource
from ..planning.hindrances import Hindrance as H
from .attention import attend
from .setup import BlockSetup, LazyRows, assembled


def chunked_attention(setup: BlockSetup, attn: Any) -> AbstractContextManager[None]:
    """For an attention module that is the host's own."""
    return _lent(attn, partial(_attend, setup, attn))


def chunked_mlp(setup: BlockSetup, mlp: Any) -> AbstractContextManager[None]:
    return _lent(mlp, partial(_by_rows, setup, setup.parts(MLP), "mlp", mlp))


@contextmanager
def chunked_adapters(setup: BlockSetup, attn: Any) -> Iterator[None]:
    """For another pack's attention. On all rows, a projection with a bypass adapter holds three times its output."""
    with ExitStack() as lent:
        for name, linear in attn.named_children():
            if adapters.bypass_forwards(linear):
                lent.enter_context(_lent(linear, partial(_by_rows, setup, setup.parts(ATTENTION), name, linear)))
        yield


def _lent(module: Any, chunked: Any) -> AbstractContextManager[None]:
    return shadowed(module, forward=LentForward(module.forward, chunked))


def _by_rows(
    setup: BlockSetup, source: PartSource, name: str, module: Any, forward: Any, *args: Any, **kwargs: Any
) -> Any:
    # A chunk of ours may come this way too, and is not to be cut again.
    if len(args) != 1 or kwargs or args[0].ndim != 2 or len(args[0]) <= source.chunk_rows:
        return forward(*args, **kwargs)
    (x,) = args
    # The module's hooks run around this call, so they must not run around each chunk too.
    with shadowed(module, forward=forward, **without_hooks()), source.hold(name, module, x) as part:
        chunks = spans(len(x), part.rows_at_once(x, setup.cuts(x).mlp_rows))
        return assembled(chunks, (part.call(x[start:stop]) for start, stop in chunks))


def _attend(setup: BlockSetup, attn: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or set(kwargs) != {"rope_freqs", "transformer_options"} or kwargs["rope_freqs"] is None:
        return forward(*args, **kwargs)
    setup.findings.hindrances |= H.THEIR_BLOCK
    setup.state["streamed_blocks"] += 1
    x, rope, options = args[0], kwargs["rope_freqs"], kwargs["transformer_options"]
    finished = setup.finished_heads(x, attn)
    try:
        attend(setup, attn, LazyRows(x, lambda span: x[span[0] : span[1]]), rope, options, finished)
        with setup.parts(ATTENTION).hold("out_proj", attn.out_proj, x, attn.heads * attn.head_dim) as out:
            chunks = spans(len(x), out.rows_at_once(x, setup.cuts(x).edge_rows))
            return assembled(chunks, map(out.call, finished.joined(chunks)))
    finally:
        finished.clear()
