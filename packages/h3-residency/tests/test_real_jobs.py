"""Jobs that people run, planned at H3's real size: what stops, what is counted, and what is said."""

import json
import re
from dataclasses import replace
from functools import partial, wraps
from random import Random
from types import SimpleNamespace

import comfy.model_management as management
import comfy.samplers
import comfy_kitchen
import pytest
import torch
from comfy import context_windows
from comfy.hooks import create_hook_lora
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_custom_sampler import DualModelGuider

from h3_common.memory.demand import demand_of
from h3_common.model.attention import SPARSE_FROM_ROWS
from h3_kit import codecs, foreign, real_size, sampling
from h3_kit.bench.real_plans import BLOCK_GIB, block_bytes
from h3_kit.bench.residency import applied, fitted, in_mode, plan, watched
from h3_kit.real_size import GIB, card, reference, shape, start
from h3_kit.sampling import Job, conditioning, latent
from h3_kit.stack import wired
from h3_residency import strategy as planner
from h3_residency._common.host import memory as host_memory
from h3_residency.strategy import STRATEGIES
from h3_residency.wiring import Wiring

TEN_SECONDS = Job(shape=shape(1376, 768, 243))
FIVE_SECONDS = Job(shape=shape(1344, 768, 124))
PICTURE, VIDEO = reference(1344, 768), reference(1344, 768, 124)
pytestmark = pytest.mark.usefixtures("with_chunking")


@pytest.fixture(scope="module")
def real():
    return real_size.model()


@pytest.fixture(scope="module")
def encoder():
    return real_size.text_encoder()


def said(shown, title="H3 Fit", index=0):
    """The lines of a node's summary: by default the first, which H3 Fit gives before the run."""
    return [text.partition("] ")[2] for text in shown if text.startswith(f"[{title}]")][index].splitlines()


def planned(node, model, tokens, *references, job=FIVE_SECONDS, **inputs):
    words = [[torch.zeros(1, tokens, 1).expand(-1, -1, 5376), {"minimax_refs": list(references)}]]
    return json.loads(node.execute(model=model, latent=latent(job), conditioning=words, **inputs).result[3])


def stage(report, name):
    return next(each for each in report["stages"] if each["name"] == name)


def windowed(model, latent_frames):
    """As the host's MiniMaxH3ContextWindows leaves it."""
    schedule = context_windows.get_matching_context_schedule("standard_static")
    clone = model.clone()
    clone.model_options["context_handler"] = context_windows.IndexListContextHandler(
        schedule, context_windows.get_matching_fuse_method("pyramid"), latent_frames, dim=2, causal_window_fix=False
    )
    return clone


def with_sparse_node(model):
    """As the host's BlockSparseAttention leaves it: each slot holds its own block."""
    clone = foreign.attention_override(model)
    clone.add_callback_with_key("on_prepare_state", "block_sparse_attention", lambda *_: None)
    for index, block in enumerate(model.model.diffusion_model.blocks):
        clone.set_model_patch_replace(partial(lambda block, args, extra: args, block), "dit", "double_block", index)
    return clone


@pytest.mark.parametrize(("rows", "gib"), BLOCK_GIB.items())
def test_a_block_needs_what_others_measured_on_a_gpu(rows, gib):
    assert block_bytes(rows) == pytest.approx(gib * GIB, rel=0.002)


def test_a_lean_attention_of_another_pack_is_tried_and_named_as_the_peak(real, shown):
    with card(8):
        start(fitted(foreign.replaced_attention(real)), TEN_SECONDS)
        without = plan(fitted(real), TEN_SECONDS)["fit"]["longest_frames"]
    first, second = said(shown)[:2]
    assert re.match(r"May not fit in 8.0 GiB.*Trying anyway. Not counted: another pack's attention", first)
    assert "remove the attention node of h3_kit" in second
    assert re.search(
        rf"h3_kit needs the most memory\. Without it, .* GiB less, and {without} frames fit in place of 1\d\d\.", second
    )
    assert without > 1000


