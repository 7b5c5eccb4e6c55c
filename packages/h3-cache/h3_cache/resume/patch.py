"""Put H3 Resume on a model, and say what it did."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from .._common.host.server import node_name
from .._common.node.facts import Facts
from .._common.node.report import Reporter, duration, log, size
from .._common.run.patch import Run, patch_model
from .._common.run.stages import Stage
from . import host
from .job import CannotKnow, JobIdentity, identify, seeds
from .layer import KeptCalls, Progress
from .store import StepFolder

RunStatus = Literal["running", "finished", "stopped"]
_WHERE = f"in the folder __{host.FOLDER_NAME} of ComfyUI's user folder"

KEEP_GIB, MOST_GIB = 10.0, 10_000.0
_NAME = "h3-cache (H3 Resume)"  # not the pack's own, under which H3 Cache patches the same model


def stand_down(reporter: Reporter, reason: str) -> None:
    text = f"No step is kept, because {reason}.\nThe clip is sampled as it would be without this node."
    reporter.show(text, Facts(stood_down=reason))


@dataclass
class ResumeSummary:
    reporter: Reporter
    graph: host.Graph
    job: JobIdentity
    store: StepFolder
    steps: int

    def __post_init__(self) -> None:
        self._unfinished = self._unfinished_seeds()

    def show(self, progress: Progress, moment: RunStatus = "running") -> None:
        if progress.learner and not progress.on_disk:
            stand_down(self.reporter, _must_see_all(progress.learner))
            return
        own_bytes, all_bytes = self.store.bytes_kept()
        facts = Facts(reused_evaluations=progress.reused, kept_bytes=own_bytes)
        if progress.reused:
            facts["seconds_saved"] = progress.seconds_saved
        if progress.resumed_at is not None:
            facts["resumed_from_step"] = progress.resumed_at
        if self._unfinished and not progress.reused:
            facts["unfinished_seeds"] = [*self._unfinished.values()]
        lines = [*self._what_happened(facts, progress, moment), *self._cautions(progress)]
        if "unfinished_seeds" in facts:
            lines.append(
                f"An earlier run of this workflow, with {self._named(self._unfinished)}, was left unfinished. "
                "Queue it with that seed to go on where it stopped."
            )
        if progress.repeated:
            lines.append("A step or two had to be computed again, because a cache learns from them.")
        if moment != "running" and progress.on_disk:
            lines += [f"This run takes {size(own_bytes)} {_WHERE}.", f"All kept runs together take {size(all_bytes)}."]
        else:
            lines.append(f"Kept steps go {_WHERE}.")
        self.reporter.show("\n".join(lines), facts)

    def _what_happened(self, facts: Facts, progress: Progress, moment: RunStatus) -> list[str]:
        lines, saved = [], duration(facts.get("seconds_saved", 0.0))
        if moment == "stopped" and progress.on_disk:
            with_seed = f", with {self._named(self.job.seeds)}," if self.job.seeds else ""
            lines.append(f"Everything up to step {progress.last_kept_step} of {self.steps} is kept.")
            lines.append(f"Queue the same job again{with_seed} to go on from there.")
        if "resumed_from_step" in facts:
            lines.append(f"Resumed at step {facts['resumed_from_step']} of {self.steps}, which saved {saved}.")
        elif progress.reused and moment == "finished":
            which = "Some of the" if progress.new else "All"
            lines.append(f"{which} {self.steps} steps were kept from an earlier run, which saved {saved}.")
        if lines:
            return lines
        if moment == "running":
            return ["Each step is kept as it ends, so that the run can go on after a cancel or a crash."]
        if not progress.on_disk:
            return ["No step was kept."]
        if progress.on_disk < progress.calls:
            return ["Only some of the steps are kept."]
        return [f"All {self.steps} steps are kept."]

    def _cautions(self, progress: Progress) -> list[str]:
        lines = []
        if self.store.problem:
            lines.append(f"Not every step can be kept, because {self.store.problem}. The clip is not affected.")
        if self.job.until_restart:
            lines.append(f"These steps will be of no use after a restart, because {self.job.until_restart}.")
        if progress.lacks_lessons:
            lines.append("A kept step vanished during the run, so the clip may differ a little from an unbroken run's.")
        if progress.learner:
            lines.append(f"Not every step can be kept, because {_must_see_all(progress.learner)}.")
        return lines

    def _unfinished_seeds(self) -> dict[str, int]:
        """Of this workflow's latest unfinished run, those that have moved on since, as a random seed does."""
        now = seeds(self.graph.nodes)
        for run in self.store.other_runs():
            if run["workflow"] == self.job.workflow and run["calls"] is None:
                return {node_id: seed for node_id, seed in run["seeds"].items() if now.get(node_id, seed) != seed}
        return {}

    def _named(self, by_node: dict[str, int]) -> str:
        nodes = self.graph.nodes
        if len(seeds(nodes)) < 2:
            return " and ".join(f"seed {seed}" for seed in by_node.values())
        return " and ".join(f"seed {seed} in {node_name(nodes, node_id)}" for node_id, seed in by_node.items())


def _must_see_all(learner: str) -> str:
    return f"another node works inside the model and may need to see every step, as a cache does ({learner})"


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
