"""Where the names of this pack's modules in releases 0.1.0 and 0.2.0 are now."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

from ._common.released_paths import Home, Homes


def _plan() -> Sequence[Home]:
    from . import tuning
    from ._common.memory import budget, card, clip, demand
    from ._common.memory import tuning as memory_tuning
    from .planning import strategy

    return SimpleNamespace(Plan=strategy.StrategyPlan), strategy, tuning, budget, card, clip, demand, memory_tuning


def _job() -> Sequence[Home]:
    from .job import codec_memory, stages, words

    return stages, codec_memory, words


def _h3_fit() -> Sequence[Home]:
    from .h3_fit import patch, summary

    return patch, summary


def _planning() -> Sequence[Home]:
    from .job import words
    from .planning import inputs, report, summary, wiring

    return report, summary, inputs, wiring, words


def _policy() -> Sequence[Home]:
    from .policies import policy

    return (policy,)


def _policies() -> Sequence[Home]:
    from ._common.host import reserves
    from .policies import gate, patch, telemetry

    return patch, gate, telemetry, reserves


MOVED_MODULES: Mapping[Homes, Sequence[str]] = {
    _plan: ["clip", "demand", "fit", "strategy"],
    _job: ["codec_memory", "stages", "words"],
    _h3_fit: ["fit_summary", "fitting"],
    _planning: ["display", "inputs", "planner", "wiring"],
    _policy: ["policy"],
    _policies: ["gate", "patch", "reserves", "telemetry"],
}
