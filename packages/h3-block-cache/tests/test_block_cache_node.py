from dataclasses import replace

import pytest
import torch

from h3_kit import foreign, host, miniature, weights
from h3_kit.bench.fidelity import Clips, fewer_steps
from h3_kit.prefetch import dynamic_vram
from h3_kit.sampling import Job, blocks_run, sample, sample_counted
from h3_kit.survival import SHORT

EIGHT = replace(SHORT, sampler="euler", steps=8)
ALL, EDGES = list(range(12)), [0, 11]


def cached(model, **inputs):
    return host.pack_node("h3-block-cache", "H3PacksBlockCache").execute(model=model, **inputs).result[0]


def blocks_by_step(model, job=EIGHT):
    steps = []
    with blocks_run(model) as ran:
        sample(model, job, lambda step: (steps.append(ran.copy()), ran.clear()))
    return steps


@pytest.mark.parametrize(
    ("name", "steps", "speed_up"), [*((name, 8, 1.25) for name in miniature.NAMES), (miniature.HELD_OUT, 20, 1.3)]
)
def test_it_beats_fewer_steps(name, steps, speed_up):
    model, job = weights.load(miniature.checkpoint(name)), Job(sampler="euler", steps=steps, seed=11)
    stock = sample(model, job)
    clip, cost = sample_counted(cached(model), job)
    assert steps / cost >= speed_up
    assert all(a >= b for a, b in zip(clip.decibels_from(stock), fewer_steps(model, job, stock, cost), strict=True))


@pytest.mark.parametrize("name", [*miniature.NAMES, "speed LoRA"])
def test_four_steps_gain_and_no_stream_is_behind_three(model, name):
    lora = name == "speed LoRA"
    model = weights.with_lora(model, miniature.speed_lora(4)) if lora else weights.load(miniature.checkpoint(name))
    contest = Clips(model, 3, sampler="euler").contest(cached, 4)  # in the mean: a single clip may be 2 dB behind
    assert 4 / contest.cost >= 1.12
    assert contest.lead >= 0


def test_eight_steps_and_their_summary(model, shown):
    assert blocks_by_step(cached(model)) == [ALL, ALL, EDGES, ALL, EDGES, ALL, ALL, ALL]
    for part in (
        "profile 8-step LoRA, because",
        "leaves out 10 of the model's 12 blocks",
        "Shortened 2 of 8 steps",
        "the work of 6.3 steps in place of 8",
    ):
        assert part in shown[-1]


@pytest.mark.parametrize(("steps", "shortened"), [(4, [2]), (8, [2, 4])])
def test_with_a_speed_lora(model, shown, steps, shortened):
    by_step = blocks_by_step(
        cached(weights.with_lora(model, miniature.speed_lora(steps))),
        replace(EIGHT, steps=steps),
    )
    assert [step for step, ran in enumerate(by_step) if ran != ALL] == shortened
    assert f"profile {steps}-step LoRA" in shown[-1]


def test_standard_shortens_none_of_four_steps_and_says_why(model, shown):
    assert blocks_by_step(cached(model, profile="standard"), replace(EIGHT, steps=4)) == [ALL] * 4
    assert "too much to be guessed" in shown[-1]


def test_a_sampler_with_two_calls_a_step_gains_too(model):
    job = replace(EIGHT, sampler="heun", steps=12)
    clip, evaluations = sample_counted(cached(model), job)
    assert evaluations < 23 / 1.3
    assert min(clip.decibels_from(sample(model, job))) > 30


def test_three_steps_get_no_skip_and_the_reason(model, shown):
    job = replace(EIGHT, steps=3)
    assert sample(cached(model), job).equals(sample(model, job))
    assert "too much to be guessed" in shown[-1]


@pytest.mark.parametrize("rows", [slice(4, 20), slice(20, None)], ids=["audio", "video"])
def test_either_stream_can_refuse(model, shown, rows):
    def jump(step, hidden):
        hidden[rows] = hidden[rows].roll(step, 1)
        return hidden

    assert blocks_by_step(cached(foreign.disturbed(model, 11, jump), profile="8-step LoRA")) == [ALL] * 8
    assert "changed too fast" in shown[-1]


def unsteady(model, index):
    """Block `index` adds much noise, which the next block takes off again, so that the clip stays as it was."""

    def noise(step, hidden):
        return 100 * torch.randn(hidden.shape, generator=torch.Generator().manual_seed(step)).to(hidden)

    shaken = foreign.disturbed(model, index, lambda step, hidden: hidden + noise(step, hidden))
    options = shaken.model_options["transformer_options"]

    def calm(args, extra):
        sigmas = args["transformer_options"]
        step = int((sigmas["sample_sigmas"] - sigmas["sigmas"][0]).abs().argmin())
        return extra["original_block"]({**args, "img": args["img"] - noise(step, args["img"])})

    options["patches_replace"]["dit"]["double_block", index + 1] = calm
    return shaken


def test_a_span_with_an_unsteady_block_is_not_reused(model, shown):
    assert blocks_by_step(cached(unsteady(model, 10), profile="8-step LoRA")) == [ALL] * 8
    assert "changed too much from step to step" in shown[-1]


def test_a_step_is_shortened_for_all_conditions_or_for_none(model):
    def shake_the_negative(args, extra):
        hidden, options = extra["original_block"](args)["img"], args["transformer_options"]
        jolted = options["cond_or_uncond"] == [1] and options["sigmas"] < 0.999
        return {"img": hidden.roll(1, 1) if jolted else hidden}

    job, shaken = replace(EIGHT, cfg=3.0, steps=12), model.clone()
    shaken.set_model_patch_replace(shake_the_negative, "dit", "double_block", 11)
    calm, rough = (blocks_by_step(cached(base), job) for base in (model, shaken))
    assert (calm[2], rough[2]) == (EDGES * 2, ALL * 2)
    assert all(ran in (EDGES * 2, ALL * 2) for ran in calm + rough)


def test_only_executed_blocks_are_prefetched_and_in_order(model):
    with dynamic_vram(model) as (dynamic, events):
        ran = [index for step in blocks_by_step(cached(dynamic)) for index in step]
    assert len(ran) == 6 * 12 + 2 * 2
    assert events == [(event, index) for index in ran for event in ("fetch", "run", "release")]


def test_the_gpu_is_refused_for_a_model_on_the_cpu(model):
    on_cpu = model.clone()
    on_cpu.load_device = torch.device("cpu")
    with pytest.raises(ValueError, match="GPU"):
        cached(on_cpu, cache_device="gpu")


@pytest.mark.card
def test_host_memory_gives_the_same_clip_and_is_released(model, shown):
    import comfy.model_management

    on_gpu = sample(cached(model, cache_device="gpu"), EIGHT)
    pinned = comfy.model_management.TOTAL_PINNED_MEMORY
    assert sample(cached(model, cache_device="cpu"), EIGHT).equals(on_gpu)
    assert "of RAM" in shown[-1]
    assert pinned == comfy.model_management.TOTAL_PINNED_MEMORY
