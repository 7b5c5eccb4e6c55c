"""What a pack's `comfy_entrypoint` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import host
from ..host.nodes import ComfyExtension
from . import front_end, legacy, shown, summaries

ROUTES: front_end.Routes = {
    ("POST", "/h3-packs/summaries"): summaries.answer,
    ("POST", "/h3-packs/queued"): shown.note_graph,
    ("POST", "/h3-packs/shown"): shown.answer,
    ("GET", "/h3-packs/originals"): legacy.answer,
}


class Pack(ComfyExtension):
    def __init__(self, nodes: Sequence[Any], originals: Mapping[Any, legacy.Original]) -> None:
        self._nodes, self._originals = list(nodes), originals

    async def on_load(self) -> None:
        # A pack's own WEB_DIRECTORY holds only its node help.
        if (server := host.server.prompt_server()) is not None:
            front_end.serve(server, ROUTES)
        for node, original in self._originals.items():
            legacy.register(node, original)

    async def get_node_list(self) -> list[Any]:
        return self._nodes
