import itertools
from dataclasses import replace

import pytest
import torch

from h3_cache.hold import Held
from h3_cache.settings import CacheSettings
from h3_kit.sampling import sample, sample_counted
from h3_kit.summaries import collected_facts
from h3_kit.survival import SHORT


def test_hold_accumulates_the_change_since_the_last_computed_step():
    held, settings = Held("condition", 4, torch.ones(100)), CacheSettings(max_steps=10)
    assert [held.decide(settings, step, 20, torch.full((100,), 1.03)).skip for step in (5, 6)] == [True, False]


def test_hold_judges_both_streams_together_as_the_original_does():
    audio_moved = torch.cat([torch.ones(98), torch.full((2,), 1.5)])
    assert Held("condition", 4, torch.ones(100)).decide(CacheSettings(), 5, 20, audio_moved).skip


@pytest.mark.parametrize(
    "change", [{}, {"sampler": "euler"}, {"cfg": 2.0}, {"scheduler": "karras"}, {"sampler": "euler_ancestral"}], ids=str
)
def test_hold_advises_forecast_only_where_that_skips(shallow, cached, shown, change):
    job, restless, calls = replace(SHORT, steps=8, **change), shallow.clone(), itertools.count()
    restless.set_model_unet_function_wrapper(lambda run, a: run(a["input"] + next(calls) ** 2, a["timestep"], **a["c"]))
    sample(cached(restless, reuse="hold"), job)
    assert "No step was skipped" in shown[-1]
    advised = "set reuse to forecast" in shown[-1]
    sample(cached(shallow), job)
    assert advised == ("Skipped 2 of 8" in shown[-1])


def test_an_empty_window_is_refused(model, cached):
    with pytest.raises(ValueError, match="window is empty"):
        cached(model, start_percent=0.8, end_percent=0.2)


def test_hold_stands_down_for_a_sampler_that_calls_the_model_between_its_steps(small_model, cached, shown):
    held, job = cached(small_model, reuse="hold", reuse_threshold=1), replace(SHORT, steps=6, sampler="dpm_2")
    assert sample(held, job).equals(sample(small_model, job))
    assert "switched itself off: this sampler calls the model between its steps" in shown[-1]
    assert sample_counted(held, replace(job, sampler="euler"))[1] < job.steps


def test_hold_counts_each_step_of_a_sampler_that_restarts(shallow, cached, shown):
    from comfy.k_diffusion.sampling import sample_euler
    from comfy.samplers import KSAMPLER

    def restarting(guide, x, sigmas, **rest):
        return sample_euler(guide, sample_euler(guide, x, sigmas[:7], **rest), sigmas[1:], **rest)

    job = replace(SHORT, steps=8, sampler=KSAMPLER(restarting))
    with collected_facts() as facts:
        _, evaluations = sample_counted(cached(shallow, reuse="hold", reuse_threshold=0.5), job)
    assert facts[-1]["evaluations"] == evaluations < 13
    assert f"Skipped {13 - evaluations:.0f} of 13 steps" in shown[-1]
