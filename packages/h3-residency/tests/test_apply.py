"""H3 Apply Policy and H3 Policy Loader: the reserves hold for a run, and only for it."""

import ctypes
import json
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management as management
import comfy.sd
import folder_paths
import pytest
import torch
from comfy.cli_args import args
from comfy_aimdo import control

from h3_common.host.memory import aimdo_headroom
from h3_kit import host, miniature, weights
from h3_kit.bench.residency import applied, dynamic_vram_headroom, fitted, in_mode
from h3_kit.sampling import Job, Shape, sample
from h3_kit.survival import SurvivesExactly
from h3_residency.policies.policy import EXTERNAL, FIXED, REPORT_ONLY, Policy

GIB, AIMDO_DEFAULT = 2**30, 2**28
JOB = Job(steps=2, shape=Shape(1, 4, 4, 4))


def policy(gib=4.0, mode=FIXED, **changes):
    return replace(Policy.make(mode, gib, 0), **changes).signed()


def reserve():
    return management.EXTRA_RESERVED_VRAM


def during(model, read=reserve):
    seen = []
    sample(model, JOB, lambda _: seen.append(read()))
    return seen[-1]


class TestSurvives(SurvivesExactly):
    def patch(self, model):
        return fitted(applied(model, policy()))


@pytest.fixture(scope="module")
def other():
    return weights.random_model(weights.SMALL, 1)


@pytest.fixture(params=["native", "no getter", "getter"])
def headroom(request, monkeypatch):
    """Reads aimdo's headroom. Its real library loads without a GPU; the stand-ins are its Windows and 0.5.3 forms."""
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr(control, "lib", None)
    if request.param == "native":
        if not control.init() or not hasattr(control.lib, "simple_vram_headroom"):
            pytest.skip("comfy-aimdo's library does not load here, or hides its headroom")
        variable = ctypes.c_int64.in_dll(control.lib, "simple_vram_headroom")
        yield lambda: variable.value
        variable.value = AIMDO_DEFAULT
        return
    values = [AIMDO_DEFAULT]
    monkeypatch.setattr(control, "lib", SimpleNamespace(set_simple_vram_headroom=values.append))
    for name, call in (("get_simple_vram_headroom", lambda: values[-1]), ("set_simple_vram_headroom", values.append)):
        if request.param == "getter":
            monkeypatch.setattr(control, name, call, raising=False)
        else:
            monkeypatch.delattr(control, name, raising=False)
    yield lambda: values[-1]


@pytest.fixture
def loader(monkeypatch):
    node = host.pack_node("h3-residency", "H3PacksPolicyLoader")
    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "diffusion_models", ([miniature.WEIGHTS], {".safetensors"})
    )
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return node


def test_the_reserve_is_set_before_the_weights_move_and_only_then(model, monkeypatch):
    before, seen, load = reserve(), [], management.load_models_gpu
    monkeypatch.setattr(management, "load_models_gpu", lambda *a, **k: seen.append(reserve()) or load(*a, **k))
    patched = applied(model, policy(2.5))
    assert reserve() == before
    assert (during(patched), seen, reserve()) == (2.5 * GIB, [2.5 * GIB], before)
    assert during(model) == before


@pytest.mark.parametrize("ending", [None, management.InterruptProcessingException, torch.OutOfMemoryError])
def test_both_reserves_are_set_and_restored(model, headroom, ending):
    before, seen = (reserve(), headroom()), []

    def on_step(_):
        seen.append((reserve(), headroom()))
        if ending:
            raise ending

    with suppress(ending or ()):
        sample(applied(model, policy()), JOB, on_step)
    assert set(seen) == {(4 * GIB, 4 * GIB)}
    assert (reserve(), headroom()) == before


def test_the_users_own_reserve_is_never_lowered(model, headroom, monkeypatch, shown):
    monkeypatch.setattr(args, "reserve_vram", 5.0)
    monkeypatch.setattr(management, "EXTRA_RESERVED_VRAM", 5.0 * GIB)
    control.lib.set_simple_vram_headroom(5 * GIB)
    for asked, expected in ((2.0, 5), (6.0, 6)):
        assert during(applied(model, policy(asked)), lambda: (reserve(), headroom())) == (expected * GIB,) * 2
        assert (reserve(), headroom()) == (5 * GIB, 5 * GIB)
        assert ("never lowered" in shown[-1]) == (asked < 5)


@pytest.mark.parametrize(("inner", "expected"), [(2.0, 4), (6.0, 6)])
def test_a_run_inside_a_run_restores_the_outer_reserves(model, other, headroom, inner, expected):
    patched, before = applied(other, policy(inner)), (reserve(), headroom())

    def nested():
        return during(patched, lambda: (reserve(), headroom())), (reserve(), headroom())

    assert during(applied(model, policy()), nested) == ((expected * GIB,) * 2, (4 * GIB,) * 2)
    assert (reserve(), headroom()) == before


def test_of_two_policies_on_a_model_the_later_applies(model, shown):
    first, before = applied(model, policy(6.0)), reserve()
    second = applied(first, policy(2.0))
    assert "only this later one applies" in shown[-1]
    assert (during(second), during(first), reserve()) == (2 * GIB, 6 * GIB, before)


