"""The advice of H3 Low VRAM and H3 Attention Chunking."""

import re
from dataclasses import replace

import torch

from h3_kit import foreign, weights
from h3_kit.advice import SetUp, node_class
from h3_kit.sampling import Job, Shape, guider, sample_guider

JOB = Job(steps=1, shape=Shape(2, 40, 40, 4))
GUIDER_NODE = "H3 Attention Chunking"
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def model():
    return weights.random_model(weights.Widths(224, 7, 32, 512), 1)


def too_small_for_whole_blocks(stock):
    """Memory runs out where the MLP is given the whole clip."""

    def refuse(_module, inputs):
        if len(inputs[0]) > JOB.shape.rows:
            raise torch.OutOfMemoryError("CUDA out of memory")

    stock.model.diffusion_model.blocks[0].mlp.fc2.register_forward_pre_hook(refuse)
    return stock


def through_the_guider(set_up, stock):
    chunking = node_class(GUIDER_NODE).execute(guider(stock, set_up.job), **set_up.nodes[GUIDER_NODE])
    return sample_guider(chunking.result[0], set_up.job)


def set_ups(random):
    tokens = random.choice([1024, 4096, 8192])
    on_model = SetUp({"H3 Low VRAM": {"memory_mode": "normal", "chunk_tokens": tokens}}, JOB, ("lower peak",), model)
    on_guider = replace(on_model, nodes={GUIDER_NODE: {"requested_memory_mode": "normal"}}, sample=through_the_guider)
    theirs = {"the node that sets h3_kit.foreign.soft_attention": foreign.replaced_attention}
    chunked = {"H3 Low VRAM": {"memory_mode": "low_vram"}}
    return {
        "normal": on_model,
        "normal, on a guider": on_guider,
        "out of memory": replace(on_model, model=lambda: too_small_for_whole_blocks(model())),
        "out of memory, on a guider": replace(on_guider, model=lambda: too_small_for_whole_blocks(model())),
        "another pack's attention": replace(on_model, nodes=theirs | chunked),
        "a block that is given its attention": replace(
            on_model, nodes={"sparse": foreign.own_attention} | chunked, promises=()
        ),
    }


def peak(outcome):
    number, unit = re.search(r"Peak: ([\d.]+) (\w+)", outcome.texts[-1]).groups()
    return float(number) * UNITS[unit]


def lower_peak(advice, before, after):
    assert after.error is None
    assert before.error or peak(after) < 0.9 * peak(before)
    assert advice.action != "remove" or abs(peak(after) / advice.amount - 1) < 0.05


PROMISES = {"lower peak": lower_peak}
