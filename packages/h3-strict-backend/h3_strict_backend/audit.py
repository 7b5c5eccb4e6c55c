"""Check one model call: every block that computes sends all of its attention through the override."""

from typing import Any

from ._common.attention import owner
from ._common.loop import Block, BlockArgs, Call
from .override import TALLY_KEY, StrictOverride
from .tally import Layout, Tally
from .watch import AttentionWatch


class Audit:
    """`around_slot` goes outside a foreign replacement and `around_block` inside it. Our caches are outside both."""

    def __init__(self, override: StrictOverride, call: Call, kernels: dict[Layout, str | None], step: str) -> None:
        self._override, self._step = override, step
        self._blocks, self._foreign = call["net"].blocks, call["foreign"]
        self._width: int = self._blocks[0].attn.heads * self._blocks[0].attn.head_dim
        self._rows: int | None = None  # handed to the host's block within the present slot
        self.tally = Tally(kernels, override.backend.kernel)
        self.verified = 0
        self.skipped = 0  # by a foreign replacement
        call["options"][TALLY_KEY] = self.tally

    def around_slot(self, index: int, args: BlockArgs, inner: Block) -> BlockArgs:
        rows, width, before = args["img"].shape[0], self._width, self.tally.queries
        self._rows = None
        if index in self._foreign:
            with AttentionWatch(self._blocks[index].attn.qkv_proj.weight, rows, 3 * width) as watch:
                result = inner(args)
            if self._rows is None and self.tally.queries == before and not watch.computed:
                self.skipped += 1
                return result
        else:
            result = inner(args)
        share = (self.tally.queries - before) / ((self._rows or rows) * width)
        if share < 1:
            raise self._bypassed(index, share)
        self.verified += 1
        return result

    def around_block(self, index: int, args: BlockArgs, inner: Block) -> BlockArgs:
        """A replacement may run the block twice, on fewer rows, or with other options."""
        self._override.require_slot(args["transformer_options"], index)
        self._rows = (self._rows or 0) + args["img"].shape[0]
        return inner(args)

    def _bypassed(self, index: int, share: float) -> RuntimeError:
        block = self._blocks[index]
        suspects: dict[str, Any] = {
            "attn.forward": vars(block.attn).get("forward"),
            "forward": vars(block).get("forward"),
            "block slot": self._foreign.get(index),
        }
        # Undoing an object patch leaves the module's own method behind as an attribute.
        own = (None, type(block.attn).forward.__get__(block.attn), type(block).forward.__get__(block))
        found = [f"its {place} is held by {owner(patch)}" for place, patch in suspects.items() if patch not in own]
        return RuntimeError(
            f"In {self._step}, block {index} sent {f'only {share:.0%}' if share else 'none'} of its attention "
            f"through {self._override.backend.mode}: {', and '.join(found) or 'another pack has patched it'}. "
            "Remove that patch, or H3 Strict Attention."
        )
