"""What cannot be chunked runs stock, keeps its effect, and is reported."""

import pytest
import torch
from comfy.ldm.minimax import model as h3

from h3_attn_chunk.chunked.ends import deferred as embedded
from h3_attn_chunk.planning.hindrances import Hindrance, foreseen
from h3_kit import quantised
from h3_kit.foreign import as_a_host_update
from h3_kit.sampling import sample

pytestmark = pytest.mark.usefixtures("cutting_theirs")
PARTS = {
    "blocks.1": "whole block (block 1)",
    "blocks.0.attn": "attention (block 0)",
    "blocks.0.norm1": "attention (block 0)",
    "blocks.1.attn.out_proj": "attention (block 1)",
    "blocks.0.mlp": "MLP (block 0)",
    "blocks.1.mlp.fc2": "MLP (block 1)",
    "video_patch_proj": "embedding",
    "final_layer.video_out": "final layer",
}


def over_all_rows(output):
    """A change that no chunk could make alone."""
    return output + 0.1 * output.roll(1, 0)


@pytest.fixture
def stock_parts(low_vram, job, shown):
    def run(model):
        expected = sample(model, job)
        patched, state = low_vram(model)
        assert min(sample(patched, job).decibels_from(expected)) >= 100
        assert sum("Running stock" in text for text in shown) == len(state["stock_parts"])
        return state["stock_parts"], state

    return run


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("how", ["forward", "hook"])
def test_a_patched_part(small, stock_parts, job, name, how):
    module, calls = small.model.diffusion_model.get_submodule(name), []
    original = module.forward

    def change(output):
        calls.append(len(output))
        return over_all_rows(output)

    if how == "hook":
        module.register_forward_hook(lambda _module, _inputs, output: change(output))
    else:
        small.add_object_patch(f"diffusion_model.{name}.forward", lambda *a, **k: change(original(*a, **k)))
    (part,), state = stock_parts(small)
    assert part.startswith(PARTS[name])
    assert how in part
    assert state["streamed_blocks"] > 0
    # Apart from the check's samples, it sees what it sees in the stock run.
    assert [rows for rows in calls[job.steps :] if rows > 64] == calls[: job.steps]


def test_an_undone_object_patch_is_no_obstacle(small, stock_parts, job):
    other = small.clone()
    for name in ("blocks.0.forward", "final_layer.forward", "_forward"):
        original = small.get_model_object(f"diffusion_model.{name}")
        other.add_object_patch(f"diffusion_model.{name}", lambda *a, original=original, **k: original(*a, **k))
    sample(other, job)
    assert stock_parts(small)[0] == []


def test_a_replaced_model_forward(small, stock_parts):
    original = small.model.diffusion_model._forward
    small.add_object_patch("diffusion_model._forward", lambda *a, **k: [2 * out for out in original(*a, **k)])
    (part,), state = stock_parts(small)
    assert part.startswith("embedding and final layer")
    assert state["streamed_blocks"] == state["calls"]


def test_blocks_of_another_kind(small, stock_parts):
    class Wrapped(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *args, **kwargs):
            return over_all_rows(self.block(*args, **kwargs))

    blocks = small.model.diffusion_model.blocks
    blocks[0] = Wrapped(blocks[0])
    (part,), _ = stock_parts(small)
    assert "block 0" in part
    assert "Wrapped" in part


def test_a_replacement_that_does_the_block_s_work_itself(small, stock_parts):
    def own_way(args, extra):
        block = small.model.diffusion_model.blocks[1]
        return {"img": block(args["img"], args["t_emb"], args["mod_segments"], args["rope_freqs"])}

    small.set_model_patch_replace(own_way, "dit", "double_block", 1)
    (part,), state = stock_parts(small)
    assert "block 1" in part
    assert "own_way" in part
    assert state["streamed_blocks"] == 4


def test_nvfp4_splits_only_with_an_input_scale(state_dict):
    bare, scaled = (quantised.model(state_dict, "nvfp4", native=True, **how) for how in ({}, {"input_scale": 0.1}))
    assert Hindrance.WHOLE_PROJECTIONS | Hindrance.WHOLE_MLP in foreseen(bare, bare.model_options)
    # Its scales do not split into heads of 64.
    assert foreseen(scaled, scaled.model_options) == Hindrance.UNSLICED_QKV | Hindrance.QUANTISED


