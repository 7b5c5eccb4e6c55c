from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..run import recovery
from ..run.patch import Run


@contextmanager
def recovering(run: Run) -> Iterator[Callable[[], list[str]]]:
    with recovery.recovering(run):
        yield lambda: recovery.recovered(run)["said"]
