"""Check one model call: every block that computes sends all of its attention through the override."""

import inspect
from contextlib import ExitStack

from .._common import host
from .._common.model.attention import attention_of, owner
from .._common.model.rows import Rows
from .._common.model.schedule import Schedule
from .._common.run.layer import BlockArgs, Call
from ..evidence.tally import TALLY_KEY, Findings, Tally
from ..evidence.watch import AttentionWatch
from ..kernels.override import one_must_go, require_slot
from ..modes import Override


class Audit:
    """A *slot* is a block with another pack's replacement around it, if there is one. Our caches are outside it."""

    def __init__(self, override: Override, call: Call, findings: Findings, schedule: Schedule) -> None:
        self._override, self._schedule, self._timestep = override, schedule, call["timestep"]
        self._blocks, self._foreign = call["net"].blocks, call["foreign"]
        attn = attention_of(call["net"])
        self._width: int = attn.heads * attn.head_dim
        self._watching = ExitStack()
        self._watch: AttentionWatch | None = None
        self._before_slot = self._before_block = 0  # the tally's queries
        self._block_ran = False  # within the present slot
        self.tally = call["options"][TALLY_KEY] = Tally(findings, Rows.of(call["latents"], call["net"].patch_size))
        self.verified = 0
        self.skipped = 0  # by a foreign replacement

    def enter_slot(self, index: int, args: BlockArgs) -> None:
        self._before_slot, self._block_ran = self.tally.queries, False
        self.tally.block = index
        if index in self._foreign:
            qkv = [part.qkv_proj.weight for part in self._blocks[index].modules() if hasattr(part, "qkv_proj")]
            self._watch = AttentionWatch(qkv, args["img"].shape[0], 3 * self._width)
            self._watching.enter_context(self._watch)

    def enter_block(self, index: int, args: BlockArgs) -> None:
        """A replacement may run the block twice, on fewer rows, or with other options."""
        require_slot(self._override, args["transformer_options"], index)
        self._before_block, self._block_ran = self.tally.queries, True
        if self._watch:
            self._watch.computed = True

    def leave_block(self, index: int, args: BlockArgs) -> None:
        """The block is judged alone, so that a control block's attention in the same slot cannot count for it."""
        self._require_all(index, args, self.tally.queries - self._before_block)

    def leave_slot(self, index: int, args: BlockArgs) -> None:
        computed, queries = self._watch and self._watch.computed, self.tally.queries - self._before_slot
        self.stop_watching()
        self.tally.block = None
        if not self._block_ran:
            if index in self._foreign and not computed and not queries:
                self.skipped += 1
                return
            self._require_all(index, args, queries)
        self.verified += 1

    def stop_watching(self) -> None:
        self._watch = None
        self._watching.close()

    def _require_all(self, index: int, args: BlockArgs, queries: int) -> None:
        share = queries / (args["img"].shape[0] * self._width)
        if share >= 1:
            return
        step = self._schedule.step_of(float(self._timestep.flatten()[0]) / 1000)
        raise RuntimeError(
            f"In step {step + 1} of {self._schedule.steps}, block {index} sent "
            f"{f'only {share:.0%}' if share else 'none'} of its attention through {self._override.mode}: "
            f"{', and '.join(self._suspects(index, args)) or 'another pack has patched or compiled it'}. "
            f"{one_must_go()} A Sage patch is not needed: mode sage runs that kernel."
        )

    def _suspects(self, index: int, args: BlockArgs) -> list[str]:
        block = self._blocks[index]
        parts = dict(host.model.uncompiled(block).named_modules())
        suspects = {"block slot": self._foreign.get(index), "attention": args.get("attention")}
        for name, place in (("", "forward"), ("attn", "attn.forward")):
            # Undoing an object patch leaves the module's own method as an attribute, so having one proves nothing.
            if name in parts and inspect.getmodule(parts[name].forward) is not inspect.getmodule(host.model.h3_class()):
                suspects[place] = parts[name].forward
        return [f"its {place} is held by {owner(patch)}" for place, patch in suspects.items() if patch is not None]
