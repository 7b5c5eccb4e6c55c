"""What our nodes said in each prompt. The server keeps it for as long as its own history has that prompt.

A node usually reports while another one executes: the sampler. So its report also holds for each later prompt in which
the server reuses that sampler's result. All is kept in built-in values, because every pack's copy of this file uses it.
"""

import hashlib
import json
import threading
from typing import Any, NamedTuple, TypedDict

from ..host import server as prompts
from ..host.server import Job, Prompt
from .facts import Facts, RunFacts

_MOST_RESULTS = 10_000  # of samplers, that the server may still reuse. As many prompts fit in its history.
_MOST_RECEIPTS = 2 * _MOST_RESULTS  # before those of forgotten prompts are looked for


class NodeReport(TypedDict):
    """What one node said of one sampling run, or as it executed."""

    node: str
    text: str
    facts: Facts
    run: RunFacts | None  # None outside a sampling run
    during: str  # the node that was executing
    # Sorts by the wiring and then by that node's id, so that a pass keeps its number whichever samplers ran again.
    place: tuple[int, int, str]


class PromptReceipt(TypedDict):
    own: list[NodeReport]
    reused: list[NodeReport] | None  # from earlier prompts. None until the prompt has ended and they were looked up.
    graph: str | None  # the digest of the graph in the browser that queued the prompt


class _Book(TypedDict):
    lock: Any  # one thread executes prompts, and another answers requests
    receipts: dict[tuple[str, int], PromptReceipt]  # by `Job.key`
    results: dict[str, list[NodeReport]]  # by digest, of a node's last execution. The longest unused come first.


class Ancestry(NamedTuple):
    digest: str  # equal in two prompts where a node and all that leads to it are. A file counts by its name.
    depth: int  # the longest chain of nodes that leads to it


def keep(server: Any, job: Job, node_id: str, during: str, text: str, facts: Facts, run: RunFacts | None) -> None:
    """It replaces what the same node said in the same sampling run."""
    book = _book(server)
    ancestry = ancestries(job.prompt, [during]).get(during)  # None for a node that another one has made
    place = (ancestry.depth, len(during), during) if ancestry else (len(job.prompt), 0, "")
    report = NodeReport(node=node_id, text=text, facts=facts, run=run, during=during, place=place)
    with book["lock"]:
        if not receipt_of(server, job)["own"]:
            _close_earlier(server, job)
        receipt = receipt_of(server, job)
        receipt["own"][:] = [*(other for other in receipt["own"] if not _is_same_run(other, report)), report]
        if ancestry:
            _use(book, ancestry.digest, [other for other in receipt["own"] if other["during"] == during])


def reports(server: Any, job: Job) -> tuple[list[NodeReport], list[NodeReport]]:
    """Those that a prompt reuses, and those that it made."""
    book = _book(server)
    with book["lock"]:
        receipt = receipt_of(server, job)
        reused = receipt["reused"]
        if reused is None:
            executed = {report["during"] for report in receipt["own"]}
            # The host names what it reused only afterwards. Until then, all that leads to an executed node is settled.
            settled = ancestries(job.prompt, [*job.reused, *executed])
            digests = [found.digest for node_id, found in settled.items() if node_id not in executed]
            reused = [report for digest in digests if digest in book["results"] for report in _use(book, digest)]
            if job.state == "ended":
                receipt["reused"] = reused
        return reused, list(receipt["own"])


def receipt_of(server: Any, job: Job) -> PromptReceipt:
    book = _book(server)
    with book["lock"]:
        # Requests make receipts too, also while none of our nodes runs.
        if job.key not in book["receipts"] and len(book["receipts"]) >= _MOST_RECEIPTS:
            _forget_all_but(book, prompts.jobs(server))
        return book["receipts"].setdefault(job.key, PromptReceipt(own=[], reused=None, graph=None))


def _book(server: Any) -> _Book:
    return vars(server).setdefault("h3_packs_receipts", _Book(lock=threading.RLock(), receipts={}, results={}))


def _is_same_run(one: NodeReport, other: NodeReport) -> bool:
    return (one["node"], one["during"]) == (other["node"], other["during"]) and one["run"] is other["run"]


def _close_earlier(server: Any, job: Job) -> None:
    """Before `job` replaces any result: settle what the ended prompts reused, and forget those that the host forgot."""
    book, known = _book(server), prompts.jobs(server)
    for earlier in known:
        if earlier.state == "ended":
            reports(server, earlier)
    _forget_all_but(book, [job, *known])


def _forget_all_but(book: _Book, jobs: list[Job]) -> None:
    for key in book["receipts"].keys() - {job.key for job in jobs}:
        del book["receipts"][key]


def _use(book: _Book, digest: str, replacement: list[NodeReport] | None = None) -> list[NodeReport]:
    results = book["results"]
    kept = results.pop(digest, [])
    results[digest] = replacement or kept
    if len(results) > _MOST_RESULTS:
        del results[next(iter(results))]
    return results[digest]


def ancestries(prompt: Prompt, node_ids: list[str]) -> dict[str, Ancestry]:
    """For those nodes, and for all that lead to them."""
    entered: set[str] = set()
    found: dict[str, Ancestry] = {}
    # Without recursion, because a chain of segments can be more nodes long than Python's stack is deep.
    waiting = [node_id for node_id in node_ids if node_id in prompt]
    while waiting:
        node_id = waiting[-1]
        inputs = sources(prompt, node_id)
        if node_id not in entered:
            entered.add(node_id)
            waiting += [source for source in inputs if source not in entered]
            continue
        entry, before = prompt[waiting.pop()], [found[source] for source in inputs if source in found]
        whole = json.dumps(
            [node_id, entry.get("class_type"), entry.get("inputs"), before], sort_keys=True, default=repr
        )
        depth = max((source.depth + 1 for source in before), default=0)
        found[node_id] = Ancestry(hashlib.sha256(whole.encode()).hexdigest(), depth)
    return found


def sources(prompt: Prompt, node_id: str) -> list[str]:
    """The nodes that are wired to its inputs."""
    links = (value for value in prompt[node_id].get("inputs", {}).values() if isinstance(value, list) and value)
    return sorted({link[0] for link in links if isinstance(link[0], str) and link[0] in prompt})
