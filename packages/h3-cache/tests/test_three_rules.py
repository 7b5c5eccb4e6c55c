"""No more evaluations than stock, no skip before an audit, and other nodes see each step once, in order."""

from dataclasses import replace

import pytest
import torch
from comfy.samplers import SAMPLER_NAMES

from h3_kit import foreign, guidance, sampling
from h3_kit.sampling import DUAL_CLOCK, Shape, blocks_run, conditioning, guider, sample, sample_counted, sample_guider
from h3_kit.stack import wired
from h3_kit.survival import JOBS, SHORT

TINY = replace(SHORT, shape=Shape(1, 4, 4, 2), steps=8)


def watched_run(model, job):
    """The clip, and what each kind of node saw, in order."""
    seen, clone = {"guider": [], "guidance": [], "callback": [], "model": []}, model.clone()

    def note(kind, sigma_of):
        return lambda run, *args, **kwargs: seen[kind].append(float(sigma_of(args))) or run(*args, **kwargs)

    clone.add_wrapper_with_key("predict_noise", "watch", note("guider", lambda args: args[1]))
    clone.add_wrapper_with_key("calc_cond_batch", "watch", note("model", lambda args: args[3]))
    clone.set_model_sampler_post_cfg_function(lambda a: seen["guidance"].append(float(a["sigma"])) or a["denoised"])
    return sample(clone, job, seen["callback"].append), seen


@pytest.mark.parametrize("sampler", [*SAMPLER_NAMES, DUAL_CLOCK])
def test_with_every_sampler(small_model, cached, shown, sampler):
    """The highest threshold makes the cache skip all that it can, even on random weights."""
    job = replace(TINY, sampler=sampler)
    stock, stock_seen = watched_run(small_model, job)
    clip, seen = watched_run(cached(small_model, reuse_threshold=1, start_percent=0), job)
    computed, all_calls = seen.pop("model"), stock_seen.pop("model")
    assert seen == stock_seen
    remaining = iter(all_calls)
    assert all(sigma in remaining for sigma in computed)  # a part of stock's calls, in their order
    assert computed[:2] == all_calls[:2]
    assert clip.equals(stock) == (computed == all_calls) == ("No step was skipped" in shown[-1])
    if sampler in ("euler", "res_multistep", "heun", "ipndm", DUAL_CLOCK):
        assert computed != all_calls


@pytest.mark.parametrize("name", guidance.REMEMBERING)
@pytest.mark.parametrize("cache", ["cache", "block cache"])
def test_with_guidance_that_remembers(shallow, cache, name):
    def run(sampled):
        with blocks_run(shallow) as ran:
            return sample_guider(guidance.REMEMBERING[name](sampled, job, seen := []), job), len(ran), seen

    job = replace(SHORT, steps=20 if "ten calls" in name else 12)
    (stock, stock_blocks, stock_seen), (clip, blocks, seen) = run(shallow), run(wired(shallow, [cache]))
    assert seen == stock_seen
    assert blocks < stock_blocks
    assert min(clip.decibels_from(stock)) > 28


def test_guidance_that_counts_its_calls_costs_no_skip(model, cached):
    counting = guidance.after_cfg(lambda denoised, calls: denoised * (1 + 0.001 * calls))
    with blocks_run(model) as ran:
        clip = sample_guider(counting(cached(model), SHORT, []), SHORT)
    assert len(ran) == 12 * 12
    assert min(clip.decibels_from(sample_guider(counting(model, SHORT, []), SHORT))) > 30


def test_a_mask_function_sees_each_step_once(model, cached):
    def run(sampled):
        def fading(sigma, mask, extra_options):
            seen.append(float(sigma))
            return mask * (1 - 0.01 * len(seen))

        clone, seen = sampled.clone(), []
        clone.set_model_denoise_mask_function(fading)
        return *sample_counted(clone, JOBS["denoise mask"]), seen

    (stock, _, stock_seen), (clip, evaluations, seen) = run(model), run(cached(model))
    assert (seen, evaluations < 16) == (stock_seen, True)
    assert min(clip.decibels_from(stock)) > 30


def test_a_hooks_keyframes_move_forward_as_in_a_stock_run(model, cached):
    import comfy.hooks
    from comfy_extras.nodes_hooks import CreateHookKeyframe

    def run(sampled):
        hooks = comfy.hooks.create_hook_lora(foreign.adapter_state(model), 1.0, 0.0)
        (keyframes,) = CreateHookKeyframe().create_hook_keyframe(0.0, 0.0)
        (keyframes,) = CreateHookKeyframe().create_hook_keyframe(1.0, 0.33, keyframes)
        hooks.set_keyframes_on_hooks(keyframes)
        strengths, clone = {}, sampled.clone()

        def note(executor, x, sigma, *args, **kwargs):
            strengths[float(sigma)] = hooks.hooks[0].strength
            return executor(x, sigma, *args, **kwargs)

        clone.add_wrapper_with_key("apply_model", "note", note)
        chosen = guider(clone, SHORT)
        chosen.set_conds(conditioning(model, SHORT.prompt, hooks=hooks))
        return sample_guider(chosen, SHORT), strengths

    (stock, stock_strengths), (clip, strengths) = run(model), run(cached(model))
    assert set(strengths.values()) == {0, 1}
    assert strengths.items() < stock_strengths.items()
    assert min(clip.decibels_from(stock)) > 25