@pytest.mark.parametrize(("gib", "limit", "cut"), [(7, 0, False), (24, 7, True), (4.5, 0, True)])
def test_an_override_that_may_be_leaner_than_planned_starts_with_the_whole_clip(real, shown, gib, limit, cut):
    model, plans = watched(fitted(foreign.attention_override(real), limit * GIB, "try anyway"))
    with card(gib):
        start(model, TEN_SECONDS)
    assert plans[0]["way"]["last_resort"] == cut
    assert ("in parts only if memory runs out" in said(shown)[1]) != cut


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (h3.Attention, "forward"),
        (h3.MLP, "forward"),
        (h3.DiTBlock, "forward"),
        (h3.MiniMaxH3Model, "_forward"),
        (h3, "optimized_attention"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_patch_of_the_hosts_own_code_is_named_and_tried(real, shown, monkeypatch, holder, name):
    stock = getattr(holder, name)
    monkeypatch.setattr(holder, name, wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs)))
    for gib, verdict in ((24, "Probably fits"), (1, "May not fit")):
        shown.clear()
        with card(gib):
            start(fitted(real), TEN_SECONDS)
        assert re.match(f"{verdict}.*Not counted: another", said(shown)[0])


def test_a_kernel_with_buffers_of_its_own_is_counted(real, monkeypatch):
    """As after --use-sage-attention. Another pack's attention is taken to need as much."""
    with card(24):
        fused, foreign_kernel = (plan(each, FIVE_SECONDS) for each in (real, foreign.attention_override(real)))
        monkeypatch.setitem(attention.REGISTERED_ATTENTION_FUNCTIONS, "sage", h3.optimized_attention)
        sage = plan(real, FIVE_SECONDS)
    peak = "predicted_activation_bytes"
    assert 1.2 * fused[peak] < sage[peak] == foreign_kernel[peak]
    assert sage["uncounted"] == []


@pytest.mark.parametrize(
    "where",
    ["outer_sample", "sampler_sample", "predict_noise", "sampler_calc_cond_batch_function", "guider", "sampler"],
)
def test_a_pack_that_may_sample_in_tiles_is_tried_unless_there_is_a_limit(real, shown, where):
    class Tiling(comfy.samplers.CFGGuider):
        def predict_noise(self, *args, **kwargs):
            raise NotImplementedError

    def guider(*inputs):
        made = sampling.guider(*inputs)
        made.__class__ = Tiling if where == "guider" else type(made)
        return made

    model, job = real.clone(), TEN_SECONDS
    if where == "sampler":
        job = replace(job, sampler=comfy.samplers.KSAMPLER(lambda model, x, *_, **__: x))
    elif where.endswith("function"):
        model.model_options[where] = lambda args: None
    elif where != "guider":
        model.add_wrapper_with_key(where, "tiles", lambda executor, *args, **kwargs: executor(*args, **kwargs))
    with card(1):
        start(fitted(model), job, guider)
    assert re.match("May not fit.*Trying anyway", said(shown)[0])
    with card(24), pytest.raises(RuntimeError, match="does not fit in the limit"):
        start(fitted(model, GIB), job, guider)


def test_a_reference_with_empty_fields_does_not_cost_the_limit(real):
    sound = {"kind": "audio", "ref_audio_t": 40, "latent_t": None, "latent_h": None, "latent_w": None}
    with card(24), pytest.raises(RuntimeError, match="does not fit in the limit"):
        start(fitted(real, GIB), replace(TEN_SECONDS, conditions={"minimax_refs": [sound]}))


def test_an_attention_that_may_prevent_an_overflow_is_never_advised_away(real, shown):
    half = foreign.replaced_attention(real)
    half.set_model_compute_dtype(torch.float16)
    with card(6):
        start(fitted(half), TEN_SECONDS)
    assert "May not fit" in said(shown)[0]
    assert "attention node" not in "".join(said(shown))


def test_a_limit_keeps_its_promise_whatever_is_not_counted(real):
    with card(24), pytest.raises(RuntimeError, match=r"does not fit in the limit of 6\.0 GiB"):
        start(fitted(foreign.replaced_attention(real), 6 * GIB), TEN_SECONDS)


