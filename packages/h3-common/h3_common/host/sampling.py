"""The host's sampling, in its three levels: a sampler calls a guider, which evaluates the conditions."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .model import audio_velocity_gain
from .options import Options, add_wrapper, clone_model_options, same_options

_KEY = "h3_packs.replay"
_POST_CFG, _MASK_FUNCTION = "sampler_post_cfg_function", "denoise_mask_function"

Shapes = Sequence[Sequence[int]]  # of the streams in a latent: the video, and the audio if there is any


class VelocityTerms(NamedTuple):
    """The velocity that the sampler sees is `of_latent` × its latent + `of_own` × the stream's own velocity."""

    of_latent: float
    of_own: float


@dataclass(frozen=True)
class ConditionsCall:
    """One evaluation of all conditions, before CFG: the arguments of a `calc_cond_batch` wrapper."""

    executor: Any
    model: Any
    conditions: Sequence[Any]  # positive, negative and perhaps more. Each is a list of prompts, or None.
    latent: Tensor  # `[1, 1, video values + audio values]`, or the image model's picture
    timestep: Tensor
    model_options: dict[str, Any]

    @property
    def shapes(self) -> Shapes:
        return _stream_shapes(self.conditions, self.latent)

    def compute(self) -> list[Tensor]:
        """The denoised latent under each condition. It is all zeros for one that has no prompt in force."""
        return self.executor(self.model, self.conditions, self.latent, self.timestep, self.model_options)

    def names(self, sigma: float) -> list[Hashable | None]:
        """For each condition, what tells it from any other: its prompts in force at `sigma`, and its context window."""
        window = self.model_options["transformer_options"].get("context_window")
        place = (*self.latent.shape, *(window.index_list if window is not None else ()))
        prompts = (
            tuple(prompt.get("uuid") for prompt in condition or () if self._in_force(prompt, sigma))
            for condition in self.conditions
        )
        return [(position, found, place) if found else None for position, found in enumerate(prompts)]

    def _in_force(self, prompt: dict[str, Any], sigma: float) -> bool:
        # The host compares in the precision of the timestep.
        limits = [prompt.get("timestep_end", -math.inf), sigma, prompt.get("timestep_start", math.inf)]
        end, now, start = torch.tensor(limits, dtype=self.timestep.dtype).tolist()
        return bool(end <= now <= start)


class Guided(NamedTuple):
    """What a sampler learns from one call of its guider."""

    denoised: Tensor
    negative: Tensor | None = None  # the negative prompt's own answer, for a sampler that reads it


@dataclass(frozen=True)
class GuiderCall:
    """The sampler's call of its guider."""

    guide: Callable[..., Tensor]
    others_functions: Sequence[Any]  # the post-CFG functions that were there before the sampler began
    latent: Tensor
    timestep: Tensor
    model_options: dict[str, Any]
    seed: int | None

    @property
    def sigma(self) -> float:
        return float(self.timestep.flatten()[0])

    @property
    def readers(self) -> list[Any]:
        """The post-CFG functions that the sampler has added itself, as `cfg_pp` ones do to read the negative answer."""
        return [each for each in self.model_options.get(_POST_CFG, ()) if each not in self.others_functions]

    def compute(self) -> Guided:
        negatives: list[Tensor] = []

        def note_negative(args: dict[str, Any]) -> Tensor:
            negatives.append(args["uncond_denoised"])
            return args["denoised"]

        options = self.model_options
        if self.readers:
            options = {**options, _POST_CFG: [*options[_POST_CFG], note_negative]}
        return Guided(self.guide(self.latent, self.timestep, model_options=options, seed=self.seed), *negatives[-1:])

    def answer_with(self, guided: Guided) -> Tensor:
        """Let the sampler read `guided`, without a call of the guider or of any other node's function."""
        for reader in self.readers if guided.negative is not None else ():
            answers = {"denoised": guided.denoised, "uncond_denoised": guided.negative}
            reader({**answers, "input": self.latent, "sigma": self.timestep, "model_options": self.model_options})
        return guided.denoised


