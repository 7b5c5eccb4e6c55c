"""What a run did, in order, and how long that takes on a card."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .cards import Gpu, Kernel
from .kernels import DENSE, SPARSE

BLOCKS = 50  # of real H3
GIB = 2**30
_WAIT_SECONDS = 15e-6  # assumed: from the card's last kernel until Python goes on
# For each int8 weight, as the host does it: unpack (3 bytes), multiply out (2), scale (4), add (6) and pack (3).
_MERGING_TRAFFIC = 18
_RESERVED = GIB  # assumed: the driver's context, and the host's reserve


class Python(NamedTuple):
    seconds: float


class Wait(NamedTuple):
    """Python stands still until the card has done all that it was given, and `copied` bytes have crossed the link."""

    copied: int = 0


class Copy(NamedTuple):
    """Bytes that cross the link while Python goes on."""

    copied: int


class BlockStart(NamedTuple):
    block: int | None  # None: the blocks of this model call are over


Event = Kernel | Python | Wait | Copy | BlockStart


class Counts(NamedTuple):
    """These depend on no card."""

    launches: float
    dense_calls: float  # of an attention kernel
    sparse_calls: float
    waits: float
    traffic: float  # bytes, in the card's memory
    traffic_outside_attention: float  # the same without what an attention kernel does inside its call
    operations: float


class Clock:
    """Python runs ahead of the card, and the link works beside both."""

    def __init__(self, gpu: Gpu, resident_blocks: float = BLOCKS, block_bytes: int = 0, merges: bool = False) -> None:
        self._seconds = functools.cache(gpu.seconds)
        self._merging = _MERGING_TRAFFIC * merges
        self.gpu, self._resident_blocks, self._block_bytes = gpu, resident_blocks, block_bytes
        self.python = self.card = self._link = self._buffer_is_free = 0.0

    def advance(self, event: Event) -> None:
        if isinstance(event, Python):
            self.python += event.seconds
        elif isinstance(event, Kernel):
            self.card = max(self.card, self.python) + self._seconds(event)
        elif isinstance(event, Wait):
            self.python = self.card = max(self.card, self.python) + self._crossing(event.copied) + _WAIT_SECONDS
        elif isinstance(event, Copy):
            self.card = max(self.card, self.python) + self._crossing(event.copied)
        elif event.block is not None:
            self._fetch(min(1.0, max(0.0, event.block + 1 - self._resident_blocks)))

    def _fetch(self, missing_share: float) -> None:
        """The host asks for a block's weights when Python reaches it, into the buffer of the block before the last."""
        started, self._buffer_is_free = max(self.python, self._link, self._buffer_is_free), self.card
        if missing_share:
            self._link = started + self._crossing(missing_share * self._block_bytes)
            self.card = max(self.card, self._link)
            if self._merging:
                self.advance(Kernel("merging a LoRA", missing_share * self._block_bytes * self._merging))

    def _crossing(self, count: float) -> float:
        return count / (self.gpu.link_gigabytes_a_second * 1e9)


@dataclass(frozen=True)
class Trace:
    """One run of the sampler, with all 50 blocks."""

    events: list[Event]
    gpu: Gpu  # whose memory and clock the nodes saw when they made their choices
    peak_bytes: int  # of tensors, without weights and without the kernels' own workspace
    block_bytes: int  # of one block's weights
    summaries: list[str]  # what the nodes said. Their counts and seconds are of the traced blocks alone.

    def seconds(self, gpu: Gpu | None = None, merged_lora: bool = False) -> float:
        """The first blocks stay on the card, as far as they fit beside the peak and two blocks that pass through.

        The others are fetched whenever they run, and the host then merges an ordinary LoRA into them again.
        """
        gpu = gpu or self.gpu
        resident_blocks = (gpu.gib * GIB - _RESERVED - self.peak_bytes) / self.block_bytes - 2
        clock = Clock(gpu, resident_blocks, self.block_bytes, merged_lora)
        for event in self.events:
            clock.advance(event)
        return max(clock.python, clock.card)

    def fits(self, gpu: Gpu) -> bool:
        return self.peak_bytes + 2 * self.block_bytes + _RESERVED <= gpu.gib * GIB

    def breakdown(self, gpu: Gpu | None = None) -> dict[str, float]:
        """Seconds by the kernel's name, most first. In "idle" the card waits for Python or for the link."""
        spent: dict[str, float] = {}
        for kernel, count in Counter(event for event in self.events if isinstance(event, Kernel)).items():
            spent[kernel.name] = spent.get(kernel.name, 0.0) + count * (gpu or self.gpu).seconds(kernel)
        spent["idle"] = self.seconds(gpu) - sum(spent.values())
        return dict(sorted(spent.items(), key=lambda item: -item[1]))

    def evaluations(self) -> list["Trace"]:
        """A trace for each model call that ran blocks, from its first block up to the next call's."""
        starts, over = [], True
        for place, event in enumerate(self.events):
            if isinstance(event, BlockStart):
                starts += [place] * (over and event.block is not None)
                over = event.block is None
        spans = zip(starts, [*starts[1:], len(self.events)], strict=True)
        return [replace(self, events=self.events[first:last]) for first, last in spans]

    def inside_blocks(self) -> "Trace":
        """Without the sampler and the model's two ends."""
        kept, inside = [], False
        for event in self.events:
            inside = event.block is not None if isinstance(event, BlockStart) else inside
            kept += [event] * inside
        return replace(self, events=kept)

    @property
    def blocks_run(self) -> int:
        return sum(isinstance(event, BlockStart) and event.block is not None for event in self.events)

    def counts(self) -> Counts:
        kernels = [event for event in self.events if isinstance(event, Kernel)]
        names = Counter(kernel.name for kernel in kernels)
        inside = (DENSE, SPARSE, "attention's quantising", "sparse routing", "key order")
        return Counts(
            launches=len(kernels),
            dense_calls=names[DENSE],
            sparse_calls=names[SPARSE],
            waits=sum(isinstance(event, Wait) for event in self.events),
            traffic=sum(kernel.traffic for kernel in kernels),
            traffic_outside_attention=sum(kernel.traffic for kernel in kernels if kernel.name not in inside),
            operations=sum(kernel.operations for kernel in kernels),
        )

    def a_block(self) -> Counts:
        """The counts, shared among the blocks that ran. What happens between blocks is in them too."""
        return Counts(*(count / self.blocks_run for count in self.counts()))


def real_blocks(traced: int, depth: int) -> range:
    """The blocks of real H3 that one of `depth` traced blocks stands for. The first and the last stand alone."""
    each = (BLOCKS - 2) // (depth - 2)
    if traced in (0, depth - 1):
        return range(1) if traced == 0 else range(BLOCKS - 1, BLOCKS)
    return range(1 + (traced - 1) * each, 1 + traced * each)


def at_full_depth(events: list[Event], depth: int) -> Iterator[Event]:
    """Each traced block's events, once for each block that it stands for."""
    starts = [place for place, event in enumerate(events) if isinstance(event, BlockStart)]
    yield from events[: starts[0]] if starts else events
    for first, last in zip(starts, [*starts[1:], len(events)], strict=False):
        start = events[first]
        assert isinstance(start, BlockStart)
        for block in [None] if start.block is None else real_blocks(start.block, depth):
            yield BlockStart(block)
            yield from events[first + 1 : last]
