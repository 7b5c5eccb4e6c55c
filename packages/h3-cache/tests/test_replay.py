"""Replay must be invisible: to the user, to the sampler, and to other nodes."""

import functools
import itertools
import random
import re
from dataclasses import replace

import numpy
import pytest
import torch
from comfy.samplers import KSAMPLER, SAMPLER_NAMES

from h3_common.host.options import add_wrapper
from h3_common.run.declarations import CachedRun, declared
from h3_kit import foreign, sampling
from h3_kit.miniature.clips import EMPTY_PROMPT, PROMPTS
from h3_kit.sampling import DUAL_CLOCK, Shape, blocks_run, conditioning, guider, sample, sample_counted, sample_guider
from h3_kit.survival import JOBS, SHORT, unpatched

EIGHT = replace(SHORT, sampler="euler", steps=8)
GUIDED = replace(SHORT, cfg=1.5)
TINY = Shape(1, 4, 4, 2)


def euler_with(noise):
    """Euler, with `noise(x)` added after each step."""

    def function(model, x, sigmas, extra_args, callback, disable):
        for step, (sigma, after) in enumerate(itertools.pairwise(sigmas)):
            denoised = model(x, sigma.expand(1), **extra_args)
            callback({"x": x, "i": step, "sigma": sigma, "sigma_hat": sigma, "denoised": denoised})
            x = x + (x - denoised) / sigma * (after - sigma) + noise(x)
        return x

    return KSAMPLER(function)


def with_apg(model, momentum):
    from comfy_extras.nodes_apg import APG

    return APG.execute(model, 0.5, 0.0, momentum).result[0]


def test_callbacks_and_the_console_bar_see_each_step_once_and_in_order(small_model, cached, shown, capsys):
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    seen, start = [], sampling.latent(SHORT)
    with torch.inference_mode():
        guider(cached(small_model), SHORT).sample(
            Noise_RandomNoise(0).generate_noise(start),
            start["samples"],
            comfy.samplers.sampler_object("res_multistep"),
            sampling.sigmas(small_model, SHORT),
            callback=lambda step, denoised, x, total: seen.append((step, total)),
            seed=0,
        )
    assert "Skipped 8 of" in shown[-1]
    assert seen == [(step, 20) for step in range(20)]
    bar = capsys.readouterr().err
    assert (bar.count(" 0/20"), "20/20" in bar) == (1, True)


@pytest.mark.parametrize("last", [8, 6])
def test_the_last_preview_is_that_of_the_corrected_run(model, cached, shown, last):
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise, SamplerCustomAdvanced

    def outputs(sampled):
        sampler, sigmas = comfy.samplers.sampler_object("euler"), sampling.sigmas(model, EIGHT)[: last + 1]
        with torch.inference_mode():
            made = SamplerCustomAdvanced.execute(
                Noise_RandomNoise(0), guider(sampled, EIGHT), sampler, sigmas, sampling.latent(EIGHT)
            )
        return [sampling.Clip(*latent["samples"].unbind()) for latent in made.result]

    (result, preview), (_, stock_preview) = outputs(cached(model)), outputs(model)
    assert "Skipped steps" in shown[-1]
    assert min(preview.decibels_from(stock_preview)) > 25
    if last == 8:
        torch.testing.assert_close(preview, result, atol=1e-5, rtol=0)


def test_cancel_works_during_a_replay(model, cached, shown):
    from comfy.model_management import InterruptProcessingException, interrupt_current_processing

    def cancel_in_the_first_replay(x):
        interrupt_current_processing(len(ran) == 12 * 3)
        return 0

    with blocks_run(model) as ran, pytest.raises(InterruptProcessingException):
        sample(cached(model), replace(SHORT, sampler=euler_with(cancel_in_the_first_replay)))
    assert len(ran) == 12 * 3
    assert "stopped early" in shown[-1]


@pytest.mark.parametrize("sampler", SAMPLER_NAMES)
def test_where_the_audits_refuse_each_skip_the_result_is_stocks(small_model, cached, shown, sampler):
    def jumpy():
        """By the call, as some samplers make several between two sigmas."""
        calls = itertools.count()
        return foreign.disturbed(small_model, 0, lambda step, hidden: hidden.roll(next(calls), 1))

    job = replace(SHORT, sampler=sampler, steps=12, shape=TINY)
    assert sample(cached(jumpy()), job).equals(sample(jumpy(), job))
    assert "No step was skipped" in shown[-1]


