"""Every node that changes sampling, alone and stacked, by the model of a GPU's time. Nothing here is measured."""

import atexit
import gc
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import gpu_time, host
from ..gpu_time import GPUS, Gpu, Trace, published
from ..gpu_time.timeline import GIB
from ..sampling import REAL_CLIPS, Job
from ..server import PACKS
from ..stack import wired
from . import Settings, table

Patch = Callable[[Any], Any]
_ROOMY = gpu_time.RTX_4090._replace(gib=96)
_MOST_WORKERS = 4  # Each loads ComfyUI.


def node(pack: str, node_id: str, *inputs: Any) -> Patch:
    return lambda model: host.pack_node(pack, node_id).execute(model, *inputs).result[0]


def strict(mode: str) -> Patch:
    return node("h3-strict-backend", "H3PacksStrictAttention", mode)


def low_vram(mode: str) -> Patch:
    return node("h3-attn-chunk", "H3PacksLowVRAM", mode)


CACHE = node("h3-cache", "H3PacksCache")
BLOCK_CACHE = node("h3-block-cache", "H3PacksBlockCache")
FIT = node("h3-residency", "H3PacksFit")


class Setup(NamedTuple):
    name: str
    patches: tuple[Patch, ...] = ()
    steps: int = 8
    plans: bool = False  # whether what it does depends on the card's memory
    blocks: int = 0  # to trace. 0 is for nodes that treat all blocks and all steps alike: three of each then serve.
    attention: str = "sage"
    in_groups: bool = False  # whether `sparse` gets a few heads at a time. On a large card it may then stay dense.

    def trace(self, job: Job, gpu: Gpu = _ROOMY) -> Trace:
        def wire(model: Any) -> Any:
            for patch in self.patches:
                model = patch(model)
            return model

        for pack in PACKS:  # H3 Fit chunks only where h3-attn-chunk is installed.
            host.load_nodes(pack)
        sampler = "res_multistep" if self.steps > 8 else "euler"
        job = replace(job, steps=self.steps if self.blocks else 3, sampler=sampler)
        return gpu_time.trace(wire, job, gpu, blocks=self.blocks or 3, attention=self.attention)

    def seconds(self, run: Trace, gpu: Gpu) -> float:
        return run.seconds(gpu) + (0 if self.blocks else (self.steps - 3) * run.evaluations()[1].seconds(gpu))


SETUPS = (
    Setup("Stock, PyTorch attention", attention="pytorch"),
    Setup("Stock"),
    Setup("ComfyUI's sparse node", (gpu_time.host_sparse,), blocks=3),
    Setup("Strict Attention, `fastest`", (strict("fastest"),)),
    Setup("Strict Attention, `sparse`", (strict("sparse"),), blocks=6),
    Setup("Low VRAM, `auto`", (low_vram("auto"),), plans=True),
    Setup("Low VRAM, `low_vram`", (low_vram("low_vram"),)),
    Setup("Low VRAM, `ultra_low_vram`", (low_vram("ultra_low_vram"),)),
    Setup("Fit", (FIT,), plans=True),
    Setup("Apply Policy", (lambda model: wired(model, ["policy"]),)),
    Setup("Block Cache", (BLOCK_CACHE,), blocks=50),
    Setup("`sparse` + `low_vram`", (strict("sparse"), low_vram("low_vram")), blocks=6, in_groups=True),
    Setup("`sparse` + Block Cache + Fit", (strict("sparse"), BLOCK_CACHE, FIT), plans=True, blocks=14),
    Setup("Stock", steps=20),
    Setup("Cache", (CACHE,), steps=20, blocks=3),
    Setup("`sparse` + Cache + Fit", (strict("sparse"), CACHE, FIT), steps=20, plans=True, blocks=6),
    Setup("Stock", steps=4),
    Setup("ComfyUI's sparse node", (gpu_time.host_sparse,), steps=4, blocks=3),
    Setup("Strict Attention, `sparse`", (strict("sparse"),), steps=4, blocks=6),
    Setup("Block Cache", (BLOCK_CACHE,), steps=4, blocks=50),
    Setup("`sparse` + Block Cache + Fit", (strict("sparse"), BLOCK_CACHE, FIT), steps=4, plans=True, blocks=14),
)


def jobs() -> dict[str, Job]:
    made = {f"{shape.rows:,} rows": Job(shape=shape) for shape in REAL_CLIPS.values()}
    references = (1344, 768, 1), (1344, 768, 1), (1344, 768, 124)
    return made | {"37,710 and a reference video": gpu_time.with_references(made["37,710 rows"], *references)}


def run(settings: Settings) -> None:
    table(
        "Measured by others on real H3, and modelled",
        ["Job", "Published", "Modelled", "Off by", "Fitted to it"],
        (
            [check.job, f"{check.published:g}", check.modelled, f"{check.miss:+.0%}", "yes" if check.fitted else "no"]
            for check in published.checks()
        ),
    )
    names = list(jobs())[: 1 if settings.quick else None]
    workers = 1 if settings.quick else min(_MOST_WORKERS, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        table(
            f"Modelled seconds of sampling on an {' / '.join(gpu.name for gpu in GPUS)}, with int8 weights and Sage. "
            "A run in brackets does not fit that card",
            ["Nodes", "Steps", *names],
            pool.map(partial(_row, names, settings.quick), range(len(SETUPS))),
        )


def _start_worker() -> None:
    host.prompt_server()
    torch.set_num_threads(1)
    gc.freeze()  # A trace makes so many objects that Python would search all of the host for garbage again and again.
    atexit.register(gc.unfreeze)  # The host's models must be collected before its modules are.


def _row(names: list[str], quick: bool, index: int) -> list[object]:
    setup = SETUPS[index]
    if quick:
        setup = setup._replace(blocks=min(3, setup.blocks))
    return [setup.name, setup.steps, *(_on_each_card(setup, jobs()[name]) for name in names)]


def _on_each_card(setup: Setup, job: Job) -> str:
    """A smaller card gets a trace of its own only where a node could choose otherwise on it."""
    traced_on = GPUS[0] if setup.plans else _ROOMY
    trace, cells = setup.trace(job, traced_on), []
    for gpu in GPUS:
        if setup.plans and gpu.gib < traced_on.gib and trace.peak_bytes > gpu.gib * GIB / 2:
            trace, traced_on = setup.trace(job, gpu), gpu
        elif setup.in_groups and gpu.name != traced_on.name and not trace.counts().sparse_calls:
            trace = setup.trace(job, gpu._replace(gib=_ROOMY.gib))
        seconds = f"{setup.seconds(trace, gpu):,.0f}"
        cells.append(seconds if trace.fits(gpu) else f"({seconds})")
    return " / ".join(cells)
