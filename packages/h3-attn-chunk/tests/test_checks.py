"""What other packs do to the model that runs is found, and kernels that merely round differently raise no alarm."""

import functools
import sys
from dataclasses import replace
from types import SimpleNamespace

import comfy.ops
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention

from h3_common.model.attention import OVERRIDE_SLOT
from h3_kit import foreign, host, stack, weights
from h3_kit.sampling import sample

pytestmark = pytest.mark.usefixtures("cutting_theirs")


@pytest.fixture
def compared(low_vram, job):
    """`build()` gives the model anew, as its patches may keep state. Gives the closeness to stock, and the state."""

    def run(build, steps=1):
        expected = sample(build(), replace(job, steps=steps))
        patched, state = low_vram(build())
        return min(sample(patched, replace(job, steps=steps)).decibels_from(expected)), state

    return run


def computing_in(dtype, state_dict):
    """On a CPU the host would compute in fp32, whatever the weights are."""
    model = weights.from_state(state_dict, dtype)
    model.set_model_compute_dtype(dtype)
    return model


def overridden(model, override):
    clone = model.clone()
    clone.model_options["transformer_options"][OVERRIDE_SLOT] = override
    return clone


def with_mlp(model, wrap):
    clone, mlp = model.clone(), model.model.diffusion_model.blocks[0].mlp
    clone.add_object_patch("diffusion_model.blocks.0.mlp.forward", wrap(functools.partial(type(mlp).forward, mlp)))
    return clone


@pytest.mark.parametrize("node", ["H3 Low VRAM", "H3 Fit"])
def test_a_pack_that_keeps_an_fp32_residual_in_marked_blocks(state_dict, low_vram, job, monkeypatch, shown, node):
    stock = h3.DiTBlock.forward

    @functools.wraps(stock)
    def for_fp16(block, x, *args, **kwargs):
        """The first block's output is beyond fp16, and the second brings it back."""
        if not hasattr(block, "gain"):
            return stock(block, x, *args, **kwargs)
        inside = x if block.gain > 1 else x * block.gain
        output = stock(block, inside.half(), *args, **kwargs)
        return output.float() * block.gain if block.gain > 1 else output + 1

    monkeypatch.setattr(h3.DiTBlock, "forward", for_fp16)
    model, job = computing_in(torch.float16, state_dict), replace(job, steps=1)
    for block, gain in zip(model.model.diffusion_model.blocks, (2.0**20, 2.0**-20), strict=True):
        block.gain = gain
    patched, state = low_vram(model)
    if node == "H3 Fit":
        patched = host.pack_node("h3-residency", "H3PacksFit").execute(model, 0.001, "try anyway").result[0]
    assert min(sample(patched, job).decibels_from(sample(model, job))) >= 50
    assert "whole block (block 0, 1): it has its forward replaced" in shown[-1]
    assert state["streamed_blocks"] == 2 * (node == "H3 Low VRAM")


@pytest.mark.parametrize(
    ("home", "name"),
    [
        (h3.Attention, "forward"),
        (h3.FinalLayer, "forward"),
        (h3.MiniMaxH3Model, "_forward"),
        (h3, "_mod_gate"),
        (comfy.ops.disable_weight_init.Linear, "forward"),
    ],
    ids=["attention", "final layer", "model", "helper", "Linear"],
)
def test_code_that_is_not_the_hosts_is_foreign_wherever_it_is(small, compared, monkeypatch, home, name):
    stock = getattr(home, name)
    monkeypatch.setattr(home, name, lambda *args, **kwargs: stock(*args, **kwargs))
    closeness, state = compared(lambda: small)
    assert closeness >= 100
    assert "replaced" in "".join(state["stock_parts"] + state["wrappers"])


@pytest.mark.parametrize("kind", ["DiTBlock", "Attention", "MLP"])
def test_a_class_in_the_place_of_the_hosts_is_foreign(state_dict, compared, monkeypatch, kind):
    class Theirs(getattr(h3, kind)):
        def forward(self, x, *args, **kwargs):
            """It leaves any other width alone, so a sample on tiny weights shows nothing."""
            output = super().forward(x, *args, **kwargs)
            return output / output.std() if x.shape[-1] == 128 else output

    monkeypatch.setattr(h3, kind, Theirs)
    closeness, state = compared(lambda: weights.from_state(state_dict))
    assert closeness >= 100
    assert "Theirs" in state["stock_parts"][0] and "Theirs" in state["uncounted"][0]