@pytest.mark.parametrize("cache", ["cache", "block cache"])
def test_a_skip_that_turns_out_badly_stays_and_ends_the_skipping(model, shown, cache):
    jolted = foreign.disturbed(model, 11, lambda step, hidden: hidden if step < 3 else hidden.roll(1, 1))
    _, evaluations = sample_counted(wired(jolted, [cache]), SHORT)
    assert 19 <= evaluations < 20
    assert "switched itself off: a guess turned out much further off than expected" in shown[-1].splitlines()[1]
    assert " steps: 3." in shown[-1]


def computed_by_two_processes(make_guider):
    """The sigmas at which each ran the model. Two threads stand for two GPUs."""
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from h3_cache._common.node.report import Reporter
    from h3_cache.patch import apply_cache
    from h3_cache.settings import CacheSettings
    from h3_kit import miniature, weights

    values, both_there, turn = [0.0, 0.0], threading.Barrier(2, timeout=60), threading.Lock()

    def process(rank):
        def agree(value):
            values[rank] = value
            turn.release()
            both_there.wait()
            largest = max(values)
            both_there.wait()
            turn.acquire()
            return largest

        with turn:  # The host is not made for two runs at once.
            own, computed = (
                apply_cache(weights.load(miniature.checkpoint()), CacheSettings(), Reporter("Cache"), agree),
                [],
            )
            own.add_wrapper_with_key(
                "calc_cond_batch", "watch", lambda run, *a: computed.append(float(a[3])) or run(*a)
            )
            sample_guider(make_guider(own, rank), SHORT)
            return computed

    with ThreadPoolExecutor(2) as pool:
        return pool.map(process, range(2))


def test_processes_whose_answers_differ_skip_the_same_steps():
    """One alone has a jolt, after which it would stop skipping and the other go on."""

    def make_guider(model, rank):
        return guider(foreign.disturbed(model, 11, lambda step, hidden: hidden.roll(rank * (step > 4), 1)), SHORT)

    calm, jolted = computed_by_two_processes(make_guider)
    assert calm == jolted
    assert len(calm) == 18


def test_processes_skip_the_same_steps_where_the_prompt_changes_in_one_alone():
    def make_guider(model, rank):
        chosen, parts = guider(model, SHORT), [(0.0, 0.33), (0.33, 1.0)] if rank else [(0.0, 1.0)]
        chosen.set_conds([conditioning(model, SHORT.prompt, start_percent=a, end_percent=b)[0] for a, b in parts])
        return chosen

    steady, changing = computed_by_two_processes(make_guider)
    assert steady == changing
    assert len(steady) < 16


@pytest.mark.parametrize("steps", [8, 20])
def test_previews_of_a_sampler_that_adds_noise_are_as_clean_as_stocks(model, cached, shown, steps):
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    def previews(sampled):
        pictures, start = [], sampling.latent(SHORT)
        with torch.inference_mode():
            guider(sampled, SHORT).sample(
                Noise_RandomNoise(0).generate_noise(start),
                start["samples"],
                comfy.samplers.sampler_object("er_sde"),
                sampling.sigmas(model, replace(SHORT, steps=steps)),
                callback=lambda step, denoised, x, total: pictures.append(denoised.unbind()[0].clone()),
                disable_pbar=True,
                seed=0,
            )
        return [float(picture.diff(dim=-1).std()) for picture in pictures]

    stock, ours = previews(model), previews(cached(model))
    assert "Skipped steps" in shown[-1]
    assert all(grain < 1.25 * stock_grain for grain, stock_grain in zip(ours, stock, strict=True))


def test_a_guider_that_runs_its_sampler_itself_gets_a_reason(shallow, cached, shown):
    from comfy.samplers import CFGGuider, process_conds

    class Own(CFGGuider):
        def inner_sample(self, noise, latent, device, sampler, sigmas, mask, callback, quiet, seed, **shapes):
            self.inner_model.latent_shapes = shapes["latent_shapes"]
            self.conds = process_conds(self.inner_model, noise, self.conds, device, latent, mask, seed, **shapes)
            extra_args = {"model_options": self.model_options, "seed": seed}
            return sampler.sample(self, sigmas, extra_args, callback, noise, latent, mask, quiet)

    def run(sampled):
        own = Own(sampled)
        own.original_conds = guider(shallow, TINY).original_conds
        return sample_guider(own, TINY)

    assert run(cached(shallow)).equals(run(shallow))
    assert "switched itself off: this guider runs its sampler in a way of its own" in shown[-1]
