"""The checks made during a run, and its receipt."""

import itertools
import re
from contextlib import contextmanager
from dataclasses import replace

import comfyui_version
import pytest
import torch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from h3_common.host.attention import attend
from h3_common.model.attention import OVERRIDE_SLOT
from h3_common.node.report import Reporter
from h3_common.run import patch
from h3_common.run.stages import Stage
from h3_kit import foreign, host, quantised, weights
from h3_kit.layers import BeforeBlocks, BeforeCalls
from h3_kit.sampling import Shape, blocks_run, drawn, sample
from h3_kit.survival import SHORT, SurvivesExactly
from h3_strict_backend.override import RunRecord
from h3_strict_backend.patch import apply_strict
from h3_strict_backend.run import EarlierRuns, int8_at_risk

JOB = replace(SHORT, steps=3)


@pytest.fixture(scope="module")
def model():
    """Calls are counted here, so the weights need no training."""
    return weights.random_model(weights.SMALL, 6)


def strict(model, *mode):
    return host.pack_node("h3-strict-backend", "H3PacksStrictAttention").execute(model, *mode).result[0]


class TestSurvival(SurvivesExactly):
    refuses_overrides = True

    def patch(self, model):
        return strict(model)


@pytest.fixture
def blocks(model):
    yield model.model.diffusion_model.blocks
    model.unpatch_model()  # object patches stay on the shared modules until then


def replaced(model, index, replacement):
    clone = model.clone()
    clone.set_model_patch_replace(replacement, "dit", "double_block", index)
    return clone


def with_object(model, path, value):
    clone = model.clone()
    clone.add_object_patch(f"diffusion_model.{path}", value)
    return clone


def with_layer(model, rank, layer):
    @contextmanager
    def scope(run):
        run.add_layer(rank, layer)
        yield

    return patch.patch_model(model, f"rank {rank}", Reporter("Test"), scope)


def stopped(model, message, job=JOB):
    """The steps that were finished before the run was stopped with `message`."""
    finished = []
    with pytest.raises(RuntimeError, match=message):
        sample(model, job, finished.append)
    return len(finished)


def fingerprint(text):
    return re.search(r"fingerprint ([0-9a-f]{12})", text)[1]


def test_pytorch_is_the_hosts_bit_for_bit_whatever_the_default(model, monkeypatch):
    monkeypatch.setattr(h3, "optimized_attention", attention.attention_basic)
    theirs = model.clone()
    theirs.model_options["transformer_options"][OVERRIDE_SLOT] = lambda _, *a, **k: attention.attention_pytorch(*a, **k)
    clip = sample(strict(model), JOB)
    assert clip.equals(sample(theirs, JOB))
    assert not clip.equals(sample(model, JOB))


class TestTheSlot:
    def test_a_later_override_stops_the_run_before_any_block(self, model, shown):
        with blocks_run(model) as ran:
            stopped(foreign.attention_override(strict(model)), r"override.*replaced by h3_kit\.foreign.*soften")
        assert ran == []
        assert "no receipt" in shown[-1]

    def test_a_removed_override(self, model):
        patched = strict(model)
        del patched.model_options["transformer_options"][OVERRIDE_SLOT]
        assert stopped(patched, r"override.*removed") == 0

    def test_one_put_in_from_the_second_step(self, model):
        def late(executor, x, timestep, context, options, **kwargs):
            theirs = {OVERRIDE_SLOT: lambda func, *a, **k: func(*a, **k)} if timestep < 999 else {}
            return executor(x, timestep, context, options | theirs, **kwargs)

        patched = strict(model)
        patched.add_wrapper_with_key("diffusion_model", "late", late)
        assert stopped(patched, r"override.*replaced by.*late") == 1

    def test_one_put_in_for_one_block(self, model):
        def local(args, extra):
            options = args["transformer_options"] | {OVERRIDE_SLOT: lambda func, *a, **k: func(*a, **k)}
            return extra["original_block"](args | {"transformer_options": options})

        assert stopped(replaced(strict(model), 2, local), r"override.*local.* in block 2") == 0


