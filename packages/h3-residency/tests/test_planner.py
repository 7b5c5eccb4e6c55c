"""H3 Residency Strategy, on the real host."""

import json
import math
import re
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import comfy.model_management as management
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV

from h3_common import host as common_host
from h3_common.node.report import size
from h3_kit import foreign, host, memory, quantised, weights
from h3_kit.bench.residency import TWELFTH, computing_in, in_mode, measured, plan, under_cap
from h3_kit.sampling import Job, Shape, conditioning, drawn, keyframes, latent, references, sample
from h3_residency import strategy as display
from h3_residency import strategy as planner
from h3_residency.job.inputs import clip_of, latent_shapes
from h3_residency.job.lengths import LENGTHS, frames_of, lasting
from h3_residency.wiring import Wiring

GIB = 2**30
JOB = Job(steps=1, shape=Shape(3, 15, 21, 30), conditions=references())


def assert_predicted(model, job):
    assert 0 <= plan(model, job)["predicted_activation_bytes"] / measured(model, job) - 1 <= 0.3


@pytest.mark.parametrize(
    ("strategy", "gib"), [("report_only", 4), ("minimum_memory", 6), ("balanced", 4), ("faster", 2), ("auto", 4)]
)
def test_it_runs_with_nothing_connected(node, strategy, gib):
    policy, reserve, passed, text = node.execute(strategy, 5).result
    report = json.loads(text)
    assert (reserve, type(reserve), policy["fixed_total_reserved_gib"], policy["policy_epoch"]) == (gib, float, gib, 5)
    assert (policy["mode"] == "report_only") == (strategy == "report_only")
    assert (report["policy"], report["current_gate_pass"]) == (policy, passed)
    assert (report["rows"], report["predicted_activation_bytes"]) == (None, None)
    assert "connect model, latent, conditioning" in report["prediction"]["reason"]
    assert "no guarantee" in report["gate"]["note"]


@pytest.mark.parametrize(
    ("strategy", "line"),
    [
        ("faster", "faster asks for 2.0 GiB, so the 5.0 GiB already reserved stays in force."),
        ("minimum_memory", "minimum_memory asks for 6.0 GiB, which takes effect only if a node applies vram_policy."),
        ("report_only", "report_only changes nothing, and recommends 4.0 GiB as a reserve."),
    ],
)
def test_the_node_names_the_reserve_that_would_be_in_force(node, monkeypatch, shown, strategy, line):
    monkeypatch.setattr(management, "EXTRA_RESERVED_VRAM", 5 * GIB)
    node.execute(strategy)
    assert line in shown[-1]


@pytest.mark.parametrize("strategy", ["report_only", "balanced"])
def test_the_report_says_before_the_run_what_of_a_policy_cannot_apply(node, strategy):
    notes = json.loads(node.execute(strategy).result[3])["notes"]
    assert any("asks for Dynamic VRAM, which is off" in note for note in notes) == (strategy != "report_only")


def test_the_bar_and_the_details_show_one_need(small, shown):
    report = plan(small, JOB)
    call, fit = report["predicted_activation_bytes"], report["fit"]
    assert f"needs {size(fit['need_bytes'])} beside the weights, of which {size(call)} is for the" in shown[-1]
    assert f"░ sampling {size(fit['need_bytes'] + fit['resident_weights_bytes'])}" in shown[-1]


def test_the_schema_is_the_contract(node):
    schema = node.define_schema()
    names = ["strategy", "policy_epoch", "model", "clip", "latent", "conditioning", "vae"]
    assert [(entry.id, entry.optional) for entry in schema.inputs] == [(name, name not in names[:2]) for name in names]
    assert schema.inputs[0].options == ["report_only", "minimum_memory", "balanced", "faster", "auto"]
    assert [output.io_type for output in schema.outputs] == ["H3_T8_VRAM_POLICY", "FLOAT", "BOOLEAN", "STRING"]
    assert math.isnan(node.fingerprint_inputs(strategy="auto", policy_epoch=0))


def test_the_original_node_is_replaced(node):
    (found,) = host.prompt_server().node_replace_manager.get_replacement("MiniMaxH3ResidencyStrategyT8Advanced")
    assert (found.new_node_id, found.old_widget_ids) == ("H3PacksResidencyStrategy", ["strategy", "policy_epoch"])
    assert {entry["old_id"] for entry in found.input_mapping} == {"strategy", "policy_epoch", "model", "clip"}


