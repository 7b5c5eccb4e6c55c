"""What makes a job slow, and how long it will take once a run on its device has been timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._common.memory.clip import Clip
from .._common.model.attention import SPARSE_FROM_ROWS, attention_is_stock
from .._common.node.advice import Advice
from .._common.node.report import size
from .._common.run.gauge import Reading
from ..tuning import FEW_STEPS, WORTH_SAYING
from . import words
from .lengths import FPS, frames_of
from .stages import WholeJob


class _Pace(NamedTuple):
    seconds: float  # of a step, for each unit of work
    steps: int


_PACES: dict[str, _Pace] = {}  # of the last run on each device, until ComfyUI restarts


@dataclass(frozen=True)
class Speed:
    job: WholeJob

    def learn(self, reading: Reading) -> None:
        if reading.seconds and reading.steps > 0:
            _PACES[str(self.job.model.load_device)] = _Pace(reading.seconds_a_step / self.work(), reading.steps)

    def work(self, clip: Clip | None = None) -> float:
        """The multiplications in the blocks of one step: the projections of each row, and dense attention."""
        scenario = self.job.scenario
        clip = clip or scenario.clip
        s, calls = scenario.demand.sized(clip), clip.latent_frames / scenario.demand.called(clip).latent_frames
        calls *= scenario.demand.calls
        return calls * scenario.card.blocks * s.rows * (s.hidden * (4 * s.inner + 3 * s.ffn) + 2 * s.rows * s.inner)

    def figures(self) -> dict[str, float | None]:
        """For the report."""
        pace = _PACES.get(str(self.job.model.load_device))
        return {
            "times_without_references": self.work() / self.work(self._without_references()),
            "times_with_halved_videos": self.work() / self.work(self._with_halved_videos()),
            "seconds_a_step": pace.seconds * self.work() if pace else None,
        }

    def causes(self) -> Iterator[str]:
        """Sentences for the first lines, about what costs most."""
        job, figures = self.job, self.figures()
        sizes = job.scenario.demand.sizes
        if sizes.eager and not sizes.on_cpu and job.model.load_device.type == "cuda":
            fused = replace(job.scenario, demand=replace(job.scenario.demand, sizes=replace(sizes, eager=0)))
            more = job.budget.need - fused.budget().need
            cost = f" and needs {size(more)} more" * (more > 0)
            yield f"comfy-kitchen's GPU kernels are off, so sampling is slower{cost}."
            yield "On an NVIDIA card, install torch for CUDA 13 or later."
        if (times := figures["times_without_references"] or 0) >= WORTH_SAYING:
            yield f"The references make this {times:.1f}× the work."
        if (times := figures["times_with_halved_videos"] or 0) >= WORTH_SAYING:
            yield f"A reference video of half the width and height would be {times:.1f}× cheaper."

    def details(self, wired_later: Sequence[str] = ()) -> Iterator[str]:
        job = self.job
        demand, sizes = job.scenario.demand, job.scenario.demand.sized(job.scenario.clip)
        attention = 2 * sizes.rows * sizes.inner
        share = attention / (attention + sizes.hidden * (4 * sizes.inner + 3 * sizes.ffn))
        sparse = Advice("H3 Strict Attention", "computes less", {"mode": "sparse"}, action="add")
        barred = sizes.eager or sizes.override or sizes.own_attention or sparse.node in wired_later
        few = demand.schedule is None or demand.steps <= FEW_STEPS
        if sizes.rows >= SPARSE_FROM_ROWS and few and not barred and attention_is_stock(job.model):
            yield f"Attention is {share:.0%} of the work. For speed at {FEW_STEPS} steps or fewer, {sparse.give()}."
        if sizes.scores and not sizes.workspace:
            yield "The attention in force builds score matrices. --use-pytorch-cross-attention usually needs far less."

    def estimate(self) -> Iterator[str]:
        if pace := _PACES.get(str(self.job.model.load_device)):
            demand = self.job.scenario.demand
            steps = demand.steps if demand.schedule else pace.steps  # the planner does not see the sampler
            whole = f"{steps} step{'s' * (steps != 1)} would take {words.duration(steps * pace.seconds * self.work())}"
            yield f"At the pace of the last run here, {whole}."

    def _without_references(self) -> Clip:
        clip, seen = self.job.scenario.clip, sum(_tokens(*shape) for shape in self.job.reference_shapes())
        return replace(clip, text=max(1, clip.text - seen), reference_video=0, reference_audio=0)

    def _with_halved_videos(self) -> Clip:
        clip, videos = self.job.scenario.clip, [shape for shape in self.job.reference_shapes() if shape[0] > 1]
        rows, seen = sum(t * h * w // 4 for t, h, w in videos), sum(_tokens(*shape) for shape in videos)
        text, references = clip.text - seen * 3 // 4, clip.reference_video - rows * 3 // 4
        return replace(clip, text=max(1, text), reference_video=max(0, references))


def _tokens(latent_frames: int, height: int, width: int) -> int:
    """What a reference adds to the text: the encoder sees a picture, or of a video a pair of frames for each second."""
    return -(-frames_of(latent_frames) // FPS) * (height // 2) * (width // 2)