class TestBypasses:
    @pytest.mark.parametrize("order", ["before", "after"])
    def test_a_replaced_attn_forward(self, model, blocks, order):
        def own_forward(x, rope_freqs, transformer_options):
            return h3.Attention.forward(blocks[5].attn, x, rope_freqs)

        def theirs(model):
            return with_object(model, "blocks.5.attn.forward", own_forward)

        patched = strict(theirs(model)) if order == "before" else theirs(strict(model))
        assert stopped(patched, r"step 1 of 3, block 5 sent none of its attention.*attn\.forward.*own_forward") == 0

    @pytest.mark.parametrize("path", ["blocks.0", "blocks.0.attn"])
    @pytest.mark.parametrize("passes_options", [True, False])
    def test_a_module_wrapped_in_another_kind(self, model, blocks, path, passes_options):
        class Wrapped(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model.model.diffusion_model.get_submodule(path)

            def forward(self, *args, transformer_options, **kwargs):
                return self.inner(*args, transformer_options=transformer_options if passes_options else {}, **kwargs)

        theirs = foreign.block_replacement(with_object(model, path, Wrapped()))
        expected = sample(theirs, JOB)
        if passes_options:
            assert sample(strict(theirs), JOB).equals(expected)
        else:
            assert stopped(strict(theirs), r"block 0 sent none of its attention.*Wrapped") == 0

    def test_sparse_attention_that_starts_late_and_leaves_some_rows_dense(self, model, blocks):
        def sparse(x, rope_freqs, transformer_options):
            half = len(x) // 2
            dense = h3.Attention.forward(blocks[1].attn, x[:half], rope_freqs[:, :half], transformer_options)
            rest = transformer_options if transformer_options["sigmas"] > 0.999 else {}
            return torch.cat([dense, h3.Attention.forward(blocks[1].attn, x[half:], rope_freqs[:, half:], rest)])

        patched = with_object(strict(model), "blocks.1.attn.forward", sparse)
        assert stopped(patched, r"step 2 of 3, block 1 sent the attention of only \d+ of its \d+ rows") == 1

    def test_a_replacement_that_calls_the_block_by_itself_without_the_options(self, model, blocks):
        def direct(args, extra):
            return {"img": blocks[3](args["img"], args["t_emb"], args["mod_segments"], args["rope_freqs"])}

        assert stopped(replaced(strict(model), 3, direct), r"block 3 sent none of its attention.*direct") == 0

    @pytest.mark.parametrize("streamed", [False, True])
    def test_a_replacement_with_attention_written_by_hand(self, model, blocks, streamed):
        held = blocks[3].attn.qkv_proj.weight
        weight = held.clone() if streamed else held

        def by_hand(args, extra):
            q, k, v = (args["img"] @ weight.T).chunk(3, -1)
            return {"img": args["img"] + (q @ k.T).softmax(-1) @ v}

        assert stopped(replaced(strict(model), 3, by_hand), "block 3 sent none of its attention") == 0

    def test_a_control_blocks_attention_does_not_count_for_the_block_beside_it(self, model, blocks):
        def own_forward(x, rope_freqs, transformer_options):
            return h3.Attention.forward(blocks[0].attn, x, rope_freqs)

        def control(args, extra):
            blocks[1].attn(args["img"], args["rope_freqs"], args["transformer_options"])
            return extra["original_block"](args)

        patched = replaced(with_object(strict(model), "blocks.0.attn.forward", own_forward), 0, control)
        assert stopped(patched, r"block 0 sent none of its attention.*own_forward") == 0

    def test_a_fallback_after_the_backend_raised(self, model, blocks):
        def falling_back(x, rope_freqs, transformer_options):
            q = x.view(1, len(x), blocks[0].attn.heads, -1).transpose(1, 2)
            with pytest.raises(RuntimeError):
                h3.optimized_attention(q, q.double(), q, 4, skip_reshape=True, transformer_options=transformer_options)
            return h3.Attention.forward(blocks[0].attn, x, rope_freqs)

        assert stopped(with_object(strict(model), "blocks.0.attn.forward", falling_back), "block 0 sent none") == 0

    def test_a_forward_that_ignores_the_block_slots(self, model, blocks):
        def copied(x, timestep, context, options, **kwargs):
            return h3.MiniMaxH3Model._forward(model.model.diffusion_model, x, timestep, context, {}, **kwargs)

        assert stopped(with_object(strict(model), "_forward", copied), "attention cannot be verified") == 0

    def test_torchs_sdpa_swapped_for_another_kernel(self, model, monkeypatch):
        def other(q, k, v, **kwargs):
            return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", other)
        assert stopped(strict(model), "never reached torch's SDPA") == 0


class TestWhatIsFine:
    @pytest.mark.parametrize("place", ["slot", "attn"])
    def test_a_block_that_computes_only_the_sounds_rows(self, model, blocks, shown, place):
        attn, sound = blocks[2].attn, slice(-JOB.shape.rows, 2 * JOB.shape.ticks - JOB.shape.rows)

        def of_the_sound(x, rope_freqs, transformer_options):
            q, k, v = attn.qkv_proj(x).view(1, len(x), 3, attn.heads, -1).transpose(1, 3).unbind(2)
            result = torch.zeros_like(x)
            result[sound] = attn.out_proj(attend(attn, q[:, :, sound], k, v, transformer_options)[0])
            return result

        def in_the_slot(args, extra):
            return {"img": args["img"] + of_the_sound(args["img"], None, args["transformer_options"])}

        if place == "slot":
            theirs = replaced(model, 2, in_the_slot)
        else:
            theirs = with_object(model, "blocks.2.attn.forward", of_the_sound)
        assert sample(strict(theirs), JOB).equals(sample(theirs, JOB))
        assert f"{3 * len(blocks)} attention calls verified" in shown[-1]

    def test_a_foreign_cache_that_skips_its_block(self, model, blocks, shown):
        def skipping(args, extra):
            shift, scale, *_ = blocks[4].adaln_proj(args["t_emb"])
            probe = blocks[4].norm1(args["img"]) * (1 + scale[0]) + shift[0]
            return {"img": args["img"] + 0.01 * probe.mean()}

        theirs = replaced(model, 4, skipping)
        assert sample(strict(theirs), JOB).equals(sample(theirs, JOB))
        assert "3 blocks were skipped by another pack" in shown[-1]

    def test_a_replacement_that_calls_the_block_by_itself_with_the_options(self, model, blocks, shown):
        def direct(args, extra):
            given = (args[name] for name in ("img", "t_emb", "mod_segments", "rope_freqs", "transformer_options"))
            return {"img": blocks[3](*given)}

        sample(strict(replaced(model, 3, direct)), JOB)
        assert f"{3 * len(blocks)} attention calls verified" in shown[-1]

    def test_our_caches_skipping_blocks_and_whole_calls(self, model, blocks, shown):
        def stack(call):
            return None if call["timestep"] > 900 else [torch.zeros_like(latent) for latent in call["latents"]]

        span = BeforeBlocks(lambda index, args: None if index < 2 else args)
        sample(
            with_layer(strict(with_layer(model, Stage.SPAN_CACHE, span)), Stage.STACK_CACHE, BeforeCalls(stack)), JOB
        )
        assert "4 attention calls verified, in 4 blocks over 3 steps" in shown[-1]

    def test_a_sampler_wrapper_that_passes_keywords(self, model, shown):
        def theirs(executor, *args):
            names = "model_wrap", "sigmas", "extra_args", "callback", "noise", "latent_image", "denoise_mask"
            return executor(**dict(zip(names, args[:-1], strict=True)), disable_pbar=True)

        patched = strict(model)
        patched.add_wrapper_with_key("sampler_sample", "theirs", theirs)
        sample(patched, JOB)
        assert "over 3 steps" in shown[-1]

    def test_several_calls_a_block(self, model, blocks, shown, monkeypatch):
        def head_by_head(q, k, v, heads, **kwargs):
            q, k, v = (given if isinstance(given, torch.Tensor) else given.take() for given in (q, k, v))
            split = zip(*(tensor.split(1, dim=1) for tensor in (q, k, v)), strict=True)
            return torch.cat([attention.attention_pytorch(*head, 1, **kwargs) for head in split], dim=-1)

        monkeypatch.setattr(h3, "optimized_attention", head_by_head)
        sample(strict(model), JOB)
        assert f"{3 * len(blocks) * blocks[0].attn.heads} attention calls verified" in shown[-1]


@pytest.mark.parametrize("compiled", [foreign.compiled, foreign.compiled_blocks])
class TestUnderTorchCompile:
    @pytest.fixture
    def small(self):
        with torch._dynamo.config.patch(recompile_limit=1):  # Tracing again at every step is slow.
            yield weights.random_model(weights.SMALL, 2)
        torch.compiler.reset()

    def test_every_call_is_verified_and_a_fallback_stops_the_run(self, small, pack, kernels, shown, compiled):
        with pytest.MonkeyPatch.context() as only_sage:
            only_sage.setattr(pack.patch, "BACKENDS", {"sage": pack.kernels.backends.BACKENDS["sage"]})
            plain = strict(foreign.block_replacement(small), "fastest")
        patched = compiled(plain)
        clip = sample(patched, JOB)
        assert "6 attention calls verified, in 6 blocks over 3 steps" in shown[-1]
        assert sample(plain, JOB).equals(clip)
        kernels.spoil = lambda *_: 1 / 0
        assert stopped(patched, "sage kernel failed with ZeroDivisionError") == 0

    def test_attention_written_by_hand_is_still_found(self, small, compiled):
        weight = small.model.diffusion_model.blocks[1].attn.qkv_proj.weight

        def by_hand(args, extra):
            q, k, v = (args["img"] @ weight.T).chunk(3, -1)
            return {"img": args["img"] + (q @ k.T).softmax(-1) @ v}

        assert stopped(compiled(replaced(strict(small), 1, by_hand)), r"block 1 sent none.*by_hand") == 0


class TestNotFinite:
    def spoilt_in_step_two(self, model, row, value):
        def spoil(args, extra):
            result = extra["original_block"](args)
            if args["transformer_options"]["sigmas"] < 0.999:
                result["img"][row] = value
            return result

        return replaced(model, len(model.model.diffusion_model.blocks) - 1, spoil)

    @pytest.mark.parametrize("value", [torch.nan, -torch.inf])
    @pytest.mark.parametrize("stream, row", [("video", -1), ("audio", -33)])
    def test_one_row_of_either_stream(self, model, stream, row, value):
        patched = strict(self.spoilt_in_step_two(model, row, value))
        assert stopped(patched, f"step 2 of 3, the model's {stream} output is not finite.*LoRA") == 1

    def test_float16_is_named(self, model, blocks):
        cast = self.spoilt_in_step_two(model, -1, torch.inf)
        cast.set_model_compute_dtype(torch.float16)
        assert stopped(strict(cast), r"not finite.*float16 overflow") == 1

    def test_a_spoilt_latent_is_not_blamed_on_the_model(self, model):
        start = drawn(JOB.shape)
        start.audio[..., 0] = torch.nan
        assert stopped(strict(model), r"input is not finite.*latent", replace(JOB, start=start, denoise=0.5)) == 0

    @pytest.mark.parametrize(
        "sigmas, message, finished",
        [
            ((1.0, 0.5, 0.0, 0.0), "step 3 of 3, the sampler's result is not finite.*divided by a sigma of 0", 3),
            ((1.0, 0.0, 0.0, 0.0), "step 3 of 3, the model's input is not finite.*divided by a sigma of 0", 2),
            ((0.5, 1.0), "step 1 of 1, the sampler's result is not finite.*end at 1", 1),
        ],
    )
    def test_what_the_sampler_itself_spoils(self, model, shown, sigmas, message, finished):
        job = replace(JOB, sampler="euler", sigmas=sigmas)
        assert not sample(model, job).video.isfinite().all()
        assert stopped(strict(model), message, job) == finished
        assert "no receipt" in shown[-1]

    @pytest.mark.parametrize("sampler", ["uni_pc", "sa_solver_pece"])
    def test_an_early_0_is_named_where_the_step_that_leads_to_it_fails(self, model, sampler):
        job = replace(JOB, sampler=sampler, sigmas=(1.0, 0.5, 0.0, 0.0))
        stopped(strict(model), "not finite.*The sigmas reach 0 before their end", job)

    def test_a_repeated_sigma_is_named_where_a_later_step_fails(self, model):
        job = replace(JOB, sampler="uni_pc", sigmas=(1.0, 0.5, 0.5, 0.0))
        stopped(strict(model), "step 3 of 3, .* not finite.*The sigmas repeat 0.5", job)

    def test_an_early_0_is_named_where_the_model_itself_fails_on_it(self, model):
        job = replace(JOB, sampler="dpm_2_ancestral", sigmas=(1.0, 0.5, 0.0, 0.0))
        with pytest.raises(IndexError):
            sample(model, job)
        stopped(strict(model), "step 3 of 3, .* not finite.*The sigmas reach 0 before their end", job)

    @pytest.mark.parametrize("cfg", [1.0, 3.0])
    @pytest.mark.parametrize("sampler", ["heun", "dpm_2"])
    @pytest.mark.parametrize("prediction, step", [(1, 2), (2, 2), (3, 3)])
    def test_with_two_predictions_a_step_the_next_report_stops_the_run(self, model, sampler, cfg, prediction, step):
        calls = itertools.count()

        def spoil(args, extra):  # Under guidance, only the first of a prediction's two conditions is spoilt.
            result = extra["original_block"](args)
            return {"img": result["img"] * torch.nan} if next(calls) == prediction * (1 + (cfg > 1)) else result

        job = replace(JOB, sampler=sampler, cfg=cfg)
        stopped(strict(replaced(model, 0, spoil)), f"step {step} of 3, the model's video output is not finite", job)

    def test_a_step_that_a_cache_makes_up(self, model):
        def stack(call):
            return None if call["timestep"] > 900 else [latent * torch.nan for latent in call["latents"]]

        assert (
            stopped(
                with_layer(strict(model), Stage.STACK_CACHE, BeforeCalls(stack)), r"step 3 of 3.*not finite.*a cache"
            )
            == 2
        )

    @pytest.mark.parametrize("job", [JOB, replace(JOB, cfg=3.0, sampler="heun")])
    def test_it_costs_one_read_from_the_device_a_step(self, model, job):
        class Reads(TorchFunctionMode):
            count = 0

            def __torch_function__(self, func, types, args=(), kwargs=None):
                self.count += func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy")
                return func(*args, **(kwargs or {}))

        def reads(patched):
            sample(patched, job)  # loads the model
            with Reads() as counted:
                sample(patched, job)
            return counted.count

        assert reads(strict(model)) - reads(model) == job.steps + 2  # The result and the schedule are read too.


@pytest.mark.parametrize("cache", [("h3-cache", "H3PacksCache"), ("h3-block-cache", "H3PacksBlockCache")])
class TestBesideACacheThatReplaysTheSampler:
    JOB = replace(SHORT, steps=12, sampler="euler")

    def test_the_receipt_counts_each_step_once_and_the_blocks_that_ran(self, model, blocks, shown, cache):
        patched = host.pack_node(*cache).execute(strict(model, "sub_quad")).result[0]
        with blocks_run(model) as ran:
            sample(patched, self.JOB)
        assert len(ran) < 12 * len(blocks)
        assert any(f"{len(ran)} attention calls verified, in {len(ran)} blocks over 12 steps" in text for text in shown)

    def test_a_fault_after_a_skip_is_named_by_its_own_step(self, model, blocks, cache):
        def spoil(args, extra):
            late = args["transformer_options"]["sigmas"] <= args["transformer_options"]["sample_sigmas"][11]
            return {"img": extra["original_block"](args)["img"] * (torch.nan if late else 1)}

        patched = host.pack_node(*cache).execute(strict(replaced(model, 0, spoil))).result[0]
        with blocks_run(model) as ran:
            assert stopped(patched, "step 12 of 12, the model's video output is not finite", self.JOB) == 11
        assert len(ran) < 12 * len(blocks)


class TestTheReceipt:
    def test_what_it_says(self, model, blocks, shown):
        from importlib.metadata import version

        patched = strict(model)
        for _ in range(2):
            sample(patched, replace(JOB, cfg=3.0))
        receipt = shown[-1]
        assert f"{2 * 3 * len(blocks)} attention calls verified" in receipt
        assert re.search(r"Kernel: SDPA \w+_attention", receipt)
        for fact in ("Backend pytorch", "float32", "which is not checked: attention_"):
            assert fact in receipt
        versions = torch.__version__, version("comfy-kitchen"), comfyui_version.__version__
        assert "torch {}, comfy-kitchen {}, ComfyUI {}".format(*versions) in receipt
        assert "differs" not in receipt

    @pytest.mark.parametrize("mode", ["pytorch", "split", "fastest"])
    def test_its_first_two_lines_are_plain_and_short(self, model, pack, shown, mode):
        sample(strict(model, mode), JOB)
        happened, to_do, *_ = shown[-1].removeprefix("[H3 Strict Attention] ").splitlines()
        assert happened.startswith("Sampled 3 steps with ")
        assert not re.search(r"\b(hit|span|rows|gate|audited|blocks?|kernel|calls)\b", happened + to_do)
        assert max(len(happened), len(to_do)) <= 120
        assert mode == "fastest" or "Mode sparse is faster" in to_do

    @pytest.mark.parametrize("rows, at_risk", [([1_000], False), ([6_000_000], True), ([], False)])
    def test_int8_layers_past_their_own_limit_are_pointed_out(self, model, rows, at_risk):
        net = quantised.model(weights.build(weights.SMALL, 1).state_dict(), "int8").model.diffusion_model
        assert int8_at_risk(net, RunRecord(whole_rows=rows)) == at_risk
        assert not int8_at_risk(model.model.diffusion_model, RunRecord(whole_rows=rows))

    def test_another_seed_or_size_keeps_the_fingerprint(self, model, shown):
        sample(strict(model), JOB)
        first = fingerprint(shown[-1])
        sample(strict(model), replace(JOB, seed=1, steps=1, shape=Shape(1, 6, 6, 5)))
        assert fingerprint(shown[-1]) == first

    def test_a_change_is_pointed_out_after_the_node_ran_again(self, model, shown):
        sample(strict(model), JOB)
        first = fingerprint(shown[-1])
        patched = strict(model)
        with sdpa_kernel(SDPBackend.MATH):
            sample(patched, JOB)
        assert fingerprint(shown[-1]) != first
        assert re.search(rf"differs.*previous run \({first}\): kernel changed from .* to SDPA math", shown[-1])
        assert "run out of memory" in shown[-1]

    def test_each_node_has_its_own_previous_run(self, model, shown):
        earlier = EarlierRuns()
        sample(apply_strict(model, "pytorch", Reporter("Strict", "1"), earlier), JOB)
        with sdpa_kernel(SDPBackend.MATH):
            sample(apply_strict(model, "pytorch", Reporter("Strict", "2"), earlier), JOB)
        assert "differs" not in shown[-1]

    def test_and_so_has_a_node_of_the_same_id_in_another_workflow(self, model, pack, shown, monkeypatch):
        server, earlier = pack._common.host.server, pack.run.EarlierRuns()
        monkeypatch.setattr(server, "executing", lambda: ("a prompt", "3"))

        def in_workflow(mode, sampler, seed):
            prompt = {"3": {"class_type": sampler, "inputs": {"seed": seed}}}
            monkeypatch.setattr(server, "job", lambda *_: server.Job("a prompt", "running", prompt))
            sample(pack.patch.apply_strict(model, mode, Reporter("Strict"), earlier), replace(JOB, steps=1))
            return "may not match" in shown[-1]

        runs = ("pytorch", "KSampler", 1), ("split", "SamplerCustom", 1), ("split", "KSampler", 2)
        assert [in_workflow(*run) for run in runs] == [False, False, True]
