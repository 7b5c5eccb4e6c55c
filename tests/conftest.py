"""What all the tests of a worker share: one real ComfyUI server, and the files of earlier releases."""

import io
import json
import math
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from h3_common.memory import footprint
from h3_common.memory.demand import Demand
from h3_common.memory.tuning import ALLOWANCE
from h3_kit import ROOT, miniature
from h3_kit.demo.serve import miniature_templates, templates
from h3_kit.server import running
from h3_kit.workflows.shrink import EXAMPLES
from h3_kit.workflows.usual import Graph

RELEASES = {"0.1.0": "1447f8c13ceeeaa2ec53ded04eb8f09c7db80d77", "0.2.0": "68b2a430574a330f7a386f50b3a3e1a097554bba"}


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return released("0.1.0", tmp_path_factory)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return released("0.2.0", tmp_path_factory)


@pytest.fixture
def skipped_call(model):
    """The plan's figure for a skipped call of the clip in a report, in which a cache holds `held` bytes."""

    def count(report, held):
        rows = {"rows": report["rows"], **{kind: report["prediction"][f"{kind}_rows"] for kind in ("text", "audio")}}
        sizes = replace(Demand.of(model, model.model_options).sizes, **rows)
        return math.ceil(ALLOWANCE * (footprint.lasting_bytes(sizes) - footprint.timestep_bytes(sizes) + held))

    return count


def released(version, tmp_path_factory):
    """A folder with the sources of a release, taken from the history."""
    paths = ["packages", "kit", "docs/adding-a-pack.md", ":(exclude)*.safetensors"]
    command = ["git", "archive", RELEASES[version], *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"release {version} is not in this clone, so run `git fetch --unshallow`: {done.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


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
