"""What all the tests of a worker share: one real ComfyUI server."""

import json
from pathlib import Path

import pytest

from h3_kit import ROOT, miniature
from h3_kit.demo.serve import miniature_templates, templates
from h3_kit.server import running
from h3_kit.workflows.shrink import EXAMPLES
from h3_kit.workflows.usual import Graph


@pytest.fixture(scope="session")
def comfyui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    # Listed as a clone of the repository would list them.
    stacks = {name: json.loads(path.read_bytes()) for name, path in EXAMPLES.items() if path.parents[1] == ROOT}
    custom_nodes = [
        Path(__file__).parent / "fixtures" / "faults.py",
        templates(folder / "h3-packs", stacks),
        miniature_templates(folder, Graph.size),
    ]
    with running(folder / "server.log", [miniature.checkpoint(miniature.HELD_OUT)], custom_nodes) as server:
        yield server
