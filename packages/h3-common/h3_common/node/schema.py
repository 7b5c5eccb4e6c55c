"""What the schemas of our nodes have in common."""

from collections.abc import Mapping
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


def check_widgets(node: Any, given: Mapping[str, Any]) -> None:
    """Refuse a value in `given` that the schema does not allow. The server checks no linked value, nor a script's."""
    for widget in (each for each in node.define_schema().inputs if each.id in given):
        name, value, whole = widget.id, given[widget.id], isinstance(widget, io.Int.Input)
        if isinstance(widget, io.Combo.Input) and not (isinstance(value, str) and value in widget.options):
            raise ValueError(f"{name} is {value!r}. Choose one of: {', '.join(widget.options)}.")
        if whole or isinstance(widget, io.Float.Input):
            is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
            if not is_number or not widget.min <= value <= widget.max:
                span = f"from {widget.min:.10g} to {widget.max:.10g}"
                raise ValueError(f"{name} is {value!r}. Give a {'whole ' * whole}number {span}.")
