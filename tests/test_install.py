"""Each way to install a pack, outside the checkout, ending in a run on the real host."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from h3_kit import ROOT
from h3_kit.release.artefacts import build
from h3_kit.release.imports import LIBRARY, ROOMS, rooms_used
from h3_kit.release.projects import packs, projects

PACKS = {pack.name: pack for pack in packs()}
# From git, pip builds the same wheel, so two packs serve: one from a git that makes no symlinks, as on Windows.
FROM_GIT = dict(zip(PACKS, ("false", "true"), strict=False))
BY_PIP = [*((name, "wheel") for name in PACKS), *((name, "git") for name in FROM_GIT)]
CLONES = ("clone", "clone without symlinks", "clone and zips")


def call(*command, cwd, **env):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit_working_tree(repo):
    """So that what is not yet committed is tested too."""
    for name in ("packages", "example_workflows"):
        shutil.copytree(ROOT / name, repo / name, symlinks=True)
    for name in ("__init__.py", "pyproject.toml", "requirements.txt", ".gitignore"):
        shutil.copy(ROOT / name, repo)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        call("git", *command, cwd=repo)


def pip_install(folder, requirement, **env):
    """Into a new environment that, like a ComfyUI's, already has torch and the rest. Returns its site-packages."""
    venv.create(folder / "env", symlinks=True)
    (site,) = folder.glob("env/lib/*/site-packages")
    (site / "host.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "env/bin/python"
    flags = ("--no-index", "--no-compile", "--no-build-isolation", "--no-warn-conflicts", "--disable-pip-version-check")
    # An environment may hold no bytecode of pip, and compiling it takes longer than the install. Do that once.
    env |= {"PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    call(python, "-m", "pip", "install", *flags, requirement, cwd=folder, **env)
    return site


def install_everything(base):
    repo, dist, cases = base / "repo", base / "dist", {}
    commit_working_tree(repo)
    for project in projects(repo):
        build(project, dist)

    def comfyui(name, sampled):
        folder = base / name
        (folder / "custom_nodes").mkdir(parents=True)
        cases[name] = {"custom_nodes": str(folder / "custom_nodes"), "packs": list(sampled), "site": None}
        return folder

    def unzip(pack, folder):
        shutil.unpack_archive(dist / f"{pack.name}-{pack.version}.zip", folder / "custom_nodes" / pack.name)

    for name, pack in PACKS.items():
        unzip(pack, comfyui(f"{name} zip", [name]))

        folder = comfyui(f"{name} wheel", [name])
        (wheel,) = dist.glob(f"{pack.package}-*.whl")
        cases[folder.name]["site"] = str(pip_install(folder, wheel))
        call(folder / "env/bin" / name, "link", folder, cwd=base)

    for name, symlinks in FROM_GIT.items():
        folder, pack = comfyui(f"{name} git", [name]), PACKS[name]
        git = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.symlinks", "GIT_CONFIG_VALUE_0": symlinks}
        url = f"git+{repo.as_uri()}#subdirectory=packages/{name}"
        cases[folder.name]["site"] = str(pip_install(folder, url, **git))
        call(folder / "env/bin/python", "-m", pack.package, "link", folder, cwd=base)

    for name in CLONES:
        folder = comfyui(name, PACKS)
        symlinks = f"core.symlinks={name != 'clone without symlinks'}"
        call("git", "clone", "-c", symlinks, repo, folder / "custom_nodes/h3-packs", cwd=base)
    for pack in PACKS.values():
        unzip(pack, base / "clone and zips")

    (base / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("installed.py")
    # Its processes are short-lived, and each would look for garbage in all of ComfyUI and torch.
    start = f"import gc, runpy; gc.disable(); runpy.run_path({str(script)!r}, run_name='__main__')"
    call(sys.executable, "-c", start, "cases.json", "seen.json", cwd=base, CUDA_VISIBLE_DEVICES="")  # CUDA cannot fork


@pytest.fixture(scope="module")
def installs(tmp_path_factory, worker_id):
    """Made once, by whichever of pytest's workers comes first."""
    own = tmp_path_factory.getbasetemp()
    base = (own if worker_id == "master" else own.parent) / "installs"
    with FileLock(base.with_suffix(".lock")):
        if not base.exists():
            install_everything(base)
    cases, seen = (json.loads((base / name).read_text()) for name in ("cases.json", "seen.json"))
    return SimpleNamespace(base=base, dist=base / "dist", cases=cases, seen=seen)


def node_ids(pack):
    sources = "".join(path.read_text() for path in (pack.folder / pack.package).rglob("*.py"))
    return re.findall(r'node_id="(H3Packs\w+)"', sources)


def assert_works(installs, case, installed):
    seen = installs.seen[case]
    assert "error" not in seen, seen["error"]
    assert seen["complaints"] == []
    assert seen["nodes"] == seen["help"] == sorted(node for pack in installed for node in node_ids(pack))
    assert seen["versions"] == {pack.name: pack.version for pack in installed}
    assert len(seen["replaced"]) == len(installed)
    workflows = {path.stem for pack in installed for path in pack.folder.glob("example_workflows/*.json")}
    assert any(workflows <= set(listed) for listed in seen["templates"].values())
    assert seen["files"]
    assert [file for file in seen["files"] if not Path(file).is_relative_to((installs.base / case).resolve())] == []
    for pack in installed:
        assert seen["runs"][pack.name]["decibels"] >= 20
        assert seen["runs"][pack.name]["said"], "the pack did not report on the run"


@pytest.mark.parametrize(("name", "way"), [*((name, "zip") for name in PACKS), *BY_PIP])
def test_a_pack_samples_alone(installs, name, way):
    assert_works(installs, f"{name} {way}", [PACKS[name]])


@pytest.mark.parametrize("case", CLONES)
def test_a_clone_in_custom_nodes_loads_every_pack_and_stays_clean(installs, case):
    assert_works(installs, case, PACKS.values())
    assert any(
        all(f"{name} {pack.version}" in line for name, pack in PACKS.items()) for line in installs.seen[case]["log"]
    )
    clone = installs.base / case / "custom_nodes/h3-packs"
    assert {link.is_symlink() for link in clone.glob("packages/*/*/_common")} == {case != "clone without symlinks"}
    assert call("git", "status", "--porcelain", cwd=clone) == ""


@pytest.mark.parametrize(("name", "way"), BY_PIP)
def test_pip_adds_the_pack_and_nothing_else(installs, name, way):
    (added,) = distributions(path=[installs.cases[f"{name} {way}"]["site"]])
    assert (added.name, added.version) == (name, PACKS[name].version)
    (entry,) = added.entry_points.select(group="comfyui.custom_nodes")
    assert entry.value == PACKS[name].package  # the fork takes a module, and nothing else


@pytest.mark.parametrize("project", projects(), ids=lambda project: project.name)
def test_what_each_artefact_holds(installs, project):
    rooms = rooms_used(project.folder / project.package) if project.is_pack else ROOMS
    files = [*LIBRARY.glob("*.py"), *(path for room in rooms for path in (LIBRARY / room).rglob("*.*"))]
    common = {path.relative_to(LIBRARY).as_posix() for path in files if path.suffix != ".pyc"}
    assert any(name.endswith(".js") for name in common)
    private = f"{project.package}/_common" if project.is_pack else project.package
    stem = f"{project.package}-{project.version}"
    with tarfile.open(installs.dist / f"{stem}.tar.gz") as sdist:
        listings = [[entry.name.removeprefix(f"{stem}/") for entry in sdist if entry.isfile()]]
    for archive in [f"{stem}-py3-none-any.whl"] + [f"{project.name}-{project.version}.zip"] * project.is_pack:
        with zipfile.ZipFile(installs.dist / archive) as opened:
            listings.append(opened.namelist())
    for names in listings:
        assert len(set(names)) == len(names)
        assert {"LICENSE", "NOTICE"} <= {Path(name).name for name in names}
        assert {name.removeprefix(f"{private}/") for name in names if name.startswith(f"{private}/")} == common
        assert [name for name in names if re.search(r"(^|/)(tests?[/_]|__pycache__|\.ruff_cache)", name)] == []
    if project.is_pack:
        assert {"__init__.py", "requirements.txt", "pyproject.toml", "README.md"} <= set(listings[-1])


def test_the_strict_pack_ships_no_cache_code(installs):
    (wheel,) = installs.dist.glob("h3_strict_backend-*.whl")
    with zipfile.ZipFile(wheel) as opened:
        assert [name for name in opened.namelist() if "/caching/" in name] == []


@pytest.mark.parametrize("name", PACKS)
def test_a_build_without_symlinks_ships_the_same_files(installs, name, tmp_path):
    from hatchling.builders.sdist import SdistBuilder

    pack = PACKS[name]
    folder = installs.base / "clone without symlinks/custom_nodes/h3-packs/packages" / name
    (made,) = SdistBuilder(str(folder)).build(directory=str(tmp_path))
    with tarfile.open(made) as ours, tarfile.open(installs.dist / f"{pack.package}-{pack.version}.tar.gz") as usual:
        assert sorted(ours.getnames()) == sorted(usual.getnames())


class TestTheLinkCommand:
    @pytest.fixture
    def link(self, installs, tmp_path):
        pack = next(iter(PACKS.values()))
        (tmp_path / "custom_nodes").mkdir()

        def run(action, target=tmp_path):
            command = [installs.base / f"{pack.name} wheel/env/bin" / pack.name, action, target]
            return subprocess.run(command, capture_output=True, text=True)

        return SimpleNamespace(run=run, folder=tmp_path / "custom_nodes" / pack.name)

    def contents(self, folder):
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    def test_it_can_be_repeated_and_undone(self, link):
        assert [link.run("link", link.folder.parent).returncode, link.run("link").returncode] == [0, 0]
        call(sys.executable, "-m", "compileall", ".", cwd=link.folder)  # as ComfyUI's import leaves it
        assert [link.run("unlink").returncode, link.run("unlink").returncode] == [0, 0]
        assert list(link.folder.parent.iterdir()) == []

    @pytest.mark.parametrize("theirs", ["folder", "file", "symlink", "added", "edited", "damaged record"])
    def test_it_touches_nothing_that_it_did_not_make(self, link, tmp_path, theirs):
        if theirs == "folder":
            link.folder.mkdir()
        elif theirs == "file":
            link.folder.write_text("mine")
        elif theirs == "symlink":
            link.folder.symlink_to(tmp_path / "unplugged")
        else:
            link.run("link")
        names = {"folder": "__init__.py", "edited": "__init__.py", "added": "example_workflows/mine.json"}
        if name := (names | {"damaged record": ".h3-packs-link.json"}).get(theirs):
            (link.folder / name).write_text("mine")
        before = self.contents(tmp_path)
        for action in ("link", "unlink"):
            done = link.run(action)
            assert (done.returncode, self.contents(tmp_path)) == (1, before)
            assert "Move it away" in done.stderr

    def test_a_folder_that_is_no_comfyui(self, link, tmp_path):
        done = link.run("link", tmp_path / "elsewhere")
        assert done.returncode == 2
        assert "holds custom_nodes" in done.stderr
        assert not (tmp_path / "elsewhere").exists()