@pytest.mark.parametrize("sampler", ["euler_cfg_pp", "ipndm", "uni_pc", "heun", "dpm_2", DUAL_CLOCK])
def test_deterministic_samplers_gain_and_stay_close(model, cached, sampler):
    job = replace(SHORT, sampler=sampler, cfg=1.5 if "cfg_pp" in sampler else 1)  # those need a negative prompt
    (stock, stock_cost), (clip, cost) = sample_counted(model, job), sample_counted(cached(model), job)
    assert stock_cost / cost >= (1.69 if sampler == "heun" else 1.5)
    assert min(clip.decibels_from(stock)) > 30


def test_er_sde_gains_with_the_same_noise(model, cached):
    clip, evaluations = sample_counted(cached(model), JOBS["er_sde"])
    assert evaluations <= 16
    assert min(clip.decibels_from(unpatched(model, JOBS["er_sde"]))) >= 22


def test_noise_from_torchs_own_generator_is_drawn_again(shallow, cached):
    job = replace(SHORT, sampler=euler_with(lambda x: 0.002 * torch.randn_like(x)))

    def seeded(sampled):
        return *sample_counted(sampled, job), torch.rand(1)  # the run seeds the generator as it makes its noise

    (stock, _, stock_next), (clip, evaluations, next_number) = seeded(shallow), seeded(cached(shallow))
    assert evaluations < 20
    assert min(clip.decibels_from(stock)) > 30
    assert next_number == stock_next


def test_noise_from_a_samplers_own_generator_is_drawn_again(shallow, cached):
    generator = torch.Generator().manual_seed(1)
    job = replace(SHORT, sampler=euler_with(lambda x: 0.002 * torch.randn(x.shape, generator=generator).to(x)))
    (clip, evaluations), state = sample_counted(cached(shallow), job), generator.get_state()
    generator.manual_seed(1)
    assert min(clip.decibels_from(sample(shallow, job))) > 30
    assert (evaluations < 20, state.equal(generator.get_state())) == (True, True)


@pytest.mark.parametrize("size", [0.002, 2.0], ids=["a little", "too much to skip"])
@pytest.mark.parametrize(
    "seeded",
    [
        lambda: numpy.random.default_rng(1).random,
        lambda: numpy.random.RandomState(1).standard_normal,
        lambda: random.seed(1) or random.random,
    ],
    ids=["NumPy's Generator", "NumPy's RandomState", "Python's own"],
)
def test_noise_from_a_generator_outside_torch_is_drawn_again(shallow, cached, seeded, size):
    def run(sampled):
        draw = seeded()
        sampler = euler_with(lambda x: size * torch.randn(x.shape, generator=torch.manual_seed(int(1e6 * draw()))))
        return *sample_counted(sampled, replace(EIGHT, sampler=sampler)), draw()

    (stock, _, stock_next), (clip, evaluations, next_number) = run(shallow), run(cached(shallow))
    assert next_number == stock_next
    assert (evaluations, clip.equals(stock)) == ((6, False) if size < 1 else (8, True))
    assert min(clip.decibels_from(stock)) > 28


def test_a_sampler_that_does_not_repeat_itself_is_found_out_before_a_skip(small_model, cached, shown):
    _, evaluations = sample_counted(
        cached(small_model), replace(SHORT, sampler=euler_with(lambda x: 0.01 * random.SystemRandom().random()))
    )
    assert evaluations == 20
    assert "does not give the same result twice" in shown[-1]


def test_a_sampler_that_strays_only_in_a_replay_ends_the_skipping(model, cached, shown):
    with blocks_run(model) as ran:
        sample(cached(model), replace(SHORT, sampler=euler_with(lambda x: 0.01 * (len(ran) >= 12 * 3))))
    assert len(ran) == 12 * 19
    assert "does not give the same result twice" in shown[-1]


@pytest.fixture(scope="module")
def under_apg(model, cached):
    """The cached clip and its evaluations. Each run is made once."""

    @functools.cache
    def run(momentum, in_halves):
        return sample_counted(cached(with_apg(model, momentum)), replace(GUIDED, in_halves=in_halves))

    return run


