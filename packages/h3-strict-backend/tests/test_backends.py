"""Every backend: its refusals, the proof that its kernel ran, its memory, and its work under H3 Low VRAM."""

import logging
import sys
from dataclasses import replace

import pytest
import torch
from comfy.ldm.modules import attention

from h3_common.host.attention import attend
from h3_common.model.attention import OVERRIDE_SLOT
from h3_common.model.bounds import CallSize
from h3_common.model.fidelity import decibels
from h3_common.run.declarations import declared
from h3_kit import host, memory, weights
from h3_kit.sampling import Shape, sample
from h3_kit.survival import SHORT
from h3_strict_backend.kernels.backends import BACKENDS, Unavailable
from h3_strict_backend.kernels.needs import Target
from h3_strict_backend.reference import Reference, worst

JOB = replace(SHORT, steps=2)
PACKAGES = {"sage": "sageattention", "sage3": "sageattn3", "flash": "flash_attn", "xformers": "xformers"}
ON_A_CPU = ["sub_quad", "split"]
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FIT = Target(GPU, torch.bfloat16, 128)


@pytest.fixture(scope="module")
def model(shallow):
    """Kernels are compared here, so the weights need no training."""
    return shallow


def strict(model, mode):
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention").execute(model, mode).result[0]


def low_vram(model):
    return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, "low_vram", 256).result[0]


def with_the_hosts(model, mode):
    clone, function = model.clone(), attention.get_attention_function(mode)
    clone.model_options["transformer_options"][OVERRIDE_SLOT] = lambda _, *a, **k: function(*a, **k)
    return clone


def views(rows, heads, head_dim=32, **where):
    return [part.transpose(0, 1)[None] for part in torch.randn(rows, 3, heads, head_dim, **where).unbind(1)]


def test_the_table_has_all_that_the_host_registers(installed):
    assert set(attention.REGISTERED_ATTENTION_FUNCTIONS) <= {backend.registered_as for backend in BACKENDS.values()}


class TestRefusals:
    @pytest.fixture
    def gpu(self, installed, monkeypatch):
        if torch.version.hip:
            pytest.skip("stands in for an NVIDIA GPU")
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some Card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (12, 0))

    @pytest.mark.parametrize("mode", PACKAGES)
    def test_a_missing_package(self, model, monkeypatch, mode):
        monkeypatch.delitem(attention.REGISTERED_ATTENTION_FUNCTIONS, mode, raising=False)
        with pytest.raises(RuntimeError, match=f"^{mode} is unavailable.*the {PACKAGES[mode]} package.*Install"):
            strict(model, mode)

    @pytest.mark.parametrize("mode", PACKAGES)
    def test_a_model_on_the_cpu(self, model, installed, mode):
        on_cpu = model.clone()
        on_cpu.load_device = CPU
        with pytest.raises(RuntimeError, match=f"^{mode} is unavailable.*is on cpu.*choose mode pytorch"):
            strict(on_cpu, mode)

    @pytest.mark.parametrize("mode", PACKAGES)
    def test_real_h3_on_a_recent_gpu_is_taken(self, gpu, mode):
        assert BACKENDS[mode].resolve(FIT) is attention.get_attention_function(mode)

    @pytest.mark.parametrize("mode, newest_refused", [("sage", (7, 0)), ("flash", (7, 5)), ("sage3", (10, 0))])
    def test_an_old_gpu(self, gpu, monkeypatch, mode, newest_refused):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: newest_refused)
        with pytest.raises(Unavailable, match=r"\(Some Card\) is too old: the kernel needs SM.*mode pytorch"):
            BACKENDS[mode].resolve(FIT)

    @pytest.mark.parametrize("mode", ["sage3", "flash"])
    def test_float32(self, gpu, mode):
        with pytest.raises(Unavailable, match=r"computes in float32.*Load the model in bfloat16"):
            BACKENDS[mode].resolve(FIT._replace(dtype=torch.float32))

    def test_float32_is_for_sage_1_only(self, gpu):
        assert BACKENDS["sage"].resolve(FIT._replace(dtype=torch.float32)) is attention.attention_sage
        sys.modules["sageattention"].sageattn_qk_int8_pv_fp16_triton = object()
        with pytest.raises(Unavailable, match="computes in float32"):
            BACKENDS["sage"].resolve(FIT._replace(dtype=torch.float32))

    @pytest.mark.parametrize("mode, size", [("sage", 160), ("sage3", 32), ("sage3", 256), ("flash", 264)])
    def test_a_head_size(self, gpu, mode, size):
        with pytest.raises(Unavailable, match=f"head size is {size}, and the kernel takes"):
            BACKENDS[mode].resolve(FIT._replace(head_dim=size))

    def test_flash_swapped_inside_the_hosts_operator(self, gpu, monkeypatch):
        monkeypatch.setattr(attention, "flash_attn_func", views)
        with pytest.raises(Unavailable, match=r"flash_attn_func was replaced by .*views"):
            BACKENDS["flash"].resolve(FIT)


