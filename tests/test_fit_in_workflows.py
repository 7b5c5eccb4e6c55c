"""H3 Fit and the planner under the real server."""

import json
import re

from h3_kit.workflows.shrink import EXAMPLES, shrink_workflow
from h3_kit.workflows.usual import Graph, Size, node

SIZE = Size(64, 64, 5)


def with_fit(**settings):
    prompt = Graph(size=SIZE, steps=2).prompt()
    prompt["fit"] = node(
        "H3PacksFit", model=["unet", 0], **{"memory_limit_gib": 0, "when_too_large": "stop"} | settings
    )
    prompt["guider"]["inputs"]["model"] = ["fit", 0]
    return prompt


def test_the_server_stops_a_clip_that_does_not_fit_and_runs_the_next(comfyui):
    stopped = comfyui.attempt(with_fit(memory_limit_gib=0.001))
    assert (stopped.ending, stopped.readings) == ("error", [])
    assert "does not fit" in stopped.error
    assert stopped.texts["fit"].startswith("Does not fit")
    assert comfyui.run(with_fit()).texts["fit"].startswith("Fits in ")


def test_the_planner_reads_from_the_workflow_what_it_cannot_count(comfyui):
    prompt = Graph(size=SIZE, steps=1, packs=("h3-residency", "h3-attn-chunk")).prompt()
    prompt["plan"]["inputs"]["strategy"] = "faster"
    text = comfyui.run(prompt).texts["plan"]
    assert "H3 Low VRAM, wired after this node, is not counted." in text.splitlines()[1]
    assert "faster reserves 2.0 GiB" in text
    prompt["h3-attn-chunk"]["inputs"]["model"] = ["unet", 0]
    del prompt["h3-residency"]
    assert "no node takes vram_policy" in comfyui.run(prompt).texts["plan"]


def test_a_finished_pass_under_a_policy_stays_cached_and_a_plan_alone_is_made_anew(comfyui):
    prompt = Graph(size=SIZE, steps=1, packs=("h3-residency",)).prompt()
    del prompt["meter"]  # which runs at each queue
    prompt["sample"]["inputs"]["guider"] = ["guider", 0]
    prompt["later noise"] = node("RandomNoise", noise_seed=1)
    prompt["later"] = node("SamplerCustomAdvanced", **prompt["sample"]["inputs"])
    prompt["later"]["inputs"] |= {"noise": ["later noise", 0], "latent_image": ["sample", 0]}
    prompt["latent"]["inputs"]["latent"] = ["later", 0]
    comfyui.run(prompt)
    prompt["later noise"]["inputs"]["noise_seed"] = 2
    assert {"sample", "later"} & set(comfyui.run(prompt).reused) == {"sample"}

    alone = {key: prompt[key] for key in ("unet", "clip", "vae", "text", "plan")}
    alone["plan"]["inputs"]["strategy"] = "report_only"
    assert ["plan" in comfyui.run(alone).reused for _ in range(2)] == [False, False]


def test_the_demos_plan_template_has_a_bar_for_each_of_its_stages(comfyui):
    template = shrink_workflow(json.loads(EXAMPLES["h3-residency-plan"].read_bytes()), SIZE)
    loaders = {entry["outputs"][0]["type"]: entry["type"] for entry in template["nodes"] if entry.get("outputs")}
    whole = Graph(size=SIZE, packs=("h3-residency",)).prompt()
    prompt = {key: whole[key] for key in ("unet", "text", "plan")}
    prompt |= {"clip": node(loaders["CLIP"]), "vae": node(loaders["VAE"])}
    prompt["plan"]["inputs"] |= {"clip": ["clip", 0], "vae": ["vae", 0]}
    bars = re.findall(r"^[█▓▒▚░]{24} (\D+) ", comfyui.run(prompt).texts["plan"], re.MULTILINE)
    assert bars == ["text encoding", "sampling", "video decoding", "audio decoding"]
