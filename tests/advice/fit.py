"""H3 Fit's advice, on real H3's sizes where only the plan matters, and on a narrow model that really runs."""

import re
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

from h3_kit import foreign, real_size, sampling, weights
from h3_kit.advice import SetUp, node_class, wire
from h3_kit.bench.residency import NARROW
from h3_kit.sampling import Job, Shape

LOW_VRAM, CHUNKING, STRICT = "H3 Low VRAM", "H3 Attention Chunking", "H3 Strict Attention"
STOPPED = ("fits", "runs anyway")  # what a refusal promises
_REAL_MODEL = cache(real_size.model)


def _start(set_up, model):
    """H3 Attention Chunking goes on the guider."""
    on_model = {title: widgets for title, widgets in set_up.nodes.items() if title != CHUNKING}

    def guider(*inputs):
        made = sampling.guider(*inputs)
        widgets = set_up.nodes.get(CHUNKING)
        return made if widgets is None else node_class(CHUNKING).execute(made, **widgets).result[0]

    real_size.start(wire(SetUp(on_model), model), set_up.job, guider)


def _real(limit, others=(), frames=243, promises=STOPPED, **card):
    nodes = {**dict(others), "H3 Fit": {"memory_limit_gib": limit}}
    job = Job(shape=real_size.shape(1376, 768, frames))
    return SetUp(nodes, job, promises, _REAL_MODEL, partial(real_size.card, 24, **card), _start)


@contextmanager
def _as_a_long_clip_on_a_gpu():
    """Sparse attention is advised only with kitchen's kernels, and at a length that would take a CPU minutes."""
    library = sys.modules[node_class("H3 Fit").__module__].__package__
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys.modules[f"{library}._common.model.attention"], "SPARSE_FROM_ROWS", 0))
        weights_room = sys.modules[f"{library}._common.host.layouts"]
        stack.enter_context(patch.object(weights_room, "kitchen_is_eager", lambda _: False))
        yield


def _sparse_at_any_length(set_up, model):
    nodes = {
        title: {**each, "sparse_from_rows": 0} if title == STRICT else each for title, each in set_up.nodes.items()
    }
    return sampling.sample(wire(replace(set_up, nodes=nodes), model), set_up.job)


def _few_steps(others, promises):
    job, small = Job(steps=2, shape=Shape(4, 24, 24, 8)), partial(weights.random_model, weights.SMALL, 1)
    return SetUp({**others, "H3 Fit": {}}, job, promises, small, _as_a_long_clip_on_a_gpu, _sparse_at_any_length)


def set_ups(random):
    narrow = partial(weights.random_model, NARROW, 1)
    saver = {"the attention node of h3_kit": foreign.replaced_attention}
    return {
        "a limit of 0.004": SetUp({"H3 Fit": {"memory_limit_gib": 0.004}}, Job(steps=1), STOPPED, narrow),
        "a short limit": SetUp(
            {"H3 Fit": {"memory_limit_gib": 0.014}}, Job(steps=1, shape=Shape(12, 16, 20, 65)), STOPPED, narrow
        ),
        "a drawn limit": _real(round(random.uniform(1.8, 2.6), 3), dynamic=False),
        "a mode that is set": _real(6, {LOW_VRAM: {"memory_mode": "normal"}}),
        "a mode that is set on the guider": _real(6, {CHUNKING: {"requested_memory_mode": "normal"}}),
        "a cache on the card": _real(3.5, {"H3 Block Cache": {"cache_device": "gpu"}}),
        "another pack's attention": _real(6, saver),
        "two things in the way": _real(
            6, {**saver, LOW_VRAM: {"memory_mode": "normal"}}, promises=(*STOPPED, "needs less")
        ),
        "few steps": _few_steps({}, ("computes less",)),
        "few steps in chunks": _few_steps({LOW_VRAM: {"memory_mode": "low_vram"}}, ("computes less",)),
    }


def _need(outcome):
    figure, unit = re.search(r"needs ([\d.]+) (.)iB beside the weights", "\n".join(outcome.texts)).groups()
    return float(figure) * 1024 ** " KMG".index(unit)


def fits(advice, before, after):
    if "H3 Fit" in before.set_up.nodes:
        assert after.error is None
        assert re.match(r"\[H3 Fit\] (Probably f|F)its in", after.texts[0])


def needs_less(advice, before, after):
    """One of several changes. With it made, the others are enough."""
    assert _need(after) <= _need(before)
    assert {other.node for other in after.advice if other.promise == "fits"} >= {
        other.node for other in before.advice if other.promise == "needs less" and other != advice
    }


def runs_anyway(advice, before, after):
    assert (before.error is None, after.error) == (False, None)
    assert "Trying anyway" in after.texts[0]


def computes_less(advice, before, after):
    assert after.error is None
    assert int(re.search(r"Left out (\d+)%", "\n".join(after.texts))[1]) > 0
    assert not after.clip.equals(before.clip)


PROMISES = {"fits": fits, "needs less": needs_less, "runs anyway": runs_anyway, "computes less": computes_less}
