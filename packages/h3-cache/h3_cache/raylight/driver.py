"""Hand on workers whose sampling calls carry the cache with them.

A worker keeps its model between runs, and a node that is bypassed or removed never gets to undo anything. So the node
leaves the workers' models alone: only a sampler that is wired after it asks for the cache, in each call.
"""

import contextvars
import operator
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from platform import node as machine_name
from types import ModuleType, SimpleNamespace
from typing import Any

from .._common.caching.summary import STOPPED_EARLY
from .._common.node.facts import Facts
from .._common.node.report import Reporter
from .._common.node.summaries import one_pass
from ..settings import CacheSettings
from . import worker


def with_cache(ray_actors: Any, settings: CacheSettings, reporter: Reporter) -> dict[str, Any]:
    """A RAY_ACTORS that samples with the cache. It takes the place of an earlier node's."""
    given = ray_actors.get("workers") if isinstance(ray_actors, dict) else None
    if not given:
        raise TypeError(
            f"{reporter.title} needs the ray_actors of Raylight's H3 model loader, but got a "
            f"{type(ray_actors).__name__} without workers. For a MODEL, use H3 Cache."
        )
    handles = [each.handle if isinstance(each, CachedWorker) else each for each in given]
    earlier = given[0].reporters if isinstance(given[0], CachedWorker) else ()
    clips = tuple(_ask_all(handles, worker.check, reporter.title, worker.fingerprint()))
    _ask_all(handles, worker.join, clips)  # a collective, so only once every worker is known to be fit
    workers = [CachedWorker(handle, settings, (*earlier, reporter), clips, rank) for rank, handle in enumerate(handles)]
    return {**ray_actors, "workers": workers}


@dataclass(frozen=True)
class CachedWorker:
    """Stands for the handle of a Ray actor. Calls that may sample go through `worker.sample`."""

    handle: Any
    settings: CacheSettings
    reporters: tuple[Reporter, ...]  # of the nodes that were wired in a row. The last one applies.
    clips: tuple[int, ...]  # for each worker, which of the clips that are sampled side by side it works on
    rank: int

    def __getattr__(self, method: str) -> Any:
        plain = getattr(self.handle, method)
        # Such as `common_ksampler` and `custom_sampler_advanced`. Other packs sample through the reading runner.
        if "sample" in method or method == "model_function_runner_get_values":
            return SimpleNamespace(remote=partial(self._sample, method))
        return plain

    def __reduce__(self) -> tuple[Any, ...]:
        # A RAY_GUIDER holds the workers and is sent to them. They cannot import this class, and get the plain handle.
        return operator.itemgetter(0), ([self.handle],)

    def _sample(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        remote = self.handle.__ray_call__.options(num_returns=2).remote
        cache = self.reporters[-1].title, vars(self.settings), self.clips  # a worker cannot import our classes
        result, summaries = remote(_on_worker(worker.sample), *cache, method, *args, **kwargs)
        # Raylight's node waits for the result, so Ray's thread reports, in the context of that node's prompt.
        context = contextvars.copy_context()
        summaries.future().add_done_callback(lambda done: context.run(self._report, done))
        return result

    def _report(self, summaries: "Future[list[tuple[str, Facts | None]]]") -> None:
        if self.rank != self.clips.index(self.clips[self.rank]):  # the first worker of each clip speaks for it
            return
        *earlier, reporter = self.reporters
        clip = f"Clip {self.clips[self.rank] + 1}: " if len(set(self.clips)) > 1 else ""
        for text, facts in [(STOPPED_EARLY, None)] if summaries.exception() else summaries.result():
            with one_pass():
                for ignored in earlier:
                    ignored.show_ignored(reporter.title)
                reporter.show(clip + text, facts)


def _ask_all(handles: Sequence[Any], function: Callable[..., Any], *args: Any) -> list[Any]:
    answers = [handle.__ray_call__.remote(_on_worker(function), *args).future() for handle in handles]
    for answer in answers:
        if (error := answer.exception()) is not None:
            raise getattr(error, "cause", None) or error  # Ray's own error begins with a traceback
    return [answer.result() for answer in answers]


def _on_worker(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `worker.py`, in a form that Ray can send to a process without `custom_nodes` on its path.

    Ray sends a nested function whole, with the names that it uses. So this one uses nothing of the pack.
    """
    name, folder = function.__name__, str(worker.PACK_FOLDER)

    def call(actor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "h3_cache_on_worker" not in sys.modules:
            places = [Path(folder), *(Path(entry, "h3_cache") for entry in sys.path)]
            found = [str(place) for place in places if (place / "raylight/worker.py").is_file()]
            if not found:
                raise RuntimeError(
                    f"The machine {machine_name()} lacks the pack h3-cache. "
                    f"Copy it to {folder} there, or install it with pip in the Python that runs Ray."
                )
            sys.modules["h3_cache_on_worker"] = package = ModuleType("h3_cache_on_worker")
            package.__path__ = found[:1]
        from h3_cache_on_worker.raylight import worker as loaded

        return getattr(loaded, name)(actor, *args, **kwargs)

    return call
