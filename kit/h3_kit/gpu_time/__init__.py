"""A model of a GPU's time. It traces the real host and nodes at real size, and charges each operation to a card.

    from h3_kit import gpu_time
    run = gpu_time.trace(lambda model: stack.wired(model, ["strict"]), Job(shape=REAL_CLIPS[name], steps=8))
    run.seconds(), run.seconds(gpu_time.RTX_3060), run.a_block()

Nothing here is measured. docs/benchmarks/gpu-time.md gives the method, and the check against published times.
"""

from .answers import Answers
from .cards import GPUS, RTX_3060, RTX_4090, RTX_5070, Gpu
from .peer import host_sparse
from .timeline import Counts, Trace
from .tracing import trace, with_references

__all__ = [
    "GPUS",
    "RTX_3060",
    "RTX_4090",
    "RTX_5070",
    "Answers",
    "Counts",
    "Gpu",
    "Trace",
    "host_sparse",
    "trace",
    "with_references",
]
