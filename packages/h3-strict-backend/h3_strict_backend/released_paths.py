"""Where the names of this pack's modules in releases 0.1.0 and 0.2.0 are now."""

from collections.abc import Mapping, Sequence

from ._common.released_paths import Home, Homes


def _limits() -> Sequence[Home]:
    from ._common.memory import limits

    return [limits]


def _evidence() -> Sequence[Home]:
    from .evidence import reference, tally, watch

    return reference, tally, watch


def _kernels() -> Sequence[Home]:
    from .kernels import backends, needs, override, score_chunks, workspace

    return backends, needs, override, score_chunks, workspace


def _choosing() -> Sequence[Home]:
    from . import modes
    from .choosing import comparison, fastest

    return comparison, fastest, modes


def _sampling() -> Sequence[Home]:
    from .sampling import audit, finite, receipt, run

    return run, audit, finite, receipt


MOVED_MODULES: Mapping[Homes, Sequence[str]] = {
    _limits: ["limits"],
    _evidence: ["reference", "tally", "watch"],
    _kernels: ["backends", "needs", "override", "score_chunks", "workspace"],
    _choosing: ["comparison", "fastest"],
    _sampling: ["audit", "finite", "receipt", "run"],
}
