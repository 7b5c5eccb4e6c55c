"""What every model patch must survive. Each case is a fault that users of other packs have reported.

A pack's tests subclass `Survives`, and give it the patch and how close to the unpatched run it must stay.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import pytest
import torch

from h3_common.run.declarations import LAYERS_KEY

from . import foreign, memory, miniature, prefetch, weights
from .sampling import Clip, Job, Shape, drawn, keyframes, references, sample, sigmas

SHORT = Job(shape=Shape(2, 8, 8, 8))


def _partly_masked() -> Job:
    start = drawn(SHORT.shape)
    mask = Clip(*(torch.ones_like(stream[:, :1]) for stream in start))
    mask.video[..., :2], mask.video[..., 2:4], mask.audio[..., :3] = 0, 0.5, 0
    return replace(SHORT, start=start, mask=mask)


JOBS = {
    "usual": SHORT,
    "euler": replace(SHORT, sampler="euler"),
    "eight steps": replace(SHORT, sampler="euler", steps=8),
    "cfg": replace(SHORT, cfg=3.0),
    "image reference": replace(SHORT, conditions=references(("image",))),
    "audio reference": replace(SHORT, conditions=references(("audio",))),
    "keyframe": replace(SHORT, conditions=keyframes(SHORT.shape)),
    "heun": replace(SHORT, sampler="heun", steps=10),
    "lms": replace(SHORT, sampler="lms"),
    "er_sde": replace(SHORT, sampler="er_sde"),
    "denoise 0.5": replace(SHORT, denoise=0.5, start=drawn(SHORT.shape)),
    "denoise mask": _partly_masked(),
    "one step": replace(SHORT, steps=1),
}
FOREIGN = {patch.__name__: patch for patch in (foreign.lora, foreign.block_replacement, foreign.attention_override)}

# These put a kernel of their own in the place of the host's attention.
FOREIGN_KERNELS = {patch.__name__: patch for patch in (foreign.replaced_attention, foreign.own_attention)}
ADDITIONS = {patch.__name__: patch for patch in (foreign.bypass_lora, foreign.control_block)}
COMPILERS = {patch.__name__: patch for patch in (foreign.compiled, foreign.compiled_blocks)}

_EXACT_DB = 100
_UNPATCHED: WeakKeyDictionary[Any, dict[bytes, Clip]] = WeakKeyDictionary()


def unpatched(model: Any, job: Job, theirs: Callable[[Any], Any] | None = None) -> Clip:
    """The clip without our packs, though with another's patch if it is given. All suites share it."""
    known, key = _UNPATCHED.setdefault(model, {}), pickle.dumps((job, theirs))
    if key not in known:
        known[key] = sample(theirs(model) if theirs else model, job)
    return known[key]


