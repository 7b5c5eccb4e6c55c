"""The running server, if there is one: its routes, its scripts and its prompts."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

Prompt = dict[str, dict[str, Any]]  # a workflow in API format: its nodes by id
JobState = Literal["queued", "running", "ended", "unknown"]

_MOST_MIB = 1  # of a request once it is decompressed. The whole server waits while it is parsed.


class Stop(NamedTuple):
    """Where a prompt failed, or was cancelled."""

    node: str
    error_class: str | None = None  # None for a cancel
    message: str = ""  # it may hold a path, or a user's words


@dataclass(frozen=True)
class Job:
    """A prompt, as the server's queue and history know it."""

    id: str
    state: JobState
    prompt: Prompt = field(default_factory=dict)
    queued_at: int = 0  # in milliseconds
    browser: str | None = None  # its client id, if ComfyUI's own front end queued the prompt
    # Known once it has ended:
    reused: list[str] = field(default_factory=list)  # the nodes whose results the server still had
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each node showed
    stop: Stop | None = None

    @property
    def key(self) -> tuple[str, int]:
        """The id alone is not enough, because a program may choose the same one twice."""
        return self.id, self.queued_at


def node_name(prompt: Prompt, node_id: str) -> str:
    """For a summary: "RandomNoise #12". The node shows the user's title in its place, which is private."""
    return f"{prompt.get(node_id, {}).get('class_type', 'node')} #{node_id}"


def prompt_server() -> Any | None:
    """The running server, or None in a plain script."""
    # Importing `server` in a script would pull in the whole application.
    module = sys.modules.get("server")
    return getattr(getattr(module, "PromptServer", None), "instance", None)


def serve_scripts(name: str, folder: Path) -> None:
    """Have the front end load the scripts in `folder`, in place of any of that name. A script has no front end."""
    if prompt_server() is not None:
        import nodes

        nodes.EXTENSION_WEB_DIRS[name] = str(folder)


def add_route(server: Any, method: Literal["GET", "POST"], path: str, answer: Callable[[Any], Any]) -> None:
    """Answer requests in JSON. `answer` gets the request's JSON, if any, and raises ValueError to refuse it."""
    from aiohttp import web

    async def handle(request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=_MOST_MIB * 2**20).json() if request.can_read_body else None
        except web.HTTPRequestEntityTooLarge:
            return web.json_response({"error": f"The request is too large. Send at most {_MOST_MIB} MiB."}, status=400)
        except (ValueError, LookupError, RecursionError, web.RequestPayloadError):  # LookupError: an unknown charset
            return web.json_response({"error": "The request cannot be read. Send JSON, in UTF-8."}, status=400)
        try:
            return web.json_response(answer(body))
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)

    server.routes.route(method, path)(handle)


def executing() -> tuple[str, str] | None:
    """The ids of the prompt and of the node that the server is executing now, or None outside a queued prompt."""
    from comfy_execution.utils import get_executing_context

    context = get_executing_context()
    return None if context is None else (context.prompt_id, context.node_id)


def running_prompt() -> Prompt:
    """The one that the server is executing. Empty outside a queued prompt."""
    server, ids = prompt_server(), executing()
    return job(server, ids[0]).prompt if server and ids else {}


def is_cancel(error: BaseException) -> bool:
    """Whether `error` is how the host stops a run when the user cancels it."""
    from comfy.model_management import InterruptProcessingException

    return isinstance(error, InterruptProcessingException)


def job(server: Any, prompt_id: str) -> Job:
    # The queue first, so that a prompt which ends meanwhile is found in the history.
    for item, state in _queue(server):
        if item[1] == prompt_id:
            return _job(item, state)
    # Without a function of ours, the host would copy the whole workflow.
    return server.prompt_queue.get_history(prompt_id, map_function=_ended).get(prompt_id, Job(prompt_id, "unknown"))


def jobs(server: Any, most_ended: int | None = None) -> list[Job]:
    """The prompts of the history, oldest first, and then those of the queue."""
    unfinished = [_job(item, state) for item, state in _queue(server)]
    ended = server.prompt_queue.get_history(max_items=most_ended, map_function=_ended)
    return [*ended.values(), *(each for each in unfinished if each.id not in ended or ended[each.id].key != each.key)]


def _queue(server: Any) -> Iterator[tuple[tuple[Any, ...], JobState]]:
    running, waiting = server.prompt_queue.get_current_queue_volatile()
    yield from ((item, "running") for item in running)
    yield from ((item, "queued") for item in waiting)


def _job(item: tuple[Any, ...], state: JobState, **ending: Any) -> Job:
    _, prompt_id, prompt, extra, *_ = item
    browser = extra.get("client_id") if extra.get("comfy_usage_source") == "comfyui-frontend" else None
    return Job(prompt_id, state, prompt, extra.get("create_time", 0), browser, **ending)


def _ended(entry: dict[str, Any]) -> Job:
    messages, stop = dict((entry["status"] or {}).get("messages", ())), None
    if error := messages.get("execution_error"):
        stop = Stop(error["node_id"], error["exception_type"].rpartition(".")[2], error["exception_message"].strip())
    elif cancel := messages.get("execution_interrupted"):
        stop = Stop(cancel["node_id"])
    reused = messages.get("execution_cached", {}).get("nodes", [])
    return _job(entry["prompt"], "ended", reused=reused, outputs=entry["outputs"], stop=stop)
