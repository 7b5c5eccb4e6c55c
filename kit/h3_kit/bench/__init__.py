"""The benchmarks. A section is a module here with `run(settings)`, which prints Markdown."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Settings:
    quick: bool  # the smallest sizes that exercise the code: the figures mean little
    out: Path  # for charts
    peer: tuple[Path, str] | None = None  # another pack's folder, and the id of its cache node


def device() -> torch.device:
    import comfy.model_management

    return comfy.model_management.get_torch_device()


def device_name() -> str:
    return torch.cuda.get_device_name(device()) if device().type == "cuda" else "CPU"


def clock() -> float:
    """Seconds, for differences. On a CPU it is the processor time of our one thread, which other load barely moves."""
    if device().type == "cuda":
        torch.cuda.synchronize(device())
        return time.perf_counter()
    return time.process_time()


def seconds(action: Callable[[], object]) -> float:
    started = clock()
    action()
    return clock() - started


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, row by row as they come. The title says which weights and device gave the figures."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(f'{cell:.1f}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)
