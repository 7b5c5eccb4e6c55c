"""The mode `fastest`: its trial, its choice, and how the choice is held."""

import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from comfy.ldm.modules import attention
from hypothesis import given
from hypothesis import strategies as st

from h3_common.model.bounds import CallSize
from h3_common.model.rows import Rows
from h3_common.run.declarations import declared
from h3_kit import host, memory, weights
from h3_kit.sampling import Shape, drawn, references, sample
from h3_kit.survival import SHORT
from h3_strict_backend.kernels import fastest
from h3_strict_backend.kernels.backends import BACKENDS
from h3_strict_backend.kernels.kernel import Kernel
from h3_strict_backend.reference import Reference, stream_spans

JOB = replace(SHORT, steps=2)
STAND_INS = ("sage", "flash", "xformers")
pytestmark = pytest.mark.usefixtures("pack")


@pytest.fixture(scope="module")
def model(shallow):
    """Kernels are compared here, so the weights need no training."""
    return shallow


def strict(model, mode="fastest", **more):
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention").execute(model, mode, **more).result[0]


def out_of_memory(_):
    raise torch.OutOfMemoryError("full")


def chosen(receipt):
    return re.search(r"Backend (\w+),", receipt)[1]


@pytest.fixture
def race(kernels, pack, monkeypatch):
    """Three stand-ins are the only backends. Each call moves the trial's clock by that backend's cost a head."""

    class Race:
        now, costs, faults = 0.0, {"sage": 1.0, "flash": 1.5, "xformers": 4.0}, {}

    def spoil(mode, q, answer):
        Race.now += Race.costs[mode] * q.shape[1]
        return Race.faults[mode](answer) if mode in Race.faults else answer

    kernels.spoil = spoil
    monkeypatch.setattr(
        pack.kernels.fastest, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: Race.now)})
    )
    for mode in set(pack.kernels.backends.BACKENDS) - set(STAND_INS):
        monkeypatch.delitem(pack.kernels.backends.BACKENDS, mode)
    return Race


def test_the_receipt_lists_every_backend_and_the_mode_that_repeats_the_run(model, shown):
    clip, receipt = sample(strict(model), JOB), shown[-1]
    mode = re.search(r"set mode to (\w+)", receipt.splitlines()[1])[1]
    for tried in ("pytorch", "sub_quad", "split"):
        assert re.search(rf"\n{tried}: [\d.]+ m?s, picture [\d.e-]+, sound [\d.e-]+", receipt)
    for other in ("ck_int8", "sage", "sage3", "flash", "xformers"):
        assert f"\n{other}: " in receipt
    assert sample(strict(model, mode), JOB).equals(clip)
    assert re.search(r"Backend .*", shown[-1])[0] in receipt


def test_a_slow_backend_loses_by_the_real_clock(model, shown, monkeypatch):
    hosts = attention.comfy.ops.scaled_dot_product_attention
    monkeypatch.setattr(
        attention.comfy.ops, "scaled_dot_product_attention", lambda *a, **k: time.sleep(0.05) or hosts(*a, **k)
    )
    sample(strict(model), JOB)
    assert chosen(shown[-1]) != "pytorch"


