"""What decides the result of a workflow as the browser saves it: its nodes, their values and their wires.

Places, titles, notes and the folding of nodes into subgraphs are left out, as are values that change by themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

OURS = "H3Packs"  # how the type of each of our nodes starts

_MOST_NODES = 20_000  # subgraphs that hold each other would never end
_INPUT_NODE, _OUTPUT_NODE = "-10", "-20"  # the front end's ids for the two edges of a subgraph
_ROLLING = ("randomize", "increment", "decrement")  # saved after a seed that changes each time that Run is pressed

Saved = dict[str, Any]  # a graph or a node, as the front end saves it


class Socket(NamedTuple):
    path: tuple[str, ...]  # the subgraph nodes around it
    node: str
    slot: int


class Wire(NamedTuple):
    source: str
    slot: int
    target: str
    input: str


@dataclass(frozen=True)
class Outline:
    workflow_id: str | None
    nodes: dict[str, tuple[str, int, list[Any]]]  # by id: the type, the mode (such as bypassed) and the values
    wires: frozenset[Wire]
    promoted: dict[tuple[str, str], list[Any]]  # by node and input: what is set on the subgraph nodes around it

    def is_same_graph(self, other: "Outline") -> bool:
        if (self.nodes, self.wires) != (other.nodes, other.wires):
            return False
        # Folding copies some of a node's values to the subgraph node, and leaves the node's own as they were.
        return all(
            values == two.promoted[key] if key in two.promoted else all(v in two.nodes[key[0]][2] for v in values)
            for one, two in ((self, other), (other, self))
            for key, values in one.promoted.items()
        )

    def place_of(self, node_id: str) -> tuple[Any, ...]:
        """What tells a node from another that has had its id, whatever the values are."""
        own = {wire for wire in self.wires if node_id in (wire.source, wire.target)}
        return self.workflow_id, self.nodes.get(node_id, ())[:1], own


def outline(workflow: Any) -> Outline:
    try:
        return _outline(workflow)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("Send a workflow as the front end saves it.") from error


def _outline(workflow: Saved) -> Outline:
    leaves, feeds = _unfold(workflow)
    wires = set()
    promoted: dict[tuple[str, str], list[Any]] = {}
    for node_id, node, _, inputs in leaves:
        for name, source in inputs.items():
            for _ in feeds:  # a circle of wires must end too
                if not isinstance(source, Socket) or source not in feeds:
                    break
                source = feeds[source]
            if isinstance(source, Socket):
                wires.add(Wire(source.node, source.slot, node_id, name))
            elif source is not None and not (_rolls(node) and name.endswith(("seed", "value"))):
                promoted[node_id, name] = [*promoted.get((node_id, name), []), source]
    sources, targets = {wire.source for wire in wires}, {wire.target for wire in wires}
    nodes = {}
    for node_id, node, mode, _ in leaves:
        if node_id in sources or node["type"].startswith(OURS):
            nodes[node_id] = node["type"], mode, _steady_values(node)
        elif node_id in targets:  # it only saves or shows a result, and some write that result among their values
            nodes[node_id] = node["type"], mode, []
    promoted = {key: values for key, values in promoted.items() if key[0] in nodes and nodes[key[0]][2]}
    return Outline(workflow.get("id"), nodes, frozenset(wires), promoted)


def _unfold(workflow: Saved) -> tuple[list[tuple[str, Saved, int, dict[str, Any]]], dict[Socket, Any]]:
    """Each real node with its mode and the sources of its inputs, and what feeds each socket on a subgraph's edge."""
    subgraphs = {subgraph["id"]: subgraph for subgraph in workflow.get("definitions", {}).get("subgraphs", ())}
    leaves, count = [], 0
    feeds: dict[Socket, Any] = {}
    graphs: list[tuple[Saved, tuple[str, ...], int]] = [(workflow, (), 0)]
    for graph, path, outer_mode in graphs:
        if (count := count + len(path) + len(graph["nodes"]) + len(graph["links"])) > _MOST_NODES:
            raise ValueError(f"The workflow has more than {_MOST_NODES:,} nodes and links.")
        sources = {}
        for link_id, source, slot, target, target_slot in map(_link, graph["links"]):
            sources[link_id] = Socket(path, str(source), slot)
            if str(target) == _OUTPUT_NODE:
                feeds[Socket(path[:-1], path[-1], target_slot)] = sources[link_id]
        for node in graph["nodes"]:
            node_id, mode = str(node["id"]), outer_mode or node.get("mode", 0)
            inputs = {entry["name"]: sources.get(entry.get("link")) for entry in node.get("inputs", ())}
            if (subgraph := subgraphs.get(node["type"])) is None:
                leaves.append((node_id, node, mode, inputs))
                continue
            graphs.append((subgraph, (*path, node_id), mode))
            values = dict(zip(_widget_names(subgraph), node.get("widgets_values") or (), strict=False))
            for slot, name in enumerate(entry["name"] for entry in subgraph["inputs"]):
                feeds[Socket((*path, node_id), _INPUT_NODE, slot)] = inputs.get(name) or values.get(name)
    return leaves, feeds


def _link(saved: list[Any] | Saved) -> list[Any]:
    fields = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    return saved[:5] if isinstance(saved, list) else [saved[field] for field in fields]


def _widget_names(subgraph: Saved) -> Iterator[str]:
    """The inputs that are widgets on a subgraph's node, in the order of its values."""
    widgets = {entry.get("link") for node in subgraph["nodes"] for entry in node.get("inputs", ()) if "widget" in entry}
    return (entry["name"] for entry in subgraph["inputs"] if widgets.intersection(entry.get("linkIds", ())))


def _values(node: Saved) -> list[Any]:
    values = node.get("widgets_values") or []
    return list(values.values() if isinstance(values, dict) else values)


def _rolls(node: Saved) -> bool:
    return any(value in _ROLLING for value in _values(node))


def _steady_values(node: Saved) -> list[Any]:
    values = _values(node)
    return [value for value, after in zip(values, [*values[1:], None], strict=False) if after not in _ROLLING]
