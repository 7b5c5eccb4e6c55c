"""Say what a pack did: in the log, and on its node."""

import logging
from dataclasses import dataclass
from typing import Any

from . import summaries
from .facts import Facts

log = logging.getLogger("h3_packs")


@dataclass(frozen=True)
class Reporter:
    title: str  # the node's display name
    node_id: str | None = None  # None when a script called the node

    @classmethod
    def for_node(cls, node: Any) -> "Reporter":
        """Call inside `execute`, of a node whose schema comes from `reporting_schema`."""
        return cls(node.define_schema().display_name, node.hidden.unique_id if node.hidden else None)

    def info(self, text: str) -> None:
        log.info("[%s] %s", self.title, text)

    def warn(self, text: str) -> None:
        log.warning("[%s] %s", self.title, text)

    def show(self, text: str, facts: Facts | None = None) -> None:
        """Put `text` on the node, and in the log. It replaces what the node said in the same sampling run.

        The first two lines say in plain words what happened and what to do. The front end folds the others away.
        Programs get `facts` beside the text, so build the text from the same values. People paste the text in public,
        so it holds no path, no prompt and no exception's message, and names a node by `host.server.node_name`.
        """
        log.info("[%s] %s", self.title, text, extra={"facts": facts or Facts()})
        if self.node_id is not None:
            summaries.send(self.node_id, text, facts or Facts())

    def show_ignored(self, later_title: str) -> None:
        """Say that a later node has taken this one's place, unless this one served another sampler of the prompt."""
        text = (
            f"This node was ignored: a later {later_title} node on the same model takes its place.\n"
            "Remove or bypass one of the two."
        )
        if self.node_id is not None and summaries.send(self.node_id, text, Facts(ignored=True)) == text:
            self.info(text)


def duration(seconds: float) -> str:
    """For people."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes:
        return f"{minutes} min {rest} s" if minutes < 10 else f"{round(seconds / 60)} min"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def size(count: float) -> str:
    """Bytes, for people."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} bytes"