class TestTheChoice:
    def test_the_fastest_runs_every_block(self, model, race, kernels, shown):
        sample(strict(model), JOB)
        blocks = 2 * len(model.model.diffusion_model.blocks)
        assert [mode for mode, _, _ in kernels.calls[-blocks:]] == ["sage"] * blocks
        assert f"\n{blocks} attention calls verified" in shown[-1]
        assert re.search(r"\nsage: 4 s, .*chosen\nflash: 6 s, .*\nxformers: 16 s", shown[-1])

    @pytest.mark.parametrize("flash, winner", [(1.02, "sage"), (0.98, "sage"), (0.9, "flash")])
    def test_noise_in_the_timings_does_not_decide(self, model, race, shown, flash, winner):
        race.costs = race.costs | {"flash": flash}
        sample(strict(model), replace(JOB, steps=1))
        assert chosen(shown[-1]) == winner

    @pytest.mark.parametrize("max_error, winner", [(0.05, "flash"), (0.09, "sage")])
    def test_one_above_max_error_is_passed_over(self, model, race, shown, max_error, winner):
        race.faults["sage"] = lambda answer: answer * 1.08
        sample(strict(model, max_error=max_error), JOB)
        assert chosen(shown[-1]) == winner
        assert ("picture 0.08, sound 0.08, passed over: above max_error" in shown[-1]) == (winner == "flash")

    @pytest.mark.parametrize("conditions", [{}, references()])
    def test_a_backend_that_spoils_only_the_sound_is_passed_over(self, model, race, kernels, shown, conditions):
        job = replace(JOB, shape=Shape(7, 16, 16, 4), conditions=conditions)
        wide = weights.random_model(weights.Widths(128, 56, 32, 192), 1)  # Its trial has room for the whole length.
        patched, sound = strict(wide), slice(-7 * 64 - 8, -7 * 64)

        def spoil(answer):
            answer[:, :, sound] *= 1.2
            return answer

        race.faults["sage"] = spoil
        sample(patched, replace(job, steps=1))
        assert re.search(r"\nsage: .* picture [\d.]+e-0\d, sound 0.2, passed over", shown[-1])

    @pytest.mark.parametrize("fault, reason", [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda a: a / 0, "nan|inf")])
    def test_one_that_fails_its_trial_is_passed_over_with_the_reason(self, model, race, shown, fault, reason):
        patched = strict(model)
        race.faults["sage"] = fault
        sample(patched, JOB)
        assert chosen(shown[-1]) == "flash"
        line = re.search(r"\nsage: .*", shown[-1])[0]
        assert "passed over" in line
        assert re.search(reason, line)

    @pytest.mark.parametrize("mode", ["sage", "xformers"])
    @pytest.mark.parametrize("from_the_start", [True, False])
    def test_an_errors_own_words_stay_out_of_the_receipt(self, model, race, shown, mode, from_the_start):
        def fail(_):
            raise OSError("/home/somebody/kernel.so")

        race.faults = {mode: fail} if from_the_start else {}
        patched, race.faults = strict(model), {mode: fail}
        sample(patched, replace(JOB, steps=1))
        assert re.search(f"\n{mode}: passed over, .*OSError", shown[-1])
        assert "somebody" not in shown[-1]

    def test_when_none_is_accurate_enough_the_advice_works(self, model, race):
        race.faults = dict.fromkeys(STAND_INS, lambda answer: answer * 1.0015)
        with pytest.raises(RuntimeError, match=r"fastest is unavailable.*within max_error 0.001") as raised:
            sample(strict(model, max_error=0.001), JOB, pytest.fail)
        sample(strict(model, max_error=float(re.search(r"set max_error to ([\d.]+),", str(raised.value))[1])), JOB)

    def test_a_spoilt_latent_is_not_blamed_on_the_backends(self, model, pack):
        start = drawn(JOB.shape)
        start.audio[..., 0] = torch.nan
        with pytest.raises(RuntimeError, match=r"not finite.*starting latent"):
            sample(strict(model), replace(JOB, start=start, denoise=0.5))
        assert pack.nodes.EARLIER_RUNS.trials == {}

    def test_a_kernel_that_overwrites_its_keys_leaves_no_mark_on_the_run(self, model, kernels, shown):
        clip = sample(strict(model, max_error=1e-5), JOB)
        assert re.search(r"\nsage3: .*above max_error", shown[-1])
        assert sample(strict(model, chosen(shown[-1])), JOB).equals(clip)


