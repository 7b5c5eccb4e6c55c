"""The caches' advice."""

import re
from contextlib import contextmanager
from dataclasses import replace
from sys import modules
from unittest.mock import patch

from h3_kit import foreign, weights
from h3_kit.advice import SetUp, node_class
from h3_kit.survival import SHORT

FOUR = replace(SHORT, sampler="euler", steps=4)


@contextmanager
def any_clip_is_long():
    """Sparse attention is advised from 12,288 rows on, which would take a CPU minutes."""
    pack = node_class("H3 Cache").__module__.rpartition(".")[0]
    with patch.object(modules[f"{pack}._common.model.attention"], "SPARSE_FROM_ROWS", 0):
        yield


def sparse_node(model):
    """The host's BlockSparseAttention, as far as it can be told from other nodes."""
    clone = model.clone()
    clone.add_callback_with_key("on_prepare_state", "block_sparse_attention", lambda *_: None)
    return clone


def shallow():
    return weights.random_model(weights.SMALL, 2)


def jolt(model):
    return foreign.disturbed(model, 11, lambda step, hidden: hidden if step < 3 else hidden.roll(1, 1))


def set_ups(random):
    def cache(promises, widgets=None, **job):
        return SetUp({"H3 Cache": widgets or {}}, replace(FOUR, seed=random.randrange(100), **job), promises)

    def four_steps(nodes, promises=()):
        return SetUp(nodes, replace(FOUR, steps=3), promises, shallow, any_clip_is_long)

    plans = ("plans skips",)
    return {
        "er_sde at 4": cache((), sampler="er_sde"),
        "er_sde at 8": cache((), sampler="er_sde", steps=8),  # it skips as it is
        "euler_ancestral at 8": cache(plans, sampler="euler_ancestral", steps=8),
        "karras": cache(plans, scheduler="karras", steps=10),
        "a late window": cache(plans, {"start_percent": 0.8}, steps=8),
        "a low threshold": cache(plans, {"reuse_threshold": 0.01}, steps=16),
        "turned off": cache(("turns on",), {"reuse_threshold": 0.0}, steps=8),
        "hold": cache(("forecasts",), {"reuse": "hold", "reuse_threshold": 0.5}, steps=8),
        "a bad guess": SetUp({"jolt": jolt, "H3 Cache": {}}, replace(FOUR, steps=12), ("skips fewer",)),
        "a bad guess of blocks": SetUp({"jolt": jolt, "H3 Block Cache": {}}, replace(FOUR, steps=12), ("skips fewer",)),
        "a short run of a long clip": four_steps({"H3 Cache": {}}, ("runs sparse",)),
        "with an override": four_steps({"override": foreign.attention_override, "H3 Cache": {}}),
        "with a replaced attention": four_steps({"H3 Cache": {}, "Sage": foreign.replaced_attention}),
        "with the sparse node": four_steps({"sparse": sparse_node, "H3 Cache": {}}),
        "with Strict Attention": four_steps({"H3 Cache": {}, "H3 Strict Attention": {}}),
    }


def skipped(outcome):
    return sum(int(count) for count in re.findall(r"\] (?:Skipped|Shortened) (\d+) of", "\n".join(outcome.texts)))


def plans_skips(advice, before, after):
    assert skipped(before) < skipped(after) == advice.amount


def skips_fewer(advice, before, after):
    assert after.evaluations > before.evaluations


def turns_on(advice, before, after):
    assert after.evaluations < before.evaluations


def forecasts(advice, before, after):
    assert "The worst guess" in after.texts[-1]


def runs_sparse(advice, before, after):
    assert after.error is None


PROMISES = {
    "plans skips": plans_skips,
    "skips fewer": skips_fewer,
    "turns on": turns_on,
    "forecasts": forecasts,
    "runs sparse": runs_sparse,
}