@pytest.mark.parametrize("in_halves", [False, True])
def test_apg_keeps_its_momentum_even_from_one_half_of_a_schedule_to_the_next(model, under_apg, in_halves):
    clip, evaluations = under_apg(0.8, in_halves)
    assert evaluations < 2 * 18
    assert min(clip.decibels_from(sample(with_apg(model, 0.8), replace(GUIDED, in_halves=in_halves)))) > 25


KEEPS_GUESSES = pytest.mark.xfail(
    strict=True, reason="momentum keeps a share of each guess, which no correction reaches, so audits refuse more skips"
)


@pytest.mark.parametrize("in_halves", [False, True])
@pytest.mark.parametrize("momentum", [0.0, -0.5, pytest.param(0.8, marks=KEEPS_GUESSES)])
def test_under_apg_six_steps_of_twenty_are_skipped(under_apg, momentum, in_halves):
    assert under_apg(momentum, in_halves)[1] <= 2 * 14


def test_wrappers_of_the_sampler_and_of_the_model_see_no_rehearsal_and_no_replay(small_model, cached):
    patched, seen = cached(small_model), []
    for kind in ("sampler_sample", "calc_cond_batch", "apply_model", "diffusion_model"):
        patched.add_wrapper_with_key(kind, "theirs", lambda run, *a, kind=kind, **k: seen.append(kind) or run(*a, **k))
    sample(patched, SHORT)
    assert seen == ["sampler_sample", *["calc_cond_batch", "apply_model", "diffusion_model"] * 12]


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_wrapper_of_the_sampler_that_is_added_within_the_run_sees_one_run_of_it(small_model, cached, shown, place):
    """The cache has added its own by then, so one that is added last lies inside it."""
    runs, steps = [], []

    def watch(executor, guider, sigmas, extra_args, callback, *rest):
        runs.append(len(sigmas) - 1)
        return executor(guider, sigmas, extra_args, lambda step, *_: steps.append(step), *rest)

    def add_late(executor, *args, **kwargs):
        options = executor.class_obj.model_options["transformer_options"]
        add_wrapper(options, "sampler_sample", "late", watch, outermost=place == "outside")
        return executor(*args, **kwargs)

    patched = cached(small_model)
    add_wrapper(patched.model_options["transformer_options"], "outer_sample", "theirs", add_late)
    clip = sample(patched, EIGHT)
    assert "Skipped 2 of 8" in shown[-1]
    assert (runs, steps) == ([8], list(range(8)))
    assert clip.equals(sample(cached(small_model), EIGHT))


def test_a_second_call_of_the_sampler_in_one_run_starts_afresh(small_model, cached):
    twice = cached(small_model)
    twice.add_wrapper_with_key("sampler_sample", "twice", lambda executor, *args: [executor(*args) for _ in "12"][1])
    assert sample(twice, SHORT).equals(sample(cached(small_model), SHORT))


