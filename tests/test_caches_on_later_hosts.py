"""What the caches meet on later hosts, in small code of our own that behaves like it, and a call that is made again."""

from dataclasses import replace

import pytest
import torch

from h3_common.model.fidelity import decibels
from h3_common.run.declarations import LAYERS_KEY
from h3_kit import host, miniature, sampling, weights
from h3_kit.sampling import Shape, blocks_run, sample, sample_counted
from h3_kit.stack import wired
from h3_kit.survival import SHORT

TWELVE = replace(SHORT, sampler="euler", steps=12)
PATCHES = {
    "forecast": lambda model: wired(model, ["cache"]),
    "block cache": lambda model: wired(model, ["block cache"]),
    "hold": lambda model: host.pack_node("h3-cache", "H3PacksCache").execute(model, 0.3, reuse="hold").result[0],
}


@pytest.fixture(scope="module")
def image_model():
    """Its latent and its answer are one tensor each, and its sequence has no audio rows."""
    from comfy.ldm.minimax.model import MiniMaxH3Model
    from comfy.patcher_extension import WrapperExecutor, get_all_wrappers

    class ImageModel(MiniMaxH3Model):
        def forward(self, x, timestep, context, control=None, transformer_options=None, **kwargs):
            wrappers = get_all_wrappers("diffusion_model", transformer_options)
            executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
            return executor.execute(x[0] if isinstance(x, list) else x, timestep, context, transformer_options)

        def _forward(self, image, timestep, context, transformer_options):
            return super()._forward([image, image.new_empty(1, 32, 2, 0)], timestep, context, transformer_options)[0]

    model = weights.load(miniature.checkpoint())
    net = model.model.diffusion_model
    net.__class__, net.audio_latents_dim = ImageModel, None
    return model


@pytest.mark.parametrize("name", PATCHES)
def test_the_image_model_gains_too(image_model, shown, name):
    from comfy.samplers import sampler_object

    def picture(model):
        noise = torch.randn(1, 24, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        sampler, sigmas = sampler_object("euler"), sampling.sigmas(model, TWELVE)
        with torch.inference_mode():
            return sampling.guider(model, TWELVE).sample(noise, 0 * noise, sampler, sigmas, disable_pbar=True, seed=0)

    with blocks_run(image_model) as ran:
        cached = picture(PATCHES[name](image_model))
    assert len(ran) < 10 * 12
    assert decibels(picture(image_model), cached) > (15 if name == "hold" else 30)
    assert "sound" not in shown[-1]


@pytest.mark.parametrize("name", ["forecast", "block cache"])
def test_under_context_windows_the_guided_answers_are_corrected(model, name):
    class Halves:
        """Each half of the frames is evaluated by itself, with all of the sound."""

        def should_use_context(self, *_):
            return True

        def execute(self, evaluate, base, conditions, x, timestep, options):
            from comfy.utils import pack_latents, unpack_latents

            (prompt,), answers = conditions[0], []
            video, audio = unpack_latents(x, prompt["model_conds"]["latent_shapes"].cond)
            for frames in ([0, 1], [2, 3]):
                part, shapes = pack_latents([video[:, :, frames], audio])
                described = {**prompt["model_conds"]}
                described["latent_shapes"] = type(described["latent_shapes"])(shapes)
                options["transformer_options"]["context_window"] = type("Window", (), {"index_list": frames})
                answer = evaluate(base, [[{**prompt, "model_conds": described}]], part, timestep, options)[0]
                answers.append(unpack_latents(answer, shapes))
            (first, sound), (second, _) = answers
            return [pack_latents([torch.cat([first, second], 2), sound])[0], torch.zeros_like(x)]

    windowed, job = model.clone(), replace(TWELVE, shape=Shape(4, 8, 8, 8))
    windowed.model_options["context_handler"] = Halves()
    clip, evaluations = sample_counted(PATCHES[name](windowed), job)
    assert evaluations < 2 * 10
    assert min(clip.decibels_from(sample(windowed, job))) > 35


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("failing", ["blocks.5", "final_layer"])
def test_a_model_call_that_is_abandoned_and_made_again_gives_the_same_clip(model, name, failing):
    first_attempt = []

    def fail_once(*_):
        if first_attempt:
            raise first_attempt.pop()

    def twice(executor, x, sigma, concat, text, control, options, **kwargs):
        rewinds = [layer.savepoint() for _, layer in options[LAYERS_KEY]]
        first_attempt[:] = [torch.OutOfMemoryError]
        try:
            return executor(x, sigma, concat, text, control, options, **kwargs)
        except torch.OutOfMemoryError:
            for rewind in rewinds:
                rewind()
            return executor(x, sigma, concat, text, control, options, **kwargs)

    disturbed = PATCHES[name](model)
    disturbed.add_wrapper_with_key("apply_model", "twice", twice)
    with model.model.diffusion_model.get_submodule(failing).register_forward_pre_hook(fail_once):
        clip = sample(disturbed, TWELVE)
    undisturbed, evaluations = sample_counted(PATCHES[name](model), TWELVE)
    assert clip.equals(undisturbed)
    assert evaluations < 10