def test_a_job_stops_only_where_the_leanest_call_alone_exceeds_the_card(real, shown):
    with card(2.5):
        assert not plan(fitted(real), TEN_SECONDS)["fit"]["fits"]
        start(fitted(real), TEN_SECONDS)
    assert "Trying anyway" in said(shown)[0]
    with card(1), pytest.raises(RuntimeError, match=r"does not fit in 1\.0 GiB"):
        start(fitted(real), TEN_SECONDS)


def test_a_cache_that_is_short_of_ram_is_tried_and_pinned_weights_count_as_free(real, shown, monkeypatch):
    cached, job = fitted(wired(real, ["block cache"])), Job(shape=shape(1344, 768, 362))
    with card(12, ram_gib=0.25):
        start(cached, job)
        assert re.match("May not fit in the system's RAM.*Trying anyway", said(shown)[0])
    shown.clear()
    monkeypatch.setattr(management, "TOTAL_PINNED_MEMORY", 19 * GIB)
    with card(12, ram_gib=2):
        start(cached, job)
    assert said(shown)[0].startswith("Fits in 12.0 GiB")


def test_context_windows_are_planned_by_the_window(real, shown):
    long = Job(shape=shape(1344, 768, 1127))  # nine windows' worth
    with card(8):
        start(fitted(windowed(real, 37)), long)
        whole, one, windows = (plan(*each) for each in ((real, long), (real, FIVE_SECONDS), (windowed(real, 37), long)))
    assert said(shown)[0].startswith("Fits in 8.0 GiB")
    assert windows["predicted_activation_bytes"] == pytest.approx(one["predicted_activation_bytes"], rel=0.001)
    assert windows["prediction"]["sampler_bytes"] > whole["prediction"]["sampler_bytes"]


def test_a_reference_video_is_encoded_on_24_gb(node, real, encoder):
    with card(24):
        text = stage(planned(node, real, 6 * 1008 + 400, VIDEO, clip=encoder), "text_encoding")
    assert text["fits"]
    assert 3 * GIB < text["need_bytes"] < 6 * GIB


def test_without_dynamic_vram_the_text_encoders_weights_leave_no_room(node, real, encoder):
    for dynamic in (True, False):
        with card(12, dynamic):
            text = stage(planned(node, real, 6 * 1008 + 400, VIDEO, clip=encoder), "text_encoding")
        assert text["fits"] == dynamic


def test_a_doubt_about_the_encoding_hides_no_remedy_for_sampling(node, real, encoder, shown):
    def report(model):
        return planned(node, model, 6 * 1008 + 400, VIDEO, job=TEN_SECONDS, clip=encoder)["fit"]

    with card(12, dynamic=False):
        stock, mended = report(real), report(fitted(real))
    assert (stock["failing_stage"], mended["failing_stage"]) == ("sampling", "text_encoding")
    assert stock["smallest_change"]["memory_mode"] == "low_vram"
    before, after = (said(shown, "H3 Residency Strategy", index) for index in (0, 1))
    assert re.match(r"To make it fit, add H3 Fit\. Text encoding is short of VRAM too", before[1])
    assert after[0].startswith("May not fit in 12.0 GiB of VRAM: text encoding")  # which has run by then


def test_the_vision_tower_without_a_fused_kernel_is_counted(node, real, encoder, monkeypatch):
    large, scores = reference(2048, 2048), 16 * 128**4 * 4  # 16 heads, on 128² patches in fp32
    for fused in (True, False):
        monkeypatch.setattr(management, "pytorch_attention_enabled", lambda fused=fused: fused)
        with card(24):
            text = stage(planned(node, real, 64**2 + 50, large, clip=encoder), "text_encoding")
        assert (text["need_bytes"] > scores, text["fits"]) == (not fused, fused)


def test_a_guiders_second_model_is_counted_and_named(real, shown):
    def dual(model, job):
        prompt = conditioning(model, job.prompt)
        return DualModelGuider.execute(model, prompt, 4.0, real_size.model(), prompt).result[0]

    with card(80):
        start(fitted(real), FIVE_SECONDS)
        start(fitted(real), FIVE_SECONDS, dual)
    alone, both = (float(re.search(r"sampling ([\d.]+) GiB", said(shown, index=i)[2])[1]) for i in (0, 2))
    assert both - alone > real.model_size() / GIB
    assert re.match("Probably fits.*second model", said(shown, index=2)[0])


