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
from .receipts import NodeReport

FORMAT = 1  # of the answer to programs. It rises only if a key changes its meaning or goes.
_NEWS = "h3-packs.summary"  # the event that has a browser ask for its summaries again
_MOST_IDS = 1000  # in one request, which holds up the whole server while it is answered
_GONE = "ComfyUI's history does not have this prompt. A restart or clearing the history removes its receipt too."
_OPENINGS = {"failed": "The run failed. ", "cancelled": "The run was cancelled. "}
_REUSED = "Not sampled again. "
_run: ContextVar[RunFacts | None] = ContextVar("run", default=None)


class Pass(NamedTuple):
    """One sampling run that a node served. A node that served none has one for what it said instead."""

    report: NodeReport
    reused: bool  # the server still had its result from an earlier prompt

    def facts(self) -> dict[str, Any]:
        report = self.report
        sampled = {"sampler": report["during"], **report["run"]} if report["run"] else {}
        return {**sampled, "reused": self.reused, **report["facts"]}

    def text(self) -> str:
        facts = self.facts()
        was_sampled = "sampler" in facts or "evaluations" in facts
        opening = _REUSED if facts["reused"] and was_sampled else _OPENINGS.get(facts.get("outcome", ""), "")
        return opening + self.report["text"]


@dataclass(frozen=True)
class Summary:
    job: Job
    passes: list[Pass]

    def text(self) -> str:
        if len(self.passes) == 1:
            return self.passes[0].text()
        samplers = (host.server.node_name(self.job.prompt, each.report["during"]) for each in self.passes)
        return "\n".join(
            f"Pass {number} of {len(self.passes)} ({sampler}): {each.text()}"
            for number, (sampler, each) in enumerate(zip(samplers, self.passes, strict=True), 1)
        )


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
        receipts.keep(server, job, node_id, during, text, plain, _run.get())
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
    return {node_id: Summary(job, _served(node_id, said) or said[-1:]) for node_id, said in by_node.items()}


def _served(node_id: str, said: list[Pass]) -> list[Pass]:
    served = (each for each in said if each.report["during"] != node_id and "ignored" not in each.report["facts"])
    return sorted(served, key=lambda each: each.report["place"])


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
