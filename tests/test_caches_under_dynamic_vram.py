"""Under the host's own Dynamic VRAM code a cache gives the clip that it gives without, and moves no skipped weight."""

from collections import Counter
from dataclasses import replace

import pytest

from h3_kit import foreign, prefetch, stack
from h3_kit.sampling import sample
from h3_kit.survival import SHORT

JOBS = {"cache": replace(SHORT, steps=8), "block cache": replace(SHORT, sampler="euler", steps=4)}


@pytest.mark.parametrize(("resident", "beside"), [(True, []), (False, []), (False, ["low VRAM"])])
@pytest.mark.parametrize("cache", stack.CACHES)
def test_a_cache_with_a_merged_lora(shallow, cache, resident, beside):
    job, merged = JOBS[cache], foreign.lora(shallow, strength=0.3)
    expected = sample(stack.wired(merged, [cache]), job)
    with prefetch.dynamic_vram(merged, resident) as (dynamic, trace):
        cached = stack.wired(dynamic, [cache, *beside])
        clips = [sample(cached, job) for _ in range(2)]
    assert all(min(clip.decibels_from(expected)) >= 80 for clip in clips)

    ran = [index for event, index in trace if event == "run"]
    assert len(ran) < 2 * job.steps * len(shallow.model.diffusion_model.blocks)
    assert [index for event, index in trace if event == "fetch"] == ran
    assert Counter(ran) == Counter({index: trace.casts[f"blocks.{index}.mlp.fc1"] for index in set(ran)})
    assert trace.pins == 0
