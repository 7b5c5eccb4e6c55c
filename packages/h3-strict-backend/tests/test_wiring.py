"""The checks made when the node runs."""

import copy
import inspect
import sys
import weakref

import comfy_kitchen
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention

from h3_common.model.attention import OVERRIDE_SLOT
from h3_kit import foreign, host, weights
from h3_kit.sampling import Job, sample
from h3_strict_backend.kernels.backends import BACKENDS
from h3_strict_backend.kernels.kernel import Kernel
from h3_strict_backend.kernels.needs import Target
from h3_strict_backend.override import Override
from h3_strict_backend.patch import SelfTest

UNAVAILABLE = "ck_int8 is unavailable in this ComfyUI runtime: "
GPU = torch.device("cuda", 0)
needs_int8_host = pytest.mark.skipif(
    not hasattr(attention, "attention_comfy_kitchen_int8"), reason="this ComfyUI has no int8 attention"
)


def strict(model, *mode):
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention").execute(model, *mode).result[0]


def on(model, device):
    clone = model.clone()
    clone.load_device = device
    return clone


def with_net(model, kind):
    clone = model.clone()
    clone.model = torch.nn.Module()
    clone.model.diffusion_model = kind.__new__(kind)
    torch.nn.Module.__init__(clone.model.diffusion_model)
    return clone


def test_a_subclass_is_refused_by_name_before_anything_else(model):
    class ImageModel(h3.MiniMaxH3Model):
        pass

    with pytest.raises(TypeError, match=r"exactly.*MiniMaxH3Model.*ImageModel"):
        strict(with_net(foreign.attention_override(model), ImageModel), "sage")


def test_a_look_alike_is_refused_with_its_module(model):
    twin = type("MiniMaxH3Model", (torch.nn.Module,), {"__module__": "their_pack"})
    with pytest.raises(TypeError, match="look-alike from their_pack"):
        strict(with_net(model, twin))


def test_a_subclass_put_in_by_an_object_patch_is_refused(model):
    clone, net = model.clone(), copy.copy(model.model.diffusion_model)
    net.__class__ = type("Patched", (h3.MiniMaxH3Model,), {})
    clone.add_object_patch("diffusion_model", net)
    with pytest.raises(TypeError, match="Patched"):
        strict(clone)


@pytest.mark.parametrize(
    "first, module", [(foreign.attention_override, "h3_kit.foreign"), (strict, "h3_strict_backend")]
)
def test_an_override_is_refused_with_its_owner_before_the_backend_is_looked_at(model, first, module):
    with pytest.raises(ValueError, match=f"refuses a MODEL that already has an attention override, from .*{module}"):
        strict(first(model), "ck_int8")


@pytest.mark.parametrize("mode", ["sage2", "", None, ["pytorch"]])
def test_an_unknown_mode_lists_the_known(model, mode):
    modes = "pytorch, ck_int8, sage, sage3, flash, xformers, sub_quad, split, fastest"
    with pytest.raises(ValueError, match=f"Choose one of: {modes}"):
        strict(model, mode)


def test_wiring_changes_neither_the_input_nor_the_random_state(model):
    before, state = copy.deepcopy(model.model_options), torch.get_rng_state()
    assert OVERRIDE_SLOT in strict(model).model_options["transformer_options"]
    assert model.model_options == before
    assert torch.equal(torch.get_rng_state(), state)


def test_a_backend_swapped_for_one_that_falls_back_is_refused(model, monkeypatch):
    monkeypatch.setattr(attention, "attention_pytorch", attention.attention_sage)
    with pytest.raises(RuntimeError, match=r"attention_pytorch was replaced by .*attention_sage"):
        strict(model)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda out: out * 1.01, "1.0% from"),
        (lambda out: out * torch.nan, "its answer is not finite"),
        (lambda _: 1 / 0, "ZeroDiv"),
    ],
)
def test_a_failed_trial_is_refused_before_any_clone(model, monkeypatch, spoil, message):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: spoil(sdpa(*a, **k)))
    base, clones = model.clone(), []
    base.add_callback("on_clone", lambda *pair: clones.append(pair))
    with pytest.raises(RuntimeError, match=f"pytorch is unavailable.*trial.*{message}"):
        strict(base)
    assert clones == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_trial_is_at_the_models_head_size_and_compute_type(model, monkeypatch, dtype):
    sdpa, seen = torch.nn.functional.scaled_dot_product_attention, set()
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda q, *a, **k: seen.add((q.dtype, q.shape[-1])) or sdpa(q, *a, **k),
    )
    cast = model.clone()
    cast.set_model_compute_dtype(dtype)
    strict(cast)
    assert seen == {(dtype, model.model.diffusion_model.blocks[0].attn.head_dim)}


def test_a_model_compiled_by_an_object_patch_is_still_the_hosts(model):
    clone = model.clone()
    clone.add_object_patch("diffusion_model", torch.compile(model.model.diffusion_model, backend="eager"))
    assert OVERRIDE_SLOT in strict(clone).model_options["transformer_options"]


