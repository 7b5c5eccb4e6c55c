"""H3 Strict Attention's advice."""

import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from h3_kit import foreign, sampling, weights
from h3_kit.advice import SMALL, SetUp, node_class, wire

STRICT = "H3 Strict Attention"


def small():
    return weights.random_model(weights.SMALL, 1)


def earlier_runs():
    return sys.modules[node_class(STRICT).__module__].EARLIER_RUNS


@contextmanager
def no_earlier_segment():
    with mock.patch.dict(earlier_runs().settings, clear=True):
        yield


def as_the_next_segment(set_up, model):
    """A film's segments run on split, then on sub_quad, and then on what that one's receipt advises."""
    earlier = ["split"] if set_up.nodes[STRICT]["mode"] == "sub_quad" else ["split", "sub_quad"]
    with mock.patch.object(sys.modules[node_class(STRICT).__module__].Reporter, "show"):
        for mode in earlier:
            sampling.sample(node_class(STRICT).execute(model, mode).result[0], set_up.job)
    return sampling.sample(wire(set_up, model), set_up.job)


def set_ups(random):
    job = replace(SMALL, steps=2, seed=random.randrange(100))

    def set_up(nodes, *promises, job=job, **more):
        return SetUp(nodes, job, promises, small, no_earlier_segment, **more)

    sparse = {"mode": "sparse", "sparse_from_rows": 0, "max_sparse_error": random.randint(10, 30) / 100}
    return {
        "fastest": set_up({STRICT: {"mode": "fastest"}}, "repeats the run"),
        "no backend is accurate enough": set_up({STRICT: {"mode": "fastest", "max_error": 0.0}}, "runs"),
        "another mode than the last segment's": set_up(
            {STRICT: {"mode": "sub_quad"}}, "matches the last", sample=as_the_next_segment
        ),
        "an override before it": set_up({"theirs": foreign.attention_override, STRICT: {}}, "runs"),
        "a replaced attention": set_up({STRICT: {}, "theirs": foreign.replaced_attention}, "runs"),
        "sparse": set_up({STRICT: sparse}, "leaves out less", job=replace(job, shape=sampling.Shape(4, 24, 24, 8))),
        "sparse on a short clip": set_up({STRICT: {"mode": "sparse"}}),
    }


def runs(advice, before, after):
    assert after.error is None


def repeats_the_run(advice, before, after):
    assert after.clip.equals(before.clip)


def matches_the_last(advice, before, after):
    wanted = re.search(r"previous run \((\w+)\)", before.texts[-1])[1]
    assert f"matches earlier ones (fingerprint {wanted})" in after.texts[-1]
    assert after.advice == []


def leaves_out_less(advice, before, after):
    then, now = (int(re.search(r"Left out (\d+)%", outcome.texts[-1])[1]) for outcome in (before, after))
    assert now < then


PROMISES = {
    "runs": runs,
    "repeats the run": repeats_the_run,
    "matches the last": matches_the_last,
    "leaves out less": leaves_out_less,
}
