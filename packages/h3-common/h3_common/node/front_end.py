"""Serve the scripts in `web/` and the routes that they call, once for all the packs that are installed."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

from .. import host

# It rises with each release that changes the scripts or their routes, because the newest of the installed packs serves
# them for all.
VERSION = 4
_SCRIPTS = "h3-packs-summary"  # no pack, and no clone of all, has this name for its folder

# By method and path: the answer, from the server and the request's JSON.
Routes = Mapping[tuple[Literal["GET", "POST"], str], Callable[[Any, Any], Any]]


class Shared(TypedDict):
    """What all installed packs keep on the server, whatever their protocol. So a release may only add to it.

    With a state of its own, a pack would serve a second set of scripts and routes, and no node would show a summary.
    """

    version: int  # of the pack that serves the scripts
    answers: dict[str, Callable[[Any], Any]]  # by route
    originals: dict[str, dict[str, Any]]  # by node id, as `legacy.py` describes them
    summaries: deque[Any]  # written by packs up to version 3, and read by none


def shared(server: Any) -> Shared:
    return vars(server).setdefault("h3_packs", Shared(version=0, answers={}, originals={}, summaries=deque(maxlen=1)))


def serve(server: Any, routes: Routes) -> None:
    """Serve this pack's scripts and `routes`, unless a pack that is at least as new already serves its own."""
    state = shared(server)
    if state["version"] >= VERSION:
        return
    state["version"] = VERSION
    host.server.serve_scripts(_SCRIPTS, Path(__file__).resolve().parent / "web")
    answers = state["answers"]
    for (method, path), answer in routes.items():
        if path not in answers:  # a route cannot be added twice, so it looks its answer up each time
            host.server.add_route(server, method, path, partial(_answer, answers, path))
        answers[path] = partial(answer, server)


def _answer(answers: dict[str, Callable[[Any], Any]], path: str, request: Any) -> Any:
    return answers[path](request)
