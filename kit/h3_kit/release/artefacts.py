"""Build a project's sdist, and from that sdist its wheel and the Manager's zip."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from ..host import UsageError
from .projects import Project

OFFLINE = {"DO_NOT_TRACK": "1", "COMFY_NO_UPDATE_CHECK": "1", "COMFY_CLI_NO_REMOTE_REFRESH": "1"}


def build(project: Project, out: Path) -> list[Path]:
    """The artefacts, in `out`. If any step fails, none is written."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        made = Path(temporary, "made")
        # With neither --sdist nor --wheel, `build` makes the wheel from the sdist.
        _python(project, project.folder.parent, "build", "--no-isolation", "--outdir", str(made), project.name)
        if project.is_pack:
            (sdist,) = made.glob("*.tar.gz")
            with tarfile.open(sdist) as archive:
                archive.extractall(temporary, filter="data")
            packed = _manager_zip(project, Path(temporary, sdist.name.removesuffix(".tar.gz")))
            packed.rename(made / f"{project.name}-{project.version}.zip")
        return [Path(shutil.move(artefact, out / artefact.name)) for artefact in sorted(made.iterdir())]


def _manager_zip(project: Project, unpacked: Path) -> Path:
    comfy_node = ("comfy_cli", "--no-json", "--skip-prompt", "node")
    verdict = _python(project, unpacked, *comfy_node, "validate")
    # It exits with 0 on what it only warns of, such as `eval` or a malformed field.
    if "warning" in verdict.lower():
        raise UsageError(f"comfy-cli finds fault with {project.name}:\n{verdict}")
    _python(project, unpacked, *comfy_node, "pack")
    return unpacked / "node.zip"


def _python(project: Project, folder: Path, module: str, *args: str) -> str:
    done = subprocess.run(
        [sys.executable, "-m", module, *args],
        cwd=folder,
        env=os.environ | OFFLINE | {"RUFF_NO_CACHE": "true"},  # comfy-cli would zip its linter's cache
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise UsageError(f"{done.stdout}\n{project.name} could not be built: {module} failed, as shown above.")
    return done.stdout