def test_a_subclass_of_the_model_keeps_what_it_stores_on_itself(state_dict, compared):
    class Blending(h3.MiniMaxH3Model):
        def _forward(self, *args, **kwargs):
            output = super()._forward(*args, **kwargs)
            self.last = [0.8 * new + 0.2 * old for new, old in zip(output, getattr(self, "last", output), strict=True)]
            return [stream.clone() for stream in self.last]

    def build():
        model = weights.from_state(state_dict)
        model.model.diffusion_model.__class__ = Blending
        return model

    assert compared(build, steps=2)[0] >= 100


def test_the_hosts_block_is_checked_with_the_marks_and_in_the_type_of_the_real_one(state_dict, compared, monkeypatch):
    stock = h3.DiTBlock.forward

    def updated(block, x, *args, **kwargs):
        doubles = getattr(block, "marked", False) and x.dtype == torch.float16
        return stock(block, x, *args, **kwargs) * (1 + doubles)

    monkeypatch.setattr(h3.DiTBlock, "forward", foreign.as_a_host_update(updated))
    model = computing_in(torch.float16, state_dict)
    model.model.diffusion_model.blocks[1].marked = True
    closeness, state = compared(lambda: model)
    assert closeness >= 50
    assert [part.partition(":")[0] for part in state["stock_parts"]] == ["whole block (block 1)"]


def enhancing(acts):
    """Scales the output by a mean over all heads."""

    def override(func, q, k, v, heads, **how):
        sharpness = (q[:, :, :16] @ k[:, :, :16].mT).softmax(-1).amax(-1).mean()
        return func(q, k, v, heads, **how) * (1 + sharpness if acts(q.shape[2], how["transformer_options"]) else 1)

    return override


@pytest.mark.parametrize(
    "acts",
    [lambda *_: True, lambda rows, _: rows > 256, lambda _, options: options["sigmas"][0] < 1],
    ids=["always", "only at the clip's length", "from the second step"],
)
@pytest.mark.parametrize("patch", [lambda model: model, foreign.control_block], ids=["alone", "with a control block"])
def test_an_override_that_mixes_the_heads_gets_them_all(small, compared, shown, acts, patch):
    closeness, _ = compared(lambda: overridden(patch(small), enhancing(acts)), steps=2)
    assert closeness >= 100
    assert "enhancing.<locals>.override does not work head by head" in shown[-1]


def test_an_override_that_needs_the_clips_length_and_mixes_the_heads_of_a_later_block(small, compared):
    def override(func, q, k, v, heads, **how):
        output = func(q, k, v, heads, **how)
        return output * (1 + q[:, :, torch.arange(256)].amax(1).mean()) if how["transformer_options"]["on"] else output

    def switching_on(args, extra):
        return extra["original_block"]({**args, "transformer_options": {**args["transformer_options"], "on": True}})

    model = overridden(small, override)
    model.model_options["transformer_options"]["on"] = False
    model.set_model_patch_replace(switching_on, "dit", "double_block", 1)
    assert compared(lambda: model)[0] >= 100


def test_a_kernel_in_the_place_of_the_hosts_is_checked_like_an_override(small, compared, monkeypatch):
    stock = h3.optimized_attention
    monkeypatch.setattr(h3, "optimized_attention", lambda *args, **how: (out := stock(*args, **how)) / out.std())
    closeness, state = compared(lambda: small)
    assert closeness >= 100
    assert state["stock_parts"][0].startswith("attention")


def test_an_override_that_needs_the_clips_length_keeps_the_saving(small, compared):
    def reordering(func, q, k, v, heads, **how):
        return func(q, k[:, :, torch.arange(256)], v[:, :, torch.arange(256)], heads, **how)

    closeness, state = compared(lambda: overridden(small, reordering))
    assert (closeness >= 100, state["stock_parts"]) == (True, [])


def reusing(forward):
    calls, last = 0, None

    def on_odd_steps(x):
        nonlocal calls, last
        calls, last = calls + 1, last if calls % 2 else forward(x)
        return last

    return on_odd_steps


class Blending:
    def __init__(self, forward):
        self.forward, self.kept = forward, {}

    def __call__(self, x):
        output = self.forward(x)
        self.kept["last"] = 0.8 * output + 0.2 * self.kept.get("last", output)
        return self.kept["last"]


@pytest.mark.parametrize("wrap", [reusing, Blending])
def test_an_mlp_that_keeps_its_last_output_cannot_be_cut(small, low_vram, job, wrap):
    with pytest.raises(RuntimeError, match=r"too large unless.*builds each result.*remove that pack's node"):
        sample(low_vram(with_mlp(small, wrap))[0], job)


