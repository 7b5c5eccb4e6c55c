"""Check that every block which computes sends all of its attention through the override.

A *slot* is a block with another pack's replacement around it, if there is one. Our caches are outside it.
"""

import inspect
from dataclasses import dataclass

from .._common import host
from .._common.model.attention import owner
from .._common.model.schedule import Schedule
from .._common.run.layer import BlockArgs, Call, sigma_of
from ..evidence.watch import AttentionWatch
from ..override import Override, one_must_go, require_slot
from ..records import RECORD_KEY, CallRecord


@dataclass(frozen=True)
class Audit:
    override: Override
    schedule: Schedule
    inner: int  # the values of q in a row
    patched: bool  # whether another pack has replaced a block or its attention module

    def enter_slot(self, call: Call, index: int, args: BlockArgs) -> None:
        record: CallRecord = call["options"][RECORD_KEY]
        record.block, record.block_ran = index, False
        if index in call["foreign"] or self.patched:
            parts = call["net"].blocks[index].modules()
            qkv = [part.qkv_proj.weight for part in parts if hasattr(part, "qkv_proj")]
            record.watch = AttentionWatch(qkv, len(args["img"]), call["net"].hidden_size, self.inner).__enter__()
        record.counted_from = [_counts(record)]

    def enter_block(self, call: Call, index: int, args: BlockArgs) -> None:
        """A replacement may run the block twice, on fewer rows, or with other options."""
        require_slot(self.override, args["transformer_options"], index)
        record: CallRecord = call["options"][RECORD_KEY]
        record.in_block = record.block_ran = True
        record.counted_from.append(_counts(record))

    def leave_block(self, call: Call, index: int, args: BlockArgs) -> None:
        """The block is judged alone, so that a control block's attention in the same slot cannot count for it."""
        call["options"][RECORD_KEY].in_block = False
        self._require_all(call, index, args)

    def leave_slot(self, call: Call, index: int, args: BlockArgs) -> None:
        record: CallRecord = call["options"][RECORD_KEY]
        idle = not (record.watch and record.watch.computed) and record.found.queries == record.counted_from[0][0]
        if not record.block_ran and index in call["foreign"] and idle:
            record.found.skipped += 1
        else:
            if not record.block_ran:
                self._require_all(call, index, args)
            record.found.blocks += 1
        stop_watching(record)

    def _require_all(self, call: Call, index: int, args: BlockArgs) -> None:
        """A block may compute only some rows, such as the sound's. Its output projection shows how many."""
        record: CallRecord = call["options"][RECORD_KEY]
        queries, finished = (now - then for now, then in zip(_counts(record), record.counted_from[-1], strict=True))
        del record.counted_from[1:]
        ours, computed = queries // self.inner, min(len(args["img"]), finished or len(args["img"]))
        if ours >= computed:
            return
        share = f"the attention of only {ours:,} of its {computed:,} rows" if ours else "none of its attention"
        step, mode = self.schedule.step_of(sigma_of(call)), self.override.mode
        raise RuntimeError(
            f"In step {step + 1} of {self.schedule.steps}, block {index} sent {share} through {mode}: "
            f"{', and '.join(_suspects(call, index, args)) or 'another pack has patched or compiled it'}. "
            f"{one_must_go()} A Sage patch is not needed: mode sage runs that kernel."
        )


def stop_watching(record: CallRecord) -> None:
    watch, record.watch, record.block = record.watch, None, None
    if watch:
        watch.__exit__(None, None, None)


def _counts(record: CallRecord) -> tuple[int, int]:
    return record.found.queries, record.watch.finished_rows if record.watch else 0


def _suspects(call: Call, index: int, args: BlockArgs) -> list[str]:
    parts = dict(host.model.uncompiled(call["net"].blocks[index]).named_modules())
    suspects = {"block slot": call["foreign"].get(index), "attention": args.get("attention")}
    for name, place in (("", "forward"), ("attn", "attn.forward")):
        # Undoing an object patch leaves the module's own method as an attribute, so having one proves nothing.
        if name in parts and inspect.getmodule(parts[name].forward) is not inspect.getmodule(host.model.h3_class()):
            suspects[place] = parts[name].forward
    return [f"its {place} is held by {owner(patch)}" for place, patch in suspects.items() if patch is not None]
