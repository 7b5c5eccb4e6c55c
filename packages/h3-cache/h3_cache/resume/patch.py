"""Put H3 Resume on a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._common.node.report import Reporter, log
from .._common.run.patch import Run, patch_model
from .._common.run.stages import Stage
from . import host
from .job import CannotKnow, identify
from .layer import KeptCalls
from .store import StepFolder
from .summary import ResumeSummary, RunStatus, stand_down

KEEP_GIB, MOST_GIB = 10.0, 10_000.0
_NAME = "h3-cache (H3 Resume)"  # not the pack's own, under which H3 Cache patches the same model


def apply_resume(model: Any, keep_gib: float, reporter: Reporter) -> Any:
    return patch_model(model, _NAME, reporter, partial(_scope, int(keep_gib * 2**30), reporter), title=reporter.title)


@contextmanager
def _scope(limit_bytes: int, reporter: Reporter, run: Run) -> Iterator[None]:
    if (summary := _begin(limit_bytes, reporter, run)) is None:
        yield
        return
    layer = KeptCalls(summary.job, summary.store, run.schedule, summary.show)
    # A call that is only kept allocates nothing on the device. One that is answered allocates less than the others.
    run.add_layer(Stage.KEPT, layer, steady=not layer.finds_kept_calls)
    summary.show(layer.progress)
    moment: RunStatus = "stopped"
    try:
        yield
        layer.finish()
        moment = "finished"
    finally:
        summary.show(layer.progress, moment)


def _begin(limit_bytes: int, reporter: Reporter, run: Run) -> ResumeSummary | None:
    """None if the node stands down, which it has then said."""
    try:
        if limit_bytes == 0:
            StepFolder(host.folder(), 0, "").make_room(0)
            raise CannotKnow("keep_gib is 0, which also deletes the steps that were kept")
        if (graph := host.Graph.running()) is None:
            raise CannotKnow("this run has no workflow by which the same job could be known again")
        job = identify(run, graph)
    except CannotKnow as reason:
        stand_down(reporter, str(reason))
    except Exception as error:  # noqa: BLE001  Whatever other packs put in a prompt, it must not cost the clip.
        log.exception("[%s] The job could not be identified.", reporter.title)
        stand_down(reporter, f"the job could not be told from others ({type(error).__name__}: see ComfyUI's log)")
    else:
        return ResumeSummary(reporter, graph, job, StepFolder(host.folder(), limit_bytes, job.key), run.schedule.steps)
    return None