def _scaled(original):
    return as_a_host_update(lambda *args, **kwargs: original(*args, **kwargs) * 1.001)


@pytest.mark.parametrize(("kind", "left"), [(h3.DiTBlock, "whole block"), (h3.Attention, "attention")])
def test_a_host_update_to_the_arithmetic_costs_only_that_part(small, stock_parts, monkeypatch, kind, left):
    monkeypatch.setattr(kind, "forward", _scaled(kind.forward))
    (part,), state = stock_parts(small)
    assert part.startswith(left)
    assert "does not equal ours" in part
    assert state["streamed_blocks"] == 4


def test_a_host_update_to_the_mlp_is_followed(small, stock_parts, monkeypatch):
    monkeypatch.setattr(h3.MLP, "forward", _scaled(h3.MLP.forward))
    assert stock_parts(small)[0] == []


def test_a_host_update_that_mixes_the_rows_of_the_mlp(small, stock_parts, monkeypatch):
    forward = h3.MLP.forward
    monkeypatch.setattr(h3.MLP, "forward", as_a_host_update(lambda self, x: over_all_rows(forward(self, x))))
    (part,), _ = stock_parts(small)
    assert "MLP mixes its rows" in part


def test_a_host_update_that_adds_modulations(small, stock_parts, monkeypatch):
    project, forward = h3.AdalnProj.forward, h3.DiTBlock.forward

    def seven(self, t_emb):
        vectors = project(self, t_emb)
        return (*vectors, vectors[0]) if self.expand == 6 else vectors

    def updated(self, x, t_emb, *args, **kwargs):
        six = self.adaln_proj(t_emb)[:6]
        parts = type("Parts", (), {name: staticmethod(part) for name, part in self._modules.items()})()
        parts.adaln_proj = lambda _: six
        return forward(parts, x, t_emb, *args, **kwargs)

    monkeypatch.setattr(h3.AdalnProj, "forward", seven)
    monkeypatch.setattr(h3.DiTBlock, "forward", as_a_host_update(updated))
    assert "no longer has the form" in stock_parts(small)[0][0]


def test_a_host_update_that_passes_attention_more(small, stock_parts, monkeypatch):
    forward, attend = h3.Attention.forward, h3.optimized_attention

    def updated(self, *args, **kwargs):
        with monkeypatch.context() as inside:
            inside.setattr(h3, "optimized_attention", lambda *a, **k: attend(*a, scale=0.01, **k))
            return forward(self, *args, **kwargs)

    monkeypatch.setattr(h3.Attention, "forward", as_a_host_update(updated))
    assert "calls its kernel in a way" in stock_parts(small)[0][0]


def test_a_part_that_only_some_checkpoints_have_counts_only_if_the_host_uses_it(small, stock_parts, monkeypatch, shown):
    build, forward = h3.Attention.__init__, h3.Attention.forward

    def with_a_gate(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.gate = None

    def gated(self, x, **how):
        return forward(self, x, **how) * (1 if getattr(self, "gate", None) is None else self.gate(x))

    monkeypatch.setattr(h3.Attention, "__init__", with_a_gate)
    small.model.diffusion_model.blocks[1].attn.gate = torch.nn.Sigmoid()
    assert stock_parts(small)[0] == []
    monkeypatch.setattr(h3.Attention, "forward", as_a_host_update(gated))
    (part,), _ = stock_parts(small)
    assert part.startswith("attention (block 1)")
    assert "Update h3-attn-chunk" in shown[-1].splitlines()[1]


def test_the_check_of_the_host_works_where_new_layers_have_no_weights_yet(small, stock_parts, monkeypatch):
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)
    assert stock_parts(small)[0] == []


def test_a_deferred_embedding_is_right_in_any_use():
    rows = torch.arange(600.0).view(300, 2)

    def deferred():
        return embedded(lambda part: part * 2, rows, 256)

    target, embedding = torch.zeros(310, 2), deferred().to(torch.float64)
    target[10:] = embedding[:]
    assert embedding._source.whole is None
    assert torch.equal(target[10:], rows * 2)

    assert deferred().shape == (300, 2)
    assert torch.equal(torch.cat([deferred()[5:9][1:], rows + deferred()]), torch.cat([rows[6:9] * 2, rows * 3]))
    changed = deferred()
    changed[:4] += 1
    target[:6] = changed[:6]
    assert torch.equal(target[:6], rows[:6] * 2 + (torch.arange(6) < 4)[:, None])
