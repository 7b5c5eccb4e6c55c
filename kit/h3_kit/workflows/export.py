"""Build a template in ComfyUI's own front end, so that the file is one that it would have saved."""

import json
import uuid
from typing import Any

from ..browser import FrontEnd
from .templates import Link, Node, Template

_OURS = {"color": "#233", "bgcolor": "#355"}  # the front end's own cyan
_GAP, _TITLE = 12, 30  # pixels between nodes, and of the title bar that lies above a node's position
_BADGE = 24  # pixels above a node of ours, where the front end names its pack
_BLANK = {"version": 0.4, "last_node_id": 0, "last_link_id": 0, "nodes": [], "links": []}
_ADD_NODES = """specs => {
    const nodes = Object.fromEntries(specs.map(spec => {
        const node = LiteGraph.createNode(spec.type);
        if (!node) throw new Error(`No pack has the node ${spec.type}.`);
        return [spec.key, app.rootGraph.add(node)];
    }));
    for (const {key, links, widgets, width, download, looks} of specs) {
        const node = Object.assign(nodes[key], looks);
        for (const [name, value] of Object.entries(widgets))
            node.widgets.find(widget => widget.name === name).value = value;
        for (const [name, [source, output]] of Object.entries(links))
            if (!nodes[source].connect(output, node, name)) throw new Error(`${key} cannot take ${source} as ${name}.`);
        if (download) node.properties.models = [download];
        node.setSize([width, node.computeSize()[1]]);
    }
}"""


def build(ui: FrontEnd, template: Template) -> dict[str, Any]:
    """The workflow with each node at its least height as a classic node, and not yet in its place."""
    ui.open(_BLANK)
    ui.page.evaluate(_ADD_NODES, [_spec(node, width) for width, nodes in template.columns for node in nodes])
    workflow = ui.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")
    for entry in workflow["nodes"]:
        # The front end stamps the version of the host that it runs on, and a template is for all hosts.
        entry["properties"] = {
            name: value for name, value in entry["properties"].items() if name not in ("cnr_id", "ver")
        }
        # Newer front ends save each value twice, and older ones read only the list. So a tool need edit only that.
        entry.pop("widgets_values_named", None)
    workflow["nodes"].sort(key=lambda entry: entry["id"])
    return workflow | {"id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"h3-packs/{template.name}")), "extra": {}}


def vue_heights(ui: FrontEnd, workflow: dict[str, Any]) -> dict[int, int]:
    """By node id, the height with its title that each takes while Vue nodes are switched on."""
    ui.open(workflow)
    return {entry["id"]: int(ui.node_bounds(entry["id"])[3]) for entry in workflow["nodes"]}


def lay_out(template: Template, workflow: dict[str, Any], heights: dict[int, int]) -> None:
    """Stack each column's nodes, far enough apart for both kinds of node. Vue nodes have the `heights` given."""
    entries, left = iter(workflow["nodes"]), 0
    for width, nodes in template.columns:
        top = bottom = 0
        for node, entry in zip(nodes, entries, strict=False):
            if bottom and not node.beside:
                top = bottom + (_BADGE if "H3Packs" in node.type else _GAP)
            height = entry["size"][1] + node.room
            entry["pos"], entry["size"] = [left + node.beside * width // 2, top + _TITLE], [width, height]
            bottom = top + (_TITLE if node.collapsed else max(_TITLE + height, heights[entry["id"]] + node.room))
        left += width + 2 * _GAP


def as_text(document: dict[str, Any]) -> str:
    """JSON with one node or link to a line, so that a change to a workflow reads well as a diff."""

    def lines(value: Any) -> str:
        if not isinstance(value, list) or not value:
            return json.dumps(value, ensure_ascii=False)
        return "[\n" + ",\n".join(f"    {json.dumps(item, ensure_ascii=False)}" for item in value) + "\n  ]"

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {lines(value)}" for key, value in document.items()) + "\n}\n"


def _spec(node: Node, width: int) -> dict[str, Any]:
    links = {name: list(value) for name, value in node.inputs.items() if isinstance(value, Link)}
    looks = {"flags": {"collapsed": True} if node.collapsed else {}}
    return {
        "key": node.key,
        "type": node.type,
        "links": links,
        "widgets": {name: value for name, value in node.inputs.items() if name not in links},
        "width": width,
        "download": node.download,
        "looks": looks | ({"title": node.title} if node.title else {}) | (_OURS if "H3Packs" in node.type else {}),
    }
