"""Under other packs' patches, each part takes the best rung that is right, and the clip is stock's."""

import dataclasses
import sys
from collections import Counter
from dataclasses import replace
from itertools import product

import comfy.ops
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.weight_adapter import LoRAAdapter
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_kitchen.tensor import base as kitchen
from torch.utils._python_dispatch import TorchDispatchMode

from h3_kit import foreign, quantised, weights
from h3_kit.sampling import Shape, sample

pytestmark = pytest.mark.usefixtures("cutting_theirs")
FLOAT_INPUT = torch.nn.functional.linear


@pytest.fixture
def chunked(low_vram, job):
    """Samples with and without the pack. It gives the state, and the most rows that a matrix product was given."""

    def run(model, job=job):
        job, longest = replace(job, steps=1), Counter()
        expected = sample(model, job)
        patched, state = low_vram(model)

        def linear(x, weight, bias=None):
            longest[len(weight)] = max(longest[len(weight)], len(x))
            return FLOAT_INPUT(x, weight, bias)

        with pytest.MonkeyPatch.context() as watch:
            watch.setattr(torch.nn.functional, "linear", linear)
            assert min(sample(patched, job).decibels_from(expected)) >= 100
        return state, longest

    return run


QKV, FC1 = 3 * 7 * 64, 2 * 192  # the outputs of the small model's projections
SLICED, UNSLICED = range(65), range(65, 97)  # the rows that the whole qkv then sees: the text and samples, or a chunk


@pytest.mark.parametrize(
    ("kind", "form"),
    [*product(["plain", "lokr"], [None, "int8 convrot", "w4a8", "fp8"]), ("in place", "int8"), ("loha", None)],
)
def test_a_bypass_adapter(state_dict, chunked, kind, form):
    if form and not quantised.loadable(form):
        pytest.skip(f"this host cannot open {form}")
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    state, longest = chunked(foreign.bypass_lora(model, kind))
    assert (state["stock_parts"], state["streamed_blocks"]) == ([], 2)
    assert longest[FC1] <= 256
    assert longest[QKV] in (UNSLICED if kind == "lokr" else SLICED)


def test_two_bypass_loras_from_two_packs(small, chunked):
    first, second = (foreign.bypass_lora(small, kind).injections["bypass_lora"][0] for kind in ("in place", "plain"))
    # The host takes injections off in the order in which it put them on, which is wrong for two of one module.
    first.eject, second.eject = second.eject, first.eject
    small.set_injections("two loaders", [first, second])
    state, longest = chunked(small)
    assert state["stock_parts"] == []
    assert longest[QKV] in SLICED


@pytest.mark.parametrize(("change", "rows"), [(lambda h: h.flip(1), UNSLICED), (lambda h: h - h.mean(0), None)])
def test_a_lora_that_mixes_its_outputs_or_its_rows(small, chunked, monkeypatch, change, rows):
    plain = LoRAAdapter.h
    monkeypatch.setattr(LoRAAdapter, "h", lambda *args: change(plain(*args)))
    state, longest = chunked(foreign.bypass_lora(small))
    assert longest[QKV] in (rows or [state["max_sequence_tokens"]])
    assert bool(state["stock_parts"]) == (rows is None)


