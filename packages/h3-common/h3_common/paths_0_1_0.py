"""Where the library's modules of release 0.1.0, which had no rooms, are now."""

from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace

from .released_paths import Home, Homes


def _model() -> Sequence[ModuleType]:
    from .model import attention, detect, fidelity, rows, schedule

    return attention, detect, fidelity, rows, schedule


def _node() -> Sequence[ModuleType]:
    from .node import extension, legacy, schema

    return extension, legacy, schema


def _node_without_host() -> Sequence[ModuleType]:
    from .node import inputs, link, report

    return inputs, link, report


def _run() -> Sequence[ModuleType]:
    from .run import declarations, layer, loop, patch, stages

    return declarations, layer, loop, patch, stages


def _memory() -> Sequence[Home]:
    from .memory import attention, footprint, limits, sizes, storage

    def peak_bytes(sizes: sizes.Sizes, mode: str = "stock", chunk_tokens: int = 0) -> int:
        if mode != "stock":
            raise ValueError(
                f"The memory of mode {mode!r} is known to h3-attn-chunk alone. Patch a model with H3 Low VRAM, and ask "
                "the `activation_bytes` or the `ways_to_run` that it declares."
            )
        return footprint.peak_bytes(sizes)

    return SimpleNamespace(peak_bytes=peak_bytes), attention, footprint, limits, sizes, storage


def _caching() -> Sequence[ModuleType]:
    from .caching import forecast

    return (forecast,)


LIBRARY_0_1_0: Mapping[Homes, Sequence[str]] = {
    _model: ["attention", "detect", "fidelity", "rows", "schedule"],
    _node: ["extension", "legacy"],
    _node_without_host: ["inputs", "link", "report"],
    _run: ["loop", "patch"],
    _memory: ["footprint", "pieces", "storage"],
    _caching: ["forecast"],
}
