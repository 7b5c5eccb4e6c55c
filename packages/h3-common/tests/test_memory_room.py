"""The parts of the memory room that no single pack's tests cover."""

import copy
from contextlib import nullcontext

import pytest
import torch
from comfy.ldm.minimax import model as h3

from h3_attn_chunk.host.modules import takes_attention
from h3_common.memory.demand import demand_of
from h3_common.memory.plan import Scenario, plan_for
from h3_common.memory.sizes import Clip
from h3_common.model.bounds import SOL, CallSize, kernel_workspace
from h3_common.model.limits import ANY_KERNEL, Limit
from h3_common.node.report import Reporter
from h3_common.run.gauge import gauge
from h3_common.run.patch import patch_model
from h3_common.run.storage import PinnedOffload, Store
from h3_kit.sampling import Job, Shape, sample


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
    def workspace(_):
        return 12_345

    patched = patch_model(model, "h3-other", Reporter("Other"), lambda _: nullcontext(), attention_workspace=workspace)
    assert demand_of(patched, patched.model_options).sizes.workspace is workspace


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


@pytest.mark.parametrize("rows", [2048, 15_399, 37_710, 109_062, 299_000])
def test_the_sparse_kernel_is_bounded_by_what_kitchen_plans_for_it(rows):
    compiled = pytest.importorskip("comfy_kitchen.backends.cuda")._C
    if not hasattr(compiled, "sol_attn_plan"):
        pytest.skip("this comfy-kitchen has no compiled sparse kernel")
    planned = compiled.sol_attn_plan(1, rows, 56, token_aug=256)["total"]
    bound = kernel_workspace(SOL, CallSize(56, rows, rows, head_dim=128, itemsize=2))
    assert planned <= bound <= 1.05 * planned


@pytest.mark.parametrize("planner_is", ["absent", "inside", "outside"])
def test_a_pack_reads_the_plan_of_another_wherever_that_is_wired(model, planner_is):
    readings = []

    def measuring(model):
        return patch_model(model, "h3-reader", Reporter("Reader"), lambda run: nullcontext(readings.append(gauge(run))))

    def planning(model):
        return patch_model(model, "h3-planner", Reporter("Planner"), lambda run: nullcontext(plan_for(run)))

    wirings = {"absent": measuring(model), "inside": planning(measuring(model)), "outside": measuring(planning(model))}
    job = Job(steps=1, shape=Shape(1, 4, 4, 4))
    sample(wirings[planner_is], job)
    (reading,) = readings
    assert reading.plan is None if planner_is == "absent" else reading.plan["rows"] > job.shape.rows