def test_report_only_changes_nothing(model, headroom, shown):
    before = reserve(), headroom()
    assert during(applied(model, policy(mode=REPORT_ONLY)), lambda: (reserve(), headroom())) == before
    assert "nothing is reserved" in shown[-1]


def test_what_cannot_apply_is_said_and_the_run_goes_on(model, shown):
    assert during(applied(model, policy(minimum_commit_headroom_gib=1e6))) == 4 * GIB
    assert "asks for Dynamic VRAM, which is off" in shown[-1]
    assert "Whatever the clip, the policy asks for" in shown[-1]


@pytest.mark.parametrize(("free", "verdict"), [(GIB, "Fits in "), (1000, "Does not fit in ")])
def test_the_verdict_is_that_of_the_run(model, shown, monkeypatch, free, verdict):
    monkeypatch.setattr(management, "get_free_memory", lambda *_, **__: free)
    assert during(applied(model, policy())) == 4 * GIB
    assert shown[-1].partition("] ")[2].startswith(verdict)
    assert "passed" not in shown[-1]


@pytest.mark.parametrize("clean", [False, True])
def test_only_clean_before_load_unloads_other_models(model, other, clean):
    sample(other, JOB)
    assert during(applied(model, policy(clean_before_load=clean)), lambda: other in management.loaded_models()) != clean


def test_an_installed_low_vram_of_an_earlier_protocol_is_refused_by_name(model, with_chunking, monkeypatch):
    import nodes

    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "H3PacksLowVRAM", SimpleNamespace())
    with pytest.raises(RuntimeError, match=r"too old to work with h3-residency\. Update h3-attn-chunk"):
        applied(model, policy())


def test_the_t8_packs_third_mode_runs(model):
    assert (
        during(applied(model, policy(mode=EXTERNAL, clean_before_load=True, maximum_reserved_gib=0.75))) == 0.75 * GIB
    )


def test_any_order_with_our_other_packs_gives_the_same(model):
    strict = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
    patches = [lambda m: applied(m, policy()), lambda m: in_mode(m, "low_vram"), lambda m: strict.execute(m).result[0]]
    clips, seen = [], []
    for first, second, third in permutations(patches):
        clips.append(sample(third(second(first(model))), JOB, lambda _: seen.append(reserve())))
    assert set(seen) == {4 * GIB}
    assert all(clip.equals(clips[0]) for clip in clips)


def test_a_limit_holds_under_dynamic_vram_on_a_card_that_others_use(small, on_a_card, headroom):
    """comfy-aimdo lets a process fill the card's whole size less the headroom, whatever other programs hold."""
    seen = []
    model = fitted(on_a_card(small, 24 * GIB, 16 * GIB), 6 * GIB)
    wrappers = model.model_options["transformer_options"]["wrappers"]["outer_sample"]
    wrappers["look"] = [lambda executor, noise, *_, **__: seen.append((reserve(), headroom())) or noise]
    sample(model, JOB)
    assert seen == [(10 * GIB + reserve(), 18 * GIB + reserve())]
    assert headroom() == AIMDO_DEFAULT


def test_the_planner_reports_aimdo_when_it_is_active(headroom, monkeypatch):
    monkeypatch.setattr(control, "devctxs", [1, 2])
    monkeypatch.setattr(control.lib, "get_total_vram_usage", lambda context: context * GIB, raising=False)
    report = json.loads(host.pack_node("h3-residency", "H3PacksResidencyStrategy").execute("faster").result[3])
    found = report["telemetry"]["aimdo"]
    assert (found["active"], found["managed_bytes"], headroom()) == (True, 3 * GIB, AIMDO_DEFAULT)
    assert (found["headroom_bytes"], bool(found["reason"])) in ((AIMDO_DEFAULT, False), (None, True))
    assert found["headroom_bytes"] == aimdo_headroom(control)


def test_the_loader_loads_as_the_hosts_does_under_the_policy(loader, monkeypatch):
    import nodes

    name, before, seen, load = miniature.checkpoint().name, reserve(), [], comfy.sd.load_diffusion_model
    theirs = nodes.UNETLoader().load_unet(name, "default")[0]
    monkeypatch.setattr(comfy.sd, "load_diffusion_model", lambda *a, **k: seen.append(reserve()) or load(*a, **k))
    ours = loader.execute(name, vram_policy=policy()).result[0]
    assert (seen, reserve(), during(ours)) == ([4 * GIB], before, 4 * GIB)
    assert sample(ours, JOB).equals(sample(theirs, JOB))
    assert name in loader.define_schema().inputs[0].options


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"unet_name": "absent.safetensors"}, "absent.safetensors"),
        ({"weight_dtype": "int4"}, "weight_dtype"),
        ({"vram_policy": None}, "vram_policy"),
        ({"vram_policy": policy() | {"policy_epoch": 1}}, "fingerprint"),
    ],
)
def test_the_loader_refuses_bad_input_and_leaves_the_reserve(loader, inputs, message):
    before = reserve()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        loader.execute(**{"unet_name": miniature.checkpoint().name, "vram_policy": policy()} | inputs)
    assert reserve() == before


@pytest.mark.gpu
def test_the_reserve_reaches_aimdo_on_a_real_device():
    assert "0.25 GiB before a run with balanced, 4 GiB in it, and 0.25 GiB after" in dynamic_vram_headroom()
