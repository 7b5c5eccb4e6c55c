"""What a pack's `comfy_entrypoint` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from comfy_api.latest import ComfyExtension

from . import legacy

CATEGORY = "h3-packs"


class Pack(ComfyExtension):
    def __init__(self, nodes: Sequence[Any], originals: Mapping[Any, legacy.Original]) -> None:
        self._nodes, self._originals = list(nodes), originals

    async def on_load(self) -> None:
        for node, original in self._originals.items():
            legacy.register(node, original)

    async def get_node_list(self) -> list[Any]:
        return self._nodes
