"""Leave the UI up, with every example workflow moved onto the miniature."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .. import server
from ..workflows.shrink import EXAMPLES, shrink_workflow
from ..workflows.usual import Size

SOURCE = "h3-miniature"  # its entry in the template list
FIRST = "h3-cache"


def templates(folder: Path, workflows: dict[str, Any]) -> Path:
    """Make `folder` a custom node folder with no nodes, whose workflows ComfyUI lists as templates."""
    (folder / "example_workflows").mkdir(parents=True)
    (folder / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}\n")
    for name, workflow in workflows.items():
        (folder / "example_workflows" / f"{name}.json").write_text(json.dumps(workflow))
    return folder


def miniature_templates(parent: Path, size: Size) -> Path:
    examples = {
        f"miniature-{name}": shrink_workflow(json.loads(path.read_bytes()), size) for name, path in EXAMPLES.items()
    }
    folder = templates(parent / SOURCE, examples)
    for name, path in EXAMPLES.items():
        shutil.copyfile(path.with_suffix(".jpg"), folder / "example_workflows" / f"miniature-{name}.jpg")
    return folder


def address(running: server.Server) -> str:
    """Opens the first example."""
    return f"{running.url}/?template=miniature-{FIRST}&source={SOURCE}"


def serve(size: Size, checkpoints: list[Path], out: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        server.running(out / "server.log", checkpoints, [miniature_templates(Path(scratch), size)], out) as running,
    ):
        print(f"Open {address(running)} and press Run.")
        print(f"The other examples are under Templates, {SOURCE}. Clips go to {out}. Ctrl+C stops.", flush=True)
        running.process.wait()
        raise running.stopped("by itself")