def test_an_mlp_that_only_notes_its_last_output_is_cut_and_named(small, compared, shown):
    noted = {}

    def noting(forward):
        return lambda x: noted.update(last=forward(x)) or noted["last"]

    closeness, state = compared(lambda: with_mlp(small, noting))
    assert (closeness >= 100, len(state["wrappers"])) == (True, 1)
    assert "cannot be proved" in shown[-1]


def unrepeatable(output):
    """As a kernel that adds atomically: some values are off by their last bit."""
    flips = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(torch.Generator().seed()))
    return output * (1 + torch.finfo(output.dtype).eps * flips).to(output)


def rounding_by_shape(output):
    """As a GPU, which picks a kernel by the shape, and may multiply fp32 as TF32."""
    flips = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(output.numel()))
    return output * (1 + max(2**-11, torch.finfo(output.dtype).eps) * flips).to(output)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rounding", [unrepeatable, rounding_by_shape])
def test_a_kernel_that_only_rounds_differently_is_no_alarm(state_dict, low_vram, job, rounding, dtype):
    model = with_mlp(computing_in(dtype, state_dict), lambda forward: lambda x: rounding(forward(x)))
    patched, state = low_vram(overridden(model, lambda func, *args, **how: rounding(func(*args, **how))))
    sample(patched, replace(job, steps=1))
    assert (state["stock_parts"], state["chunked_calls"], len(state["wrappers"])) == ([], 2, 1)


def test_strict_attentions_override_gets_no_sample_and_each_head_once_with_all_queries(small, job, monkeypatch):
    model, calls = stack.wired(small, ["strict", "low VRAM"]), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def note(q, *args, **how):
        calls.append((q.shape[1], q.shape[2]))
        return attend(q, *args, **how)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", note)
    sample(model, replace(job, steps=1), lambda _: None)
    in_blocks = calls[[rows for _, rows in calls].index(max(rows for _, rows in calls)) :]
    assert (sum(heads for heads, _ in in_blocks), len({rows for _, rows in in_blocks})) == (2 * 7, 1)


def test_a_preferred_kernel_gets_all_queries_where_the_hosts_default_is_unfused(
    small, nodes, low_vram, job, monkeypatch
):
    lengths = []

    def sparse(q, k, v, heads, **how):
        q, k, v = (part if torch.is_tensor(part) else part.take() for part in (q, k, v))
        lengths.append((q.shape[2], k.shape[2]))
        return attention.attention_pytorch(q, k, v, heads, **how)

    def attend(attn, q, k, v, options):
        """An earlier host knows no preference, so this calls it as a later one does."""
        if hasattr(attention, "ComfyAttention") or options.get(OVERRIDE_SLOT):
            return stock(attn if hasattr(attention, "ComfyAttention") else None, q, k, v, options)
        return sparse(q, k, v, q.shape[1], skip_reshape=True)

    patched, state = low_vram(small)
    door = sys.modules[nodes["H3PacksLowVRAM"].__module__.replace(".nodes", "._common.host.attention")]
    stock = door.attend
    monkeypatch.setattr(door, "attend", attend)
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_basic)
    for block in small.model.diffusion_model.blocks:
        vars(block.attn)["comfy_attention"] = SimpleNamespace(function=sparse)
    sample(patched, replace(job, steps=1))
    assert set(lengths) == {(state["max_sequence_tokens"],) * 2}


@pytest.mark.parametrize("mode", ["auto", "normal", "low_vram"])
@pytest.mark.parametrize(("before", "after"), [(["strict"], []), ([], ["strict"])])
def test_our_own_packs_are_not_named_as_anothers(small, low_vram, job, mode, before, after):
    patched, state = low_vram(stack.wired(small, before), mode)
    sample(stack.wired(patched, after), replace(job, steps=1))
    assert state["stock_parts"] == []


def test_a_node_that_must_be_the_only_wrapper_of_the_model(small, job):
    def theirs(executor, *args, **kwargs):
        assert executor.wrappers == [theirs]
        return [0.9 * stream for stream in executor(*args, **kwargs)]

    small.add_wrapper_with_key("diffusion_model", "theirs", theirs)
    job = replace(job, steps=1)
    patched, state = host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(small, "low_vram", 256).result
    assert min(sample(stack.wired(patched, ["strict", "block cache"]), job).decibels_from(sample(small, job))) >= 100
    assert (state["stock_parts"], state["streamed_blocks"]) == ([], 2)