@pytest.mark.parametrize("form", [None, "int8", "fp8"])
@pytest.mark.parametrize("name", ["norm1", "attn.qkv_proj", "attn.out_proj", "mlp", "mlp.fc1", "mlp.fc2"])
def test_a_wrapper_that_works_row_by_row_is_chunked_and_its_weight_is_cast_once(state_dict, chunked, form, name):
    model = quantised.model(state_dict, form) if form else weights.from_state(state_dict)
    block, lengths, casts = model.model.diffusion_model.blocks[0], [], Counter()
    original = block.get_submodule(name).forward
    model.add_object_patch(
        f"diffusion_model.blocks.0.{name}.forward", lambda x: lengths.append(len(x)) or original(x).tanh()
    )
    for key, module in block.named_modules():
        if hasattr(module, "weight_function") and key not in ("attn.q_norm", "attn.k_norm"):
            model.add_weight_wrapper(
                f"diffusion_model.blocks.0.{key}.weight", lambda w, k=key: casts.update([k]) or w * 1.1
            )
    state, _ = chunked(model)
    assert state["stock_parts"] == []
    assert max(lengths[1:], default=0) <= 256
    assert set(casts.values()) == {2}  # once in the stock run, and once in ours
    assert "weight" not in vars(block.mlp.fc1)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y * len(y) / 300,
        lambda y: y + 1e-5 * y.mean(0),
        lambda y: y * torch.linspace(0, 1, len(y))[:, None],
        lambda y: y * torch.ones(len(y) if len(y) > 256 else 1000, 1),
        lambda y: torch.cat([y[:100], 2 * y[100:]]),
        lambda y: y + 0.01 * y.flip(0).cumsum(0).flip(0),
        lambda y: y - y.mean(0) if len(y) > 80 else y,
        lambda y: y * (1 / (len(y) // 100)),
        lambda y: y + torch.randn_like(y),
    ],
    ids=[
        "count",
        "faint mixing",
        "place",
        "raises on a sample",
        "a range beyond the sample",
        "later rows only",
        "leaves a short input alone",
        "divides by zero on a sample",
        "noise",
    ],
)
def test_a_wrapper_that_depends_on_the_other_rows_gets_them_all(small, chunked, change):
    small.model.diffusion_model.blocks[1].attn.qkv_proj.register_forward_hook(lambda _m, _x, y: change(y))
    state, longest = chunked(small)
    assert state["stock_parts"][0].endswith(("does not work row by row", "fails on a sample"))
    assert longest[FC1] <= 256


@pytest.mark.parametrize(
    "pick", [lambda y, at: y[at], lambda y, at: y.index_select(0, at), lambda y, at: torch.index_select(y, -2, at)]
)
def test_an_index_beyond_the_sample_reaches_no_kernel(small, low_vram, job, pick):
    """On a GPU it would not raise, but end the CUDA context."""
    beyond = []

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_select):
                beyond.append(len(args[0]) <= 200)
            return func(*args, **(kwargs or {}))

    def hook(_module, _x, y):
        with Kernels():
            return y + pick(y, torch.tensor([200]))

    small.model.diffusion_model.blocks[0].mlp.register_forward_hook(hook)
    patched, state = low_vram(small)
    sample(patched, replace(job, steps=1))
    assert beyond == [False]
    assert "fails on a sample" in state["stock_parts"][0]


def test_a_wrapper_that_clips_by_a_mask_is_chunked(small, chunked, shown):
    def clip(_module, _x, y):
        y[y > 0.1] = 0.1

    small.model.diffusion_model.blocks[0].mlp.register_forward_hook(clip)
    assert chunked(small)[0]["stock_parts"] == []
    assert "Was given the clip in parts: mlp has a forward hook" in shown[-1]


def test_a_wrapper_under_a_block_replacement_is_not_cut_twice(small, low_vram, job, nodes, monkeypatch):
    tuning = sys.modules[nodes["H3PacksLowVRAM"].__module__.replace(".nodes", ".tuning")]
    monkeypatch.setattr(tuning, "CHUNK_SHARE", 2)  # so that a short clip has long chunks
    original, lengths = small.model.diffusion_model.blocks[0].mlp.forward, []
    small.add_object_patch("diffusion_model.blocks.0.mlp.forward", lambda x: lengths.append(len(x)) or original(x))
    seen = []
    for model in (small, foreign.block_replacement(small)):
        sample(low_vram(model, tokens=1024)[0], replace(job, steps=1, shape=Shape(3, 40, 40, 4), conditions={}))
        seen.append(lengths.copy())
        lengths.clear()
    assert max(seen[0]) > 256
    assert seen[1] == seen[0]


