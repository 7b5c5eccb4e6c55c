"""One of the host's blocks in chunks: which weights are held when, and in what order the parts run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from .._common.model.limits import Span, spans
from .._common.run.layer import BlockArgs
from ..ladder.parts import ATTENTION, MLP, PartSource
from .attention import attend
from .heads import FinishedHeads, OffloadedHeads
from .lending import chunked_adapters
from .modulation import Modulation
from .setup import BlockSetup, LazyRows, assembled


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