@pytest.mark.parametrize("mode", [*ON_A_CPU, *PACKAGES])
def test_a_run_is_the_hosts_bit_for_bit_and_names_its_kernel(model, kernels, shown, mode):
    patched = strict(model, mode)
    kernels.calls.clear()
    clip, blocks = sample(patched, JOB), len(model.model.diffusion_model.blocks)
    assert [called for called, _, _ in kernels.calls] == [mode] * 2 * blocks * (mode in PACKAGES)
    assert f"{2 * blocks} attention calls verified" in shown[-1]
    assert f"Kernel: {BACKENDS[mode].kernel}{' 9.9' * (mode in PACKAGES)}\n" in shown[-1]
    if mode == "sage3":  # For so short a clip, the host's function by itself never reaches the kernel.
        assert min(clip.decibels_from(sample(model, JOB))) > 50
    else:
        assert clip.equals(sample(with_the_hosts(model, mode), JOB))


def test_sage_1_is_taken_though_it_attends_to_the_padding_of_its_last_tile(model, kernels, monkeypatch):
    exact = kernels.answer

    def with_padding(mode, q, k, v):
        return exact(mode, q, *(torch.nn.functional.pad(x, (0, 0, 0, -k.shape[2] % 64)) for x in (k, v)))

    monkeypatch.setattr(kernels, "answer", with_padding)
    assert OVERRIDE_SLOT in strict(model, "sage").model_options["transformer_options"]


class TestFallbacks:
    def failing_in_step_two(self, model, kernels, mode, error):
        def fail(*_):
            raise error

        finished = []

        def on_step(step):
            finished.append(step)
            kernels.spoil = fail

        patched = strict(model, mode)
        with pytest.raises(RuntimeError) as raised:
            sample(patched, JOB, on_step)
        assert finished == [0]
        return raised.value

    @pytest.mark.parametrize("mode", PACKAGES)
    def test_a_kernels_error_stops_the_run_with_its_words(self, model, kernels, shown, mode):
        assert "no kernel image" in str(self.failing_in_step_two(model, kernels, mode, RuntimeError("no kernel image")))
        assert "no receipt" in shown[-1]
        assert logging.root.filters == []

    @pytest.mark.parametrize("mode", ["sage", "flash"])
    def test_the_host_alone_would_have_carried_on(self, model, kernels, mode):
        kernels.spoil = lambda *_: 1 / 0
        assert sample(with_the_hosts(model, mode), JOB).equals(sample(with_the_hosts(model, "pytorch"), JOB))

    @pytest.mark.parametrize("mode", ["sage", "sage3", "flash"])
    def test_it_stops_even_where_the_host_logs_nothing(self, model, kernels, mode):
        logging.disable()
        try:
            assert "about to fall back" in str(self.failing_in_step_two(model, kernels, mode, ValueError()))
        finally:
            logging.disable(logging.NOTSET)

    def test_running_out_of_memory_stays_what_it_is(self, model, kernels):
        error = torch.OutOfMemoryError("full")
        assert self.failing_in_step_two(model, kernels, "sage", error) is error

    def test_split_may_try_again_after_running_out_of_memory(self, model, monkeypatch):
        options, (q, k, v) = strict(model, "split").model_options["transformer_options"], views(64, 2)
        expected, errors = attend(None, q, k, v, options), [torch.OutOfMemoryError("full")]

        def einsum(*args):
            if errors:
                raise errors.pop()
            return torch.einsum(*args)

        monkeypatch.setattr(attention, "einsum", einsum)
        assert torch.equal(attend(None, q, k, v, options), expected)
        assert not errors

    def test_a_call_that_the_host_sends_elsewhere_unannounced(self, model, kernels):
        options = strict(model, "sage").model_options["transformer_options"]
        with pytest.raises(RuntimeError, match="sage kernel did not take this call"):
            attention.optimized_attention(
                *views(64, 2), 2, skip_reshape=True, low_precision_attention=False, transformer_options=options
            )

    @pytest.mark.parametrize("mode, name", [("sage", "sageattn"), ("sub_quad", "efficient_dot_product_attention")])
    def test_a_right_answer_from_the_wrapper_without_the_kernel(self, model, kernels, monkeypatch, mode, name):
        def other(q, k, v, **_):
            return (q @ (k if mode == "sub_quad" else k.mT) * q.shape[-1] ** -0.5).softmax(-1) @ v

        patched = strict(model, mode)
        monkeypatch.setattr(attention, name, other)
        with pytest.raises(RuntimeError, match=f"The {mode} kernel never ran"):
            sample(patched, JOB)
        with pytest.raises(RuntimeError, match=f"{mode} is unavailable.*the kernel never ran"):
            strict(model, mode)

    def test_finite_noise_on_this_clip_alone_stops_the_first_step(self, model, kernels):
        patched = strict(model, "sage")
        kernels.spoil = lambda mode, q, answer: answer.roll(1, -1)
        with pytest.raises(RuntimeError, match=r"sage kernel gives noise.*too long for it"):
            sample(patched, JOB, pytest.fail)

    def test_an_answer_that_is_not_finite_is_called_so(self, model, kernels):
        patched = strict(model, "sage")
        kernels.spoil = lambda mode, q, answer: answer * torch.nan
        with pytest.raises(RuntimeError, match=r"sage kernel gives noise.*is not finite.*mode pytorch"):
            sample(patched, JOB, pytest.fail)
        with pytest.raises(RuntimeError, match=r"sage is unavailable.*its answer is not finite"):
            strict(model, "sage")


