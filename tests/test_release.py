"""Each pack's packaging, the build's refusals, and the version check."""

import ast
import re
import shutil
import subprocess

import pytest
import yaml

from h3_kit import ROOT
from h3_kit.release.__main__ import main
from h3_kit.release.imports import ROOMS, rooms_used
from h3_kit.release.projects import packs
from h3_kit.release.tags import TAG

PACKS = packs()


def requirements(folder):
    return [line for line in (folder / "requirements.txt").read_text().splitlines() if not line.startswith("#")]


def test_every_folder_with_nodes_is_a_pack():
    assert [pack.folder for pack in PACKS] == sorted(path.parents[1] for path in ROOT.glob("packages/*/*/nodes.py"))


def test_a_clone_requires_what_its_packs_do():
    assert set(requirements(ROOT)) == {line for pack in PACKS for line in requirements(pack.folder)}


def test_no_two_packs_have_a_workflow_of_one_name():
    names = [path.name for path in ROOT.glob("packages/*/example_workflows/*")]
    assert len(set(names)) == len(names)  # a clone gathers them in one folder


@pytest.mark.parametrize("pack", PACKS, ids=lambda pack: pack.name)
class TestPackaging:
    def test_its_files(self, pack):
        for name in ("README.md", "NOTICE", "__init__.py", f"{pack.package}/__main__.py"):
            assert (pack.folder / name).is_file()
        assert list(pack.folder.glob("example_workflows/*.json"))
        assert (pack.folder / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
        assert (pack.folder / pack.package / "_common").readlink().as_posix() == "../../h3-common/h3_common"
        # Copies, because an sdist must build alone and a symlink may be a text file.
        for name in ("hatch_build.py", ".comfyignore"):
            assert (pack.folder / name).read_text() == (PACKS[0].folder / name).read_text()

    def test_its_metadata(self, pack):
        project, tool = pack.config["project"], pack.config["tool"]
        assert project["name"] == pack.name
        assert TAG.fullmatch(f"{pack.name}-v{pack.version}")
        assert project["license-files"] == ["LICENSE", "NOTICE"]
        assert project["scripts"] == {pack.name: f"{pack.package}._common.node.link:main"}
        assert project["entry-points"] == {"comfyui.custom_nodes": {pack.name: pack.package}}
        assert tool["comfy"]["PublisherId"] == PACKS[0].config["tool"]["comfy"]["PublisherId"]
        assert tool["comfy"]["DisplayName"]
        assert tool["comfy"]["requires-comfyui"] == ">=0.30.0"
        assert tool["comfy"]["includes"] == [f"{pack.package}/_common"]
        assert "custom" in tool["hatch"]["build"]["hooks"]
        unused = [f"**/_common/{room}" for room in ROOMS if room not in rooms_used(pack.folder / pack.package)]
        excluded = tool["hatch"]["build"]["exclude"]
        assert (excluded[:2], sorted(excluded[2:])) == (["_common", "!_common/"], sorted(unused))
        assert tool["hatch"]["envs"] == PACKS[0].config["tool"]["hatch"]["envs"]

    def test_it_asks_for_nothing_that_comfyui_brings(self, pack):
        assert requirements(pack.folder) == pack.config["project"]["dependencies"]
        assert set(requirements(pack.folder)) <= {"matplotlib"}

    def test_it_holds_nothing_that_the_registrys_scanner_flags(self, pack):
        flagged = {"environ", "getenv", "subprocess", "importlib", "eval", "exec", "__import__"}
        package = pack.folder / pack.package
        for path in {*pack.folder.glob("*.py"), *package.rglob("*.py"), *package.glob("_common/**/*.py")}:
            code = [node for node in ast.walk(ast.parse(path.read_text())) if not isinstance(node, ast.Constant)]
            names = " ".join(value for node in code for _, value in ast.iter_fields(node) if isinstance(value, str))
            assert not flagged & set(re.findall(r"\w+", names)), path


class Checkout:
    """A repository of h3-common and two packs, the first of them released."""

    def __init__(self, root):
        self.root = root
        self.git("init")
        self.write("h3-common/h3_common/loop.py")
        for name in ("h3-one", "h3-one-more"):
            self.set_version("0.9.0", name)
            self.write(f"{name}/nodes.py")
        self.release("h3-one-v0.9.0")

    def git(self, *args):
        settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false", "tag.gpgsign=false")
        options = [word for setting in settings for word in ("-c", setting)]
        subprocess.run(["git", *options, *args], cwd=self.root, check=True, capture_output=True)

    def write(self, name, text=""):
        path = self.root / "packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def set_version(self, version, name="h3-one"):
        build = '[tool.hatch.build]\nexclude = ["**/_common/caching"]\n'
        self.write(f"{name}/pyproject.toml", f'[project]\nversion = "{version}"\n[tool.comfy]\n{build}')

    def commit(self):
        self.git("add", ".")
        self.git("commit", "-m", "Change")

    def release(self, tag):
        self.commit()
        self.git("tag", tag)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(*argv):
        with pytest.raises(SystemExit, match="1"):
            main(argv, tmp_path)
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("committed", [True, False])
@pytest.mark.parametrize("name", ["h3-one/nodes.py", "h3-one/new.py", "h3-common/h3_common/loop.py"])
def test_a_shipped_change_needs_a_new_version(checkout, refusal, name, committed):
    checkout.write(name, "changed = True")
    if committed:
        checkout.commit()
    assert f"h3-one changed since h3-one-v0.9.0 (packages/{name})" in refusal("check")
    checkout.set_version("0.10.0")
    main(["check"], checkout.root)


@pytest.mark.parametrize(
    "name",
    [
        "h3-one/tests/test_it.py",
        "h3-common/tests/test_it.py",
        "h3-common/h3_common/caching/new.py",
        "h3-one-more/nodes.py",
    ],
)
def test_what_a_pack_does_not_ship_needs_none(checkout, capsys, name):
    checkout.write(name, "changed = True")
    checkout.commit()
    main(["check"], checkout.root)
    assert re.findall(r"last release: (.+)\)", capsys.readouterr().out) == ["0.9.0", "none"]


def test_a_version_may_not_go_back(checkout, refusal):
    checkout.set_version("0.10.0")
    checkout.release("h3-one-v0.10.0")
    checkout.set_version("0.9.0")
    assert "below its last tag, h3-one-v0.10.0" in refusal("check")


def test_a_tag_is_not_held_up_by_another_pack(checkout, refusal):
    checkout.write("h3-one/nodes.py", "changed = True")
    checkout.release("h3-one-more-v0.9.0")
    main(["check", "--tag", "h3-one-more-v0.9.0"], checkout.root)
    assert "h3-one changed" in refusal("check")


@pytest.mark.parametrize(
    "tag, message",
    [("h3-one-v1.0.0", "h3-one is at 0.9.0"), ("h3-two-v0.9.0", "no pack 'h3-two'"), ("v1", "not a release tag")],
)
def test_a_wrong_tag(checkout, refusal, tag, message):
    assert message in refusal("check", "--tag", tag)


def test_building_an_unknown_pack_lists_the_known(checkout, refusal):
    assert "Choose from h3-one, h3-one-more" in refusal("build", "h3-two")


def test_what_comfy_cli_only_warns_of_fails_the_build(tmp_path, refusal):
    pack = PACKS[0]
    copy = shutil.copytree(pack.folder, tmp_path / "packages" / pack.name)
    (copy / pack.package / "risky.py").write_text("eval(input())\n")
    assert "risky.py" in refusal("build", pack.name)
    assert list((tmp_path / "dist").iterdir()) == []


def test_the_workflow_checks_tests_and_builds_before_it_publishes():
    jobs = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())["jobs"]
    assert jobs["build"]["steps"][0]["with"]["fetch-depth"] == 0  # without the tags, the check has nothing to compare
    commands = " ".join(step.get("run", "") for step in jobs["build"]["steps"])
    assert re.search(r"hatch run release-check --tag .*hatch test .*hatch run build", commands, re.DOTALL)
    assert re.search(r"hatch test .* packages/h3-common tests ", commands)  # with all the cross-pack tests
    assert [job["needs"] for name, job in jobs.items() if name != "build"] == ["build", "build"]
