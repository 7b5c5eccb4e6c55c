"""Neither cache may be behind simply sampling fewer steps. This is a seeded part of `hatch run bench sweep`."""

import random
import re
import statistics
from dataclasses import replace
from functools import partial

import pytest

from h3_kit import host, judge, miniature, mixture, weights
from h3_kit.bench import sweep
from h3_kit.bench.fidelity import TOLERATED_LOSS
from h3_kit.miniature.clips import EMPTY_PROMPT
from h3_kit.sampling import Job, Shape, sample, sample_counted
from h3_kit.stack import CACHES, wired
from h3_kit.survival import unpatched

_draw = random.Random(0).choice
# Cells where a cache has lost on some model, and a few drawn from all.
CELLS = [
    ("res_multistep, simple", 12, miniature.THIRD),
    ("euler, beta", 10, miniature.THIRD),
    *((_draw(list(sweep.SET_UPS)), _draw(sweep.STEPS), _draw(miniature.NAMES)) for _ in range(3)),
    ("euler, 5% noise", 12, miniature.HELD_OUT),
    ("res_multistep, 14×14", 8, miniature.MINIATURE),
    ("euler, CFG 3, then 1", 8, miniature.MINIATURE),
]
MUST_GAIN = {("euler, simple", 8, miniature.HELD_OUT): 8 / 6.5, ("euler, CFG 3", 12, miniature.MINIATURE): 1.2}


@pytest.mark.parametrize(("set_up", "steps", "name"), [*CELLS, *MUST_GAIN])
def test_no_cache_is_behind_fewer_steps(shown, set_up, steps, name):
    clips = sweep.clips_of(weights.load(miniature.checkpoint(name)), sweep.CLIPS, **sweep.SET_UPS[set_up])
    for cache in CACHES:
        contest = clips.contest(partial(wired, names=[cache]), steps)
        assert contest.lead >= -TOLERATED_LOSS
        assert contest.changed or "No step was skipped" in shown[-1]
        assert steps / contest.cost >= MUST_GAIN.get((set_up, steps, name), 1)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("run", [{"steps": 6}, {"steps": 8, "scheduler": "beta"}, {"steps": 7, "cfg": 3.0}], ids=str)
def test_runs_in_which_skips_left_the_sound_behind_are_stocks(model, cache, run):
    job = Job(sampler="euler", shape=sweep.SHAPE, **run)
    assert sample(wired(model, [cache]), job).equals(unpatched(model, job))


@pytest.mark.parametrize("sampler", ["lms", "ipndm_v"])
def test_no_step_is_skipped_whose_answer_the_last_steps_multiply(shown, sampler):
    """Skips in such steps left the sound 7 dB from stock's. A longer run has earlier steps to skip."""
    model, job = mixture.load(4, 4), Job(sampler=sampler, seed=100, shape=sweep.SHAPE)
    cached, short = wired(model, ["cache"]), replace(job, steps=8)
    assert sample(cached, short).equals(sample(model, short))
    assert "multiplies any error" in shown[-1]
    clip, evaluations = sample_counted(cached, job)
    assert evaluations <= 16
    assert min(clip.decibels_from(sample(model, job))) > 30


def test_a_shortened_step_leaves_an_undecided_sound_as_close_as_a_skipped_one():
    """With no prompt, the miniatures settle on a pitch only in mid-run. The span's guess alone lost 4 dB there."""
    model, lags = weights.load(miniature.checkpoint()), []
    for seed in range(100, 103):
        job = Job(EMPTY_PROMPT, seed, steps=8, shape=Shape(1, 8, 8, 8))
        stock = sample(model, job)
        whole, span = (sample(wired(model, [cache]), job).decibels_from(stock)[1] for cache in CACHES)
        lags.append(whole - span)
    assert statistics.fmean(lags) < 2


def test_the_audit_foresees_that_the_sounds_errors_grow_late_in_the_run(shown):
    """Here each value settles late. On the clock of the steps, the audit expected less than half of the error."""
    cached = host.pack_node("h3-cache", "H3PacksCache").execute(mixture.load(1, 4), verbose=True).result[0]
    sample(cached, Job(sampler="euler", steps=8, shape=Shape(1, 2, 2, 64)))
    risk, tolerance = map(float, re.search(r"step 5: skipped.* risk ([\d.]+) of ([\d.]+)", "\n".join(shown)).groups())
    assert risk / tolerance > 0.5 * int(re.search(r"sound (\d+)%", shown[-1])[1]) / 100


def test_er_sde_skips_later_where_the_clip_is_decided_early(shown):
    """With this seed no group of values tips the other way. With others one does, which no audit foresees."""
    model, job = mixture.load(64, 64), Job(sampler="er_sde", seed=100, shape=Shape(4, 8, 8, 96))
    clip, evaluations = sample_counted(wired(model, ["cache"]), job)
    assert evaluations <= 16
    assert min(clip.decibels_from(sample(model, job))) > 25
    assert "may still be visibly different" in shown[-1]


def test_on_real_photographs_whose_first_steps_are_rough_eight_steps_cost_and_lose_nothing():
    try:
        denoiser = judge.PhotoDenoiser()
    except host.UsageError as error:
        pytest.skip(str(error))
    answers = {}

    def velocity(latent, sigma):
        """Two runs that agree ask the same, and each answer is slow."""
        if (asked := (latent.cpu().numpy().tobytes(), sigma)) not in answers:
            answers[asked] = denoiser.velocity(latent, sigma)
        return answers[asked].clone()

    model = judge.answering(velocity, velocity)
    job = Job(seed=101, steps=8, sampler="euler", shape=judge.SHAPE)
    clip, evaluations = sample_counted(wired(model, names=["cache"]), job)
    assert evaluations == 8
    assert clip.equals(sample(model, job))
