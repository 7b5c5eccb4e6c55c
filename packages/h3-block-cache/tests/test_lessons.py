"""What the cache learns from a step that H3 Resume answers from disk."""

from types import SimpleNamespace

import torch

from h3_block_cache._common.caching.skip_plan import Verdict
from h3_block_cache._common.model.schedule import Schedule
from h3_block_cache._common.run.storage import Store
from h3_block_cache.cache import BlockCache

SCHEDULE, NET = Schedule.even(20), SimpleNamespace(blocks=[None] * 10, patch_size=(1, 2, 2))
LATENTS = [torch.zeros(1, 1, 1, 4, 4), torch.zeros(1, 1, 2, 2)]
CALL = {"net": NET, "latents": LATENTS, "timestep": torch.ones(1, device="meta"), "options": {}}  # as on a GPU


def new_cache():
    return BlockCache("auto", "", SimpleNamespace(schedule=SCHEDULE, net=NET, options={"wrappers": {}}), Store("auto"))


def begin(cache, step):
    cache.begin_step(SCHEDULE, step, Verdict(False, ""), later_skips=3)


def compute(cache, step):
    begin(cache, step)
    cache.before_call(CALL)
    cache.before_block(CALL, cache.span.start, {"img": torch.zeros(10, 8)})
    cache.after_block(CALL, cache.span[-1], {}, {"img": torch.full((10, 8), 10.0**step)})


def test_a_relearnt_step_is_compared_with_the_next_as_a_computed_one_is_though_the_model_is_on_another_device():
    whole, resumed = new_cache(), new_cache()
    compute(whole, 0)
    begin(resumed, 0)
    resumed.relearn(CALL, whole.lesson(CALL))
    for cache in (whole, resumed):
        compute(cache, 1)
    assert resumed.objection(2) == whole.objection(2)
    assert resumed.objection(2).figures == "drift 9.00"