def test_a_hook_lora_is_named(shown):
    real = real_size.model(int8=False)
    job = replace(FIVE_SECONDS, conditions={"hooks": create_hook_lora({}, 1.0, 0.0)})
    with card(24, dynamic=False):
        start(fitted(real), job)
        assert plan(real, job)["uncounted"] == ["a hook LoRA on the conditioning"]
    assert re.match("Probably fits.*hook LoRA", said(shown)[0])


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_lora_on_packed_weights_is_merged_in_fp32_within_each_call(dynamic):
    packed = real_size.model(int8=False)
    up = packed.model.diffusion_model.blocks[0].mlp.fc1
    up.weight = torch.nn.Parameter(torch.empty(2 * 14336, 5376 // 2, dtype=torch.uint8, device="meta"), False)
    adapted = packed.clone()
    adapted.patches["diffusion_model.blocks.0.mlp.fc1.weight"] = []
    with card(24, dynamic):
        bare, merged = (plan(each, FIVE_SECONDS)["fit"]["need_bytes"] for each in (packed, adapted))
    assert merged - bare >= 3 * 4 * up.in_features * up.out_features


def test_a_placement_that_ignores_the_reserve_is_named(real, monkeypatch):
    monkeypatch.setattr(ModelPatcher, "partially_load", lambda *_, **__: 0)
    with card(24, dynamic=False):
        (entry,) = plan(real, FIVE_SECONDS)["uncounted"]
    assert entry.startswith("another pack's placement of the weights")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": f"anon 1\ninactive_file {GIB}"}, (8, 2)),
        ({"memory.max": "max", "memory.current": GIB, "memory.stat": "inactive_file 0"}, (64, 60)),
        (
            {
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 5 * GIB,
                "memory/memory.stat": "total_inactive_file 0",
            },
            (8, 3),
        ),
        ({}, (64, 60)),
    ],
)
def test_a_containers_limit_is_the_systems_ram(tmp_path, monkeypatch, files, expected):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    with card(24, ram_gib=60):
        monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
        assert host_memory.system_ram() == tuple(gib * GIB for gib in expected)


def test_the_planner_says_what_the_references_cost(node, real, shown):
    with card(48):
        report = planned(node, real, 400 + 8 * 1008 + 64, PICTURE, dict(PICTURE), VIDEO)
    assert report["rows"] == 85_964
    second = said(shown, "H3 Residency Strategy")[1]
    assert "The references make this 3.9× the work" in second
    assert "half the width and height would be 2.3× cheaper" in second


def test_a_slow_installation_is_named_with_what_it_costs(real, shown):
    needs = []
    for kernels in (True, False):
        with card(48, kernels=kernels):
            needs.append(plan(real, FIVE_SECONDS)["fit"]["need_bytes"])
        assert ("kernels are off" in said(shown, "H3 Residency Strategy", -1)[1]) != kernels
    assert f"needs {(needs[1] - needs[0]) / GIB:.1f} GiB more" in shown[-1]
    assert needs[1] > 1.8 * needs[0]


@pytest.mark.parametrize(
    ("patch", "job", "advised"),
    [
        (lambda model: model, replace(FIVE_SECONDS, steps=4), True),
        (lambda model: model, FIVE_SECONDS, False),
        (lambda model: model, Job(steps=4, shape=shape(640, 480, 124)), False),
        (foreign.attention_override, replace(FIVE_SECONDS, steps=4), False),
        (with_sparse_node, replace(FIVE_SECONDS, steps=4), False),
    ],
)
def test_sparse_attention_is_advised_for_a_long_clip_at_few_steps(real, shown, patch, job, advised):
    with card(48):
        start(fitted(patch(real)), job)
    assert ("add H3 Strict Attention with mode sparse" in "".join(said(shown))) == advised