class GoBetween(Protocol):
    """Stands between a sampler and all that it calls."""

    def guide(self, call: GuiderCall) -> Tensor: ...

    def evaluate(self, call: ConditionsCall) -> list[Tensor]: ...

    def mask(self, function: Callable[[], Tensor], plain: Tensor) -> Tensor:
        """In place of a node's `function`, which makes the next call's denoise mask from the `plain` one."""

    def report(self, *arguments: Any) -> None:
        """In place of the callback."""

    def set_on_guider(self, assign: Callable[[], None]) -> None:
        """The sampler sets an attribute of the guider."""


@dataclass(frozen=True)
class SamplerCall:
    """One call of the sampler, which can be repeated: the arguments of a `sampler_sample` wrapper."""

    executor: Any
    guider: Any
    sigmas: Tensor
    extra_args: dict[str, Any]
    callback: Callable[..., Any] | None
    noise: Tensor
    latent_image: Tensor | None = None
    denoise_mask: Tensor | None = None
    disable_pbar: bool = False

    @property
    def options(self) -> Options:
        return self.extra_args["model_options"]["transformer_options"]

    @property
    def shapes(self) -> Shapes:
        return _stream_shapes(self.guider.conds.values(), self.noise)

    @property
    def guided(self) -> bool:
        return is_guided(self.guider)

    @property
    def on_several_gpus(self) -> bool:
        """Whether the host evaluates the conditions side by side, each in a thread of its own."""
        return "multigpu_clones" in self.extra_args["model_options"]

    @property
    def mask_changes(self) -> bool:
        """Whether a node makes a denoise mask for each step."""
        return self.denoise_mask is not None and _MASK_FUNCTION in self.extra_args["model_options"]

    @property
    def is_the_hosts(self) -> bool:
        """Whether all of the sampler's code is the host's: no node has given it a function, as for its noise."""
        from comfy.k_diffusion import sampling

        sampler = self.executor.class_obj
        written_there = inspect.getmodule(getattr(sampler, "sampler_function", None)) is sampling
        return written_there and not any(map(callable, sampler.extra_options.values()))

    @property
    def is_replayed(self) -> bool:
        """Whether a wrapper further out makes this call through `run_through`."""
        return _KEY in self.options.get("wrappers", {}).get("calc_cond_batch", {})

    @property
    def has_inner_wrappers(self) -> bool:
        return self.executor.idx + 1 < len(self.executor.wrappers)

    def run(self) -> Tensor:
        """As if nobody had stepped in."""
        rest = self.latent_image, self.denoise_mask, self.disable_pbar
        return self.executor(self.guider, self.sigmas, self.extra_args, self.callback, self.noise, *rest)

    def run_with_innermost(self, wrapper: Callable[..., Tensor]) -> Tensor:
        """With `wrapper` inside all other wrappers of the sampler."""
        self.executor.wrappers.append(wrapper)  # The list is this executor's own copy.
        return self.run()

    def with_own_options(self) -> "SamplerCall":
        own = clone_model_options(self.extra_args["model_options"])
        return replace(self, extra_args={**self.extra_args, "model_options": own})

    def has_options_of(self, other: "SamplerCall") -> bool:
        return same_options(self.extra_args["model_options"], other.extra_args["model_options"])

    def run_through(self, between: GoBetween) -> Tensor:
        """With `between` in the way of each call that the sampler makes, and with no progress bar.

        The sampler gets copies of what it may write to: `cfg_pp` ones replace an argument, and `uni_pc` edits sigmas.
        The options are no copy, because callbacks and guidance leave notes in them for later steps.
        """

        def evaluate(*arguments: Any) -> list[Tensor]:
            return between.evaluate(ConditionsCall(*arguments))

        def mask(theirs: Callable[..., Tensor], sigma: Tensor, plain: Tensor, **keywords: Any) -> Tensor:
            return between.mask(partial(theirs, sigma, plain, **keywords), plain)

        model_options, wrappers = self.extra_args["model_options"], self.options.setdefault("wrappers", {})
        masking = {_MASK_FUNCTION: model_options[_MASK_FUNCTION]} if self.mask_changes else {}
        guider = _GuiderStandIn(self.guider, between, tuple(model_options.get(_POST_CFG, ())))
        rest = self.noise.clone(), self.latent_image, self.denoise_mask, True
        try:
            self.options["wrappers"] = dict(wrappers)
            add_wrapper(self.options, "calc_cond_batch", _KEY, evaluate, outermost=True)
            model_options.update({key: partial(mask, theirs) for key, theirs in masking.items()})
            return self.executor(guider, self.sigmas.clone(), dict(self.extra_args), between.report, *rest)
        finally:
            self.options["wrappers"] = wrappers
            model_options.update(masking)

    def audio_terms(self, sigma: float, audio_sigma: float, shifts: tuple[float, float]) -> VelocityTerms:
        """Hosts from 0.31 carry the audio on the video's sigmas, scaled. Before that they scale only its velocity."""
        model = self.guider.inner_model
        scale = model.audio_scale() if hasattr(model, "audio_scale") else 1.0
        of_own = (1 + (scale - 1) * audio_sigma) * audio_velocity_gain(sigma, *shifts)
        return VelocityTerms((1 - scale) * audio_sigma / sigma, of_own)

    def progress_bar(self) -> Any:
        """The bar that the sampler would draw in the console."""
        from comfy.utils import model_trange

        # Raylight puts Ray's bar in its place, which is no context manager.
        return closing(model_trange(len(self.sigmas) - 1, disable=self.disable_pbar))


