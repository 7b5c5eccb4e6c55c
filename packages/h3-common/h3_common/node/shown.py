"""Which summary each node in a browser shows. A summary is current only for the graph that made it.

The browser knows a graph by a digest (`web/graph.js`), which is only a name here.
"""

import re
from typing import Any, TypedDict

from .. import host
from ..host.server import Job, Prompt, Stop, node_name
from .receipts import receipt_of
from .summaries import summaries_of

_RECENT_PROMPTS = 64
_LONGEST_DIGEST = 64  # letters
# From the start of an absolute path to the end of its line, because a path may hold spaces.
_PATH = re.compile(r"(?<![\w)%])(?:[A-Za-z]:[\\/]|\\\\|~?/)[^\s)].*")
_CANCELLED = "The run was cancelled before this node had finished.\nRun it again to get a summary."


class Shown(TypedDict):
    type: str  # of the node, because another may get its id later
    text: str
    copy: str  # the same for the clipboard, without a node's title, an error's message or a path
    images: list[dict[str, str]]
    current: bool


def note_graph(server: Any, request: Any) -> dict[str, Any]:
    """The browser with the id `client` has just queued `count` prompts from `graph`."""
    client, graph, count = _fields(request, client=str, graph=str, count=int)
    if len(graph) > _LONGEST_DIGEST:
        raise ValueError(f"Send the graph's digest, in at most {_LONGEST_DIGEST} letters.")
    jobs = [job for job in host.server.jobs(server, max(count, _RECENT_PROMPTS)) if job.browser == client]
    newest = sorted(jobs, key=lambda job: job.queued_at, reverse=True)
    for receipt in [receipt for job in newest if not (receipt := receipt_of(server, job))["graph"]][: max(count, 0)]:
        receipt["graph"] = graph
    return {}


def answer(server: Any, request: Any) -> dict[str, Shown]:
    """By node id, the summaries of the last run of `graph`. A node that was silent in it gets its last from the
    `earlier` graphs of the same tab."""
    graph, earlier = _fields(request, graph=str, earlier=list)
    wanted = {graph, *(each for each in earlier if isinstance(each, str))}
    jobs = [job for job in reversed(host.server.jobs(server, _RECENT_PROMPTS)) if job.state != "queued"]
    runs = [(job, made_by) for job in jobs if (made_by := receipt_of(server, job)["graph"]) in wanted]
    last = next((job for job, made_by in runs if made_by == graph), None)
    shown: dict[str, Shown] = {}
    for job, _ in reversed(runs):
        # An error that a later run has followed is mended, or would have come again.
        shown |= _said(server, job, current=False, with_stop=job is runs[0][0])
    return shown if last is None else shown | _said(server, last, current=True, with_stop=True)


def _said(server: Any, job: Job, current: bool, with_stop: bool) -> dict[str, Shown]:
    said = {path: summary.text() for path, summary in summaries_of(server, job).items()}
    texts = {path: (_with_titles(job.prompt, text), _PATH.sub("(a path)", text)) for path, text in said.items()}
    if job.stop and with_stop:
        texts[job.stop.node] = _stop_texts(job, job.stop)
    shown: dict[str, Shown] = {}
    for path, (text, copy) in texts.items():
        # In a prompt an id is a path through subgraphs, such as "140:7". Copies of a subgraph share their nodes.
        node_id, node_type = path.rpartition(":")[2], job.prompt.get(path, {}).get("class_type", "")
        if before := shown.get(node_id):
            text, copy = f"{before['text']}\n{text}", f"{before['copy']}\n{copy}"
        images = job.outputs.get(path, {}).get("images", [])
        shown[node_id] = Shown(type=node_type, text=text, copy=copy, images=images, current=current)
    return shown


def _with_titles(prompt: Prompt, text: str) -> str:
    """Titles enter a summary only here, and so never reach the clipboard."""
    titled = {
        name: f"{' '.join(str(title).split())} #{node_id}"
        for node_id, entry in prompt.items()
        if (name := node_name(prompt, node_id)) in text and (title := entry.get("_meta", {}).get("title"))
    }
    names = "|".join(map(re.escape, titled))
    return re.sub(rf"(?:{names})(?!:?\w)", lambda found: titled[found[0]], text) if titled else text


def _stop_texts(job: Job, stop: Stop) -> tuple[str, str]:
    """The front end says only that a node failed, and keeps the reason inside a stack trace."""
    if stop.error_class is None:
        return _CANCELLED, _CANCELLED
    node_type = job.prompt.get(stop.node, {}).get("class_type", "The node")
    copy = f"{node_type} failed with {stop.error_class}. The message is left out, because it may name a file."
    return stop.message, f"{copy}\n- Versions: {host.installed.versions_line()}"


def _fields(request: Any, **kinds: type) -> list[Any]:
    if not isinstance(request, dict) or not all(isinstance(request.get(name), kind) for name, kind in kinds.items()):
        raise ValueError(f"Send a JSON object with {' and '.join(kinds)}. If ComfyUI's page sent this, reload it.")
    return [request[name] for name in kinds]