@pytest.mark.parametrize("obstacle", [None, "an old kitchen", "a subclass", "a LoRA's kernel", "it is wired later"])
def test_sparse_attention_is_not_advised_where_it_would_refuse_or_is_there(real, monkeypatch, obstacle):
    model, later = real.clone(), ("H3 Strict Attention",) * (obstacle == "it is wired later")
    if obstacle == "an old kitchen":
        monkeypatch.delattr(comfy_kitchen, "sol_attn")
    elif obstacle == "a subclass":
        monkeypatch.setattr(real.model.diffusion_model, "__class__", type("Image", (h3.MiniMaxH3Model,), {}))
    elif obstacle == "a LoRA's kernel":
        model.add_object_patch("diffusion_model.blocks.0.attn.comfy_attention", SimpleNamespace(function=print))
    inputs = latent(FIVE_SECONDS), conditioning(model, FIVE_SECONDS.prompt)
    with card(48):
        report = planner.plan("", "auto", 0, model, None, *inputs, wiring=Wiring(False, later))
    assert report["rows"] > SPARSE_FROM_ROWS
    assert ("mode sparse" in " ".join(report["notes"])) == (obstacle is None)


def test_the_hosts_sparse_node_is_no_control_network_builds_no_whole_qkv_and_stays(real, shown):
    sparse = with_sparse_node(real)
    with card(6):
        sizes = demand_of(sparse, sparse.model_options).sizes
        lean, dense = (plan(in_mode(each, "low_vram"), TEN_SECONDS) for each in (sparse, foreign.own_attention(real)))
    assert (sizes.control, sizes.sparse) == (False, 1)
    assert lean["predicted_activation_bytes"] < 0.85 * dense["predicted_activation_bytes"]
    assert lean["uncounted"] == []
    assert lean["fit"]["remedies"]
    assert not re.search("remove|Strict", "".join(said(shown, "H3 Residency Strategy")))


@pytest.mark.parametrize("gib", [4, 6, 12])
def test_a_shorter_length_makes_the_whole_job_fit(real, gib, monkeypatch):
    vae = codecs.video_vae()
    monkeypatch.setattr(vae, "device", real.load_device)
    monkeypatch.setattr(vae.patcher, "load_device", real.load_device)

    def fit(frames):
        return plan(real, Job(shape=shape(864, 480, frames)), vae=vae)["fit"]

    with card(gib, ram_gib=gib / 4):
        (frames,) = map(int, re.findall(r"set length to (\d+)", " ".join(fit(1127)["remedies"])))
        assert (fit(frames)["fits"], fit(frames + 17)["fits"]) == (True, False)


def test_both_nodes_give_one_figure_and_one_remedy(real, shown):
    limited = fitted(real, 2 * GIB)
    with card(24):
        with pytest.raises(RuntimeError, match="does not fit"):
            start(limited, TEN_SECONDS)
        plan(limited, TEN_SECONDS, "report_only")
    own, planners = said(shown), said(shown, "H3 Residency Strategy")
    assert own[0] == f"{planners[0]} Stopped before the first step."
    assert own[1:3] == planners[1:3]
    assert own[2].endswith(f"sampling {re.search('needs (.+? GiB)', own[0])[1]} > 2.0 GiB")


@pytest.mark.parametrize(
    ("patch", "limit", "device", "verdict"),
    [
        (lambda model: model, 0, {"gib": 2.5}, "May not fit"),
        (lambda model: model, 0, {"gib": 1}, "Does not fit"),
        (foreign.replaced_attention, 6, {"gib": 24}, "Does not fit"),
        (lambda model: wired(model, ["block cache"]), 0, {"gib": 12, "ram_gib": 0.1}, "May not fit"),
    ],
)
def test_both_nodes_are_equally_sure(real, shown, patch, limit, device, verdict):
    model = fitted(patch(real), limit * GIB, "try anyway")
    with card(**device):
        start(model, TEN_SECONDS)
        assert plan(model, TEN_SECONDS, "report_only")["fit"]["certain"] == (verdict == "Does not fit")
    assert said(shown)[0].startswith(verdict)
    assert said(shown, "H3 Residency Strategy")[0].startswith(verdict)


