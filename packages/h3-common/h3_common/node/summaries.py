"""The server's memory of what our nodes said, and which of it holds for a prompt.

A node usually reports while another one executes: the sampler. So its summary holds for as long as the server reuses
that sampler's result. Each is kept as a dict of strings, which packs of other releases read and write too:

- `prompt`, `node` and `text`;
- `kind`: "ignored" if it only says that a later node took this one's place, and otherwise "report";
- `during`: the id of the node that was executing;
- `inputs`: a digest of that node and of all that leads to it. A file counts by its name, and not by its content;
- `pass`: which sampling run it was, since one node may sample several times. Release 0.2.0 leaves it out.
"""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from .. import host
from .facts import Facts, RunFacts
from .front_end import shared

Entry = dict[str, Any]

_NEWS = "h3-packs.summary"  # the event that has a browser ask for its summaries again
_MOST_IDS = 1000  # in one request, which holds up the whole server while it is answered
_pass: ContextVar[tuple[str, RunFacts | None]] = ContextVar("pass", default=("", None))


@contextmanager
def one_pass(steps: int | None = None) -> Iterator[None]:
    """Around a sampling run. Within it a node's later text replaces its earlier one, and other runs' texts stay."""
    run, started = RunFacts(steps=steps, seconds=None, outcome="running"), time.perf_counter()
    token = _pass.set((uuid.uuid4().hex, run))
    try:
        yield
        run["outcome"] = "finished"
    except BaseException as error:
        run["outcome"] = "cancelled" if host.server.is_cancel(error) else "failed"
        raise
    finally:
        run["seconds"] = time.perf_counter() - started
        _pass.reset(token)


def send(node_id: str, text: str, kind: Literal["report", "ignored"] = "report", facts: Facts | None = None) -> str:
    """Keep `text` for a node, and tell the client that queued the prompt. Returns all that the node now says."""
    server = host.server.prompt_server()
    if server is None:  # a script, which has no node to show it on
        return text
    if (executing := host.server.executing()) is not None:
        prompt_id, during = executing
        job = host.server.job(server, prompt_id)
        inputs = digests(job.prompt, [during]).get(during, "")
        entry = {"prompt": prompt_id, "node": node_id, "text": text, "kind": kind, "during": during, "inputs": inputs}
        shared(server)["summaries"].append(entry | {"pass": _pass.get()[0], "run": _pass.get()[1], "facts": facts})
        text = texts(server, job)[node_id]
        if server.client_id is None:  # the host would send it to every browser
            return text
        if job.workflow is not None:  # a browser would put a text on any node with this id, in whichever tab is open
            server.send_sync(_NEWS, {}, server.client_id)
            return text
    server.send_progress_text(text, node_id, server.client_id)
    return text


def texts(server: Any, job: host.server.Job) -> dict[str, str]:
    """By node, what it said in a prompt, and in the earlier ones whose results that prompt reuses."""
    kept = shared(server)["summaries"].copy()  # in one step, because the thread that executes appends to them
    own = [entry for entry in kept if entry["prompt"] == job.id]
    executed = {entry["during"] for entry in own}
    # The host names what it reused only afterwards. Until then, all that leads to an executed node is settled.
    settled = digests(job.prompt, [*job.reused, *executed])
    reused = [entry for entry in kept if entry["during"] not in executed]
    reused = [entry for entry in reused if entry["inputs"] == settled.get(entry["during"])]
    made_by = {entry["during"]: entry["prompt"] for entry in reused}
    passes: dict[str, dict[tuple[str, str], Entry]] = {}
    for entry in [entry for entry in reused if entry["prompt"] == made_by[entry["during"]]] + own:
        passes.setdefault(entry["node"], {})[entry["during"], entry.get("pass", "")] = entry
    return {node_id: _joined(list(entries.values())) for node_id, entries in passes.items()}


def _joined(entries: list[Entry]) -> str:
    """Every pass that a node served. Only if there is none: that it was ignored, or what it said as it executed."""
    served = [entry["text"] for entry in entries if entry["kind"] == "report" and entry["during"] != entry["node"]]
    if len(served) < 2:
        return served[0] if served else entries[-1]["text"]
    whole = "\n".join(f"Pass {number} of {len(served)}: {text}" for number, text in enumerate(served, 1))
    # A pack speaks of each run as if it made the whole clip.
    return re.sub(r"\b([Tt])he clip is unchanged", r"\1his pass is unchanged", whole)


def answer(server: Any, prompt_ids: Any) -> dict[str, dict[str, Any]]:
    """For each prompt, its `state` and the `outputs` of our nodes in it, with the summary as an output's `text`."""
    if not isinstance(prompt_ids, list) or not all(isinstance(prompt_id, str) for prompt_id in prompt_ids):
        raise ValueError("Send a JSON list of prompt ids.")
    if len(prompt_ids) > _MOST_IDS:
        raise ValueError(f"These are {len(prompt_ids):,} prompt ids. Send at most {_MOST_IDS:,} at a time.")
    answers = {}
    for prompt_id in dict.fromkeys(prompt_ids):
        job = host.server.job(server, prompt_id)
        outputs = {node: job.outputs.get(node, {}) | {"text": [text]} for node, text in texts(server, job).items()}
        answers[prompt_id] = {"state": job.state, "outputs": outputs}
    return answers


def digests(prompt: host.server.Prompt, node_ids: list[str]) -> dict[str, str]:
    """For those nodes and all that lead to them, a digest that is equal in two prompts where all of that is equal."""
    own: dict[str, str] = {}
    found: dict[str, str] = {}
    # Without recursion, because a chain of segments can be more nodes long than Python's stack is deep.
    waiting = [node_id for node_id in node_ids if node_id in prompt]
    while waiting:
        node_id = waiting[-1]
        sources = _sources(prompt, node_id)
        if node_id not in own:
            entry = prompt[node_id]
            own[node_id] = json.dumps(
                [node_id, entry.get("class_type"), entry.get("inputs")], sort_keys=True, default=repr
            )
            waiting += [source for source in sources if source not in own]
        else:
            whole = json.dumps([own[node_id], [found.get(source) for source in sources]])
            found[waiting.pop()] = hashlib.sha256(whole.encode()).hexdigest()
    return found


def _sources(prompt: host.server.Prompt, node_id: str) -> list[str]:
    links = (value for value in prompt[node_id].get("inputs", {}).values() if isinstance(value, list) and value)
    return sorted({link[0] for link in links if isinstance(link[0], str) and link[0] in prompt})
