"""What decides the result of a workflow as the browser saves it: its nodes, their values and their wires.

Places, titles, notes and the folding of nodes into subgraphs are left out, as are values that change by themselves.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

OURS = "H3Packs"  # how the type of each of our nodes starts

_MOST_PARTS = 100_000  # the whole server waits meanwhile, and subgraphs that hold each other would never end
_INPUT_NODE, _OUTPUT_NODE = "-10", "-20"  # the front end's ids for the two edges of a subgraph
_ROLLING = ("randomize", "increment", "increment-wrap", "decrement")  # saved after a value that changes at each Run
_SHOWS = re.compile("show|preview", re.IGNORECASE)  # nodes and widgets that keep a result among their values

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


class Leaf(NamedTuple):
    """A node that is no subgraph."""

    id: str
    saved: Saved
    mode: int  # such as bypassed: its own, or that of a subgraph around it
    sources: dict[str, Socket | None]  # by input


@dataclass(frozen=True)
class Outline:
    workflow_id: str | None
    kinds: dict[str, tuple[str, int]]  # by node: its type and its mode
    wires: dict[str, set[Wire]]  # by node, at either end
    values: dict[str, list[Any]]  # by node. None stands for one that changes by itself, and matches any.
    promoted: dict[tuple[str, str], list[Any]]  # by node and input: what is set on the subgraph nodes around it

    def is_same_graph(self, other: "Outline") -> bool:
        if (self.kinds, self.wires) != (other.kinds, other.wires):
            return False
        # Folding copies some of a node's values to the subgraph node, and leaves the node's own as they were.
        return all(_match(values, other.values[node_id]) for node_id, values in self.values.items()) and all(
            values == two.promoted[key] if key in two.promoted else all(v in two.values[key[0]] for v in values)
            for one, two in ((self, other), (other, self))
            for key, values in one.promoted.items()
        )

    def place_of(self, node_id: str) -> tuple[Any, ...]:
        """What tells a node from another that has had its id, whatever the values are."""
        return self.workflow_id, self.kinds[node_id][0], self.wires.get(node_id)


class _Budget:
    left = _MOST_PARTS

    def spend(self, parts: int) -> None:
        self.left -= parts
        if self.left < 0:
            raise ValueError(f"The workflow has more than {_MOST_PARTS:,} nodes, links, inputs and values.")


def outline(workflow: Any) -> Outline:
    try:
        return _outline(workflow, _Budget())
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError("Send a workflow as the front end saves it.") from error


def _outline(workflow: Saved, budget: _Budget) -> Outline:
    leaves, feeds = _unfold(workflow, budget)
    wires: dict[str, set[Wire]] = defaultdict(set)
    promoted: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for leaf in leaves:
        rolls = bool(_rolled(leaf.saved))
        for name, source in leaf.sources.items():
            while isinstance(source, Socket) and source in feeds:
                budget.spend(1)
                source = feeds[source]
            if isinstance(source, Socket):
                for end in (source.node, leaf.id):
                    wires[end].add(Wire(source.node, source.slot, leaf.id, name))
            elif source is not None and not (rolls and name.endswith(("seed", "value"))):
                promoted[leaf.id, name].append(source)
    sources = {wire.source for own in wires.values() for wire in own}
    # The front end copies the value of a Primitive node into each widget that it feeds.
    copied = {repr(value) for leaf in leaves if leaf.saved["type"] == "PrimitiveNode" for value in _rolled(leaf.saved)}
    kinds, values = {}, {}
    for node_id, node, mode, _ in leaves:
        if (is_ours := node["type"].startswith(OURS)) or node_id in wires:
            kinds[node_id] = node["type"], mode
            only_shows = node_id not in sources or _SHOWS.search(node["type"])
            values[node_id] = _steady_values(node, copied) if is_ours or not only_shows else []
    promoted = {key: found for key, found in promoted.items() if values.get(key[0])}
    return Outline(workflow.get("id"), kinds, dict(wires), values, promoted)


def _unfold(workflow: Saved, budget: _Budget) -> tuple[list[Leaf], dict[Socket, Any]]:
    """Each real node, and what feeds each socket on a subgraph's edge: another socket, or a value."""
    subgraphs = {subgraph["id"]: subgraph for subgraph in workflow.get("definitions", {}).get("subgraphs", ())}
    widget_names = {key: _widget_names(subgraph) for key, subgraph in subgraphs.items()}
    leaves = []
    feeds: dict[Socket, Any] = {}
    graphs: list[tuple[Saved, tuple[str, ...], int]] = [(workflow, (), 0)]
    for graph, path, outer_mode in graphs:
        budget.spend(len(path) + len(graph["nodes"]) + len(graph["links"]))
        sources = {}
        for link_id, source, slot, target, target_slot in map(_link, graph["links"]):
            sources[link_id] = Socket(path, str(source), slot)
            if str(target) == _OUTPUT_NODE:
                feeds[Socket(path[:-1], path[-1], target_slot)] = sources[link_id]
        for node in graph["nodes"]:
            budget.spend(len(node.get("inputs", ())) + len(_values(node)))
            node_id, mode = str(node["id"]), outer_mode or node.get("mode", 0)
            inputs = {entry["name"]: sources.get(entry.get("link")) for entry in node.get("inputs", ())}
            if (subgraph := subgraphs.get(node["type"])) is None:
                leaves.append(Leaf(node_id, node, mode, inputs))
                continue
            budget.spend(len(subgraph["inputs"]))
            graphs.append((subgraph, (*path, node_id), mode))
            values = dict(zip(widget_names[node["type"]], _values(node), strict=False))
            for slot, name in enumerate(entry["name"] for entry in subgraph["inputs"]):
                feeds[Socket((*path, node_id), _INPUT_NODE, slot)] = inputs.get(name) or values.get(name)
    return leaves, feeds


def _link(saved: list[Any] | Saved) -> list[Any]:
    fields = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    return [saved[index] if isinstance(saved, list) else saved[field] for index, field in enumerate(fields)]


def _widget_names(subgraph: Saved) -> list[str]:
    """The inputs that are widgets on a subgraph's node, in the order of its values."""
    widgets = {entry.get("link") for node in subgraph["nodes"] for entry in node.get("inputs", ()) if "widget" in entry}
    return [entry["name"] for entry in subgraph["inputs"] if widgets.intersection(entry.get("linkIds", ()))]


def _values(node: Saved) -> list[Any]:
    values = node.get("widgets_values") or []
    return [values[name] for name in values if not _SHOWS.search(name)] if isinstance(values, dict) else list(values)


def _rolled(node: Saved) -> list[Any]:
    return [value for value, after in pairwise(_values(node)) if after in _ROLLING]


def _steady_values(node: Saved, copied: set[str]) -> list[Any]:
    values = _values(node)
    if "seed" in node["type"].lower() and values[:1] in ([-1], [-2], [-3]):  # rgthree's, for a new seed at each Run
        return [None] * len(values)
    is_fed = any("widget" in entry and entry.get("link") is not None for entry in node.get("inputs", ()))
    return [
        None if after in _ROLLING or (is_fed and repr(value) in copied) else value
        for value, after in pairwise([*values, None])
    ]


def _match(values: list[Any], others: list[Any]) -> bool:
    return len(values) == len(others) and all(a == b or None in (a, b) for a, b in zip(values, others, strict=True))