class TestMemory:
    @pytest.mark.parametrize("mode", ["pytorch", *ON_A_CPU])
    @pytest.mark.parametrize("rows, heads", [(300, 4), (700, 24), (1500, 2)])
    def test_the_declared_workspace_is_what_a_call_takes(self, model, mode, rows, heads):
        patched, (q, k, v) = strict(model, mode), views(rows, heads)
        call = CallSize(heads, rows, rows, head_dim=32, itemsize=4, on_cpu=True)
        promised = declared(patched.model_options)["h3-strict-backend"]["attention_workspace"](call) + q.nbytes
        options = patched.model_options["transformer_options"]
        assert 0.98 <= promised / memory.peak_bytes(lambda: attend(None, q, k, v, options), CPU) <= 1.3

    @pytest.mark.parametrize("mode", [*ON_A_CPU, *PACKAGES])
    def test_under_low_vram_each_gets_a_group_of_heads_at_a_time(self, kernels, shown, mode):
        wide = weights.random_model(weights.Widths(128, 8, 32, 192), 1)
        job = replace(JOB, steps=1, shape=Shape(4, 16, 16, 30))
        expected, patched = sample(strict(wide, mode), job), low_vram(strict(wide, mode))
        kernels.calls.clear()
        assert min(sample(patched, job).decibels_from(expected)) > 80
        (receipt,) = [text for text in shown if "calls verified" in text][1:]
        assert "\n1 attention calls" not in receipt
        assert sum(q[1] for _, q, _ in kernels.calls) == 8 * (mode in PACKAGES)
        assert all(q[1] < 8 for _, q, _ in kernels.calls)

    @pytest.mark.parametrize("mode", ON_A_CPU)
    def test_low_vram_keeps_its_saving_under_a_kernel_that_builds_scores(self, mode):
        wide = weights.random_model(weights.Widths(336, 14, 32, 896), 1)
        job = replace(JOB, steps=1, shape=Shape(7, 32, 32, 30))
        alone = strict(wide, mode)
        together = low_vram(alone)
        sample(alone, JOB)  # This loads the model.
        whole, chunked = (memory.peak_bytes(lambda m=m: sample(m, job), CPU) for m in (alone, together))
        assert chunked < 0.45 * whole


@pytest.mark.gpu
@pytest.mark.parametrize("mode", BACKENDS)
class TestOnAGpu:
    @pytest.fixture
    def patched(self, mode):
        try:
            BACKENDS[mode].resolve(FIT)
        except Unavailable as refusal:
            pytest.skip(str(refusal))
        return strict(weights.random_model(weights.Widths(256, 8, 128, 384), 2, torch.bfloat16), mode)

    @pytest.mark.parametrize("rows", [15_399, 109_062])
    def test_its_error_and_memory_at_real_size(self, patched, mode, rows):
        q, k, v = views(rows, 56, 128, device=GPU, dtype=torch.bfloat16)
        reference, results = Reference(q, k, v, {"overall": (0, rows)}), []
        options = patched.model_options["transformer_options"]
        peak = memory.peak_bytes(lambda: results.append(attend(None, q, k, v, options)), GPU)
        assert worst(reference.errors(results[0])) <= max(BACKENDS[mode].tolerance, 0.016)
        workspace = declared(patched.model_options)["h3-strict-backend"]["attention_workspace"]
        assert peak <= 1.02 * (q.nbytes + workspace(CallSize(56, rows, rows, head_dim=128, itemsize=2)))

    def test_a_run_alone_and_under_low_vram(self, patched, mode, shown):
        job = replace(JOB, shape=Shape(7, 32, 32, 30))
        alone = sample(patched, job)
        assert f"Backend {mode}," in shown[-1]
        assert decibels(alone.video, sample(low_vram(patched), job).video) > 20
