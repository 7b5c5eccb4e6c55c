"""What all the tests of a worker share: one real ComfyUI server."""

import functools
import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from h3_kit import ROOT, miniature
from h3_kit.demo.serve import miniature_templates, templates
from h3_kit.server import running
from h3_kit.workflows.shrink import EXAMPLES
from h3_kit.workflows.usual import Graph


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A worker takes neighbouring tests, and others steal from its end. So only the first worker starts a server."""
    with_a_server = {item.path for item in items if "live_server" in item.fixturenames}
    items.sort(key=lambda item: (item.path not in with_a_server, item.path.name == "test_crash.py"))  # which ends it


@pytest.fixture(scope="module")
def comfyui(live_server):
    return live_server()


@pytest.fixture(scope="session")
def live_server(tmp_path_factory):
    """Gives the server, which starts when it is first asked for, and again if a test has ended it."""
    with ExitStack() as stack:
        started = functools.cache(lambda: stack.enter_context(_running(tmp_path_factory.mktemp("server"))))

        def live():
            server = started()
            if server.process.poll() is not None:
                server.kill()
                server.start()
            return server

        yield live


def _running(folder):
    # Listed as a clone of the repository would list them.
    stacks = {name: json.loads(path.read_bytes()) for name, path in EXAMPLES.items() if path.parents[1] == ROOT}
    custom_nodes = [
        *(Path(__file__).parent / "fixtures" / name for name in ("faults.py", "crash.py")),
        templates(folder / "h3-packs", stacks),
        miniature_templates(folder, Graph.size),
    ]
    return running(folder / "server.log", [miniature.checkpoint(miniature.HELD_OUT)], custom_nodes)