def test_the_reports_first_format_keeps_its_fields(small):
    report = plan(small, JOB)
    assert report["schema"] == "h3_packs.residency_report.v1"
    for section, names in (
        (report, "strategy policy recommended_reserve_gib current_gate_pass gate rows predicted_activation_bytes"),
        (report, "predicted_cache_bytes needed_reserve_gib prediction fit notes telemetry"),
        (report["gate"]["conditions"][0], "name required_bytes available_bytes passed reason"),
        (report["prediction"], "frames text_rows reference_rows audio_rows video_rows memory_mode expected_mode"),
        (report["fit"], "fits need_bytes room_bytes resident_weights_bytes longest_frames smallest_change reason"),
        (report["telemetry"], "device host_ram host_commit host_reserve_bytes aimdo model clip other_models"),
    ):
        assert set(names.split()) <= set(section)


def test_a_report_has_the_same_fields_without_a_prediction(node, small):
    full, bare = plan(small, JOB), json.loads(node.execute().result[3])
    assert [list(bare), list(bare["prediction"]), list(bare["fit"])] == [
        list(full),
        list(full["prediction"]),
        list(full["fit"]),
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_what_cannot_be_read_is_null_with_a_reason(node):
    report = json.loads(node.execute().result[3])
    state = report["telemetry"]
    assert (state["device"]["total_bytes"], state["device"]["free_bytes"]) == (None, None)
    assert "no GPU" in state["device"]["reason"]
    assert (state["aimdo"]["managed_bytes"], state["aimdo"]["reason"]) == (None, "Dynamic VRAM is off")
    assert (state["clip"]["loaded_bytes"], state["clip"]["reason"]) == (None, "clip is not connected")
    assert state["host_ram"]["total_bytes"] >= state["host_ram"]["free_bytes"] > 0
    assert (report["gate"]["conditions"][0]["passed"], report["current_gate_pass"]) == (None, False)


def test_a_text_encoder_without_weights_is_null_with_a_reason(node):
    found = json.loads(node.execute(clip=SimpleNamespace()).result[3])["telemetry"]["clip"]
    assert found["total_bytes"] is None
    assert "SimpleNamespace has no weights" in found["reason"]


def test_a_silent_driver_leaves_the_prediction_without_a_verdict(small, on_a_card, monkeypatch, shown):
    def fail(device):
        raise RuntimeError("device lost")

    model = on_a_card(small, GIB, GIB)
    monkeypatch.setattr(management, "get_total_memory", fail)
    report = plan(model, JOB)
    assert "device lost" in report["telemetry"]["device"]["reason"]
    assert report["predicted_activation_bytes"] > 0
    assert (report["fit"]["fits"], report["current_gate_pass"]) == (None, False)
    assert "No verdict" in shown[-1]


def test_models_are_reported_and_left_as_they_are(node, model, small):
    management.unload_all_models()
    encoder = ModelPatcher(torch.nn.Linear(8, 8), torch.device("cpu"), torch.device("cpu"))
    sample(small, JOB)

    def state():
        return management.EXTRA_RESERVED_VRAM, management.loaded_models(), model.loaded_size(), str(model.model_options)

    inputs = model, SimpleNamespace(patcher=encoder), latent(JOB), conditioning(model, JOB.prompt)
    before, texts = state(), []
    assert memory.survivors(lambda: texts.append(node.execute("auto", 0, *inputs).result[3]), collect=False) == []
    assert state() == before
    found = json.loads(texts[0])["telemetry"]
    assert (found["model"]["loaded_bytes"], found["model"]["total_bytes"]) == (0, model.model_size())
    assert (found["clip"]["total_bytes"], found["clip"]["offload_device"]) == (4 * 72, "cpu")
    assert [(other["loaded_bytes"], other["lowvram_patches"]) for other in found["other_models"]] == [
        (small.model_size(), 0)
    ]


def _video_reference(kind, ticks):
    video, audio = drawn(Shape(2, 4, 6, 5))
    sound = {"audio_latent": audio} if ticks else {}
    sizes = {"latent_t": 2, "latent_h": 4, "latent_w": 6, "ref_audio_t": ticks}
    return {"minimax_refs": [{"kind": kind, "latent": video, **sizes, **sound}]}


def _sounding_keyframe():
    video, audio = drawn(Shape(2, 8, 8, 5))
    frames = 2 if common_host.model.keyframe_rows({"latent": video}, 1)[0] == 2 else 1  # 0.30 takes only one
    return {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": video[:, :, :frames], "audio_latent": audio}]}


@pytest.mark.parametrize(
    "job",
    [
        Job(shape=Shape(1, 7, 9, 3)),
        JOB,
        Job(conditions=keyframes(Shape())),
        Job(conditions=_sounding_keyframe()),
        Job(conditions=_video_reference("video", 0)),
        Job(conditions=_video_reference("video_audio", 5)),
    ],
)
def test_rows_are_those_that_the_blocks_get(small, job):
    seen = []
    watched = small.clone()
    watched.set_model_patch_replace(lambda args, _: seen.append(len(args["img"])) or args, "dit", "double_block", 0)
    sample(watched, replace(job, steps=1))
    assert [plan(small, job)["rows"]] == seen


def test_the_longest_entry_of_a_conditioning_counts(node, small):
    entries = conditioning(small, JOB.prompt) + conditioning(small, JOB.prompt, **JOB.conditions)
    report = json.loads(node.execute(model=small, latent=latent(JOB), conditioning=entries).result[3])
    assert report["rows"] == plan(small, JOB)["rows"]


@pytest.mark.parametrize("frames", [*LENGTHS[:4], 362, LENGTHS[-1]])
def test_lengths_are_those_of_the_hosts_latent_node(small, frames):
    made = EmptyMiniMaxH3LatentAV.execute(64, 32, frames).result[0]
    net = small.model.diffusion_model
    clip = clip_of(net, latent_shapes(net, made), conditioning(small, JOB.prompt))
    assert (frames_of(clip.latent_frames), lasting(clip, frames)) == (frames, clip)


def test_a_long_clip_is_planned_without_a_tensor(node, small):
    job = Job(shape=Shape(107, 48, 84, 603))
    inputs = {"model": small, "latent": latent(job), "conditioning": conditioning(small, job.prompt)}
    assert json.loads(node.execute("auto", **inputs).result[3])["rows"] == 109_062 + 4
    assert memory.peak_bytes(lambda: node.execute("auto", **inputs), torch.device("cpu")) == 0


@pytest.mark.parametrize("mode", ["stock", "normal", "low_vram", "auto"])
@pytest.mark.parametrize(
    ("widths", "dtype", "job"),
    [
        (weights.SMALL, torch.float32, Job(steps=1, shape=Shape(1, 5, 3, 4))),
        (weights.SMALL, torch.float32, Job(steps=1, shape=Shape(4, 30, 36, 90), conditions=references(height=24))),
        (weights.SMALL, torch.float32, Job(steps=1, shape=Shape(1, 4, 4, 900))),
        (weights.SMALL, torch.bfloat16, JOB),
        (TWELFTH, torch.float32, JOB),
    ],
)
def test_the_peak_is_predicted(widths, dtype, job, mode):
    assert_predicted(in_mode(computing_in(dtype, widths), mode, 256), job)


@pytest.mark.parametrize("mode", ["stock", "low_vram"])
def test_the_peak_is_predicted_for_weights_that_are_cast_at_each_use(mode):
    model = weights.random_model(TWELFTH, 1, torch.bfloat16)
    model.set_model_compute_dtype(torch.float32)
    assert_predicted(in_mode(model, mode), Job(steps=1, shape=Shape(3, 20, 16, 15)))  # just over one chunk


@pytest.mark.parametrize("mode", ["stock", "low_vram"])
@pytest.mark.parametrize("name", ["int8", "int8 per channel", "fp8"])
def test_the_peak_is_predicted_for_quantised_weights(name, mode):
    assert_predicted(in_mode(quantised.model(weights.build(weights.SMALL, 1).state_dict(), name), mode), JOB)


@pytest.mark.parametrize("mode", ["stock", "low_vram"])
@pytest.mark.parametrize("kernel", ["attention_sub_quad", "attention_split"])
@pytest.mark.parametrize("other", ["none", "strict", "foreign"])
def test_the_attention_in_force_is_counted(small, monkeypatch, kernel, other, mode):
    for module in (attention, h3):
        monkeypatch.setattr(module, "optimized_attention", getattr(attention, kernel))
    strict = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
    patch = {"strict": lambda model: strict.execute(model).result[0], "foreign": foreign.attention_override}.get(other)
    model = in_mode(patch(small) if patch else small, mode)
    assert_predicted(model, Job(steps=1, shape=Shape(3, 30, 30, 30)))


def test_our_other_packs_count_in_any_order(model):
    cache = host.pack_node("h3-cache", "H3PacksCache")
    reports = []
    for first, second in permutations([lambda m: in_mode(m, "low_vram"), lambda m: cache.execute(m).result[0]]):
        report = plan(second(first(model)), JOB)
        reports.append((report["predicted_activation_bytes"], report["predicted_cache_bytes"], report["policy"]))
    alone = plan(in_mode(model, "low_vram"), JOB)
    assert reports[0] == reports[1]
    assert reports[0][0] == alone["predicted_activation_bytes"] < plan(model, JOB)["predicted_activation_bytes"]
    assert reports[0][1] > alone["predicted_cache_bytes"] == 0


def test_auto_reserves_the_need_and_raises_the_maximum(small, on_a_card):
    reference = {"kind": "video", "latent_t": 1500, "latent_h": 90, "latent_w": 160, "ref_audio_t": 0}
    report = plan(on_a_card(small, 80 * GIB, 80 * GIB), Job(conditions={"minimax_refs": [reference]}))
    policy = report["policy"]
    assert policy["maximum_reserved_gib"] == policy["fixed_total_reserved_gib"] == report["needed_reserve_gib"] > 8
    assert report["predicted_activation_bytes"] < report["needed_reserve_gib"] * GIB


@pytest.mark.parametrize(
    ("free", "commit", "passed"),
    [
        (GIB, 16 * GIB, [True, True, True]),
        (GIB, 16 * GIB - 1024, [True, False, True]),
        (GIB // 2, 16 * GIB, [True, True, False]),
        (GIB // 2 - 1, 16 * GIB, [False, True, False]),
    ],
)
def test_the_gate_holds_the_present_state_and_the_prediction(node, small, on_a_card, free, commit, passed):
    model = on_a_card(small, 8 * GIB, free, commit)
    report = plan(model, JOB)
    assert [each["passed"] for each in report["gate"]["conditions"]] == passed
    assert [each["available_bytes"] for each in report["gate"]["conditions"][:2]] == [free, commit]
    assert report["current_gate_pass"] == all(passed)
    assert node.execute(model=model).result[2] == all(passed[:2])


def test_the_node_shows_a_bar_and_advice_that_works(on_a_card, shown, with_chunking):
    model = on_a_card(weights.random_model(TWELFTH, 1), 4 * GIB, 3 * GIB)
    job = Job(shape=Shape(107, 48, 84, 603))
    fit = plan(model, job)["fit"]
    assert (fit["fits"], fit["smallest_change"]) == (
        False,
        {"strategy": None, "memory_mode": "low_vram", "frames": None},
    )
    for expected in ("May not fit in 4.0 GiB of VRAM", "To make it fit, add H3 Fit", "▓▓▓", "other programs 1.0 GiB"):
        assert expected in shown[-1]
    assert plan(in_mode(model, "low_vram"), job)["fit"]["fits"]
    streaming = plan(in_mode(model, "auto"), job)
    assert (streaming["fit"]["fits"], streaming["prediction"]["expected_mode"]) == (True, "low_vram")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"strategy": "fastest"}, "strategy is 'fastest'.*report_only"),
        ({"policy_epoch": -1}, "policy_epoch"),
        ({"policy_epoch": "1"}, "policy_epoch"),
        ({"model": torch.nn.Linear(1, 1)}, "H3.*Linear"),
        ({"latent": {"samples": torch.zeros(1, 4, 8, 8)}}, r"latent must be.*\[1, 4, 8, 8\]"),
        ({"latent": 3}, "latent must be.*int"),
        ({"conditioning": []}, "conditioning is not"),
        ({"conditioning": [[torch.zeros(1, 77, 768), {}]]}, "conditioning comes from another model's.*a width of 768"),
        ({"clip": SimpleNamespace(cond_stage_model=torch.nn.Linear(1, 1))}, "clip is not MiniMax H3's.*Linear"),
        ({"clip": "qwen"}, "clip is not MiniMax H3's.*str"),
        ({"vae": SimpleNamespace(first_stage_model=torch.nn.Linear(1, 1), latent_channels=4)}, "vae is not.*Linear"),
        ({"conditioning": "a cat"}, "conditioning is not"),
        ({"conditioning": [[torch.zeros(1, 4, 8), {"minimax_refs": [{"kind": "image"}]}]]}, "conditioning.*latent_h"),
    ],
)
def test_bad_input_is_named(node, small, inputs, message):
    good = {"model": small, "latent": latent(JOB), "conditioning": conditioning(small, JOB.prompt)}
    with pytest.raises((ValueError, TypeError), match=message):
        node.execute(**good | inputs)


