"""Mode `sparse` through the node: on kitchen's reference kernel, on the kit's stand-in, and in the model of a GPU."""

import itertools
import json
import re
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import comfy_kitchen
import pytest
import torch
from comfy.ldm.minimax import model as h3

from h3_common.host.attention import attend
from h3_common.model.bounds import CallSize
from h3_common.node.report import Reporter
from h3_common.run.declarations import declared
from h3_common.run.layer import Layer
from h3_common.run.patch import patch_model
from h3_common.run.stages import Stage
from h3_kit import foreign, gpu_time, host, memory, plain_sol, prefetch, real_size, summaries, weights
from h3_kit.given_attention import Judge
from h3_kit.sampling import REAL_CLIPS, Job, Shape, drawn, references, sample, sample_counted
from h3_strict_backend.kernels.needs import Target
from h3_strict_backend.sparse import sol

SHAPE, GRID, REFERENCE_GRID = Shape(4, 24, 24, 20), (4, 12, 12), (4, 8, 8)
PICTURE, SOUND, REFERENCE = slice(-576, None), slice(-616, -576), slice(-872, -616)
JOB = Job(shape=SHAPE, steps=3, sampler="euler")
LATE = replace(JOB, sigmas=(0.8, 0.0), start=drawn(SHAPE))
pytestmark = pytest.mark.usefixtures("pack")


def node(pack, name, model, *args, **settings):
    return host.pack_node(pack, name).execute(model, *args, **settings).result[0]


def strict(model, mode="sparse", **settings):
    return node("h3-strict-backend", "H3PacksStrictAttention", model, mode, **{"sparse_from_rows": 0} | settings)


def low_vram(model):
    return node("h3-attn-chunk", "H3PacksLowVRAM", model, "low_vram", 256)


def with_a_reference_video(job):
    video, audio = drawn(Shape(4, 16, 16, 9), seed=3)
    sizes = {"latent_t": 4, "latent_h": 16, "latent_w": 16, "ref_audio_t": 9}
    clip = {"kind": "video_audio", "latent": video, "audio_latent": audio, **sizes}
    return replace(job, conditions={"minimax_refs": [*references()["minimax_refs"], clip]})


@pytest.fixture(autouse=True)
def one_dense_backend(pack, monkeypatch):
    """So that no timing decides what the dense calls run on."""
    for mode in set(pack.kernels.backends.BACKENDS) - {"pytorch", "sage"}:
        monkeypatch.delitem(pack.kernels.backends.BACKENDS, mode)


@pytest.fixture(scope="module")
def small():
    return weights.random_model(weights.Widths(128, 8, 32, 192), 2)


@pytest.fixture
def with_attention(small):
    """Gives a clone whose blocks call `call(attn, q, k, v, options)`, as another pack's attention would."""

    def patched(call):
        def forward(attn, x, transformer_options, **_):
            q, k, v = attn.qkv_proj(x).view(1, len(x), 3, attn.heads, -1).transpose(1, 3).unbind(2)
            return attn.out_proj(call(attn, q, k, v, transformer_options)[0])

        clone = small.clone()
        for index, block in enumerate(small.model.diffusion_model.blocks):
            clone.add_object_patch(f"diffusion_model.blocks.{index}.attn.forward", partial(forward, block.attn))
        return clone

    yield patched
    small.unpatch_model()


def local(step, block, rows, reach=(2, 1, 1, 2, 3, 4, 6, 0)):
    """Heads that look about as far as their `reach`, and further in each step. One of reach 0 looks anywhere."""
    generator = torch.Generator().manual_seed(10 * step + block)
    inputs = torch.randn(3, len(reach), rows, 32, generator=generator)
    for head, distance in enumerate(reach):
        for part, grid in [(PICTURE, GRID), (REFERENCE, REFERENCE_GRID)][: (1 + (rows > 872)) * bool(distance)]:
            places = torch.cartesian_prod(*map(torch.arange, grid)).float()
            angles = places @ torch.randn(3, 16, generator=generator) / (distance * (1 + step / 2))
            inputs[:2, head, part] = 1.5 * torch.cat([angles.sin(), angles.cos()], 1)
    inputs[2] += 0.5
    return inputs


def rough_in(steps, heads):
    """A source whose heads look close by, except that in these steps these heads each pick scattered keys."""

    def source(step, block, rows):
        inputs = local(0, block, rows, reach=(1,) * 8)
        if step in steps:
            inputs[:, heads] = local(0, block, rows, reach=(0,) * 8)[:, heads] - 0.5
        return inputs

    return source


