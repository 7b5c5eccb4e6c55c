"""Sample once, and record what it cost and where it went."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .. import tuning
from .._common.host import out_of_memory
from .._common.host.out_of_memory import is_out_of_memory
from .._common.memory.gauge import Reading, gauge
from .._common.memory.plan import plan_for
from .._common.node.report import Reporter
from .._common.run.declarations import Plan
from .._common.run.patch import Run, patch_model
from . import host as guider

PACK = "h3-cache compare"


@dataclass(frozen=True)
class Task:
    """What a sampler needs, besides a model and sigmas."""

    noise: Any
    positive: Any
    sampler: Any
    latent: dict[str, Any]
    negative: Any
    cfg: float


@dataclass
class Trial:
    steps: int
    depth: int
    reading: Reading
    plan: Plan | None = None
    latent: dict[str, Any] | None = None  # None if it ran out of memory
    blocks: int = 0
    blocks_by_step: dict[int, int] = field(default_factory=dict)
    estimates: dict[int, list[Tensor]] = field(default_factory=dict)  # samples of each step's clean video and audio

    @property
    def evaluations(self) -> float:
        return self.blocks / self.depth

    @property
    def streams(self) -> list[Tensor]:
        return streams_of(self.latent["samples"]) if self.latent else []


def streams_of(samples: Any) -> list[Tensor]:
    """The video and the audio, or the image model's picture alone."""
    return list(samples.unbind()) if samples.is_nested else [samples]


def run_trial(
    model: Any, task: Task, sigmas: Tensor, reporter: Reporter, advance: Callable[[], None], may_not_fit: bool = False
) -> Trial:
    def count(*_: Any) -> None:
        trial.blocks += 1

    @contextmanager
    def scope(run: Run) -> Iterator[None]:
        trial.reading, trial.plan = gauge(run), plan_for(run)
        # A block that computes projects its modulation once, whichever pack runs it and by whatever route.
        # One that another pack has put in a module of its own is found inside that.
        projections = (part for name, part in run.net.blocks.named_modules() if name.endswith(".adaln_proj"))
        with ExitStack() as hooks:
            for projection in projections:
                hooks.enter_context(projection.register_forward_pre_hook(count))
            yield

    def on_step(step: int, estimate: Any) -> None:
        # Some caches replay the run: a step's blocks add up, and its last estimate counts.
        since_last_step = trial.blocks - sum(trial.blocks_by_step.values())
        trial.blocks_by_step[step] = trial.blocks_by_step.get(step, 0) + since_last_step
        flat = (stream.flatten() for stream in streams_of(estimate))
        trial.estimates[step] = [
            values[:: len(values) // tuning.CHARTED_VALUES | 1].to("cpu", copy=True) for values in flat
        ]
        advance()

    net, steps = model.model.diffusion_model, len(sigmas) - 1
    trial = Trial(steps, len(net.blocks), Reading(steps))
    guided = guider.make_guider(patch_model(model, PACK, reporter, scope), task.positive, task.negative, task.cfg)
    try:
        trial.latent = guider.sample(guided, task.noise, task.sampler, sigmas, task.latent, on_step)
    except RuntimeError as error:
        if not (may_not_fit and is_out_of_memory(error)):
            raise
        out_of_memory.abandon_call(net, error)
    if trial.latent is None:
        gc.collect()
        out_of_memory.return_freed_memory()
    return trial