@pytest.mark.parametrize("commit", [GIB, 32 * GIB])
@pytest.mark.parametrize(("gib", "verdict"), [(40, "Fits in 40.0 GiB"), (1, "Does not fit in 1.0 GiB")])
def test_one_verdict_in_plain_words(small, on_a_card, shown, commit, gib, verdict):
    report = plan(on_a_card(small, gib * GIB, gib * GIB, commit), Job(shape=Shape(107, 48, 84, 603)))
    first, second, *details = shown[-1].partition("] ")[2].splitlines()
    assert first.startswith(verdict)
    assert not re.search(r"\b(hit|span|rows|gate|commit)\b", f"{first} {second}", re.IGNORECASE)
    assert not re.search(r"\b(fits?|passed)\b", " ".join(details).replace("H3 Fit", ""), re.IGNORECASE)
    assert report["recommended_reserve_gib"] <= gib


def _queued(*kinds, applied):
    """A workflow in which the planner takes its model from the loader, and `kinds` come after that."""
    prompt = {
        "1": {"class_type": "H3PacksCache", "inputs": {"model": ["0", 0], "device": "auto"}},
        "2": {"class_type": "H3PacksResidencyStrategy", "inputs": {"model": ["1", 0]}},
        **{kind: {"class_type": kind, "inputs": {"model": ["1", 0]}} for kind in kinds},
    }
    if applied:
        prompt["3"] = {"class_type": "H3PacksApplyPolicy", "inputs": {"vram_policy": ["2", 0]}}
    return Wiring.of(prompt, "2")


