"""The plan is made from the model as it is patched, and is never too low."""

import copy
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import comfy.model_management as management
import pytest
import torch
from comfy.weight_adapter.bypass import BypassForwardHook

from h3_common.memory.demand import demand_of
from h3_common.memory.plan import plan_for
from h3_common.node.report import Reporter
from h3_common.run.patch import patch_model
from h3_kit import foreign, host, quantised, weights
from h3_kit.bench import residency as bench
from h3_kit.bench.residency import in_mode, measured, plan, run_peak, watched
from h3_kit.sampling import Clip, Job, Shape, drawn, references, sample
from h3_kit.stack import wired

JOB = Job(steps=1, shape=Shape(3, 26, 34, 20), conditions=references())


def sizes(model):
    return demand_of(model, model.model_options).sizes


@pytest.fixture(scope="module")
def narrow():
    return weights.random_model(bench.NARROW, 1)


@pytest.mark.parametrize("mode", bench.MODES)
@pytest.mark.parametrize("patch", ["bypass LoRA", "attn.forward", "control block", "block replacement"])
def test_the_peak_is_predicted_under_a_patch(narrow, patch, mode):
    model = in_mode(bench.PATCHES[patch](narrow), mode)
    assert 0 <= plan(model, JOB)["predicted_activation_bytes"] / measured(model, JOB) - 1 <= 0.3


def test_the_text_refiner_is_counted_in_its_own_format():
    if not quantised.loadable("w4a8"):
        pytest.skip("this host cannot load W4A8")
    model, plans = watched(in_mode(bench.in_format("w4a8", bench.TWELFTH), "low_vram"))
    peak = run_peak(model, Job(steps=1, shape=Shape(2, 18, 18, 8)))
    assert 0 <= (plans[0]["need_bytes"] - plans[0]["margin_bytes"]) / peak - 1 <= 0.3


@pytest.mark.parametrize("mode", bench.MODES)
def test_a_tiny_clip_peaks_while_a_weight_is_unpacked(mode):
    if not quantised.loadable("w4a8"):
        pytest.skip("this host cannot load W4A8")
    model, job = in_mode(bench.in_format("w4a8", bench.NARROW), mode), Job(steps=1, shape=Shape(1, 6, 8, 2))
    assert 0 <= plan(model, job)["predicted_activation_bytes"] / measured(model, job) - 1 <= 0.3


@pytest.mark.parametrize(("form", "blocks"), [("fp32", 1), ("fp32", 3), ("int8 convrot", 1), ("fp8", 3), ("nvfp4", 1)])
def test_a_short_clip_peaks_while_its_lora_is_merged(form, blocks):
    model, plans = watched(foreign.lora(bench.in_format(form, bench.NARROW, blocks)))
    peak = run_peak(model, Job(steps=1, shape=Shape(1, 8, 8, 4)))
    assert peak <= plans[0]["need_bytes"] <= 1.3 * peak


@pytest.mark.parametrize("mode", bench.MODES)
def test_a_control_network_may_have_another_format_than_the_model(mode):
    model = in_mode(foreign.control_block(bench.in_format("int8 convrot", bench.NARROW)), mode)
    assert 0 <= plan(model, JOB)["predicted_activation_bytes"] / measured(model, JOB) - 1 <= 0.3


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        (foreign.replaced_attention, "another pack's attention"),
        (foreign.attention_override, "another pack's attention"),
        (foreign.control_block, "ControlPatch"),
        (foreign.block_replacement, "steer"),
        (lambda model: foreign.bypass_lora(model, "lokr"), "bypass adapter"),
        (foreign.compiled, "patch of the model"),
    ],
)
def test_what_cannot_be_counted_is_named_beside_the_verdict(small, shown, patch, named):
    report = plan(patch(small), JOB)
    assert any(named in note for note in report["notes"])
    assert "] Probably fits" in shown[-1]
    assert "Not counted: " in shown[-1].splitlines()[0]


@pytest.mark.parametrize("patch", [foreign.lora, foreign.bypass_lora, lambda m: wired(m, ["strict", "cache"])])
def test_what_is_counted_leaves_a_plain_verdict(small, shown, patch):
    assert plan(patch(small), JOB)["uncounted"] == []
    assert "] Fits" in shown[-1]


@pytest.mark.parametrize("patch", [foreign.bypass_lora, foreign.replaced_attention])
def test_a_patch_counts_for_its_own_clone_whichever_is_loaded(small, patch):
    patched = patch(small)
    expected = sizes(small), sizes(patched)
    assert expected[0] != expected[1]
    for loaded in (patched, small):
        sample(loaded, Job(steps=1))
        assert (sizes(small), sizes(patched)) == expected