def judged(model, job, source=local, then=lambda model: model, **settings):
    with plain_sol.installed():
        patched = then(strict(model, **settings))
    with Judge(source, 8, 2).giving() as found:
        sample(patched, job)
    return found


@pytest.mark.parametrize("ceiling", [0.06, 0.2])
def test_each_block_keeps_the_ceiling_and_the_receipt_tells_the_truth(small, shown, ceiling):
    with summaries.collected_facts() as facts:
        found = judged(small, with_a_reference_video(JOB), max_sparse_error=ceiling)
    assert [each.dense_heads >= 8 for each in found[:2]] == [True, True]
    for stream, name, rows in (("picture", "picture", PICTURE), ("reference", "reference video", REFERENCE)):
        worst = max(each.error(rows) for each in found)
        assert 0.01 < worst <= 1.1 * ceiling
        assert facts[-1]["error"][stream] == pytest.approx(worst, rel=0.05)
        assert f"Worst {name} error: {facts[-1]['error'][stream]:.2g}," in shown[-1]
    assert max(each.error(rows) for each in found for rows in (SOUND, slice(REFERENCE.start))) < 1e-5
    assert f"] Left out {facts[-1]['attention_left_out']:.0%} of the attention, which saves no time on" in shown[-1]


@pytest.mark.parametrize("rough", [slice(1, 3), slice(5, 7)])
def test_only_the_heads_that_break_the_ceiling_are_computed_again_and_the_next_step_learns(small, shown, rough):
    found = judged(small, JOB, rough_in((1, 2), rough), max_sparse_error=0.1)
    assert [each.dense_heads for each in found[2:4]] == [2, 2]
    assert all(each.errors(PICTURE)[rough].max() < 1e-5 for each in found[2:4])
    assert all(each.error(PICTURE) <= 0.11 for each in found)
    for first, later in zip(found[2:4], found[4:], strict=True):
        assert later.calls[0].settings["topk_ratio"] > 2 * first.calls[0].settings["topk_ratio"]
    assert "a part was computed again in full" in shown[-1]


def test_the_forms_are_tried_once_on_a_few_heads_and_then_a_block_is_one_call(small):
    found = judged(small, JOB, max_sparse_error=1)
    forms = [(call.heads, call.settings["token_aug"], call.settings["key_order_from"]) for call in found[0].calls]
    assert forms == [(1, 0, None), (1, 64, None), (1, 0, 64)]
    assert [([call.heads for call in each.calls], each.dense_heads) for each in found[2:]] == [([8], 0)] * 4


def test_a_form_that_fails_on_this_clip_is_left_out(small, monkeypatch):
    def spoilt(*inputs, **settings):
        answer, share = plain(*inputs, **settings)
        is_plain = not settings["token_aug"] and settings["key_order_from"] is None
        return answer * (1 if is_plain or answer.shape[1] < 300 else torch.nan), share

    plain = plain_sol.attend
    monkeypatch.setattr(plain_sol, "attend", spoilt)
    found = judged(small, JOB, max_sparse_error=1)
    assert all(0 < each.error(PICTURE) < 1 for each in found[2:])


def test_a_block_that_was_too_rough_in_the_noise_is_tried_again(small):
    found = judged(small, JOB, rough_in((0,), slice(None)), max_sparse_error=0.08)
    assert [each.dense_heads >= 8 for each in found] == [True] * 4 + [False] * 2


def test_an_exact_reference_video_stays_exact(small, shown):
    found = judged(small, with_a_reference_video(LATE), reference_video="exact", max_sparse_error=1)
    assert max(each.error(slice(PICTURE.start)) for each in found) < 1e-5 < min(each.error(PICTURE) for each in found)
    assert "reference video" not in shown[-1]