@pytest.mark.parametrize(("applied", "line"), [(True, "reserves 6.0 GiB"), (False, "no node takes vram_policy")])
def test_a_reserve_counts_only_if_a_node_applies_it(small, on_a_card, applied, line):
    inputs = on_a_card(small, 8 * GIB, 8 * GIB), None, latent(JOB), conditioning(small, JOB.prompt)
    report = planner.plan("", "minimum_memory", 0, *inputs, wiring=_queued(applied=applied))
    assert (report["fit"]["reserve_in_force_bytes"] == 6 * GIB) == applied
    assert line in display.summary(report)


def test_a_node_that_is_wired_after_the_planner_is_named(small):
    inputs = small, None, latent(JOB), conditioning(small, JOB.prompt)
    report = planner.plan("", "auto", 0, *inputs, wiring=_queued("H3PacksLowVRAM", applied=True))
    assert display.summary(report).splitlines()[1] == "H3 Low VRAM, wired after this node, is not counted."


@pytest.mark.parametrize("model", [3, "1", None])
def test_a_model_input_that_is_no_link_has_no_node_after_it(model):
    prompt = {
        "1": {"class_type": "UNETLoader", "inputs": {}},
        "2": {"class_type": "H3PacksResidencyStrategy", "inputs": {"model": model}},
        "3": {"class_type": "H3PacksLowVRAM", "inputs": {"model": ["1", 0]}},
    }
    assert Wiring.of(prompt, "2").unseen == ()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["stock", "low_vram"])
def test_at_full_width_the_peak_is_predicted_and_a_fit_is_one(mode):
    model = weights.random_model(weights.FULL, 1, torch.bfloat16)
    assert_predicted(in_mode(model, mode), Job(steps=2, shape=Shape(37, 30, 54, 207), conditions=references()))
    assert [row[-1] for row in under_cap(model, 5, mode)] == ["ran"]


@pytest.mark.parametrize(("title", "verdict"), [("H3 Block Cache", "Probably fits in"), ("H3 Low VRAM", "Fits in")])
def test_a_later_node_that_needs_memory_leaves_no_plain_fits(small, title, verdict):
    inputs = small, None, latent(JOB), conditioning(small, JOB.prompt)
    report = planner.plan("", "report_only", 0, *inputs, wiring=Wiring(False, (title,)))
    assert display.summary(report).startswith(verdict)