def test_chained_segments_are_each_as_if_alone(model, cached):
    patched = cached(model)
    first = sample(patched, SHORT)
    keyframe = {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": first.video[:, :, -1:]}]}
    job = replace(SHORT, seed=1, conditions=keyframe)
    second, evaluations = sample_counted(patched, job)
    assert evaluations <= 13
    assert second.equals(sample(cached(model), job))
    assert min(second.decibels_from(sample(model, job))) > 30


def test_guidance_that_ends_right_after_a_skip_is_corrected_too(model, cached, shown):
    job = replace(SHORT, cfg=3.0, cfg_until=0.12)
    clip = sample(cached(model), job)
    assert "Skipped steps: 3, " in shown[-1]
    assert min(clip.decibels_from(sample(model, job))) > 33


def test_no_step_is_skipped_next_to_a_change_of_prompt(model, cached, shown):
    def in_two_prompts(sampled):
        first = conditioning(model, SHORT.prompt, start_percent=0.0, end_percent=0.33)
        second = conditioning(model, SHORT.prompt._replace(colour="blue"), start_percent=0.33, end_percent=1.0)
        chosen = guider(sampled, SHORT)
        chosen.set_conds(first + second)
        return sample_guider(chosen, SHORT)

    assert min(in_two_prompts(cached(model)).decibels_from(in_two_prompts(model))) > 25
    assert "Skipped steps: 3, 5, 10, " in shown[-1]


def test_guidance_that_evaluates_again_in_some_steps_gets_real_answers_there(model, cached, shown):
    import comfy.samplers

    def with_second_opinion(base):
        def guide(args):
            if not 0.9 < args["sigma"] < 0.97:
                return args["denoised"]
            again = comfy.samplers.calc_cond_batch(
                args["model"], [args["cond"]], args["input"] * 0.9, args["sigma"], args["model_options"]
            )
            return torch.lerp(args["denoised"], again[0], 0.2)

        clone = base.clone()
        clone.set_model_sampler_post_cfg_function(guide)
        return clone

    (stock, stock_cost), (clip, cost) = (sample_counted(with_second_opinion(m), SHORT) for m in (model, cached(model)))
    assert stock_cost / cost > 1.3
    assert min(clip.decibels_from(stock)) > 30


def test_guidance_that_calls_the_model_past_the_conditions_makes_the_cache_stand_down(small_model, cached, shown):
    def past(args):
        condition = args["cond"][0]["model_conds"]
        options = {**args["model_options"]["transformer_options"], "sigmas": args["sigma"]}
        values = {name: value.cond for name, value in condition.items()}
        return args["model"].apply_model(args["input"], args["sigma"], transformer_options=options, **values)

    base = small_model.clone()
    base.set_model_sampler_post_cfg_function(past)
    clip, evaluations = sample_counted(cached(base), EIGHT)
    assert (clip.equals(sample(base, EIGHT)), evaluations) == (True, 16)
    assert "in a way of its own" in shown[-1]


@pytest.mark.parametrize("kind", ["predict_noise", "diffusion_model"])
def test_an_unknown_cache_around_the_model_ends_the_skipping_at_its_first_skip(small_model, cached, shown, kind):
    def with_theirs(base):
        kept = []

        def theirs(executor, *args, **kwargs):
            kept.append(kept[-1] if len(kept) == 5 else executor(*args, **kwargs))
            return list(kept[-1]) if kind == "diffusion_model" else kept[-1]

        clone = base.clone()
        add_wrapper(clone.model_options["transformer_options"], kind, "theirs", theirs)
        return clone

    assert (
        sample_counted(cached(with_theirs(small_model)), SHORT)[1] == {"predict_noise": 17, "diffusion_model": 15}[kind]
    )
    assert "one cache at a time" in shown[-1]


def test_skip_layer_guidance_is_not_taken_for_another_cache(model, cached, shown):
    from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

    guided = SkipLayerGuidanceDiT.execute(model, 1.0, 0.5, 0.7, double_layers="7").result[0]
    (stock, stock_cost), (clip, cost) = sample_counted(guided, SHORT), sample_counted(cached(guided), SHORT)
    assert stock_cost / cost > 1.4
    assert min(clip.decibels_from(stock)) > 25


@pytest.mark.parametrize("kind", ["sampler_sample", "predict_noise"], ids=["callback", "guidance"])
def test_a_node_that_edits_the_latent_keeps_its_effect(small_model, cached, shown, kind):
    def in_a_callback(executor, guider, sigmas, extra_args, callback, *rest):
        return executor(guider, sigmas, extra_args, lambda step, denoised, x, total: x.mul_(0.99), *rest)

    def in_guidance(executor, x, *rest):
        return executor(x.mul_(0.99), *rest)

    def with_editor(base):
        clone = base.clone()
        clone.add_wrapper_with_key(kind, "theirs", in_guidance if kind == "predict_noise" else in_a_callback)
        return clone

    assert sample(cached(with_editor(small_model)), EIGHT).equals(sample(with_editor(small_model), EIGHT))
    assert "changes the latent as the run goes" in shown[-1]


@pytest.mark.parametrize("sigmas", [(0.0,), (1.0, 0.0), (1.0, 0.5, 0.0)])
def test_a_schedule_too_short_to_skip_in_is_stock(model, cached, shown, sigmas):
    job = replace(JOBS["denoise 0.5"], sampler="euler", sigmas=sigmas)
    assert sample(cached(model), job).equals(sample(model, job))
    assert "No step was skipped" in shown[-1]


def test_a_mask_over_the_whole_picture_does_not_hide_a_samplers_noise(small_model, cached, shown):
    masked = JOBS["denoise mask"]
    frozen = masked.mask._replace(video=torch.zeros_like(masked.mask.video))
    sample(cached(small_model), replace(masked, mask=frozen, sampler="euler_ancestral", steps=8))
    assert "so much fresh noise" in shown[-1]


def test_memory_is_declared_for_half_of_a_short_schedule(model, cached, shown):
    patched = cached(model)
    sample(patched, replace(EIGHT, sigmas=tuple(sampling.sigmas(model, replace(EIGHT, steps=12)).tolist()[:7])))
    run = CachedRun(52, 32, 16, hidden=128, itemsize=4, latent_bytes=14336, conditions=1, steps=6, schedule=None)
    kept = float(re.search(r"took ([\d.]+) KiB", shown[-1])[1]) * 1024
    assert kept <= declared(patched.model_options)["h3-cache"]["cache_memory"](run)["kept_bytes"]


@pytest.mark.parametrize("negative_share", [0.002, 1.0])
def test_a_sampler_that_adds_the_whole_guidance_gains_only_while_that_is_gentle(model, cached, shown, negative_share):
    job = replace(SHORT, sampler="res_multistep_cfg_pp", cfg=1.5, seed=101, prompt=PROMPTS[16])

    def guided(sampled, steps=20):
        chosen, positive = guider(sampled, job), conditioning(model, job.prompt)
        negative = torch.lerp(positive[0][0], conditioning(model, EMPTY_PROMPT)[0][0], negative_share)
        chosen.set_conds(positive, [[negative, {}]])
        with blocks_run(model) as ran:
            return sample_guider(chosen, replace(job, steps=steps)), len(ran) // 24

    (stock, _), (clip, cost) = guided(model), guided(cached(model))
    assert (20 / cost >= 1.4) == (negative_share < 1)
    if negative_share == 1:  # two late skips left this sound 7 dB from stock's
        assert clip.equals(stock)
        assert "changed too fast to guess" in shown[-1]
        return
    assert shown[-1].splitlines()[1].startswith("This sampler magnifies small changes")
    fewer = guided(model, cost)[0]
    assert all(a > b for a, b in zip(clip.decibels_from(stock), fewer.decibels_from(stock), strict=True))


@pytest.mark.parametrize("fault", ["sets cfg", "evaluates by itself"])
def test_a_sampler_that_reaches_past_its_guider_is_left_alone(small_model, cached, shown, fault):
    from comfy.samplers import calc_cond_batch

    def function(wrapped, x, sigmas, extra_args, **rest):
        chosen = wrapped.inner_model
        if fault == "sets cfg":
            chosen.cfg *= 0.5
        else:
            conditions = [chosen.conds["positive"]]
            x = (
                x
                + 0.01 * calc_cond_batch(chosen.inner_model, conditions, x, sigmas[:1], extra_args["model_options"])[0]
            )
        return euler_with(lambda x: 0).sampler_function(wrapped, x, sigmas, extra_args, **rest)

    job = replace(EIGHT, shape=TINY, cfg=3.0, sampler=KSAMPLER(function))
    (clip, evaluations), (stock, stock_evaluations) = (
        sample_counted(cached(small_model), job),
        sample_counted(small_model, job),
    )
    assert (clip.equals(stock), evaluations) == (True, stock_evaluations)
    assert "switched itself off: this sampler" in shown[-1]


def test_what_a_sampler_adds_to_the_options_does_not_pile_up_in_replays(small_model, cached, shown):
    def function(wrapped, x, sigmas, extra_args, **rest):
        added = extra_args["model_options"].setdefault("sampler_pre_cfg_function", [])
        added.append(lambda args: seen.append(float(args["sigma"])) or args["conds_out"])
        return euler_with(lambda x: 0).sampler_function(wrapped, x, sigmas, extra_args, **rest)

    seen = []
    sample(cached(small_model), replace(EIGHT, sampler=KSAMPLER(function)))
    assert "Skipped 2 of" in shown[-1]
    assert seen == sampling.sigmas(small_model, EIGHT).tolist()[:-1]
