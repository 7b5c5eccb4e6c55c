"""What a release's nodes take and give, stored so that later releases can be held to it."""

import inspect
import json
from collections.abc import Iterable
from typing import Any

from .. import ROOT, host
from .projects import packs

FOLDER = ROOT / "tests" / "fixtures" / "schemas"
_FILE_LISTS = ("unet_name",)  # inputs whose options are the files of whoever runs it


def todays_nodes() -> list[Any]:
    loaded = {key: node for pack in packs() for key, node in host.load_nodes(pack.folder).items()}
    return [node for node_id, node in loaded.items() if node_id.startswith("H3Packs")]


def describe(nodes: Iterable[Any]) -> dict[str, dict[str, Any]]:
    """By node id: its `inputs` and `outputs`, and the `parameters` with which a script calls its `execute`."""
    described = {}
    for node in nodes:
        schema = node.define_schema()
        described[schema.node_id] = {
            "inputs": [_input(each) for each in schema.inputs],
            "outputs": [each.io_type for each in schema.outputs],
            "parameters": {
                name: "required" if each.default is each.empty else "optional"
                for name, each in inspect.signature(node.execute).parameters.items()
            },
        }
    return dict(sorted(described.items()))


def store(version: str, nodes: Iterable[Any]) -> None:
    (FOLDER / f"{version}.json").write_text(json.dumps(describe(nodes), indent=1) + "\n", encoding="utf-8")


def _input(entry: Any) -> dict[str, Any]:
    stated = {} if entry.id in _FILE_LISTS else entry.as_dict()
    limits = {key: stated[key] for key in ("options", "min", "max") if key in stated}
    return {"id": entry.id, "type": entry.io_type, "optional": entry.optional, **limits}
