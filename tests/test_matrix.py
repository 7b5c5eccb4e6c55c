"""The host axis and the Python axis: the same in every hatch matrix and on GitHub, and each host can be had."""

import json
import re
import subprocess

import pytest
import tomllib
import yaml

from h3_kit import ROOT, host
from h3_kit.release.projects import packs

AXES = {"python": ["3.11", "3.12", "3.13"], "host": [host.DEFAULT_VERSION, *host.REVISIONS]}
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text())
CONFIGS = {pack.folder: pack.config["tool"]["hatch"] for pack in packs()}
CONFIGS[ROOT] = tomllib.loads((ROOT / "hatch.toml").read_text())


@pytest.mark.parametrize("folder", CONFIGS, ids=lambda folder: "root" if folder == ROOT else folder.name)
def test_each_hatch_matrix_has_both_axes_and_shares_the_environments(folder):
    def environments(folder):
        by_name = CONFIGS[folder]["envs"]["hatch-test"]["overrides"]["name"]
        return {name: (folder / options["path"]).resolve() for name, options in by_name.items() if "path" in options}

    settings = CONFIGS[folder]["envs"]["hatch-test"]
    assert settings["matrix"] == [AXES]
    assert settings["env-vars"] == {"COMFYUI_VERSION": "{matrix:host}"}
    assert environments(folder) == environments(ROOT)


def test_github_runs_every_pack_on_the_pinned_hosts_and_on_a_schedule_on_the_newest():
    job = WORKFLOW["jobs"]["test"]
    matrix = job["strategy"]["matrix"]
    assert {ROOT / folder for folder in matrix["folder"]} == set(CONFIGS)
    assert matrix["python"] == AXES["python"]
    _, pinned, scheduled = map(json.loads, re.findall(r"'(\[.*?\])'", matrix["host"]))
    assert (pinned, scheduled) == (AXES["host"][:-1], ["newest"])
    assert "schedule" in WORKFLOW[True]  # YAML reads the key `on` so.


class TestGettingAHost:
    @pytest.fixture
    def publish(self, tmp_path, monkeypatch):
        """Commits a version to a repository that takes upstream's place, and returns the commit."""
        upstream = tmp_path / "upstream"
        upstream.mkdir()
        monkeypatch.delenv("COMFYUI_PATH", raising=False)
        monkeypatch.setattr(host, "UPSTREAM", upstream.as_uri())
        monkeypatch.setattr(host, "DEFAULT_HOST", tmp_path / "hosts" / "ComfyUI")

        def git(*args):
            identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
            return subprocess.check_output(["git", *identity, *args], cwd=upstream, text=True).strip()

        def commit(version):
            (upstream / "version").write_text(version)
            git("add", ".")
            git("commit", "-m", version)
            return git("rev-parse", "HEAD")

        git("init")
        return commit

    def test_a_pinned_one_stays_and_the_newest_follows(self, publish, monkeypatch):
        def version(chosen, refresh=False):
            monkeypatch.setenv("COMFYUI_VERSION", chosen)
            return (host.locate(refresh) / "version").read_text()

        monkeypatch.setitem(host.REVISIONS, "0.33", publish("pinned"))
        publish("later")
        assert (version("0.33"), version("newest")) == ("pinned", "later")
        publish("latest")
        assert (version("newest"), version("newest", True), version("0.33", True)) == ("later", "latest", "pinned")

    def test_a_failed_download_says_so_and_leaves_nothing(self, publish, monkeypatch):
        publish("without the pinned commit")
        monkeypatch.setenv("COMFYUI_VERSION", "0.33")
        with pytest.raises(host.UsageError, match=r"(?s)git could not get.*set COMFYUI_PATH"):
            host.locate()
        assert [path for path in host.DEFAULT_HOST.parent.iterdir() if path.is_dir()] == []

    def test_an_unknown_version_lists_the_known(self, publish, monkeypatch):
        monkeypatch.setenv("COMFYUI_VERSION", "../0.45")
        with pytest.raises(host.UsageError, match=r"Choose from 0\.30, 0\.33, newest"):
            host.locate()
