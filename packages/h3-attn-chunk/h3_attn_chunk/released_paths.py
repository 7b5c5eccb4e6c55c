"""Where the names of this pack's modules in release 0.1.0 are now."""

from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace

from ._common.released_paths import Home, Homes


def _chunked() -> Sequence[ModuleType]:
    from ._common.host import modules
    from .chunked import attention, deferred, modulation, queries

    return [attention, deferred, modulation, queries, modules]


def _run() -> Sequence[ModuleType]:
    from .ladder import obstacles
    from .planning import advice
    from .sampling import model_calls, scope

    return [obstacles, advice, model_calls, scope]


def _weights() -> Sequence[Home]:
    from ._common.host import blocks, layouts, weights
    from ._common.memory import sizes
    from .ladder import parts

    return [blocks, layouts, weights, sizes, parts, SimpleNamespace(layout=layouts.layout_name)]


def _heads() -> Sequence[Home]:
    from .chunked.heads import FinishedHeads, OffloadedHeads

    return [SimpleNamespace(Shelf=FinishedHeads, HostShelf=OffloadedHeads)]


def summary_home() -> Sequence[ModuleType]:
    from .sampling import summary

    return [summary]


MODULES_0_1_0: Mapping[Homes, Sequence[str]] = {
    _chunked: ["ends", "kernels", "override"],
    _heads: ["shelves"],
    _run: ["choice", "run", "survey"],
    _weights: ["weights"],
}