def test_a_host_that_does_not_call_the_override_is_refused(model, monkeypatch):
    def deaf(*args, transformer_options, **kwargs):
        return attention.attention_pytorch(*args, **kwargs)

    monkeypatch.setattr(h3, "optimized_attention", deaf)
    with pytest.raises(RuntimeError, match="does not call it"):
        strict(model)


def test_the_original_node_is_replaced_with_its_mode(model):
    strict(model)
    (replacement,) = host.prompt_server().node_replace_manager.get_replacement("DirectorStrictModelAttentionBackend")
    assert (replacement.new_node_id, replacement.old_widget_ids) == ("H3PacksStrictAttention", ["mode"])
    assert {entry["new_id"] for entry in replacement.input_mapping} == {"model", "mode"}


def test_int8_on_an_old_host(model, monkeypatch):
    monkeypatch.delattr(attention, "attention_comfy_kitchen_int8", raising=False)
    with pytest.raises(RuntimeError, match=UNAVAILABLE + "this ComfyUI is too old.*0.32"):
        strict(model, "ck_int8")


@needs_int8_host
def test_int8_through_the_node_on_a_cpu(model):
    with pytest.raises(RuntimeError, match=UNAVAILABLE + "the model is on cpu"):
        strict(on(model, torch.device("cpu")), "ck_int8")


class TestWhatInt8Needs:
    """Kitchen's own checks run; only the GPU is stood in for."""

    @pytest.fixture(autouse=True)
    def gpu(self, monkeypatch):
        if torch.version.hip:
            pytest.skip("stands in for an NVIDIA GPU")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some Card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
        monkeypatch.setattr(comfy_kitchen.backends.cuda, "_EXT_AVAILABLE", True)

    def lacking(self, device=GPU):
        lacks = (need(Target(device, torch.bfloat16, 128)) for need in BACKENDS["ck_int8"].needs)
        return next((lack.constraint for lack in lacks if lack), None)

    def test_the_oldest_gpu_that_it_takes(self):
        assert self.lacking() is None

    def test_kitchen_is_missing(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
        assert "comfy-kitchen is missing" in self.lacking()

    def test_kitchen_is_too_old(self, monkeypatch):
        monkeypatch.delattr(comfy_kitchen, "int8_attention_is_available")
        assert "has no int8 attention kernels" in self.lacking()

    def test_kitchen_was_not_compiled(self, monkeypatch):
        monkeypatch.setattr(comfy_kitchen.backends.cuda, "_EXT_AVAILABLE", False)
        assert "no compiled kernels" in self.lacking()

    def test_the_model_is_not_on_a_gpu(self):
        assert "the model is on cpu" in self.lacking(torch.device("cpu"))

    def test_the_gpu_is_too_old(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
        assert "(Some Card) is too old" in self.lacking()


@needs_int8_host
class TestInt8ReachesKitchen:
    def kernel(self):
        return Kernel(BACKENDS["ck_int8"], attention.attention_comfy_kitchen_int8)

    def test_its_refusal_is_passed_on_and_nothing_falls_back(self, model):
        test = SelfTest(model.model.diffusion_model.blocks[0].attn, torch.bfloat16, torch.device("cpu"))
        with pytest.raises(RuntimeError, match=UNAVAILABLE + "a trial.*must be on the same CUDA device"):
            test.require_right(self.kernel())

    def test_by_its_real_signatures_and_holding_no_input_while_it_attends(self, monkeypatch):
        signature = inspect.signature(comfy_kitchen.prequantize_int8_attention)

        def quantise(*args, **kwargs):
            given = signature.bind(*args, **kwargs).arguments
            return [given[name].clone() for name in "qkv"]

        def attend(quantised):
            assert [alive() for alive in handed] == [None] * 3
            q, k, v = quantised
            return (q @ k.mT * 128**-0.5).softmax(-1) @ v

        monkeypatch.setattr(comfy_kitchen, "prequantize_int8_attention", quantise)
        monkeypatch.setattr(comfy_kitchen, "int8_attention_from_prequantized", attend)
        inputs = [torch.randn(1, 2, 8, 128) for _ in range(3)]
        containers = [attention.AttentionTensorContainer(tensor.clone()) for tensor in inputs]
        handed = [weakref.ref(container.peek()) for container in containers]
        options = {OVERRIDE_SLOT: Override("ck_int8", self.kernel(), 2)}
        result = h3.optimized_attention(*containers, 2, skip_reshape=True, transformer_options=options)
        q, k, v = inputs
        assert torch.equal(result, ((q @ k.mT * 128**-0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))


def test_a_kernel_that_the_checkpoint_prefers_is_not_replaced_in_silence(shown):
    model = weights.random_model(weights.SMALL, 1)
    hint = model.model.diffusion_model.blocks[0].attn.comfy_attention = torch.nn.Module()  # as later hosts have it
    for hint.function in (None, print):
        sample(strict(model), Job(steps=1))
        assert ("prefers its own attention kernel" in shown[-1].splitlines()[0]) == bool(hint.function)
    assert "remove H3 Strict Attention" in shown[-1].splitlines()[1]
