"""A real server is killed while H3 Resume writes a step. `test_demo.py` kills one between writes."""

import re

import pytest

from h3_kit.demo.takes import saved_clip
from h3_kit.server import ServerError
from h3_kit.workflows.usual import Graph, node


def in_two_passes(resumable):
    """With the planner's policy, H3 Cache, and a sampler that adds noise."""
    prompt = Graph(steps=12, sampler="er_sde", packs=("h3-residency", "h3-cache"), resumable=resumable).prompt()
    prompt["refining"] = node("BasicScheduler", **prompt["sigmas"]["inputs"] | {"steps": 4, "denoise": 0.3})
    second = {"sigmas": ["refining", 0], "latent_image": ["sample", 0]}
    prompt["refine"] = node("SamplerCustomAdvanced", **prompt["sample"]["inputs"] | second)
    prompt["latent"]["inputs"]["latent"] = ["refine", 0]
    return prompt


def test_a_server_that_dies_in_the_middle_of_a_write_goes_on_to_the_same_clip(comfyui):
    undisturbed = comfyui.run(in_two_passes(resumable=False))
    clip, first_pass = saved_clip(comfyui, undisturbed), int(undisturbed.readings[0]["evaluations"])
    comfyui.request("/h3-test/crash", first_pass + 2)
    with pytest.raises(ServerError, match="stopped in the middle"):
        comfyui.run(in_two_passes(resumable=True))
    folder = comfyui.base / "user/__h3_resume"
    assert len(list(folder.glob("*.part"))) == 1

    comfyui.kill()
    comfyui.start()
    resumed = comfyui.run(in_two_passes(resumable=True))
    assert saved_clip(comfyui, resumed).equals(clip)
    assert re.search(r"All 12 steps were kept.*Resumed at step 3 of 4", resumed.texts["resume"], re.DOTALL)
    assert not list(folder.glob("*.part"))

    name = next(folder.iterdir()).name
    for path in (
        f"/userdata/..%2F{folder.name}%2F{name}",
        f"/view?filename={name}&subfolder=../user/{folder.name}",
    ):
        assert comfyui.request(path).status_code in (400, 403, 404)
    assert name not in comfyui.request("/userdata?dir=..&recurse=true").text

    comfyui.process.stdin.close()  # This is all that a server sees of it when the program that started it is killed.
    assert comfyui.process.wait(60) == 0