@pytest.mark.parametrize("failing_call", [1, 5, 6], ids=["in the check", "in a chunk", "in the next chunk"])
def test_a_cancel_in_mid_block_leaves_every_module_as_it_was(small, low_vram, job, failing_call):
    model, job, calls = foreign.control_block(foreign.bypass_lora(small)), replace(job, steps=1), []

    def cancel(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    def attributes():
        roots = model.model, model.model_patches_models()[0].model
        return [(set(vars(part)), part.forward, len(part._forward_hooks)) for root in roots for part in root.modules()]

    expected = sample(model, job)
    model.model.diffusion_model.blocks[0].mlp.fc1.register_forward_hook(cancel)
    before, (patched, _) = attributes(), low_vram(model)
    with pytest.raises(KeyboardInterrupt):
        sample(patched, job)
    assert attributes() == before
    for again in (patched, model):
        assert min(sample(again, job).decibels_from(expected)) >= 100


def test_a_wrapper_that_mixes_rows_only_in_a_later_step(small, low_vram, job):
    step = [0]
    small.model.diffusion_model.blocks[0].mlp.register_forward_hook(lambda _m, _x, y: y.roll(step[0], 0))
    clips = []
    for model in (small, low_vram(small)[0]):
        step[0] = 0
        clips.append(sample(model, job, lambda done: step.__setitem__(0, done + 1)))
    assert min(clips[1].decibels_from(clips[0])) >= 100


def test_a_layer_that_dequantises_by_itself_does_so_once(small, chunked):
    casts = []

    class LikeGGUF(comfy.ops.manual_cast.Linear):
        def cast_bias_weight(self, x):
            casts.append(self)
            return self.weight.to(x.dtype) * 0.5, None

        def forward_comfy_cast_weights(self, x):
            return torch.nn.functional.linear(x, *self.cast_bias_weight(x))

    block = small.model.diffusion_model.blocks[0]
    for linear in (block.attn.qkv_proj, block.mlp.fc1):
        linear.__class__, linear.comfy_cast_weights = LikeGGUF, True
    state, longest = chunked(small)
    assert (state["stock_parts"], len(casts)) == ([], 4)
    assert longest[QKV] in UNSLICED
    assert len(state["wrappers"]) == 2


def test_an_unknown_layout_is_called_on_chunks(state_dict, chunked, monkeypatch):
    model = quantised.model(state_dict, "w4a4")
    known = kitchen.get_layout_class("TensorCoreConvRotW4A4Layout")
    methods = {name: getattr(known, name) for name in ("Params", "dequantize", "state_dict_tensors")}
    monkeypatch.setitem(kitchen.LAYOUTS, "NovelLayout", type("NovelLayout", (kitchen.QuantizedLayout,), methods))
    for module in model.model.diffusion_model.blocks.modules():
        if hasattr(module, "layout_type"):
            module.weight._layout_cls = "NovelLayout"
    state, longest = chunked(model)
    assert state["stock_parts"] == []
    assert longest[QKV] in UNSLICED
    assert "NovelLayout" in state["wrappers"][0]


def test_a_weight_that_kitchen_has_repacked_is_not_sliced(state_dict, chunked):
    model = quantised.model(state_dict, "int8 per channel")
    weight = model.model.diffusion_model.blocks[0].attn.qkv_proj.weight
    later = dataclasses.make_dataclass("Params", [("packed", bool, True)], bases=(type(weight._params),), frozen=True)
    weight._params = later(**vars(weight._params))
    state, longest = chunked(model)
    assert state["stock_parts"] == []
    assert longest[QKV] in UNSLICED


@pytest.mark.parametrize("patch", [foreign.own_attention, foreign.replaced_attention])
@pytest.mark.parametrize("bypass", [False, True])
def test_attention_is_left_to_its_owner_and_the_rest_is_chunked(small, chunked, patch, bypass):
    state, longest = chunked(patch(foreign.bypass_lora(small) if bypass else small))
    assert any(part.startswith("attention (block 0, 1)") and "soft_attention" in part for part in state["stock_parts"])
    assert longest[FC1] <= 256
    assert (longest[QKV] <= 256) == bypass


def test_a_control_network_is_chunked_and_named(small, chunked):
    model = foreign.control_block(small)
    state, longest = chunked(model)
    assert state["streamed_blocks"] == 3
    assert longest[QKV] in SLICED
    assert longest[FC1] <= 256
    (part,) = state["stock_parts"]
    assert "ControlPatch" in part


def test_lent_forwards_are_taken_back_after_an_error(small, low_vram, job):
    model = foreign.control_block(small)
    (control,) = model.model_patches_models()
    control.model.control_blocks[0].norm2.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sample(low_vram(model)[0], job)
    assert not any("forward" in vars(module) for root in (control.model, small.model) for module in root.modules())


def test_a_block_that_is_given_an_unknown_argument_has_its_parts_chunked(small, chunked):
    small.set_model_patch_replace(
        lambda args, extra: extra["original_block"]({**args, "novelty": 1}), "dit", "double_block", 0
    )
    state, longest = chunked(small)
    assert any("novelty" in part for part in state["stock_parts"])
    assert state["streamed_blocks"] == 2
    assert longest[QKV] in SLICED
    assert longest[FC1] <= 256


@pytest.mark.parametrize("mode", ["normal", "low_vram"])
def test_patches_are_named_in_any_mode(small, low_vram, job, shown, mode):
    patched, state = low_vram(foreign.replaced_attention(foreign.block_replacement(small)), mode)
    sample(patched, replace(job, steps=1))
    for name in ("steer", "soft_attention"):
        assert any(name in part for part in state["stock_parts"])
        assert name in shown[-1]


@pytest.mark.parametrize("mode", ["normal", "low_vram"])
def test_a_compiled_model_stays_compiled_only_where_it_is_not_chunked(small, low_vram, job, shown, mode):
    graphs, job = [], replace(job, steps=1, shape=Shape(1, 40, 40, 4), conditions={})
    patched, state = low_vram(small, mode)
    set_torch_compile_wrapper(patched, lambda graph, _: graphs.append(graph) or graph.forward)
    torch.compiler.reset()
    assert min(sample(patched, job).decibels_from(sample(small, job))) >= 100
    torch.compiler.reset()
    multiplies = any("linear" in graph.code for graph in graphs)
    assert (multiplies, "torch.compile is paused" in shown[-1]) == (mode == "normal", mode != "normal")
    assert state["chunked_calls"] == 2


def test_a_clip_with_no_sound(small, chunked, job):
    state, _ = chunked(small, replace(job, shape=Shape(1, 40, 40, 0), conditions={}))
    assert (state["stock_parts"], state["streamed_blocks"]) == ([], 2)


def test_a_model_for_images_which_has_no_audio_at_all(small, chunked, job):
    class ImageLayer(torch.nn.Module):
        def __init__(self, whole):
            super().__init__()
            self.whole = whole

        def forward(self, x, t_emb, video_seg, audio_seg):
            return self.whole(x, t_emb, video_seg, audio_seg)

    class ImageModel(h3.MiniMaxH3Model):
        def forward(self, x, timestep, context, transformer_options, **kwargs):
            from comfy.patcher_extension import WrapperExecutor, get_all_wrappers

            wrappers = get_all_wrappers("diffusion_model", transformer_options)
            executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
            return [executor.execute(x[0], timestep, context, transformer_options), x[1]]

        @foreign.as_a_host_update
        def _forward(self, image, timestep, context, transformer_options):
            silent = torch.nn.Identity()
            silent.forward = lambda rows: rows.new_empty(0, self.hidden_size)
            self.__dict__["audio_patch_proj"] = silent
            return super()._forward([image, image.new_empty(1, 32, 2, 0)], timestep, context, transformer_options)[0]

    net = small.model.diffusion_model
    net.__class__, net.final_layer = ImageModel, ImageLayer(net.final_layer)
    del net.audio_patch_proj
    state, longest = chunked(small, replace(job, shape=Shape(1, 40, 40, 4), conditions={}))
    assert state["streamed_blocks"] == 2
    assert longest[QKV] in SLICED
    (part,) = state["stock_parts"]
    assert part.startswith("final layer")
