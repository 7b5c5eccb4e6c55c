"""The running server, if there is one: its routes, its scripts and its prompts."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Prompt = dict[str, dict[str, Any]]  # a workflow in API format: its nodes by id

_MOST_MIB = 16  # of a request, which the whole server waits for while it is parsed


@dataclass(frozen=True)
class Job:
    """A prompt, as the server's queue and history know it."""

    id: str
    state: Literal["queued", "running", "ended", "unknown"]
    prompt: Prompt = field(default_factory=dict)
    workflow: Any = None  # the graph as it was in the browser, if a browser queued it
    # Known once it has ended:
    reused: list[str] = field(default_factory=list)  # the nodes whose results the server still had
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each node showed
    errors: dict[str, str] = field(default_factory=dict)  # the message of the node that failed

    def __hash__(self) -> int:
        return hash(self.id)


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
        if (request.content_length or 0) > _MOST_MIB * 2**20:
            return web.json_response({"error": f"The request is too large. Send at most {_MOST_MIB} MiB."}, status=400)
        try:
            body = await request.json() if request.can_read_body else None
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


def is_cancel(error: BaseException) -> bool:
    """Whether `error` is how the host stops a run when the user cancels it."""
    from comfy.model_management import InterruptProcessingException

    return isinstance(error, InterruptProcessingException)


def job(server: Any, prompt_id: str) -> Job:
    queue = server.prompt_queue
    running, waiting = queue.get_current_queue_volatile()
    for item in running:
        if item[1] == prompt_id:
            return _running(item)
    if any(item[1] == prompt_id for item in waiting):
        return Job(prompt_id, "queued")
    # Without a function of ours, the host would copy the whole workflow.
    return queue.get_history(prompt_id, map_function=_ended).get(prompt_id, Job(prompt_id, "unknown"))


def recent_jobs(server: Any, count: int) -> list[Job]:
    """The last prompts that have ended, oldest first, and then the one that is running."""
    running, _ = server.prompt_queue.get_current_queue_volatile()
    ended = server.prompt_queue.get_history(max_items=count, map_function=_ended)
    return [*ended.values(), *(_running(item) for item in running if item[1] not in ended)]


def _running(item: tuple[Any, ...]) -> Job:
    _, prompt_id, prompt, extra, *_ = item
    # A program may attach a workflow too, but it changes the prompt without it.
    saved = extra.get("extra_pnginfo") if extra.get("comfy_usage_source") == "comfyui-frontend" else None
    return Job(prompt_id, "running", prompt, saved.get("workflow") if isinstance(saved, dict) else None)


def _ended(entry: dict[str, Any]) -> Job:
    messages = dict((entry["status"] or {}).get("messages", ()))
    error = messages.get("execution_error")
    return replace(
        _running(entry["prompt"]),
        state="ended",
        reused=messages.get("execution_cached", {}).get("nodes", []),
        outputs=entry["outputs"],
        errors={error["node_id"]: error["exception_message"].strip()} if error else {},
    )