@pytest.mark.parametrize(
    ("gib", "dynamic", "mode", "tokens", "change"),
    [
        (16, False, "stock", 8192, ("auto", None, False)),
        (8, True, "stock", 8192, (None, "low_vram", False)),
        (6, False, "normal", 8192, ("auto", "low_vram", False)),
        (3.5, True, "low_vram", 8192, (None, "ultra_low_vram", False)),
        (2.9, True, "low_vram", 65536, (None, "auto", False)),
        (2.9, True, "stock", 8192, (None, "ultra_low_vram", False)),
        (2.85, True, "stock", 8192, (None, "auto", False)),
        (2.4, True, "stock", 8192, (None, "ultra_low_vram", True)),
        (2.2, True, "stock", 8192, (None, "auto", True)),
        (2.2, False, "auto", 8192, ("auto", None, True)),
        (1, True, "stock", 8192, None),
    ],
)
def test_a_script_that_makes_the_smallest_change_has_a_job_that_fits(real, gib, dynamic, mode, tokens, change):
    with card(gib, dynamic):
        before = plan(in_mode(real, mode, tokens), TEN_SECONDS, "report_only")["fit"]
        assert not before["fits"]
        found = before["smallest_change"]
        assert (found and (found["strategy"], found["memory_mode"], bool(found["frames"]))) == change
        assert not found or fits_after(found, real, mode, tokens, "report_only")


def fits_after(change, real, mode, tokens, strategy):
    job = Job(shape=shape(1376, 768, change["frames"] or 243))
    return plan(in_mode(real, change["memory_mode"] or mode, tokens), job, change["strategy"] or strategy)["fit"][
        "fits"
    ]


@pytest.mark.parametrize("seed", range(10))
def test_a_drawn_jobs_smallest_change_fits(real, seed):
    draw = Random(seed)
    mode, tokens = draw.choice(["stock", "normal", "low_vram", "ultra_low_vram"]), draw.choice([256, 8192, 65536])
    strategy, most = STRATEGIES[seed % len(STRATEGIES)], 9 if mode in ("stock", "normal") else 2.8
    with card(draw.uniform(2, most), dynamic=seed % 2 == 0):
        change = plan(in_mode(real, mode, tokens), TEN_SECONDS, strategy)["fit"]["smallest_change"]
        assert fits_after(change, real, mode, tokens, strategy)


@pytest.mark.parametrize(("gib", "tokens", "advised"), [(2.9, 8192, True), (2.9, 65536, True), (2.6, 8192, False)])
def test_auto_is_advised_exactly_where_it_fits(real, gib, tokens, advised):
    with card(gib):
        remedies = plan(in_mode(real, "low_vram", tokens), TEN_SECONDS, "report_only")["fit"]["remedies"]
        assert plan(in_mode(real, "auto", tokens), TEN_SECONDS, "report_only")["fit"]["fits"] == advised
    assert ("set memory_mode to auto on H3 Low VRAM" in remedies) == advised


@pytest.mark.parametrize(("limit", "advised"), [(2, True), (1, False)])
def test_smaller_frames_are_advised_only_where_some_size_fits(real, limit, advised):
    limited = fitted(real, limit * GIB)
    with card(24):
        assert ("lower the width and height" in " ".join(plan(limited, TEN_SECONDS)["fit"]["remedies"])) == advised
        assert plan(limited, Job(shape=shape(32, 32, 243)))["fit"]["fits"] == advised


def test_a_job_that_lacks_only_its_margins_is_not_certain_to_fail(real, shown):
    with card(12, dynamic=False):
        short, long = (plan(real, job, "report_only")["fit"] for job in (Job(shape=shape(64, 64, 5)), TEN_SECONDS))
    assert [(fit["fits"], fit["certain"]) for fit in (short, long)] == [(False, False), (False, True)]
    assert said(shown, "H3 Residency Strategy")[0].startswith("May not fit")


def test_a_policy_is_not_sure_of_what_it_cannot_count(node, real, shown):
    with card(6):
        for model in (real, foreign.replaced_attention(real)):
            start(applied(model, node.execute().result[0]), TEN_SECONDS)
    assert [said(shown, "H3 Apply Policy", index)[0].split(" in ")[0] for index in (0, 1)] == [
        "Does not fit",
        "May not fit",
    ]
