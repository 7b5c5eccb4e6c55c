"""The order in which layers nest around a block, whatever order their nodes were wired in, and that of savings."""

from enum import IntEnum


class Stage(IntEnum):
    """From the outermost in. Packs compare the numbers, so those change only with the protocol."""

    KEPT = 5  # may answer a call from an earlier run of the same job
    MEASURE = 9  # sees a whole model call, with every other layer's work
    STACK_CACHE = 10  # may skip all blocks
    SPAN_CACHE = 20  # may skip some blocks
    VERIFY = 30  # sees each block that our caches let run
    OUTSIDE_REPLACEMENT = 39  # sees whether another pack's replacement calls the block
    FOREIGN = 40  # directly inside this stage, the weights are prefetched and another pack's replacement runs
    COUNT = 50  # sees each call of the host's block. A layer here must allocate nothing.
    LOW_MEMORY = 60  # may compute the block in the host's place


class SavingRank(IntEnum):
    """What gives way after running out of memory, from the cheapest on."""

    CACHE = 10
    IDLE_MODELS = 15
    CHUNKS = 20
    WEIGHTS = 30
    FOREIGN_CUTS = 40  # chunks of another pack's code, which cannot be proved to give the same
    DYNAMIC_WEIGHTS = 45
    WEIGHTS_WITH_LORA = 50  # these are known to change the clip
