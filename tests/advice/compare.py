"""H3 Cache Compare's advice, on the host's EasyCache, which gives none of its own."""

import math
import re
from dataclasses import replace

import torch

from h3_cache.tuning import LEVEL_DB
from h3_kit import sampling
from h3_kit.advice import SMALL, SetUp, node_class, wire

COMPARE = "H3 Cache Compare"


def comparing(set_up, model):
    """Gives the stock clip."""
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    job, patches = set_up.job, {title: each for title, each in set_up.nodes.items() if title != COMPARE}
    wired = Noise_RandomNoise(job.seed), sampling.conditioning(model, job.prompt), sampling.sampler_of(job)
    with torch.inference_mode():
        patched = wire(replace(set_up, nodes=patches), model)
        clip = sampling.sigmas(model, job), sampling.latent(job)
        stock, *_ = node_class(COMPARE).execute(model, patched, *wired, *clip, **set_up.nodes[COMPARE]).result
    return sampling.Clip(*stock["samples"].unbind())


def set_ups(random):
    def set_up(threshold, fewer_steps, *promises):
        def cache(model):
            from comfy_extras.nodes_easycache import EasyCacheNode

            return EasyCacheNode.execute(model, threshold, 0.15, 0.95, False).result[0]

        job = replace(SMALL, steps=random.randint(8, 12), seed=random.randrange(100))
        return SetUp({"EasyCache": cache, COMPARE: {"fewer_steps": fewer_steps}}, job, promises, sample=comparing)

    return {
        "without the third run": set_up(0.5, False, "compares with fewer steps"),
        "a cache that loses to fewer steps": set_up(3.0, True, "as close at the same cost"),
        "a cache that skips nothing": set_up(0.0, True),
    }


def figures(outcome, run):
    """The steps, the work, and the closeness of picture and sound in dB, from the report's table."""
    steps, work, _, picture, sound = re.search(rf"^\| {run} \|(.*)\|$", outcome.texts[-1], re.M)[1].split("|")
    return int(steps), float(work), *(-20 * math.log10(float(cell.strip(" %")) / 100) for cell in (picture, sound))


def compares_with_fewer_steps(advice, before, after):
    assert figures(after, "fewer steps")[0] == advice.amount


def as_close_at_the_same_cost(advice, before, after):
    """The next comparison's stock clip is what the user gets without the patch."""
    _, work, *patched = figures(before, "patched")
    assert abs(after.set_up.job.steps - work) <= 0.5
    assert any(plain >= db - LEVEL_DB for plain, db in zip(after.clip.decibels_from(before.clip), patched, strict=True))


PROMISES = {
    "compares with fewer steps": compares_with_fewer_steps,
    "as close at the same cost": as_close_at_the_same_cost,
}