class TestMovedRows:
    """With a kernel that leaves nothing out, moving the rows must change nothing."""

    @pytest.fixture
    def orders(self, pack, monkeypatch):
        """One entry for each time that the hidden state is moved."""
        moves, permute_, kernel = [], pack.sparse.call.permute_, comfy_kitchen.sol_attn
        whole = {"sink_blocks": [0, 99], "sink_q": [0, 99]}
        monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *args, **kwargs: kernel(*args, **kwargs | whole))
        monkeypatch.setattr(pack.sparse.call, "permute_", lambda *args: moves.append(permute_(*args)))
        return moves

    JOB = with_a_reference_video(LATE)

    @pytest.mark.parametrize("then", [lambda model: model, low_vram])
    def test_they_move_once_a_model_call_and_back(self, small, orders, then):
        assert min(sample(then(strict(small)), self.JOB).decibels_from(sample(small, self.JOB))) > 80
        assert len(orders) == 2

    @pytest.mark.parametrize("in_place", [True, False])
    def test_a_replacement_sees_them_in_their_places(self, small, orders, in_place, monkeypatch):
        def by_position(args, extra):
            before, rope = args["img"], args["rope_freqs"]
            result = extra["original_block"](args)["img"]
            assert args["rope_freqs"] is rope
            return {"img": (result + before) * torch.linspace(0.2, 1, len(result))[:, None]}

        if not in_place:
            forward = h3.DiTBlock.forward
            copying = lambda block, x, *args, **kwargs: forward(block, x.clone(), *args, **kwargs)  # noqa: E731
            monkeypatch.setattr(h3.DiTBlock, "forward", copying)
            monkeypatch.setattr("h3_common.host.patches.replaced_on_class", lambda *_: None)
        theirs = small.clone()
        theirs.set_model_patch_replace(by_position, "dit", "double_block", 0)
        assert min(sample(strict(theirs), self.JOB).decibels_from(sample(theirs, self.JOB))) > 80

    @pytest.mark.parametrize("stage", [Stage.VERIFY, Stage.COUNT, Stage.LOW_MEMORY])
    @pytest.mark.parametrize("place", [None, 0, 1, 2])
    def test_so_does_a_layer_at_any_stage_and_in_either_order(self, small, orders, stage, place):
        class ByPosition(Layer):
            def reads_rows(self, call, index):
                return super().reads_rows(call, index) if place is None else index == place

            def before_block(self, call, index, args):
                self.scale(call, index, args["img"])

            def after_block(self, call, index, args, result):
                self.scale(call, index + 1, result["img"])

            def scale(self, call, index, hidden):
                if self.reads_rows(call, index):
                    hidden.mul_(torch.linspace(0.2, 1, len(hidden))[:, None].add(torch.arange(128) % 2))

        @contextmanager
        def scope(run):
            run.add_layer(stage, ByPosition())
            yield

        job = replace(LATE, shape=Shape(4, 12, 16, 8), start=None)
        theirs = partial(patch_model, pack="theirs", reporter=Reporter("Theirs"), scope=scope)
        expected = sample(theirs(small), job)
        for patched in (theirs(strict(small)), strict(theirs(small))):
            assert min(sample(patched, job).decibels_from(expected)) > 80
        assert orders or place in (None, 1)  # A layer that reads between the two blocks leaves no room for a move.

    def test_beside_another_packs_attention_they_stay_and_reference_video_is_still_sparse(
        self, with_attention, orders, shown
    ):
        theirs = with_attention(
            lambda attn, q, *rest: attend(attn, q * torch.linspace(0, 2, q.shape[2])[:, None], *rest)
        )
        assert min(sample(strict(theirs), self.JOB).decibels_from(sample(theirs, self.JOB))) > 80
        assert not orders
        assert "Worst reference video error" in shown[-1]

    @pytest.mark.parametrize("cache", [("h3-cache", "H3PacksCache"), ("h3-block-cache", "H3PacksBlockCache")])
    def test_a_cache_keeps_them_in_their_places(self, shallow, orders, shown, cache):
        cached = node(*cache, shallow, **{"reuse": "hold", "reuse_threshold": 1.0} if cache[0] == "h3-cache" else {})
        job = with_a_reference_video(Job(shape=Shape(4, 12, 12, 8), steps=10, sampler="euler"))
        clip, evaluations = sample_counted(strict(cached), job)
        assert any("] Left out" in text for text in shown)
        assert evaluations < 10
        assert 0 < len(orders) <= 6 * 9
        assert min(clip.decibels_from(sample(cached, job))) > 60


