"""What the schemas of our nodes have in common."""

from typing import Any

from ..host.nodes import io

CATEGORY = "h3-packs"  # the few nodes that a newcomer needs
MORE = f"{CATEGORY}/more"
FOR_OLD_WORKFLOWS = f"{CATEGORY}/for old workflows"


def reporting_schema(category: str = CATEGORY, **fields: Any) -> io.Schema:
    """The schema of a node that shows a summary. `fields` are those of the host's `io.Schema`.

    The node needs its own id to address the summary. It must also run again in each workflow: otherwise the server
    reuses the output of an equal node from another workflow, and the summary goes to that node's id.
    """
    return io.Schema(category=category, hidden=[io.Hidden.unique_id], not_idempotent=True, **fields)
