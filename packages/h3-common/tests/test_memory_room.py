"""The parts of the memory room that no single pack's tests cover."""

import copy
from contextlib import nullcontext

import pytest
import torch
from comfy.ldm.minimax import model as h3

from h3_attn_chunk.host.blocks import takes_attention
from h3_common.memory.budget import Scenario
from h3_common.memory.clip import Clip
from h3_common.memory.demand import Demand
from h3_common.model.limits import ANY_KERNEL, Limit
from h3_common.node.report import Reporter
from h3_common.run.patch import patch_model
from h3_common.run.storage import PinnedOffload, Store


@pytest.mark.parametrize("host_does", ["uses it", "drops it", "refuses it"])
def test_whether_a_block_takes_an_attention_is_found_through_a_wrapper(monkeypatch, host_does):
    stock = h3.DiTBlock.forward

    def earlier(block, x, t_emb, segments, rope, transformer_options):
        return stock(block, x, t_emb, segments, rope, transformer_options=transformer_options)

    def later(block, *inputs, transformer_options, attention=None):
        if host_does == "uses it":
            block = copy.copy(block)
            block._modules = {**block._modules, "attn": attention}
        return earlier(block, *inputs, transformer_options)

    forward = earlier if host_does == "refuses it" else later
    monkeypatch.setattr(h3.DiTBlock, "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    assert takes_attention() == (host_does == "uses it")


def test_any_pack_may_declare_its_attention_workspace(model):
    def workspace(**_):
        return 12_345

    patched = patch_model(model, "h3-other", Reporter("Other"), lambda _: nullcontext(), attention_workspace=workspace)
    assert Demand.of(patched, patched.model_options).sizes.workspace is workspace


def test_the_image_model_is_planned_as_a_clip_without_sound(model, monkeypatch):
    net = model.model.diffusion_model
    picture = Clip.of(net, [[1, net.latents_dim, 32, 32]], [(7, {})])
    silent = Scenario.of(model, model.model_options, picture).budget()
    monkeypatch.setattr(net, "audio_latents_dim", None)
    assert picture.rows == 16 * 16 + 7
    assert Scenario.of(model, model.model_options, picture).budget().sampler == silent.sampler


@pytest.mark.parametrize(
    ("limit", "rows", "heads"),
    [
        (Limit(), 299_594, 55),
        (Limit(row_tile=128), 299_520, 56),
        (Limit(row_tile=128), 299_521, 55),
        (ANY_KERNEL, 73_774, 50),
    ],
)
def test_the_heads_that_one_call_can_take(limit, rows, heads):
    assert limit.most_heads(rows, rows, 128) == heads


def test_an_offload_gives_back_what_it_was_given():
    offload, values = PinnedOffload(torch.device("cpu"), torch.float32, 8), torch.arange(6.0)
    offload.copy([offload.pages[:6]], [values])
    offload.wait()
    assert offload.pages[:6].equal(values)
    assert [offload.holds(torch.float32, 8), offload.holds(torch.float32, 9), offload.holds(torch.half, 1)] == [1, 0, 0]
    offload.close()


def test_an_offloaded_name_keeps_its_pages_while_they_are_large_enough(card):
    store, pages = Store("cpu"), []
    for shape in ((4, 4), (2, 3), (5, 5)):
        tensor = torch.rand(shape, device="cuda").T
        store.put("answer", tensor)
        assert store.get("answer").equal(tensor)
        pages.append(store._kept["answer"].offload)
    assert pages[0] is pages[1] is not pages[2]
    assert (store.spilled, store.peak_bytes) == (True, 100)