class TestStayingDense:
    @pytest.mark.parametrize(
        "settings, job, reason",
        [
            ({"sparse_from_rows": 12_288}, JOB, "the clip is too short"),
            ({"max_sparse_error": 0}, JOB, "max_sparse_error 0 allows nothing"),
            ({"max_sparse_error": 0.01}, JOB, "max_sparse_error 0.01 allows too little"),
            ({}, replace(JOB, steps=1), "the start of a clip is always computed in full"),
            ({}, replace(JOB, sampler="heun", sigmas=(1.0, 0.97)), "the start of a clip"),
        ],
    )
    def test_the_run_is_that_of_fastest_and_says_why(self, small, shown, settings, job, reason):
        clip = sample(strict(small, **settings), job)
        assert f"] Nothing was left out, as {reason}" in (receipt := shown[-1])
        assert clip.equals(sample(strict(small, "fastest"), job))
        assert re.search(r"Backend .*", shown[-1])[0] in receipt

    def test_a_short_clip_is_told_the_length_from_which_it_is_sparse(self, small, shown):
        def receipt(frames):
            shape = Shape(2 + 5 * (frames - 5) // 17, 16, 16, 8)
            sample(strict(small, sparse_from_rows=700, max_sparse_error=1), replace(LATE, shape=shape, start=None))
            return shown[-1]

        frames = int(
            re.search(r"sparse attention starts at (\d+) frames \(1.6 seconds\)", receipt(5).splitlines()[1])[1]
        )
        assert ["] Left out" in receipt(length) for length in (frames - 17, frames)] == [False, True]

    def appending_text(attn, q, k, v, options):
        longer = (torch.cat([x, x[:, :, :9].flip(3)], 2) for x in (q, k, v))
        return attend(attn, *longer, options)[:, : q.shape[2]]

    def masking(attn, q, k, v, options):
        mask = torch.zeros(1, k.shape[2])
        return h3.optimized_attention(q, k, v, attn.heads, mask=mask, skip_reshape=True, transformer_options=options)

    def in_parts(attn, q, k, v, options):
        return torch.cat([attend(attn, part, k, v, options) for part in q.chunk(2, 2)], 1)

    @pytest.mark.parametrize(
        "theirs, reason", [(appending_text, "picture cannot be found"), (masking, "a mask"), (in_parts, "in parts")]
    )
    def test_attention_that_another_pack_has_changed(self, with_attention, shown, theirs, reason):
        patched, job = with_attention(theirs), replace(JOB, steps=2)
        assert min(sample(strict(patched), job).decibels_from(sample(patched, job))) > 80
        assert re.search(f"] Nothing was left out, as another node .*{reason}", shown[-1].splitlines()[0])


def test_the_fingerprint_follows_the_setting_and_not_the_clip(small, shown):
    def fingerprint(job, **settings):
        sample(strict(small, **settings), job)
        return re.search(r"Backend sparse, fingerprint (\w+)", shown[-1])[1]

    first = fingerprint(LATE)
    assert re.search(r"Kernel: SDPA \w+ and comfy-kitchen Sol", shown[-1])
    assert fingerprint(replace(JOB, steps=2, seed=1, shape=Shape(3, 23, 21, 9))) == first
    assert fingerprint(LATE, max_sparse_error=0.3) != first
    assert "as its max_sparse_error changed" in shown[-1].splitlines()[1]


def test_no_timing_changes_the_clip_and_a_gpu_is_told_the_time_saved(small, shown, pack, monkeypatch):
    patched, job, clips = strict(small, max_sparse_error=1), replace(JOB, steps=2), []
    monkeypatch.setattr(pack.receipt.Receipt, "_on_cpu", False)
    for sparse_seconds, first, second in [(2, "saved 4.0 s against", "flicker"), (7, "cost 6.0 s", "mode to fastest")]:
        trial_and_dense = [0, 1, 0, 5]
        clock = itertools.accumulate(2 * trial_and_dense + 2 * [0, sparse_seconds])
        monkeypatch.setattr(pack.override, "time", SimpleNamespace(perf_counter=map(float, clock).__next__))
        clips.append(sample(patched, job))
        assert [first in shown[-1].splitlines()[0], second in shown[-1].splitlines()[1]] == [True, True]
    assert clips[0].equals(clips[1])


def test_what_a_call_taught_can_be_kept_as_json_and_steers_later_steps_alike(small, shown, pack, monkeypatch):
    verifier, lessons = pack.run.Verifier, []
    patched, after_call = strict(small, max_sparse_error=0.05), verifier.after_call

    def through_the_disk(self, call, output):
        rewind = self.savepoint()
        after_call(self, call, output)
        lessons.append(json.loads(json.dumps(self.lesson(call), allow_nan=False)))
        rewind()
        self.relearn(call, lessons[-1])

    clip = sample(patched, JOB)
    monkeypatch.setattr(verifier, "after_call", through_the_disk)
    assert sample(patched, JOB).equals(clip)
    assert shown[-1].splitlines()[:5] == shown[-2].splitlines()[:5]
    assert len(lessons) == 3


class TestRefusals:
    def test_an_old_kitchen_stops_this_mode_alone(self, small, monkeypatch):
        monkeypatch.delattr(comfy_kitchen, "sol_attn")
        with pytest.raises(RuntimeError, match=r"^sparse is unavailable.*too old.*pip install.*choose mode fastest"):
            strict(small)
        assert strict(small, "fastest") is not small

    def test_but_one_that_only_lacks_the_newer_forms_runs(self, small, shown, monkeypatch):
        def as_in_0_2_32(q, k, v, scale, sink_blocks, sink_q, topk_ratio):
            return kernel(q, k, v, 1.0, scale, sink_blocks, sink_q, topk_ratio=topk_ratio)

        kernel = comfy_kitchen.sol_attn
        monkeypatch.setattr(comfy_kitchen, "sol_attn", as_in_0_2_32)
        sample(strict(small), LATE)
        assert "grouped by place in 100%" in shown[-1]

    @pytest.mark.card
    @pytest.mark.parametrize(
        "dtype, cause", [(torch.bfloat16, "no compiled sparse kernel"), (torch.float32, "float32")]
    )
    def test_a_gpu_on_which_kitchen_would_fall_back_to_its_reference(self, dtype, cause):
        with pytest.raises(RuntimeError, match=f"^sparse is unavailable.*{cause}"):
            strict(weights.random_model(weights.SMALL, 1, dtype))

    def test_a_right_answer_that_is_not_the_kernels(self, small, monkeypatch):
        def other(q, k, v, scale, **_):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return ((q @ k.mT * scale).softmax(-1) @ v).transpose(1, 2)

        patched = strict(small)
        monkeypatch.setattr(comfy_kitchen, "sol_attn", other)
        with pytest.raises(RuntimeError, match="The sparse kernel never ran"):
            sample(patched, LATE)

    @pytest.mark.parametrize("spoil", [lambda answer: answer.roll(1, -1), lambda answer: answer * torch.nan])
    def test_noise_stops_the_run(self, small, monkeypatch, spoil):
        patched, kernel = strict(small, max_sparse_error=1), comfy_kitchen.sol_attn
        monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *args, **kwargs: spoil(kernel(*args, **kwargs)))
        with pytest.raises(RuntimeError, match="sparse kernel gives noise: in step 1, block 0"):
            sample(patched, LATE)
        with pytest.raises(RuntimeError, match=r"sparse is unavailable.*a trial call"):
            strict(small)


