"""Serve the scripts in `web/` and the routes that they call, once for all the packs that are installed."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from .. import host

# It rises with each release that changes the scripts or their routes, because the newest of the installed packs serves
# them for all.
VERSION = 1
_SCRIPTS = "h3-packs-scripts"  # no pack, and no clone of all, has this name for its folder


class Shared(TypedDict):
    """What the packs keep on the server, in built-in values and callables. Later releases may only add to it."""

    version: int  # of the pack that serves the scripts
    answers: dict[str, Callable[[Any], Any]]  # by route
    originals: dict[str, dict[str, Any]]  # by node id, as `legacy.py` describes them


class Route(NamedTuple):
    method: Literal["GET", "POST"]
    path: str
    answer: Callable[[Any, Any], Any]  # from the server and the request's JSON


def shared(server: Any) -> Shared:
    return vars(server).setdefault("h3_packs_front_end", Shared(version=0, answers={}, originals={}))


def serve(server: Any, routes: Iterable[Route]) -> None:
    """Serve this pack's scripts and `routes`, unless a pack that is at least as new already serves its own."""
    state = shared(server)
    if state["version"] >= VERSION:
        return
    state["version"] = VERSION
    host.server.serve_scripts(_SCRIPTS, Path(__file__).resolve().parent / "web")
    answers = state["answers"]
    for method, path, answer in routes:
        if path not in answers:  # a route cannot be added twice, so it looks its answer up each time
            host.server.add_route(server, method, path, partial(_answer, answers, path))
        answers[path] = partial(answer, server)


def _answer(answers: dict[str, Callable[[Any], Any]], path: str, request: Any) -> Any:
    return answers[path](request)
