from dataclasses import replace

import pytest
import torch

from h3_common.host.model import audio_velocity_gain
from h3_kit import host, miniature, weights
from h3_kit.miniature import batched_forward, clips, train
from h3_kit.sampling import Job, Shape, drawn, sample
from h3_kit.survival import SHORT


def test_the_batched_forward_equals_the_hosts_forward():
    net, rng = weights.build(weights.SMALL, 3).requires_grad_(False), torch.Generator().manual_seed(0)
    video, audio, text = (torch.randn(2, *shape, generator=rng) for shape in [(24, 3, 4, 6), (32, 2, 5), (4, 64)])
    base = torch.tensor([0.9, 0.2])
    batched = batched_forward.velocity(net, video, audio, text, base)
    for i, sigma in enumerate(batched_forward.shifted(base, batched_forward.VIDEO_SHIFT)):
        theirs = net([video[i, None], audio[i, None]], 1000 * sigma[None], text[i, None])
        gain = audio_velocity_gain(float(sigma), batched_forward.VIDEO_SHIFT, batched_forward.AUDIO_SHIFT)
        torch.testing.assert_close([batched[0][i, None], gain * batched[1][i, None]], theirs, atol=1e-4, rtol=1e-4)


def test_every_prompt_can_be_read_back_from_its_clip():
    assert [clips.describe(*drawn(Shape(), seed, prompt)) for seed, prompt in enumerate(clips.PROMPTS)] == clips.PROMPTS


@pytest.mark.parametrize("name", miniature.NAMES)
def test_clips_follow_their_prompts(name):
    model, prompts = weights.load(miniature.checkpoint(name)), clips.PROMPTS[1::7]
    shown = [clips.describe(*sample(model, Job(prompt, seed, steps=10))) for seed, prompt in enumerate(prompts)]
    assert [(p.colour, p.pitch) for p in shown] == [(p.colour, p.pitch) for p in prompts]
    assert sum(a.direction == b.direction for a, b in zip(shown, prompts, strict=True)) >= len(prompts) - 1


@pytest.mark.parametrize("name", [miniature.MINIATURE, miniature.HELD_OUT])
def test_more_steps_come_closer_to_100(name):
    model = weights.load(miniature.checkpoint(name))
    reference = sample(model, replace(SHORT, steps=100))
    closeness = [sample(model, replace(SHORT, steps=steps)).decibels_from(reference) for steps in (5, 15, 45)]
    for few, some, many in zip(*closeness, strict=True):
        assert few + 3 < some < many - 3


def test_training_writes_a_checkpoint_that_the_host_opens(tmp_path):
    recipe = replace(train.RECIPES[miniature.MINIATURE], blocks=2, steps=3)
    train.save(train.train(recipe), tmp_path / "new.safetensors")
    blocks = weights.load(tmp_path / "new.safetensors").model.diffusion_model.blocks
    assert len(blocks) == 2
    assert blocks[0].adaln_proj.linear.weight.any()  # it starts at zero


def test_a_wrong_comfyui_path_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    with pytest.raises(host.UsageError, match=r"COMFYUI_PATH.*not a ComfyUI checkout"):
        host.locate()