def test_a_kernel_that_rounds_is_measured_and_allowed_for(small, shown, monkeypatch):
    def rounding(*inputs, **settings):
        answer, share = plain(*inputs, **settings)
        return answer * 1.08, share

    plain = plain_sol.attend
    monkeypatch.setattr(plain_sol, "attend", rounding)
    found = judged(small, replace(JOB, sigmas=(0.8, 0.4, 0.0)), max_sparse_error=0.1)
    assert all(each.error(PICTURE) <= 0.11 for each in found)
    assert re.search(r"exact, but for rounding \([5-8]% at worst\)", shown[-1].splitlines()[0])


def test_a_short_pass_and_its_upscale_are_not_told_to_match(small, shown):
    patched = strict(small, sparse_from_rows=500)
    for shape in (Shape(1, 8, 8, 8), SHAPE, Shape(1, 8, 8, 8)):
        sample(patched, replace(LATE, shape=shape, start=None))
        assert not re.search("not match|not the last", shown[-1])


class TestBesideOthers:
    def test_under_low_vram_each_head_gets_the_same_answer(self, small):
        run = partial(judged, small, JOB, rough_in((1,), slice(5, 7)), max_sparse_error=0.1)
        alone, chunked = run(), run(then=low_vram)
        assert any(0 < each.dense_heads < 8 for each in alone)
        assert max(call.heads for each in chunked for call in each.calls) < 8
        for whole, in_groups in zip(alone, chunked, strict=True):
            assert torch.allclose(whole.missed, in_groups.missed, atol=1e-6)

    @pytest.mark.parametrize("theirs", [foreign.bypass_lora, foreign.control_block, foreign.compiled_blocks])
    def test_another_packs_patch_takes_effect(self, small, shown, theirs):
        with torch._dynamo.config.patch(recompile_limit=1):
            clip = sample(theirs(strict(small)), LATE)
        torch.compiler.reset()
        assert "] Left out" in shown[-1]
        assert min(clip.decibels_from(sample(small if theirs is foreign.compiled_blocks else theirs(small), LATE))) > 30

    def test_under_dynamic_vram(self, small):
        with prefetch.dynamic_vram(small, resident=False) as (dynamic, _):
            clip = sample(strict(dynamic), LATE)
        assert clip.equals(sample(strict(small), LATE))

    def test_nothing_outlives_a_run(self, small):
        patched = strict(small)
        sample(patched, LATE)
        assert memory.survivors(lambda: sample(patched, LATE), collect=False) == []