class _GuiderStandIn:
    """What the sampler gets for its guider. A `predict_noise` wrapper would not do: a guider may act before those."""

    def __init__(self, guider: Any, between: GoBetween, others_functions: Sequence[Any]) -> None:
        vars(self).update(_guider=guider, _between=between, _others_functions=others_functions)

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._through(self._guider, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_guider"), name)
        return partial(self._through, found) if name in ("predict_noise", "outer_predict_noise") else found

    def __setattr__(self, name: str, value: Any) -> None:
        self._between.set_on_guider(partial(setattr, self._guider, name, value))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._guider)

    def _through(
        self, guide: Any, x: Tensor, timestep: Tensor, model_options: Any = None, seed: int | None = None
    ) -> Tensor:
        return self._between.guide(GuiderCall(guide, self._others_functions, x, timestep, model_options or {}, seed))


def _stream_shapes(conditions: Iterable[Any], latent: Tensor) -> Shapes:
    """A latent that the prompts do not describe counts as one stream."""
    prompt: dict[str, Any] = next((condition[0] for condition in conditions if condition), {})
    described = prompt.get("model_conds", {}).get("latent_shapes")
    shapes = described.cond if described is not None else ()
    return shapes if sum(map(math.prod, shapes)) == latent.numel() else [latent.shape]


def is_guided(guider: Any) -> bool:
    """Whether it begins with more than one prompt at work. At CFG 1 it leaves out the negative one."""
    return bool(guider.cfg != 1 or len(guider.conds) > 2)


def stop_if_cancelled() -> None:
    import comfy.model_management

    comfy.model_management.throw_exception_if_processing_interrupted()


def is_sampler(sampler: Any, names: Iterable[str]) -> bool:
    """Whether `sampler` runs the function of one of the host's samplers of these names, with whatever options."""
    from comfy.samplers import SAMPLER_NAMES, ksampler

    functions = [ksampler(name).sampler_function for name in names if name in SAMPLER_NAMES]
    return getattr(sampler, "sampler_function", None) in functions
