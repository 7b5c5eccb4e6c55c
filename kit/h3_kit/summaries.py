"""Read what the packs say, from their log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from h3_common.node.facts import Facts


@contextmanager
def collected() -> Iterator[list[str]]:
    """Every text that the packs log, summaries included, in order."""
    texts: list[str] = []
    with _listening(lambda record: texts.append(record.getMessage())):
        yield texts


@contextmanager
def collected_facts() -> Iterator[list[Facts]]:
    """The facts that the packs give with each summary, in order."""
    facts: list[Facts] = []
    with _listening(lambda record: facts.append(record.facts) if hasattr(record, "facts") else None):
        yield facts


@contextmanager
def _listening(hear: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            hear(record)

    logger, handler = logging.getLogger("h3_packs"), Listener()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