@pytest.mark.parametrize("mode", bench.MODES)
@pytest.mark.parametrize("kind", ["lokr", "loha", "in place"])
def test_other_bypass_adapters_are_never_counted_too_low(narrow, kind, mode):
    model = in_mode(foreign.bypass_lora(narrow, kind), mode)
    assert plan(model, JOB)["predicted_activation_bytes"] >= measured(model, JOB)


def test_packed_weights_of_another_loader_are_named():
    model = weights.random_model(weights.SMALL, 1)
    down = model.model.diffusion_model.blocks[0].mlp.fc2
    down.weight = torch.nn.Parameter(down.weight.to(torch.uint8), requires_grad=False)
    assert plan(model, JOB)["uncounted"] == ["the memory that your model loader needs to unpack its weights"]


@pytest.mark.parametrize("mode", bench.MODES)
@pytest.mark.parametrize("kernel", ["sub_quad", "split"])
def test_the_strict_packs_workspace_is_counted(narrow, kernel, mode):
    strict = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
    model = in_mode(strict.execute(narrow, kernel).result[0], mode)
    assert 0 <= plan(model, JOB)["predicted_activation_bytes"] / measured(model, JOB) - 1 <= 0.3


def test_a_replacement_counts_as_a_control_only_if_it_holds_a_block_of_its_own(small):
    attended = foreign.replaced_attention(small)
    sample(attended, Job(steps=1))  # leaves the blocks' own methods among the patcher's backups
    blocks = small.model.diffusion_model.blocks

    def holding(held):
        clone = small.clone()
        clone.set_model_patch_replace(lambda args, extra: (held, args)[1], "dit", "double_block", 0)
        return sizes(clone).control, sizes(clone).own_attention

    assert [holding(held) for held in (attended, blocks, blocks[0].attn, [blocks[0]], copy.deepcopy(blocks[0]))] == [
        (0, 0),
        (0, 0),
        (0, 1),
        (0, 1),
        (1, 0),
    ]


def test_an_adapter_that_is_its_own_original_is_no_endless_loop():
    model = weights.random_model(weights.SMALL, 1)
    hook = BypassForwardHook(model.model.diffusion_model.blocks[0].mlp.fc1, SimpleNamespace())
    hook.module.forward = hook.original_forward = hook._bypass_forward
    assert sizes(model).bypassed == ("fc1",)


def _masked(shape):
    start = drawn(shape)
    return {"start": start, "mask": Clip(*map(torch.ones_like, start))}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cfg": 3.0},
        {"sampler": "ipndm"},
        {"sampler": "sa_solver"},
        {"sampler": "dpmpp_2m_sde"},
        _masked(Shape(2, 20, 20, 8)),
    ],
    ids=["usual", "cfg", "short history", "long history", "Brownian noise", "mask"],
)
def test_a_whole_run_keeps_within_its_need(small, settings):
    model, plans = watched(small)
    peak = run_peak(model, Job(steps=6, shape=Shape(2, 20, 20, 8), **settings))
    assert peak <= plans[0]["need_bytes"] <= 1.3 * peak


def test_every_pack_reads_one_plan_whatever_the_order(small, monkeypatch):
    monkeypatch.setattr(management, "get_free_memory", lambda *_, **__: 2**33)
    seen = []

    def reader(name):
        @contextmanager
        def scope(run):
            seen.append({key: value for key, value in plan_for(run).items() if key != "sizes"})
            yield

        return lambda model: patch_model(model, name, Reporter(name), scope)

    patches = [reader("a"), lambda m: in_mode(m, "auto"), lambda m: wired(m, ["cache", "policy"]), bench.fitted]
    for order in itertools.permutations(patches):
        patched = small
        for patch in order:
            patched = patch(patched)
        sample(reader("z")(patched), Job(steps=1, shape=Shape(1, 4, 4, 4)))
    assert seen == [seen[0]] * 48
    assert seen[0]["reserve_bytes"] == 2 * 2**30


@pytest.mark.parametrize("readable", [True, False])
def test_a_plan_has_every_field_that_was_released(small, monkeypatch, readable):
    if not readable:
        monkeypatch.setattr("h3_common.memory.plan.demand_of", None)
    model, plans = watched(small)
    sample(model, Job(steps=1, shape=Shape(1, 4, 4, 4)))
    figures = {f"{name}_bytes" for name in ("reserve", "peak", "need", "margin", "room", "free")}
    others = {"made_for", "mode", "chunk_tokens", "cache_place", "fits", "rows", "sizes", "reason", "uncounted"}
    assert figures | others <= set(plans[0])
    assert (plans[0]["mode"], plans[0]["fits"], plans[0]["need_bytes"] > 0) == ("stock", True, readable)
