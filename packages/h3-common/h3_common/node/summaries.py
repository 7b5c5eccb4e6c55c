"""A node's summary in a prompt: its words for people, and its facts for programs, made from the same reports."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import host
from ..host.server import Job
from . import receipts
from .facts import Facts, Outcome, RunFacts
from .receipts import Report

FORMAT = 1  # of the answer to programs. It rises only if a key changes its meaning or goes.
_NEWS = "h3-packs.summary"  # the event that has a browser ask for its summaries again
_MOST_IDS = 1000  # in one request, which holds up the whole server while it is answered
_GONE = "ComfyUI's history does not have this prompt. A restart or clearing the history removes its receipt too."
_OPENINGS = {"failed": "The run failed. ", "cancelled": "The run was cancelled. "}
_run: ContextVar[RunFacts | None] = ContextVar("run", default=None)


class Pass(NamedTuple):
    """One sampling run that a node served. A node that served none has one for what it said instead."""

    report: Report
    reused: bool  # the server still had its result from an earlier prompt

    def facts(self) -> dict[str, Any]:
        report = self.report
        sampled = {"sampler": report["during"], **report["run"]} if report["run"] else {}
        return {**sampled, "reused": self.reused, **report["facts"]}


@dataclass(frozen=True)
class Summary:
    job: Job
    passes: list[Pass]

    def text(self, titles: bool = False) -> str:
        """It names samplers by their type, or with `titles` as the user does. A title is the user's, and private."""
        texts = []
        for number, each in enumerate(self.passes, 1):
            facts = each.facts()
            text = _OPENINGS.get(facts.get("outcome", ""), "") + each.report["text"]
            if len(self.passes) > 1:
                sampler = self._name(each.report["during"], titles) + ", not sampled again" * facts["reused"]
                text = f"Pass {number} of {len(self.passes)} ({sampler}): {text}"
            texts.append(text)
        return "\n".join(texts)

    def _name(self, node_id: str, titles: bool) -> str:
        entry = self.job.prompt.get(node_id, {})
        name = (titles and entry.get("_meta", {}).get("title")) or entry.get("class_type", "node")
        return f"{' '.join(str(name).split())} #{node_id}"


@contextmanager
def one_pass(steps: int | None = None) -> Iterator[None]:
    """Around a sampling run. Within it a node's later text replaces its earlier one, and other runs' texts stay."""
    run, started = RunFacts(steps=steps, seconds=None, outcome="running"), time.perf_counter()
    token = _run.set(run)
    try:
        yield
        run["outcome"] = "finished"
    except BaseException as error:
        run["outcome"] = "cancelled" if host.server.is_cancel(error) else "failed"
        raise
    finally:
        run["seconds"] = round(time.perf_counter() - started, 3)
        _run.reset(token)


def send(node_id: str, text: str, facts: Facts) -> str:
    """Keep a node's report, and tell the client that queued the prompt. Returns all that the node now says."""
    server = host.server.prompt_server()
    if server is None:  # a script, which has no node to show it on
        return text
    if (executing := host.server.executing()) is not None:
        prompt_id, during = executing
        job = host.server.job(server, prompt_id)
        plain = json.loads(json.dumps(facts, default=float), parse_constant=lambda _: None)  # JSON has no NaN
        receipts.keep(server, job, Report(node=node_id, text=text, facts=plain, run=_run.get(), during=during))
        text = summaries_of(server, job)[node_id].text()
        if server.client_id is None:  # the host would send it to every browser
            return text
        if job.browser is not None:  # it would put a text on any node with this id, in whichever tab is open
            server.send_sync(_NEWS, {}, server.client_id)
            return text
    server.send_progress_text(text, node_id, server.client_id)
    return text


def summaries_of(server: Any, job: Job) -> dict[str, Summary]:
    """By node: every pass that it served. If there is none: that it was ignored, or what it said as it executed."""
    reused, own = receipts.reports(server, job)
    by_node: dict[str, list[Pass]] = {}
    for each in [*(Pass(report, True) for report in reused), *(Pass(report, False) for report in own)]:
        by_node.setdefault(each.report["node"], []).append(each)
    served = {
        node_id: [each for each in said if each.report["during"] != node_id and "ignored" not in each.report["facts"]]
        for node_id, said in by_node.items()
    }
    return {node_id: Summary(job, _in_order(job, served[node_id]) or said[-1:]) for node_id, said in by_node.items()}


def _in_order(job: Job, passes: list[Pass]) -> list[Pass]:
    """As the samplers are wired and then by their ids, so that a pass keeps its number whichever of them ran again."""
    if len(passes) < 2:
        return passes
    found = receipts.ancestries(job.prompt, [each.report["during"] for each in passes])

    def place(each: Pass) -> tuple[int, int, str]:
        sampler = each.report["during"]
        return (found[sampler].depth, len(sampler), sampler) if sampler in found else (len(job.prompt), 0, "")

    return sorted(passes, key=place)


def answer(server: Any, prompt_ids: Any) -> dict[str, dict[str, Any]]:
    """The receipt of each prompt, as `docs/receipts.md` describes it."""
    if not isinstance(prompt_ids, list) or not all(isinstance(prompt_id, str) for prompt_id in prompt_ids):
        raise ValueError("Send a JSON list of prompt ids.")
    if len(prompt_ids) > _MOST_IDS:
        raise ValueError(f"These are {len(prompt_ids):,} prompt ids. Send at most {_MOST_IDS:,} at a time.")
    return {prompt_id: _receipt(server, host.server.job(server, prompt_id)) for prompt_id in dict.fromkeys(prompt_ids)}


def _receipt(server: Any, job: Job) -> dict[str, Any]:
    if job.state == "unknown":
        return {"format": FORMAT, "state": job.state, "outcome": None, "outputs": {}, "note": _GONE}
    outputs = {
        node_id: job.outputs.get(node_id, {}) | {"text": [said.text()], "facts": [each.facts() for each in said.passes]}
        for node_id, said in summaries_of(server, job).items()
    }
    return {"format": FORMAT, "state": job.state, "outcome": _outcome(job), "outputs": outputs}


def _outcome(job: Job) -> Outcome | None:
    if job.state != "ended":
        return None
    if job.stop is None:
        return "finished"
    return "failed" if job.stop.error_class else "cancelled"
