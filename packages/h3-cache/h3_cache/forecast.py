"""`reuse = forecast`: whole steps are skipped, and corrected by replay. The work is in `_common/caching/`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import tuning
from ._common.caching import rivals, summary
from ._common.caching.advice import Adviser
from ._common.caching.cache import CachedSampling
from ._common.caching.skip_plan import Verdict
from ._common.caching.skipper import Skipper
from ._common.memory.storage import Store
from ._common.model.schedule import Schedule
from ._common.node.report import Reporter
from ._common.run.patch import Run
from .settings import PLACES, Settings

PACK = "h3-cache"
Agree = Callable[[float], float]  # see `Skipper.agree`


class VerboseLog:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._verbose, self._reporter = settings.verbose, reporter

    def __call__(self, step: int, verdict: Verdict) -> None:
        if self._verbose:
            done = "skipped" if verdict.skip else "computed"
            self._reporter.info(f"step {step + 1}: {done}, {verdict.reason}. {verdict.figures}")


class StepSkipper(Skipper):
    def __init__(self, note: VerboseLog, agree: Agree | None) -> None:
        self._note, self._agree = note, agree

    def agree(self, value: float) -> float:
        return self._agree(value) if self._agree else value

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        self._note(step, verdict)


@contextmanager
def forecasting(settings: Settings, reporter: Reporter, run: Run, agree: Agree | None = None) -> Iterator[list[str]]:
    """The scope of a run. It yields the summary's lines, which it fills in when the run has ended."""
    store, lines = Store.for_run(run, PLACES[settings.device]), list[str]()
    refusal = rivals.refusal_before_sampling(run, PACK, tuning.KNOWN_CACHES)
    skipper = StepSkipper(VerboseLog(settings, reporter), agree)
    cache = CachedSampling(run, PACK, settings.limits, store, skipper, refusal)
    with cache.in_force():
        yield lines
    outcome, adviser = cache.outcome, Adviser(run, reporter.title, Settings().limits, alone=agree is not None)
    lines += summary.opening("Skipped", outcome, adviser)
    lines.append(evaluations(outcome.steps, outcome.steps - len(outcome.skipped)))
    lines += summary.details(outcome, store)
    if outcome.skipped and outcome.plan and len(outcome.skipped) == len(outcome.plan.steps) and not outcome.refusal:
        lines += adviser.for_more_skips(outcome.plan)


def evaluations(steps: int, evaluated: int) -> str:
    gain = f": {steps / evaluated:.2f}× if only the model's work counts" if evaluated < steps else ""
    return f"Evaluated {evaluated} of {steps} steps{gain}."
