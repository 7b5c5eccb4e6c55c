"""One of the host's blocks in chunks: which weights are held when, and in what order the parts run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from .._common.model.limits import Span, spans
from .._common.run.layer import BlockArgs, Segment
from ..host import adapters
from ..host.modules import shadowed, without_hooks
from ..ladder.obstacles import LentForward
from ..ladder.parts import ATTENTION, MLP, PartSource
from ..planning.hindrances import Hindrance as H
from .attention import LazyRows, assembled, attend
from .setup import BlockSetup, FinishedHeads, OffloadedHeads


class Modulation:
    """The shift, scale and gate of half a block, by the host's own operations, for a chunk of rows from `start`."""

    def __init__(self, segments: Sequence[Segment], shift: Tensor, scale: Tensor, gate: Tensor) -> None:
        self._segments = segments
        self._vectors = cache(lambda dtype: (shift.to(dtype), 1.0 + scale.to(dtype), gate.to(dtype)))

    def modulate_(self, normed: Tensor, start: int) -> Tensor:
        shift, factor, _ = self._vectors(normed.dtype)
        for part, row in self._parts(start, len(normed)):
            normed[part].mul_(factor[row]).add_(shift[row])
        return normed

    def add_gated_(self, x: Tensor, update: Tensor, start: int) -> None:
        _, _, gate = self._vectors(x.dtype)
        for part, row in self._parts(start, len(x)):
            x[part].addcmul_(update[part], gate[row])

    def _parts(self, start: int, count: int) -> Iterator[tuple[slice, int | Tensor]]:
        for segment in self._segments:
            low, high = max(segment[0], start), min(segment[1], start + count)
            if low < high:
                yield slice(low - start, high - start), narrow(segment, (low, high))[2]


def narrow(segment: Segment, span: Span) -> Segment:
    """The part of `segment` that is `span`."""
    first, _, row = segment
    return *span, row[span[0] - first : span[1] - first] if isinstance(row, Tensor) else row


class Residual(NamedTuple):
    """What one half of the block adds to the hidden state."""

    modulation: Modulation
    of_chunks: Callable[[Sequence[Span]], Iterator[Tensor]]  # computes each chunk only when it is asked for
    rows: int  # the most in a chunk


class ChunkedBlock:
    """One pass of the hidden state through a block. Like the host's block, it writes the hidden state in place."""

    def __init__(self, setup: BlockSetup, block: Any, args: BlockArgs) -> None:
        self._setup, self._block = setup, block
        self._x: Tensor = args["img"]
        self._cuts = setup.cuts(self._x)
        self._rope, self._options = args["rope_freqs"], args["transformer_options"]
        vectors = block.adaln_proj(args["t_emb"])
        self._first, self._second = (Modulation(args["mod_segments"], *half) for half in (vectors[:3], vectors[3:]))

    def run(self) -> Tensor:
        attn, x = self._block.attn, self._x
        finished = self._setup.finished_heads(x, attn)
        try:
            with self._normed("norm1", self._first, self._setup.parts(ATTENTION)) as inputs:
                attend(self._setup, attn, inputs, self._rope, self._options, finished)
            if isinstance(finished, OffloadedHeads):  # the MLP hides the time that the heads take to come back
                self._add(self._projected(finished), self._fed_forward())
                return x
            self._add(self._projected(finished))
        finally:
            finished.clear()
        self._add(self._fed_forward())
        return x

    def run_with(self, attention: Callable[..., Tensor]) -> Tensor:
        """The same with an attention that is another pack's, and so gets all rows as it would in the host's block."""
        self._add(self._attended_by(attention))
        self._add(self._fed_forward())
        return self._x

    def _add(self, *halves: AbstractContextManager[Residual]) -> None:
        """Add these residuals in one sweep over the rows."""
        with ExitStack() as held:
            residuals = [held.enter_context(half) for half in halves]
            chunks = spans(len(self._x), max(residual.rows for residual in residuals))
            updates = [(residual.modulation, residual.of_chunks(chunks)) for residual in residuals]
            for start, stop in chunks:
                for modulation, update in updates:
                    modulation.add_gated_(self._x[start:stop], next(update), start)

    @contextmanager
    def _projected(self, finished: FinishedHeads) -> Iterator[Residual]:
        attn = self._block.attn
        with self._setup.parts(ATTENTION).hold("out_proj", attn.out_proj, self._x, attn.heads * attn.head_dim) as out:
            rows = out.rows_at_once(self._x, self._cuts.edge_rows)
            yield Residual(self._first, lambda chunks: map(out.call, finished.joined(chunks)), rows)

    @contextmanager
    def _attended_by(self, attention: Callable[..., Tensor]) -> Iterator[Residual]:
        with self._normed("norm1", self._first, self._setup.parts(ATTENTION)) as inputs:
            chunks = spans(len(self._x), len(self._x) if inputs.whole else self._cuts.edge_rows)
            normed = assembled(chunks, map(inputs.at, chunks))
        with chunked_adapters(self._setup, self._block.attn):
            output = attention(normed, rope_freqs=self._rope, transformer_options=self._options)
        del normed
        yield Residual(self._first, lambda chunks: (output[start:stop] for start, stop in chunks), len(output))

    @contextmanager
    def _fed_forward(self) -> Iterator[Residual]:
        source = self._setup.parts(MLP)
        with self._normed("norm2", self._second, source) as inputs, source.hold("mlp", self._block.mlp, self._x) as mlp:
            rows = len(self._x) if inputs.whole else mlp.rows_at_once(self._x, self._cuts.mlp_rows)
            yield Residual(self._second, lambda chunks: map(mlp.call, map(inputs.at, chunks)), rows)

    @contextmanager
    def _normed(self, name: str, modulation: Modulation, source: PartSource) -> Iterator[LazyRows]:
        x = self._x
        with source.hold(name, getattr(self._block, name), x) as norm:
            yield LazyRows(x, lambda span: modulation.modulate_(norm.call(x[span[0] : span[1]]), span[0]), norm.whole)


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
    """Another pack's code holds on to the modules, so it cannot be handed copies. They are lent a chunked forward."""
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
