"""What makes a job slow, and how long it will take once a run like it has been timed."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from .._common.memory.sizes import Clip
from .._common.model.attention import sparse_would_gain
from .._common.node.advice import Advice
from .._common.node.report import duration, size
from .._common.run.gauge import Reading
from .._common.run.layer import Call, Layer, Lesson
from ..tuning import FEW_STEPS, WORTH_SAYING
from .stages import WholeJob, text_rows_of

# The seconds for each multiplication, in the last run of each kind, until ComfyUI restarts.
_PACES: dict[Hashable, float] = {}


class DiskAnswerWatch(Layer):
    """Notes whether any model call was answered from disk, as by H3 Resume. The run's time then says nothing."""

    seen = False

    def watches_blocks(self, call: Call) -> bool:
        return False

    def relearn(self, call: Call, lesson: Lesson) -> None:
        self.seen = True


@dataclass(frozen=True)
class Speed:
    job: WholeJob

    def learn(self, reading: Reading) -> None:
        if reading.seconds and reading.steps > 0:
            _PACES[self._kind] = reading.seconds_a_step / self._work()

    def figures(self) -> dict[str, float | None]:
        """For the report. A clip that does not fit has no time."""
        pace = _PACES.get(self._kind) if self.job.budget.fits else None
        return {
            "times_without_references": self._work() / self._work(self.job.without_references().scenario.clip),
            "times_with_halved_videos": self._work() / self._work(self._with_halved_videos()),
            "seconds_a_step": pace * self._work() if pace else None,
        }

    def estimate(self) -> str:
        """Only a run knows its steps. The planner does not see the sampler, so it gives the time of one."""
        seconds, demand = self.figures()["seconds_a_step"], self.job.scenario.demand
        if seconds is None:
            return ""
        steps = demand.steps if demand.schedule else 1
        what = "each step" if steps == 1 else f"{steps} steps"
        return f"At the pace of the last run of this model, {what} would take {duration(steps * seconds)}."

    def causes(self) -> Iterator[str]:
        """Sentences for the first lines, about what costs most."""
        job, figures = self.job, self.figures()
        if job.scenario.demand.sizes.eager and job.model.load_device.type == "cuda":
            more = job.budget.need - job.with_compiled_kernels().budget.need
            cost = f" and needs {size(more)} more" * (more > 0)
            yield f"ComfyUI's fast GPU kernels are off, so sampling is slower{cost}."
            yield "On an NVIDIA card, install torch for CUDA 13 or later."
        if (times := figures["times_without_references"] or 0) >= WORTH_SAYING:
            yield f"The references make this {times:.1f}× the work."
        if (times := figures["times_with_halved_videos"] or 0) >= WORTH_SAYING:
            yield f"A reference video of half the width and height would be {times:.1f}× cheaper."

    def notes(self, wired_later: Sequence[str] = ()) -> Iterator[str]:
        job = self.job
        demand, sizes = job.scenario.demand, job.scenario.demand.sized(job.scenario.clip)
        share = 2 * sizes.rows**2 * sizes.inner / sizes.multiplications
        sparse = Advice("H3 Strict Attention", "computes less", {"mode": "sparse"}, action="add")
        barred = sizes.eager or sizes.override or sizes.own_attention or sparse.node in wired_later
        few = demand.schedule is None or demand.steps <= FEW_STEPS
        if few and not barred and sparse_would_gain(job.model, sizes.rows):
            yield f"Attention is {share:.0%} of the work. For speed at {FEW_STEPS} steps or fewer, {sparse.give()}."
        if sizes.scores and not sizes.workspace:
            yield "ComfyUI's attention needs far less memory if you start it with --use-pytorch-cross-attention."

    @property
    def _kind(self) -> Hashable:
        """A pace carries over only to a run with the same weights, attention and cache."""
        job, demand = self.job, self.job.scenario.demand
        attention = demand.sizes.override, demand.sizes.own_attention, demand.sizes.sparse
        return str(job.model.load_device), job.scenario.card.weights, attention, bool(demand.caches)

    def _work(self, clip: Clip | None = None) -> float:
        """The multiplications in the blocks of one step."""
        scenario, demand = self.job.scenario, self.job.scenario.demand
        clip = clip or scenario.clip
        calls = demand.calls * clip.latent_frames / demand.called(clip).latent_frames
        calls *= demand.conditions if demand.schedule else 1  # the planner's are the entries of one conditioning
        return calls * scenario.card.blocks * demand.sized(clip).multiplications

    def _with_halved_videos(self) -> Clip:
        clip, videos = self.job.scenario.clip, [shape for shape in self.job.reference_shapes() if shape[0] > 1]
        rows, seen = sum(t * h * w // 4 for t, h, w in videos), sum(text_rows_of(*shape) for shape in videos)
        text, references = clip.text - seen * 3 // 4, clip.reference_video - rows * 3 // 4
        return replace(clip, text=max(1, text), reference_video=max(0, references))
