"""A layer: what one pack does around a model call, and around each of its blocks."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, TypedDict

from torch import Tensor

from ..host import Options
from ..model.rows import Rows


class Call(TypedDict):
    """One model call. A plain dict, because it passes between packs."""

    net: Any  # the MiniMaxH3Model
    latents: list[Tensor]  # video and audio
    timestep: Tensor  # 1000 × sigma, on the model's device: reading it waits for the device
    payload: dict[str, Any]  # the host's `minimax_payload`, with the rows' "layout". It may be empty.
    options: Options  # this call's own copy: a layer may set keys before the model runs, and keep its state there
    foreign: dict[int, Any]  # other packs' replacements, by block index


BlockArgs = dict[str, Any]  # the host's: "img" is the hidden state `[rows, hidden]`. Pass unknown keys on.
# All that the host is known to give a block. Any other argument may hold something for each row.
BLOCK_ARGUMENTS = frozenset({"img", "t_emb", "mod_segments", "rope_freqs", "transformer_options", "layout"})
Segment = tuple[int, int, int | Tensor]  # of "mod_segments": start, stop, and the modulation's row, for all or for each
Lesson = dict[str, Any]  # each value is JSON, or a small tensor, which comes back on the CPU


def sigma_of(call: Call) -> float:
    """It waits for the device."""
    return float(call["timestep"].flatten()[0]) / 1000


def rows_of(call: Call) -> Rows:
    return Rows.of(call["latents"], call["net"].patch_size)


def snapshot(*objects: Any) -> Callable[[], None]:
    """A function that puts back the objects' attributes, and what was in their own lists, dicts and sets."""
    homes = [vars(each) for each in objects]
    homes += [value for home in homes for value in home.values() if isinstance(value, list | dict | set)]
    contents = [(home, home.copy()) for home in homes]

    def rewind() -> None:
        for home, content in contents:
            home.clear()
            (home.extend if isinstance(home, list) else home.update)(content)

    return rewind


class Layer:
    """Override the methods that you need. None of them is traced by `torch.compile`."""

    def savepoint(self) -> Callable[[], None]:
        """Asked before a model call that may run out of memory and be made again. The result rewinds to this moment.

        If some of the layer's state lies in other objects, give those to `snapshot` too. No tensor is copied.
        """
        return snapshot(self)

    def before_call(self, call: Call) -> list[Tensor] | None:
        """Return the model's output to answer the call. Then neither the inner layers nor the model run."""
        return None

    def watches_blocks(self, call: Call) -> bool:
        """Whether this call needs `before_block` and `after_block`. It is asked after `before_call`."""
        return True

    def reads_rows(self, call: Call, index: int) -> bool:
        """Whether it reads, changes or stands in for the hidden state between blocks `index` − 1 and `index`.

        Elsewhere, sparse attention may leave the rows in an order of its own.
        """
        return True

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        """Return the block's result to stand in for it. Then neither the inner layers nor the block run."""
        return None

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        """Follows each `before_block` that returned None. The block has written over `args["img"]` by now."""

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        """Follows each `before_call` that returned None."""

    def end_call(self, call: Call) -> None:
        """Follows each `before_call`, even after an error or a cancel."""

    def lesson(self, call: Call) -> Lesson:
        """What the call taught this layer, to be kept on disk with its answer. Asked between `after_call` and its end.

        It is read in another process, so it must not hold the `uuids` of conditions.
        """
        return {}

    def relearn(self, call: Call, lesson: Lesson) -> None:
        """In place of all other methods, for a call that is answered from disk. Be as that call left the layer."""

    def large_lessons(self) -> Collection[Hashable]:
        """A name for each tensor that is too large for a lesson, and that a later call may use. Asked after each call.

        A call after which a name first appeared is computed again before the run goes on. So `relearn` must bring
        back the names, though not the tensors. A layer that then lacks a tensor computes the call in full.
        """
        return ()