class TestLaterSegments:
    def test_another_node_and_size_keep_the_choice_whatever_the_timings(self, model, race, kernels, shown):
        sample(strict(model), JOB)
        race.costs = {"sage": 9.0, "flash": 0.1, "xformers": 0.1}
        patched = strict(model)
        kernels.calls.clear()
        sample(patched, replace(JOB, shape=Shape(3, 8, 12, 9), seed=1))
        assert {mode for mode, _, _ in kernels.calls} == {"sage"}
        assert "the fastest when an earlier run timed each kind" in shown[-1]
        assert "\nflash: 6 s" in shown[-1]

    def test_a_trial_that_ran_out_of_memory_is_not_kept(self, model, race, pack, shown):
        patched = strict(model)
        race.faults["sage"] = out_of_memory
        sample(patched, JOB)
        assert (chosen(shown[-1]), pack.nodes.EARLIER_RUNS.trials) == ("flash", {})
        with pytest.raises(torch.OutOfMemoryError):  # A node that had dropped the backend would be cached.
            strict(model)
        race.faults = dict.fromkeys(STAND_INS, out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            sample(patched, JOB)
        race.faults = {}
        sample(patched, JOB)
        assert chosen(shown[-1]) == "sage"

    def test_another_type_has_its_own_trial(self, model, race, shown):
        sample(strict(model), JOB)
        race.costs = {"sage": 9.0, "flash": 0.1, "xformers": 1.0}
        cast = model.clone()
        cast.set_model_compute_dtype(torch.bfloat16)
        try:
            sample(strict(cast), replace(JOB, steps=1))
        finally:
            cast.unpatch_model()
        assert chosen(shown[-1]) == "flash"

    def test_a_lower_max_error_takes_effect_and_says_that_segments_may_differ(self, model, race, shown):
        race.faults["sage"] = lambda answer: answer * 1.03
        sample(strict(model), JOB)
        sample(strict(model, max_error=0.01), JOB)
        assert chosen(shown[-1]) == "flash"
        assert "match" not in shown[-1].splitlines()[0]
        assert "may not match the last one. To match it, set mode to sage." in shown[-1].splitlines()[1]

    def test_a_failure_stops_the_run_and_brings_no_other_backend(self, model, race):
        patched = strict(model)
        sample(patched, JOB)
        race.faults["sage"] = lambda _: 1 / 0
        with pytest.raises(RuntimeError, match="The sage kernel failed with ZeroDivisionError"):
            sample(patched, JOB)
        with pytest.raises(RuntimeError, match="earlier segments ran on sage, but now a trial call"):
            sample(strict(model), JOB)

    def test_one_that_is_too_long_for_the_choice_is_split_and_says_so(self, model, race, pack, monkeypatch, shown):
        sage = pack.kernels.backends.BACKENDS["sage"]
        monkeypatch.setitem(
            pack.kernels.backends.BACKENDS, "sage", replace(sage, limit=replace(sage.limit, elements=50_000))
        )
        patched = strict(model)
        sample(patched, JOB)
        assert "turn to noise" not in shown[-1]
        sample(patched, replace(JOB, shape=Shape(4, 16, 16, 8)))
        assert chosen(shown[-1]) == "sage"
        assert "turn to noise with sage alone" in shown[-1].splitlines()[1]

    def test_one_on_which_the_choice_is_less_accurate_says_so(self, model, race, shown):
        patched = strict(model)
        sample(patched, JOB)
        race.faults["sage"] = lambda answer: answer * 1.2
        sample(patched, JOB)
        assert chosen(shown[-1]) == "sage"
        assert "less accurate than max_error allows" in shown[-1].splitlines()[1]

    @pytest.mark.parametrize("chunked", [False, True])
    def test_the_error_of_one_head_in_a_late_block_is_found(self, race, kernels, shown, chunked):
        patched = strict(weights.random_model(weights.Widths(128, 16, 32, 192), 3), "sage")
        if chunked:
            patched = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(patched, "low_vram", 256).result[0]
        kernels.calls.clear()

        def spoil(answer):
            done = sum(q[1] for _, q, _ in kernels.calls) - answer.shape[1]
            heads = torch.arange(done, done + answer.shape[1])
            return answer * (1 + 0.36 * (heads == 16 + 7))[:, None, None]

        race.faults["sage"] = spoil
        sample(patched, replace(JOB, shape=Shape(4, 16, 16, 30)))
        assert any("sage, of 3 blocks checked: picture 0.09, sound 0.09, in block 1" in text for text in shown)


def test_the_plan_is_for_the_backend_that_runs(model, pack):
    def workspace(patched):
        declaration = declared(patched.model_options)["h3-strict-backend"]
        return declaration["attention_workspace"](CallSize(4, 4000, 4000, head_dim=32, itemsize=4))

    fastest = strict(model)
    assert workspace(fastest) == workspace(strict(model, "pytorch")) < workspace(strict(model, "split"))
    sample(fastest, JOB)
    (trial,) = pack.nodes.EARLIER_RUNS.trials.values()
    for found in trial.measurements:
        found.seconds = 1 if found.mode == "split" else 2
    assert workspace(fastest) == workspace(strict(model, "split"))


class TestItsCost:
    @pytest.mark.parametrize("costs", [(1, 1, 1), (1, 1.9, 2), (1, 15, 30)])
    def test_at_h3s_heads_it_takes_the_whole_length_and_under_2_percent(self, race, shown, costs):
        race.costs = dict(zip(STAND_INS, costs, strict=True))
        patched = strict(weights.random_model(weights.Widths(128, 56, 32, 192), 1))
        sample(patched, replace(JOB, steps=1, shape=Shape(3, 16, 16, 8)))
        took = re.search(r"trial took (?:(\d+) min )?([\d.]+) s on (\d+) of (\d+) rows", shown[-1])
        minutes, seconds, rows, of_rows = map(float, took.groups(0))
        assert rows == of_rows
        assert 60 * minutes + seconds <= 0.02 * 4 * 50 * 56  # Four steps of 50 blocks, were they nothing but attention.

    def test_the_many_small_calls_of_split_and_sub_quad_stay_within_it(self, monkeypatch):
        rows, launch, pair, clock = 15_399, 0.0007, 1.3e-12, [0.0]  # The times are those assumed of a fast GPU.

        def kernel(q, k, v, heads, **_):
            clock[0] += launch + pair * heads * q.shape[2] * k.shape[2]
            return q.new_zeros(1, q.shape[2], heads * 128)

        monkeypatch.setattr(fastest, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
        modes = "pytorch", "sub_quad", "split"
        candidates = [Kernel(replace(BACKENDS[mode], sign=None), kernel) for mode in modes]
        inputs = torch.randn(3, 1, 1, rows, 128).expand(-1, -1, 56, -1, -1).unbind()
        found = fastest.Contest(candidates, inputs, stream_spans(Rows(14_985, 414), rows, rows), 56).run(2.0)
        assert (found.best(2.0).mode, found.rows) == ("pytorch", rows)
        assert all(set(measured.errors) == {"picture", "sound"} for measured in found.measurements)
        assert found.seconds <= 0.02 * 4 * 50 * 2 * (pair * 56 * rows**2)  # Attention is half of such a block's time.

    def test_on_some_of_the_queries_each_answer_is_held_to_its_own_reference(self, monkeypatch):
        monkeypatch.setattr(fastest.tuning, "FIRST_QUERIES", 64)
        monkeypatch.setattr(fastest.tuning, "CLOSE_FACTOR", 1.0)  # Only the winner is measured again.
        candidates = [Kernel(BACKENDS[m], attention.get_attention_function(m)) for m in ("sub_quad", "split")]
        inputs = torch.randn(3, 1, 56, 300, 32).unbind()
        found = fastest.Contest(candidates, inputs, stream_spans(Rows(150, 50), 300, 300), 56).run(0.05)
        exact = pytest.approx({"picture": 0, "sound": 0}, abs=1e-5)
        assert [measured.errors for measured in found.measurements] == [exact, exact]

    def test_what_is_held_for_later_segments_holds_no_tensor(self, model, race, pack):
        patched = strict(model)
        race.faults["sage"] = lambda _: 1 / 0
        sample(model, JOB)  # This loads the model.
        assert memory.survivors(lambda: sample(patched, JOB), collect=True) == []
        assert pack.nodes.EARLIER_RUNS.trials

    @pytest.mark.parametrize("chunked", [False, True])
    def test_it_takes_no_more_memory_than_the_run(self, shown, chunked):
        base = weights.random_model(weights.Widths(168, 14, 32, 448), 1)
        if chunked:
            base = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(base, "low_vram", 256).result[0]
        job = replace(JOB, steps=1, shape=Shape(5, 32, 32, 30))
        sample(base, JOB)  # This loads the model.

        def peak(patched):
            return memory.peak_bytes(lambda: sample(patched, job), torch.device("cpu"))

        with_trial = peak(strict(base))
        (receipt,) = [text for text in shown if "The trial took" in text]
        assert re.search(r"picture .* sound .*chosen", receipt)
        assert with_trial <= peak(strict(base, chosen(receipt)))


@given(text=st.integers(0, 9), audio=st.integers(0, 40), video=st.integers(1, 90), heads=st.integers(1, 6))
def test_the_reference_is_attention_and_keeps_the_streams_apart(text, audio, video, heads):
    rows = text + audio + video
    q, k, v = 3 * torch.randn(3, 1, heads, rows, 8, generator=torch.Generator().manual_seed(rows))
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    result[:, :text] = torch.nan
    result[:, text : text + audio] *= 1.25
    errors = Reference(q, k, v, stream_spans(Rows(video, audio), rows, rows)).errors(result)
    assert errors == pytest.approx({"picture": 0} | ({"sound": 0.25} if audio else {}), abs=1e-4)


@pytest.mark.gpu
def test_on_a_gpu_the_named_mode_repeats_the_run(shown):
    wide = weights.random_model(weights.Widths(256, 56, 128, 384), 2, torch.bfloat16)
    job = replace(JOB, shape=Shape(7, 32, 32, 30))
    clip = sample(strict(wide), job)
    assert sample(strict(wide, chosen(shown[-1])), job).equals(clip)
