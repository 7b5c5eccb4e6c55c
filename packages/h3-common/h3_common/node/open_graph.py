"""Which summary each node of the graph in a browser shows. A summary is current only for the graph that made it."""

from functools import lru_cache
from typing import Any

from .. import host
from . import summaries
from .front_end import shared
from .outline import OURS, Outline, outline

_RECENT_PROMPTS, _LATEST_TEXTS = 64, 32


def answer(server: Any, workflow: Any) -> dict[str, Any]:
    """The `summaries` of a workflow, and the `latest` texts of any.

    By those the browser knows a text of a pack of release 0.1.0, which leaves nothing on the server.
    """
    latest = [entry["text"] for entry in list(shared(server)["summaries"].copy())[-_LATEST_TEXTS:]]
    return {"summaries": _summaries(server, workflow), "latest": latest}


def _summaries(server: Any, workflow: Any) -> dict[str, dict[str, Any]]:
    """By node id: `text`, `images`, and whether they are `current`, which is from the last run of this very graph.

    Otherwise they are the last of a node that was wired in the same way, in the same workflow.
    """
    graph = outline(workflow)
    jobs = host.server.recent_jobs(server, _RECENT_PROMPTS)
    runs = [(job, made) for job in reversed(jobs) if (made := _outline_of(job)) is not None]
    places = {node_id: graph.place_of(node_id) for node_id, (kind, _) in graph.kinds.items() if kind.startswith(OURS)}
    shown = next((_said(server, job, True) for job, made in runs if made.is_same_graph(graph)), {})
    for job, made in runs:
        # Only those that took part: a bypassed node would have every recent prompt read again after each edit.
        silent = {_node_of(path) for path in job.prompt} & made.kinds.keys() & (places.keys() - shown)
        if alike := [node_id for node_id in silent if made.place_of(node_id) == places[node_id]]:
            shown |= {node_id: said for node_id, said in _said(server, job, False).items() if node_id in alike}
    return {node_id: said for node_id, said in shown.items() if node_id in places}


def _said(server: Any, job: host.server.Job, current: bool) -> dict[str, dict[str, Any]]:
    # A pack of release 0.1.0 leaves a text only among its node's outputs, beside a chart.
    texts = {
        path: output["text"][0] for path, output in job.outputs.items() if _is_ours(job, path) and output.get("text")
    }
    # The front end says only that a node failed, and keeps the reason inside a stack trace.
    texts |= summaries.texts(server, job) | job.errors
    shown: dict[str, dict[str, Any]] = {}
    for path, text in texts.items():
        images = job.outputs.get(path, {}).get("images", [])
        said = shown.setdefault(_node_of(path), {"text": "", "images": images, "current": current})
        said["text"] = f"{said['text']}\n{text}".lstrip("\n")
    return shown


def _node_of(path: str) -> str:
    """In a prompt an id is a path through subgraphs, such as "140:7". Copies of a subgraph share their nodes."""
    return path.rpartition(":")[2]


def _is_ours(job: host.server.Job, path: str) -> bool:
    return job.prompt.get(path, {}).get("class_type", "").startswith(OURS)


@lru_cache(2 * _RECENT_PROMPTS)
def _outline_of(job: host.server.Job) -> Outline | None:
    try:
        return outline(job.workflow)
    except ValueError:  # a program queued it, or the workflow is too large
        return None
