"""The three nodes, the override slot and the state."""

import json
import logging
import re
from dataclasses import replace

import comfy.model_management
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention

from h3_attn_chunk.chunked.queries import QueryChunks
from h3_attn_chunk.state import fresh
from h3_attn_chunk.summary import describe
from h3_common.memory.sizes import Sizes
from h3_common.model.attention import OVERRIDE_SLOT
from h3_common.run.declarations import declared
from h3_kit import foreign, host, prefetch
from h3_kit.resuming import resuming
from h3_kit.sampling import Shape, guider, sample, sample_guider

TAKEN = "another optimized_attention_override is already present"


@pytest.fixture
def chunking(nodes):
    return lambda *args, **kwargs: nodes["H3PacksAttentionChunking"].execute(*args, **kwargs).result


def with_override(model, calls):
    def override(func, q, k, v, heads, **kwargs):
        calls.append((heads, q.shape[2], k.shape[2]))
        return func(q * 0.5, k, v, heads, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"][OVERRIDE_SLOT] = override
    return clone


def test_the_old_guider_stays_as_it_was(small, chunking, job):
    old = guider(small, job)
    before = repr(old.model_options)
    new, state = chunking(old, "normal", "low_vram", 256)
    stock = sample_guider(old, job)
    assert state["calls"] == 0
    assert min(sample_guider(new, job).decibels_from(stock)) >= 100
    assert state["streamed_blocks"] == 4
    assert repr(old.model_options) == before


def test_the_state_counts_a_run_and_the_next_resets_it(small, chunking, job):
    new, state = chunking(guider(small, job), chunk_tokens=256)
    during = []
    sample_guider(new, job, lambda _: during.append(state["calls"]))
    assert during == [2, 4]
    assert 256 < state["max_sequence_tokens"] < 512
    expected = {"enabled": True, "mode": "normal", "chunk_tokens": 256, "chunked_calls": 4, "max_chunks_per_call": 2}
    assert expected.items() <= json.loads(json.dumps(state)).items()
    long_peak = state["peak_bytes"]

    sample_guider(new, replace(job, steps=1, shape=Shape(1, 8, 8, 4)))
    assert (state["calls"], state["chunked_calls"], state["max_chunks_per_call"]) == (2, 0, 1)
    assert 0 < state["peak_bytes"] < long_peak


@pytest.mark.parametrize(
    ("ceiling", "requested", "free", "expected"),
    [
        ("normal", "auto", 2**40, "normal"),
        ("normal", "auto", 0, "low_vram"),
        ("low_vram", "auto", 2**40, "low_vram"),
        ("ultra_low_vram", "normal", 0, "normal"),
        ("normal", "ultra_low_vram", 2**40, "low_vram"),
    ],
)
def test_the_mode_in_force(small, chunking, job, monkeypatch, shown, ceiling, requested, free, expected):
    new, state = chunking(guider(small, job), ceiling, requested)
    monkeypatch.setattr(
        comfy.model_management, "get_free_memory", lambda _=None, both=False: (free, 0) if both else free
    )
    sample_guider(new, replace(job, steps=1))
    assert state["mode"] == expected
    assert bool(state["streamed_blocks"]) == (expected != "normal")
    assert ("nothing to move" in state["mode_reason"]) == (requested == "ultra_low_vram")
    assert any(state["mode_reason"] in text for text in shown)


def test_dynamic_vram_fetches_each_block_once(small, low_vram, job):
    with prefetch.dynamic_vram(small) as (model, events):
        sample(low_vram(model)[0], replace(job, steps=1))
    assert events == [(event, block) for block in (0, 1) for event in ("fetch", "run", "release")]


@pytest.mark.parametrize("mode", ["normal", "low_vram"])
@pytest.mark.parametrize("wiring", ["before", "after", "guider"])
def test_another_override_keeps_the_slot(small, low_vram, chunking, job, shown, mode, wiring):
    calls, stock_calls = [], []
    expected = sample(with_override(small, stock_calls), job)
    if wiring == "guider":
        chosen, state = chunking(guider(with_override(small, calls), job), "normal", mode, 256)
        assert (state["enabled"], state["reason"]) == (False, TAKEN)
    elif wiring == "before":
        patched, state = low_vram(with_override(small, calls), mode)
        chosen = guider(patched, job)
    else:
        patched, state = low_vram(small, mode)
        sample(patched, job)
        assert OVERRIDE_SLOT not in patched.model_options["transformer_options"]
        chosen = guider(with_override(patched, calls), job)
    assert min(sample_guider(chosen, job).decibels_from(expected)) >= 100
    assert (state["enabled"], state["reason"]) == (False, TAKEN)
    assert any(TAKEN in text and "with_override" in text for text in shown)
    assert calls == stock_calls


@pytest.mark.parametrize("mode", ["auto", "normal", "low_vram"])
def test_another_override_is_a_warning_only_where_it_undoes_the_request(small, low_vram, job, caplog, mode):
    with caplog.at_level(logging.INFO):
        sample(low_vram(with_override(small, []), mode)[0], replace(job, steps=1))
    levels = {record.levelname for record in caplog.records if TAKEN in record.getMessage()}
    assert ("WARNING" in levels, "INFO" in levels) == (mode == "normal", True)
    assert ("is off" in caplog.text) == (mode != "low_vram")


def test_auto_counts_on_no_query_chunks_under_another_override(small, low_vram, job, monkeypatch):
    for module in (h3, attention):
        monkeypatch.setattr(module, "optimized_attention", attention.attention_basic)
    job = replace(job, steps=1, shape=Shape(2, 40, 40, 4))
    patched, state = low_vram(small, "auto")
    sample(patched, job)
    enough = int(1.5 * state["peak_bytes"])
    monkeypatch.setattr(
        comfy.model_management, "get_free_memory", lambda _=None, both=False: (enough, 0) if both else enough
    )
    sample(patched, job)
    assert state["mode"] == "normal"
    sample(with_override(patched, []), job)
    assert state["mode"] == "low_vram"


def test_a_checkpoint_s_own_kernel_is_not_turned_off(small, low_vram, job):
    small.model.diffusion_model.blocks[0].attn.comfy_attention = preference = torch.nn.Module()
    preference.function = attention.attention_split
    patched, state = low_vram(small, "normal")
    sample(patched, job)
    assert (state["enabled"], state["calls"]) == (False, 0)


def test_the_later_of_two_nodes_applies(small, low_vram, chunking, job):
    patched, first = low_vram(small)
    once, second = chunking(guider(patched, job), "normal", "normal", 512)
    twice, third = chunking(once, "normal", "normal", 256)
    sample_guider(twice, job)
    assert (first["calls"], second["calls"], third["chunked_calls"], third["enabled"]) == (0, 0, 4, True)


@pytest.mark.parametrize("rows", [256, 257, 700])
@pytest.mark.parametrize("unmerged", [False, True])
def test_query_chunks_equal_whole_attention(rows, unmerged):
    q, k, v = torch.randn(3, 2, 3, rows, 16, generator=torch.Generator().manual_seed(0))
    lengths, how = [], {"skip_reshape": True, "skip_output_reshape": unmerged}

    def kernel(q, *args, **kwargs):
        lengths.append(q.shape[2])
        return attention.attention_pytorch(q, *args, **kwargs)

    found = QueryChunks(256, fresh("normal", 256))(kernel, q, k, v, 3, **how)
    torch.testing.assert_close(found, attention.attention_pytorch(q, k, v, 3, **how))
    assert (len(lengths), sum(lengths)) == (-(-rows // 256), rows)
    assert max(lengths) <= 256


def test_a_masked_call_is_not_split():
    q, state = torch.ones(1, 1, 300, 8), fresh("normal", 256)
    assert QueryChunks(256, state)(lambda q, *_, **__: q, q, q, q, 1, mask=torch.ones(300, 300), skip_reshape=True) is q
    assert (state["calls"], state["chunked_calls"]) == (1, 0)


def exhausted(args, extra):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_running_out_of_memory_names_what_fits(small, low_vram, job):
    small.set_model_patch_replace(exhausted, "dit", "double_block", 1)
    with pytest.raises(torch.OutOfMemoryError, match=r"in normal .* set memory_mode to low_vram .* should fit"):
        sample(low_vram(small, "normal")[0], job)


def test_running_out_of_memory_at_the_least_setting_says_that_none_is_better(small, low_vram, job):
    small.set_model_patch_replace(exhausted, "dit", "double_block", 1)
    patched, state = low_vram(small)
    with pytest.raises(torch.OutOfMemoryError, match=r"No other setting would need less") as raised:
        sample(patched, job)
    assert str(raised.value).count("low_vram") == 1
    assert describe(state).startswith("The run did not finish.")


@pytest.mark.parametrize(
    ("mode", "patch", "advice"),
    [
        ("auto", None, "there was enough memory"),
        ("normal", None, "set memory_mode to low_vram"),
        ("low_vram", None, "Nothing to change."),
        ("low_vram", foreign.replaced_attention, "H3 Strict Attention"),
        ("low_vram", foreign.own_attention, "Nothing to change here."),
        ("low_vram", foreign.control_block, "could not be split or counted"),
    ],
)
def test_the_summary_opens_in_plain_words(small, low_vram, job, shown, mode, patch, advice):
    sample(low_vram(patch(small) if patch else small, mode)[0], replace(job, steps=1))
    happened, to_do = shown[-1].splitlines()[:2]
    assert "an estimated" in happened
    assert advice in to_do
    assert not re.search(r"\b(hit|span|rows?|gate|KiB kept)\b", happened + to_do)


def test_the_summary_names_what_a_computed_peak_cannot_count(small, low_vram, job, shown):
    def hoarder(executor, *args, **kwargs):
        return executor(*args, **kwargs)

    job, model = replace(job, steps=1), with_override(small, [])
    sample(low_vram(small)[0], job)
    assert "May take more" not in shown[-1]
    model.add_wrapper_with_key("diffusion_model", "hoarder", hoarder)
    sample(low_vram(model)[0], job)
    named = [line for line in shown[-1].splitlines() if line.startswith("May take more")]
    assert [("with_override" in line, "hoarder" in line) for line in named] == [(True, False), (False, True)]


def test_the_report(small, nodes, low_vram, job):
    patched, state = low_vram(small, "ultra_low_vram")
    report, latent = nodes["H3PacksChunkReport"], {"samples": None}
    assert "not run yet" in report.execute(state, latent).result[1]
    sample(patched, job)
    passed, text = report.execute(state, latent).result
    assert passed is latent
    for words in ("Mode: low_vram", "nothing to move", "MiB (computed)", "4 of 4 calls", "chunk_tokens was 256"):
        assert words in text
    assert (
        "is off: theirs" in report.execute({"chunk_tokens": 1, "enabled": False, "reason": "theirs"}, latent).result[1]
    )
    with pytest.raises(TypeError, match="state output"):
        report.execute(latent, state)


def test_what_the_model_declares(small, low_vram):
    sizes = Sizes(37_710, 5376, 56, 128, 14336, itemsize=2)
    auto, low = (
        declared(low_vram(small, mode, 8192)[0].model_options)["h3-attn-chunk"] for mode in ("auto", "low_vram")
    )
    assert (low["memory_mode"], low["chunk_tokens"]) == ("low_vram", 8192)
    auto_ways, (low_way,) = (pack["ways_to_run"](small, small.model_options)(sizes) for pack in (auto, low))
    assert auto_ways[0]["peak_bytes"] > 3.5 * low_way["peak_bytes"]
    assert low_way in auto_ways


def test_a_model_is_not_a_guider(small, chunking):
    with pytest.raises(TypeError, match=r"GUIDER of a MiniMax H3.*ModelPatcher"):
        chunking(small)


def test_the_original_node_is_replaced(nodes):
    inputs = {"guider": ["0", 0], "memory_mode": "low_vram", "requested_memory_mode": "normal", "chunk_tokens": 512}
    prompt = {"1": {"class_type": "MiniMaxH3LatentLabAttentionChunking", "inputs": dict(inputs), "_meta": {}}}
    host.prompt_server().node_replace_manager.apply_replacements(prompt)
    assert (prompt["1"]["class_type"], prompt["1"]["inputs"]) == ("H3PacksAttentionChunking", inputs)


def test_a_run_whose_steps_all_come_from_disk_reports_no_peak(small, low_vram, job, shown, monkeypatch, tmp_path):
    monkeypatch.setattr("folder_paths.user_directory", str(tmp_path))
    patched, state = low_vram(resuming(small))
    sample(patched, job)
    assert state["peak_bytes"]
    sample(patched, job)
    assert (state["peak_bytes"], describe(state).splitlines()[0]) == (0, "The run had no step to compute.")