@pytest.mark.parametrize("heads", [4, 28])
def test_the_declared_workspace_covers_a_call(pack, monkeypatch, heads):
    patched = strict(weights.random_model(weights.Widths(128, heads, 32, 192), 1), max_sparse_error=1)
    block, peaks = pack.sparse.call.SparseBlock, []
    unmeasured = block.attend

    def measured(self, q, *rest):
        results = []
        peak = memory.peak_bytes(lambda: results.append(unmeasured(self, q, *rest)), q.device)
        peaks.append((peak - q.nbytes + q.shape[2] * 192 * 4, q.shape[2]))
        return results[0]  # The copy of the rotation table is made before the call, and so is added.

    monkeypatch.setattr(block, "attend", measured)
    sample(patched, LATE)
    ((peak, rows),) = peaks
    workspace = declared(patched.model_options)["h3-strict-backend"]["attention_workspace"]
    assert peak <= workspace(CallSize(heads, rows, rows, head_dim=32, itemsize=4, on_cpu=True)) <= 1.5 * peak


@pytest.mark.parametrize("then, most_calls", [(lambda model: model, 2.5), (low_vram, 10)])
def test_a_sparse_blocks_calls_bytes_and_waits_at_real_size(then, most_calls):
    """In a run of 4 steps, where the trials weigh most. They are counted with the three sparse steps."""
    job = Job(shape=REAL_CLIPS["1344×768, 124 frames"], steps=4, sampler="euler")
    if then is low_vram:
        then = partial(node, "h3-attn-chunk", "H3PacksLowVRAM", memory_mode="low_vram")
    dense, sparse = (
        gpu_time.trace(lambda model, mode=mode: then(strict(model, mode)), job, blocks=3).a_block()
        for mode in ("sage", "sparse")
    )
    q_bytes = job.shape.rows * 56 * 128 * 2
    assert 1 <= sparse.sparse_calls * 4 / 3 <= most_calls
    checking = 2 * q_bytes  # The fused kernel reads k and v.
    assert (sparse.traffic_outside_attention - dense.traffic_outside_attention) * 4 / 3 + checking <= 6 * q_bytes
    assert (sparse.waits - dense.waits) * 4 / 3 <= 3 * most_calls / 2.5


@pytest.mark.parametrize("gpu, sparse", [(gpu_time.RTX_4090, False), (gpu_time.RTX_5070, True)])
def test_a_short_clip_in_small_groups_stays_dense_only_on_a_card_that_they_leave_idle(gpu, sparse):
    def wire(model):
        return node("h3-attn-chunk", "H3PacksLowVRAM", strict(model), "low_vram")

    traced = gpu_time.trace(wire, Job(shape=real_size.shape(864, 480, 107), steps=2, sampler="euler"), gpu, blocks=3)
    assert bool(traced.a_block().sparse_calls) == sparse
    assert any("while H3 Low VRAM works in small parts" in text for text in traced.summaries) != sparse


@pytest.mark.gpu
def test_on_a_gpu_the_compiled_kernel_keeps_the_ceiling(shown):
    if lack := sol.lack(Target(torch.device("cuda"), torch.bfloat16, 128)):
        pytest.skip(lack.constraint)

    def widened(*where):
        return torch.nn.functional.pad(local(*where) * torch.tensor([2, 1, 1]).view(3, 1, 1, 1), (0, 96))

    patched = strict(weights.random_model(weights.Widths(256, 8, 128, 384), 2, torch.bfloat16))
    with Judge(widened, 8, 2).giving(plain_kernel=False) as found:
        sample(patched, with_a_reference_video(JOB))
    assert all(each.error(rows) <= 1.2 * 0.17 for each in found for rows in (PICTURE, REFERENCE))
    assert max(each.error(SOUND) for each in found) < 0.1
    assert re.search("\nKernel: .*comfy-kitchen Sol(\n| and)", shown[-1])
