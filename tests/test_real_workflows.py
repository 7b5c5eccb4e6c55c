"""The official templates and the shapes of public workflows, as `hatch run bench workflows` runs them."""

import pytest
import torch

from h3_kit import dual_clock
from h3_kit.bench import turbo as turbo_bench
from h3_kit.bench.workflows import CACHE, compare, default_node, sample
from h3_kit.miniature import clips, stand_ins
from h3_kit.sampling import Clip, Job, Shape, guider, latent, sigmas
from h3_kit.sampling import sample as sample_here
from h3_kit.workflows import community, official
from h3_kit.workflows.editing import inputs_of
from h3_kit.workflows.usual import Size

SIZE, TEXT = Size(128, 128, 5), "green left high"


@pytest.fixture(scope="module")
def known_nodes(comfyui):
    return comfyui.request("/object_info").json()


def test_the_local_templates_are_found_and_the_paid_ones_are_not():
    assert len(official.names()) == 10
    assert [name for name in official.names() if name.startswith("api_")] == []


@pytest.mark.parametrize("name", official.names())
def test_every_template_runs_to_its_saved_file(comfyui, known_nodes, name):
    prompt = official.template(name, known_nodes).shrunk(SIZE, TEXT, turbo=False)
    (scheduler,) = inputs_of(prompt, "BasicScheduler")
    scheduler["steps"] = 2
    result = sample(comfyui, prompt)
    assert (result.steps, result.evaluations) == ([2], 2)
    assert result.clip.video.shape == (1, 24, 2, 8, 8)


@pytest.mark.parametrize(("turbo", "steps", "most"), [(False, 20, 12), (True, 8, 7)])
def test_the_text_to_video_template_gains(comfyui, known_nodes, turbo, steps, most):
    prompt = official.template("video_minimax_h3_t2v", known_nodes).shrunk(SIZE, TEXT, turbo)
    found = compare(comfyui, prompt, default_node(known_nodes, CACHE))
    assert (found.stock.steps, found.stock.evaluations, found.cached.steps) == ([steps], steps, [steps])
    assert found.cached.evaluations <= most
    assert min(found.cached.clip.decibels_from(found.stock.clip)) >= 20


def test_a_turbo_template_with_references_runs_in_mode_sparse(comfyui, known_nodes):
    prompt = official.template("video_minimax_h3_r2v", known_nodes).shrunk(turbo_bench.SIZE, TEXT, turbo=True)
    found = turbo_bench.compare(comfyui, turbo_bench.with_a_reference_video(prompt, TEXT), sample)
    assert found.steps <= turbo_bench.MOST_STEPS
    assert found.share < 0.95
    assert "Worst reference video error" in found.receipt
    assert found.decibels[1] >= 30


@pytest.mark.parametrize(("name", "gain"), [("Dual-clock Euler", 1.4), ("`er_sde`", 1.25)])
def test_another_packs_sampler_and_a_noisy_one_gain(comfyui, known_nodes, name, gain):
    found = compare(comfyui, community.GRAPHS[name](SIZE, TEXT), default_node(known_nodes, CACHE))
    assert found.gain >= gain
    assert min(found.cached.clip.decibels_from(found.stock.clip)) >= 20


@pytest.mark.parametrize("name", community.GRAPHS)
def test_every_graph_of_ours_runs(comfyui, name):
    prompt = community.GRAPHS[name](SIZE, TEXT)
    prompt["sigmas"]["inputs"]["steps"] = 2
    for halves in inputs_of(prompt, "SplitSigmas"):
        halves["step"] = 1
    result = sample(comfyui, prompt)
    assert len(result.steps) == len(list(inputs_of(prompt, "SamplerCustomAdvanced")))
    assert all(stream.isfinite().all() for stream in result.clip)


def test_the_dual_clock_sampler_solves_the_same_equation_as_the_hosts(model):
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    job = Job(steps=30, shape=Shape(2, 8, 8, 8))
    start = latent(job)
    patched, sampler = dual_clock.prepare(model, start)
    with torch.inference_mode():
        noise = Noise_RandomNoise(job.seed).generate_noise(start)
        ours = guider(patched, job).sample(noise, start["samples"], sampler, sigmas(model, job), seed=job.seed)
    closeness = Clip(*ours.unbind()).decibels_from(sample_here(model, job))
    assert min(closeness) > 20


def test_the_miniatures_vae_decodes_what_it_encoded():
    picture, vae = stand_ins.still(clips.parse(TEXT)), stand_ins.DECODERS["video"]
    expected = torch.nn.functional.avg_pool2d(picture.movedim(-1, 1), 16).movedim(1, -1)
    torch.testing.assert_close(clips.pictures(vae.encode(picture)), expected)
