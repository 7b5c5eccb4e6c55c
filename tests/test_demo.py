"""`hatch run demo`, as a user runs it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import av
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from h3_kit import miniature
from h3_kit.demo import __main__ as demo
from h3_kit.demo.checkpoint import examine
from h3_kit.miniature import clips
from h3_kit.server import PACKS
from h3_kit.workflows.usual import Graph, Size


def is_server(child):
    try:
        return "--port" in child.cmdline()
    except psutil.NoSuchProcess:  # A short-lived child has ended since it was listed. A zombie raises this too.
        return False


@contextmanager
def started(out, *arguments):
    """The demo's process, and that of its server."""
    command = [sys.executable, "-m", "h3_kit.demo", "--out", str(out), *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(out)}
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as process:
        servers = []
        try:
            while not (servers := list(filter(is_server, process.children()))):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.1)
            yield process, servers[0]
        finally:
            for leftover in (process, *servers):
                with suppress(psutil.NoSuchProcess):
                    leftover.kill()


def gone(server, seconds=0):
    deadline = time.monotonic() + seconds
    with suppress(psutil.NoSuchProcess):
        while server.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True


def row(report, label):
    """The cells of the first row with that label."""
    return re.search(rf"^\| {label} \| (.*) \|$", report, re.MULTILINE)[1].split(" | ")


def test_a_child_that_has_just_ended_is_not_taken_for_the_server():
    with psutil.Popen([sys.executable, "-c", "", "--port"]) as child:
        assert gone(child, seconds=30)
        assert not is_server(child)


def test_the_demo_shows_all_five_packs_and_leaves_its_results(tmp_path):
    with started(tmp_path) as (process, server):
        printed = process.communicate(timeout=900)[0]
        assert process.returncode == 0, printed
        assert gone(server)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    for pack in PACKS:
        assert f"{pack.name} says:" in printed
        assert f"{pack.name} says:" in report
    cached, fewer = ([float(cell) for cell in row(report, label)] for label in ("h3-cache", r"stock, \d+ steps"))
    assert cached[0] == fewer[0] < 20
    assert cached[2] > fewer[2]
    assert cached[3] > fewer[3]
    assert re.search(r"Left out [1-9]\d*% of the attention", report)
    assert float(row(report, "sparse")[1]) > float(row(report, "sparse")[0])  # the sound's attention is exact
    assert row(report, "killed and resumed") == ["same", "same"]
    assert re.search(r"H3 Resume says:\s+```text\n.*, which saved ", report)
    for name in ("stock", "cached"):
        with av.open(tmp_path / f"{name}.mp4") as film:
            assert film.streams.video[0].frames == demo.SMALL_CLIP.length
            assert max(frame.to_ndarray().max() for frame in film.decode(audio=0)) > 0.05
    with Image.open(tmp_path / "side-by-side.png") as picture:
        assert picture.width > picture.height > 300


def test_other_weights_are_compared_on_their_latents(comfyui, tmp_path, monkeypatch):
    for large_clip in ("_LARGE", "_TILED"):  # The test above has these two scenes at their own sizes.
        monkeypatch.setattr(f"h3_kit.demo.tour.{large_clip}", Size(128, 128, 5))
    checkpoint = examine(miniature.checkpoint(miniature.HELD_OUT))
    demo.tour(
        comfyui, checkpoint, Graph(checkpoint.path.name, size=Size(96, 64, 5), steps=12), tmp_path, may_kill=False
    )
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "10 blocks, hidden 160" in report
    assert "stand-in embedding" in report
    assert float(row(report, "h3-cache")[0]) < 12
    with av.open(tmp_path / "cached.mp4") as film:
        assert [stream.type for stream in film.streams] == ["video"]


def test_no_server_outlives_the_demo(tmp_path):
    """For a demo that is killed outright, see the end of `test_crash.py`, which has a server up already."""
    with started(tmp_path, "--serve") as (process, server):
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
        assert gone(server, seconds=120)
        assert "Traceback" not in process.stdout.read()


def _without(name):
    return {key: value for key, value in load_file(miniature.checkpoint()).items() if name not in key}


BAD_FILES = {
    "does not exist": lambda path: None,
    "is a folder": lambda path: path.mkdir(),
    "is empty": lambda path: path.touch(),
    "is cut short": lambda path: path.write_bytes(miniature.checkpoint().read_bytes()[:-1000]),
    "is not in safetensors format": lambda path: path.write_text("<!DOCTYPE html><title>Access denied</title>"),
    "is not a MiniMax H3": lambda path: save_file({"double_blocks.0.img_attn.qkv.weight": torch.ones(2, 2)}, path),
    "is a LoRA": lambda path: save_file({"diffusion_model.video_patch_proj.lora_up.weight": torch.ones(2, 2)}, path),
    "lacks the matrix condition_proj": lambda path: save_file(_without("condition_proj"), path),
}


def refusal(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["demo", *map(str, arguments)])
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
    with pytest.raises(SystemExit) as stop:
        demo.main()
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_wrong_checkpoint_is_refused_before_anything_starts(tmp_path, monkeypatch, capsys, cause):
    path, out = tmp_path / "model.safetensors", tmp_path / "out"
    BAD_FILES[cause](path)
    message = refusal(monkeypatch, capsys, "--checkpoint", path, "--out", out)
    assert cause in message
    assert str(path) in message
    assert not out.exists()


@pytest.mark.parametrize(
    ("option", "value", "way_out"),
    [
        ("--size", "100x100x22", "multiples of 32"),
        ("--size", "128x128x24", "22, 39"),
        ("--seed", "-1", "whole number"),
        ("--prompt", "a cat", "one colour"),
        ("--out", f"{__file__}/below", "another folder"),
    ],
    ids=["side", "frames", "seed", "prompt", "out"],
)
def test_a_wrong_option_names_the_way_out(monkeypatch, capsys, option, value, way_out):
    assert way_out in refusal(monkeypatch, capsys, option, value)


def test_a_checkpoint_may_have_a_prefix_and_any_name(tmp_path):
    prefixed = {f"model.diffusion_model.{key}": value for key, value in load_file(miniature.checkpoint()).items()}
    save_file(prefixed, tmp_path / "prefixed.safetensors")
    shutil.copyfile(miniature.checkpoint(), tmp_path / "模型 (1).SAFETENSORS")
    found = {(one.blocks, one.hidden, one.text_width) for one in map(examine, tmp_path.iterdir())}
    assert found == {(12, 128, clips.TEXT_DIM)}
