"""Guidance that remembers, as other packs make it. Each function gives a new GUIDER, which notes its calls' sigmas."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .sampling import Job, guider

Remembering = Callable[[Any, Job, list[float]], Any]


def after_cfg(change: Callable[[Tensor, int], Tensor]) -> Remembering:
    """A post-CFG function that passes each answer through `change`, with the number of its earlier calls."""

    def make(model: Any, job: Job, seen: list[float]) -> Any:
        def function(args: dict[str, Any]) -> Tensor:
            seen.append(float(args["sigma"]))
            return change(args["denoised"], len(seen) - 1)

        clone = model.clone()
        clone.set_model_sampler_post_cfg_function(function)
        return guider(clone, job)

    return make


def with_own_generator(model: Any, job: Job, seen: list[float]) -> Any:
    generator = random.Random(0)
    return after_cfg(lambda denoised, _: denoised * generator.uniform(0.9, 1.1))(model, job, seen)


def with_a_value_a_step(model: Any, job: Job, seen: list[float]) -> Any:
    """It has no value to spare."""
    values = [1 + 0.1 * step / job.steps for step in range(job.steps)]
    return after_cfg(lambda denoised, _: denoised * values.pop())(model, job, seen)


def counting_guider(model: Any, job: Job, seen: list[float]) -> Any:
    """It lowers its CFG by its own count, outside all `predict_noise` wrappers."""
    from comfy.samplers import CFGGuider

    class Counting(CFGGuider):
        def __call__(self, x: Tensor, timestep: Tensor, **keywords: Any) -> Tensor:
            seen.append(float(timestep))
            self.cfg = 1.2 + 1 / len(seen)
            return super().__call__(x, timestep, **keywords)

    made = Counting(model)
    made.original_conds = guider(model, Job(job.prompt, cfg=2.0)).original_conds
    return made


def callback_that_sets_cfg(model: Any, job: Job, seen: list[float]) -> Any:
    def wrapper(executor: Any, chosen: Any, sigmas: Tensor, extra_args: Any, callback: Any, *rest: Any) -> Tensor:
        def lower_cfg(step: int, *_: Any) -> None:
            seen.append(float(sigmas[step]))
            chosen.cfg = max(1.0, chosen.cfg - 0.1)

        return executor(chosen, sigmas, extra_args, lower_cfg, *rest)

    clone = model.clone()
    clone.add_wrapper_with_key("sampler_sample", "lower CFG", wrapper)
    return guider(clone, Job(job.prompt, cfg=2.0))


def counting_in_the_options(model: Any, job: Job, seen: list[float]) -> Any:
    """A callback notes each step in the run's options. Guidance reads it there, and keeps its own count there too."""

    def wrapper(executor: Any, chosen: Any, sigmas: Tensor, extra_args: Any, callback: Any, *rest: Any) -> Tensor:
        options = extra_args["model_options"]["transformer_options"]
        return executor(chosen, sigmas, extra_args, lambda step, *_: options.update(done=step + 1), *rest)

    def function(args: dict[str, Any]) -> Tensor:
        options = args["model_options"]
        options["calls"] = options.get("calls", 0) + 1
        seen.extend([options["calls"], options["transformer_options"].get("done", 0)])
        return args["denoised"]

    clone = model.clone()
    clone.add_wrapper_with_key("sampler_sample", "note steps", wrapper)
    clone.set_model_sampler_post_cfg_function(function)
    return guider(clone, job)


REMEMBERING: dict[str, Remembering] = {
    "clamps in its first ten calls": after_cfg(lambda answer, calls: answer.clamp(-0.5, 0.5) if calls < 10 else answer),
    "draws from torch's generator": after_cfg(lambda answer, _: answer + 0.02 * torch.randn_like(answer)),
    "draws from its own generator": with_own_generator,
    "reads one value a step": with_a_value_a_step,
    "a guider that counts": counting_guider,
    "a callback that sets cfg": callback_that_sets_cfg,
    "counts in the run's options": counting_in_the_options,
}
