"""What H3 Resume says of a run: its facts, and the words for them."""

from dataclasses import dataclass
from typing import Literal

from .._common.host.server import node_name
from .._common.node.facts import Facts
from .._common.node.report import Reporter, duration, size
from . import host
from .job import JobIdentity, seeds
from .layer import Progress
from .store import StepFolder

RunStatus = Literal["running", "finished", "stopped"]
_WHERE = f"in the folder __{host.FOLDER_NAME} of ComfyUI's user folder"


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