class Survives:
    floor_db: float  # the least signal-to-error ratio against the unpatched run, in each stream
    job = SHORT  # for the cases that are not about the job: one on which the patch is at work
    refuses_overrides = False  # whether the right answer to a foreign attention override or kernel is an error

    def patch(self, model: Any) -> Any:
        raise NotImplementedError

    def load(self) -> Any:
        """A new MODEL, with the same weights each time."""
        return weights.load(miniature.checkpoint())

    @pytest.fixture(scope="class")
    def model(self) -> Any:
        return self.load()

    def assert_close(self, clip: Clip, stock: Clip) -> None:
        assert [stream.shape for stream in clip] == [stream.shape for stream in stock]
        assert min(clip.decibels_from(stock)) >= self.floor_db

    def test_the_input_model_stays_stock(self, model: Any) -> None:
        before = sample(model, self.job)
        patched = self.patch(model)
        assert patched is not model
        sample(patched, self.job)
        assert sample(model, self.job).equals(before)
        assert sample(self.load(), self.job).equals(before)

    def test_a_second_run_is_identical_even_after_other_sizes(self, model: Any) -> None:
        patched = self.patch(model)
        first = sample(patched, self.job)
        for shape in (Shape(2, 12, 8, 8), Shape(3, 7, 9, 11)):
            job = replace(self.job, shape=shape)
            self.assert_close(sample(patched, job), unpatched(model, job))
        assert sample(patched, self.job).equals(first)

    @pytest.mark.parametrize("ending", ["finish", "cancel", "error"])
    def test_nothing_outlives_a_run(self, model: Any, ending: str) -> None:
        from comfy.model_management import InterruptProcessingException, interrupt_current_processing

        failing: list[Any] = []

        def fail_in_a_block(args: dict[str, Any], extra: dict[str, Any]) -> Any:
            if failing:
                raise failing.pop()
            return extra["original_block"](args)

        def on_step(step: int) -> None:
            if step == self.job.steps * 2 // 3 and ending == "error":
                failing.append(ZeroDivisionError)
            elif step == self.job.steps * 2 // 3 and ending == "cancel":
                interrupt_current_processing()  # the host raises in its next operation

        base = model.clone()
        base.set_model_patch_replace(
            fail_in_a_block, "dit", "double_block", len(model.model.diffusion_model.blocks) - 1
        )
        fresh = sample(self.patch(base), self.job)
        patched = self.patch(base)
        finished = []

        def run() -> None:
            with suppress(ZeroDivisionError, InterruptProcessingException):
                sample(patched, self.job, on_step)
                finished.append(True)

        assert [tuple(tensor.shape) for tensor in memory.survivors(run, collect=ending != "finish")] == []
        assert bool(finished) == (ending == "finish")
        assert sample(patched, self.job).equals(fresh)

    @pytest.mark.parametrize("name", JOBS)
    def test_stays_close_to_stock(self, model: Any, name: str) -> None:
        job = JOBS[name]
        if self.floor_db >= _EXACT_DB:  # then more steps show nothing more
            job = replace(job, steps=min(job.steps, self.job.steps))
        self.assert_close(sample(self.patch(model), job), unpatched(model, job))

    def test_a_split_schedule(self, model: Any) -> None:
        whole, middle = tuple(sigmas(model, self.job).tolist()), self.job.steps // 2

        def in_halves(sampled: Any) -> Clip:
            half = sample(sampled, replace(self.job, sigmas=whole[: middle + 1]))
            return sample(sampled, replace(self.job, sigmas=whole[middle:], start=half, add_noise=False))

        self.assert_close(in_halves(self.patch(model)), in_halves(model))

    def test_a_schedule_of_zeros(self, model: Any) -> None:
        # lcm, because most samplers divide by sigma and give NaN here even unpatched.
        job = replace(SHORT, sampler="lcm", sigmas=(0.0, 0.0), start=drawn(SHORT.shape))
        self.assert_close(sample(self.patch(model), job), unpatched(model, job))

    @pytest.mark.parametrize("order", ["before", "after"])
    @pytest.mark.parametrize("name", FOREIGN)
    def test_a_foreign_patch_still_takes_effect(self, model: Any, name: str, order: str) -> None:
        theirs = FOREIGN[name]

        def together() -> Clip:
            return sample(self.patch(theirs(model)) if order == "before" else theirs(self.patch(model)), self.job)

        if name == "attention_override" and self.refuses_overrides:
            with pytest.raises((ValueError, RuntimeError), match="override"):
                together()
            return
        clip, alone = together(), unpatched(model, self.job, theirs)
        self.assert_close(clip, alone)
        assert min(clip.decibels_from(alone)) > min(clip.decibels_from(unpatched(model, self.job))) + 6

    @pytest.mark.parametrize("name", ADDITIONS | FOREIGN_KERNELS)
    def test_a_patch_inside_the_blocks_still_takes_effect(self, model: Any, name: str) -> None:
        theirs = (ADDITIONS | FOREIGN_KERNELS)[name]
        wirings = (self.patch(theirs(model)), theirs(self.patch(model)))
        if name in FOREIGN_KERNELS and self.refuses_overrides:
            for together in wirings:
                with pytest.raises((ValueError, RuntimeError), match="attention"):
                    sample(together, self.job)
            return
        alone, stock = unpatched(model, self.job, theirs), unpatched(model, self.job)
        for together in wirings:
            clip = sample(together, self.job)
            self.assert_close(clip, alone)
            assert min(clip.decibels_from(alone)) > min(clip.decibels_from(stock)) + 6

    @pytest.mark.parametrize("name", COMPILERS)
    def test_under_torch_compile(self, model: Any, name: str) -> None:
        stock = unpatched(model, self.job)
        torch.compiler.reset()
        # Each function is traced at its first call, which is where packs fail. Tracing it at every step is slow.
        with torch._dynamo.config.patch(recompile_limit=1):
            self.assert_close(sample(COMPILERS[name](self.patch(model)), self.job), stock)
        torch.compiler.reset()

    def test_under_dynamic_vram_with_a_lora(self, model: Any) -> None:
        with prefetch.dynamic_vram(foreign.lora(model), resident=False) as (dynamic, _):
            self.assert_close(sample(self.patch(dynamic), self.job), sample(dynamic, self.job))

    def test_a_block_gets_arguments_that_we_have_never_seen(self, model: Any) -> None:
        seen = []

        def later_host(args: dict[str, Any], extra: dict[str, Any]) -> Any:
            def block_wrap(passed: dict[str, Any]) -> Any:
                seen.append(passed.get("novelty"))
                return extra["original_block"](passed)

            return ours[1]({**args, "novelty": 7}, {"original_block": block_wrap})

        ours: dict[int, Any] = {}

        def interpose(executor: Any, x: Any, t: Any, context: Any, options: dict[str, Any], **kwargs: Any) -> Any:
            """Innermost, where the host's own loop is: it calls block 1's slot as a later host would."""
            slots = options.get("patches_replace", {}).get("dit", {})
            ours[1] = slots.get(("double_block", 1), lambda args, extra: extra["original_block"](args))
            options = {**options, "patches_replace": {"dit": {**slots, ("double_block", 1): later_host}}}
            return executor(x, t, context, options, **kwargs)

        def append_wrapper(executor: Any, guider: Any, run_sigmas: Any, extra_args: Any, *args: Any) -> Any:
            wrappers = extra_args["model_options"]["transformer_options"]["wrappers"]
            wrappers.setdefault("diffusion_model", {}).setdefault(LAYERS_KEY, []).append(interpose)  # inside the loop
            return executor(guider, run_sigmas, extra_args, *args)

        patched = self.patch(model)
        patched.add_wrapper_with_key("sampler_sample", "later host", append_wrapper)
        self.assert_close(sample(patched, self.job), unpatched(model, self.job))
        assert set(seen) == {7}

    def test_another_kind_of_model_is_refused_by_name(self) -> None:
        from comfy.model_patcher import ModelPatcher

        class Flux(torch.nn.Module):
            pass

        base = torch.nn.Module()
        base.diffusion_model = Flux()
        with pytest.raises((ValueError, TypeError, RuntimeError), match=r"H3.*Flux|Flux.*H3"):
            self.patch(ModelPatcher(base, torch.device("cpu"), torch.device("cpu")))


class SurvivesExactly(Survives):
    """For a patch that must not change the clip. That shows on a few random blocks and steps as well as on many."""

    floor_db = float("inf")
    job = replace(SHORT, steps=4)

    def load(self) -> Any:
        return weights.random_model(weights.SMALL, 3)
