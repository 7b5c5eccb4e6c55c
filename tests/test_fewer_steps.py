"""Neither cache may be behind simply sampling fewer steps. This is a seeded part of `hatch run bench sweep`."""

import random
from functools import partial

import pytest

from h3_kit import host, judge, miniature, weights
from h3_kit.bench import sweep
from h3_kit.bench.fidelity import TOLERATED_LOSS
from h3_kit.sampling import Job, Shape, sample, sample_counted
from h3_kit.stack import CACHES, wired

MINIATURES = (miniature.MINIATURE, miniature.HELD_OUT)
_draw = random.Random(0).choice
# The cells where release 0.1.0 lost on some model, and a few drawn from all.
CELLS = [
    *(("res_multistep, simple", steps, _draw(MINIATURES)) for steps in (5, 6, 12)),
    *(("euler, beta", steps, _draw(MINIATURES)) for steps in (6, 8)),
    *((_draw(list(sweep.SET_UPS)), _draw(sweep.STEPS), _draw(MINIATURES)) for _ in range(4)),
    ("euler, 5% noise", 20, miniature.HELD_OUT),
    ("res_multistep, 14×14", 8, miniature.MINIATURE),
    ("euler, CFG 3", 7, miniature.HELD_OUT),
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
def test_six_steps_at_a_size_that_no_miniature_has_seen_are_stocks(model, cache):
    # Two skips left this sound up to 5 dB behind 4 plain steps.
    job = Job(sampler="euler", steps=6, shape=Shape(2, 14, 14, 8))
    assert sample(wired(model, [cache]), job).equals(sample(model, job))


def test_on_real_photographs_whose_first_steps_are_rough_none_of_eight_is_skipped():
    try:
        model = judge.load()
    except host.UsageError as error:
        pytest.skip(str(error))
    job = Job(seed=101, steps=8, sampler="euler", shape=judge.SHAPE)
    assert sample_counted(wired(model, names=["cache"]), job)[1] == 8
