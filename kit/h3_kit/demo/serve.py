"""Leave the UI up, with every example workflow moved onto the miniature."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import server
from ..workflows.shrink import EXAMPLES, shrink_workflow
from ..workflows.usual import Size

SOURCE = "h3-miniature"  # its entry in the template list
FIRST = "h3-cache"


@contextmanager
def templates(size: Size) -> Iterator[Path]:
    """A custom node folder with no nodes, only the examples on the miniature."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, SOURCE)
        (folder / "example_workflows").mkdir(parents=True)
        (folder / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}\n")
        for name, path in EXAMPLES.items():
            workflow = shrink_workflow(json.loads(path.read_bytes()), size)
            (folder / "example_workflows" / f"miniature-{name}.json").write_text(json.dumps(workflow))
        yield folder


def address(running: server.Server) -> str:
    """Opens the first example."""
    return f"{running.url}/?template=miniature-{FIRST}&source={SOURCE}"


def serve(size: Size, checkpoints: list[Path], out: Path) -> None:
    with templates(size) as folder, server.running(out / "server.log", checkpoints, [folder], out) as running:
        print(f"Open {address(running)} and press Run.")
        print(f"The other examples are under Templates, {SOURCE}. Clips go to {out}. Ctrl+C stops.", flush=True)
        running.process.wait()
        raise running.stopped("by itself")
