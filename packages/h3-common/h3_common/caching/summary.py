"""What a cache did in a run, and the words for it. A summary's first two lines stand alone, and the rest is detail."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ..model.rows import STREAM_WORDS
from ..model.schedule import Schedule
from ..node.advice import Advice
from ..node.facts import Facts
from ..node.report import duration
from .rehearsal import SamplerTraits
from .skip_plan import ROUTINE, SkipPlan, Verdict

STOPPED_EARLY = "The run stopped early, so there is nothing to report."
AS_WITHOUT = "Every step ran in full, as without this node."
BAD_GUESS = "a guess turned out much further off than expected"


@dataclass
class SkipRecord:
    """Of one call of the sampler."""

    steps: int  # once there is a plan, its steps: the noise levels at which the sampler calls the guider
    refusal: str | None = None  # why the cache stood down, before a skip or after some
    replayable: bool = True  # whether starting the sampler again would bring it back to where it is
    plan: SkipPlan | None = None
    skipped: list[int] = field(default_factory=list)
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    risks: dict[int, list[float]] = field(default_factory=dict)  # of each corrected step and stream, over the tolerance
    seconds: float = 0.0  # of the sampler, all told, or 0 if it was not timed
    step_seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # in the guider

    @property
    def seconds_saved(self) -> float:
        """Against computing each skipped step in the usual time. The first step is not usual: it loads weights."""
        computed = [seconds for step, seconds in self.step_seconds.items() if step not in self.skipped]
        usual = statistics.median(computed[1:] or computed or [0.0])
        return sum(computed) + usual * len(self.skipped) - self.seconds

    @property
    def largest_corrections(self) -> dict[str, float]:
        """Of each stream, as a share of what is tolerated."""
        return dict(zip(STREAM_WORDS, map(max, zip(*self.risks.values(), strict=True)), strict=False))

    def facts(self, share: float) -> Facts:
        """A skipped step saves this `share` of an evaluation."""
        evaluations = round(self.steps - share * len(self.skipped), 6)
        facts = Facts(evaluations=evaluations, skipped_steps=[step + 1 for step in self.skipped])
        if self.skipped and self.seconds:
            facts["seconds_saved"] = round(self.seconds_saved, 1)
        if self.refusal is not None:
            facts["stood_down"] = self.refusal
        return facts


def gain(verb: str, outcome: SkipRecord, facts: Facts) -> str:
    """The first line, of a run with skips. `verb` says what the cache does to a step."""
    unit = "partial steps" if outcome.plan and outcome.plan.splits_steps else "steps"
    done = f"{verb} {len(facts['skipped_steps'])} of {outcome.steps} {unit}"
    if (saved := facts.get("seconds_saved")) is None:
        return f"{done}."
    if saved <= 0:
        return f"{done}, but they were so quick that it saved no time."
    if (speed_up := round((outcome.seconds + saved) / outcome.seconds, 1)) == 1:
        return f"{done}, which saved {duration(saved)}."
    return f"{done}, about {speed_up:.1f}× faster (saved {duration(saved)})."


def switched_off(outcome: SkipRecord) -> str:
    return f"The cache switched itself off: {outcome.refusal}."


def doubt(outcome: SkipRecord) -> str | None:
    """What the steps that were computed after the guesses have against them, which is all that a run can see."""
    if outcome.refusal is not None:
        return switched_off(outcome)
    if strayed := [word for word, share in outcome.largest_corrections.items() if share > 1]:
        return f"The {' and the '.join(strayed)} changed faster than expected, and may have lost quality."
    if outcome.plan and outcome.plan.traits.gap_moves:
        return "This sampler magnifies small changes, so the clip may come out differently."
    return None


def what_may_differ(plan: SkipPlan) -> str:
    if plan.noisy:
        return "This sampler adds noise as it goes, so the clip may still be visibly different from an uncached one."
    return "The clip can still differ from an uncached one."


def details(verb: str, outcome: SkipRecord, facts: Facts, patches: Iterable[str]) -> list[str]:
    """Of a run with skips. `patches` are other packs' replacements of the blocks that were left out."""
    lines = [
        f"{verb} steps: {', '.join(map(str, facts['skipped_steps']))}.",
        f"The model did the work of {round(facts['evaluations'], 1):g} steps in place of {outcome.steps}.",
    ]
    if outcome.plan and outcome.plan.splits_steps:
        lines.append("This sampler runs the model several times in each step. Each of those runs is a partial step.")
    if shares := ", ".join(f"{word} {share:.0%}" for word, share in outcome.largest_corrections.items()):
        lines.append(f"The worst guess used this much of the error that is allowed: {shares}.")
    if names := ", ".join(sorted(set(patches))):
        lines.append(
            f"These patches of other nodes were left out in those steps: {names}. "
            "Whatever they do only in such a step is missing from the clip."
        )
    return lines


def main_reason(verdicts: Iterable[Verdict]) -> str:
    """Why none of these steps was skipped. A routine verdict is the reason only if there is no other."""
    bare = [verdict._replace(figures="") for verdict in verdicts]
    telling = [verdict for verdict in bare if verdict not in ROUTINE] or bare[-1:]
    return telling[0].reason if telling else "the run has no steps"


def other_sampling(plan: SkipPlan) -> Iterator[Advice]:
    """Changes to the host's nodes, from the smallest on. The amount is what each would plan to skip."""
    schedule = plan.run_schedule
    with_euler = SkipPlan(schedule, SamplerTraits(schedule.sigmas[:-1], guided=plan.traits.guided), plan.limits)
    yield Advice("KSamplerSelect", "plans skips", {"sampler_name": "euler"}, len(with_euler.steps))
    # Another scheduler's plan is known for a whole run, with a sampler that calls the model once at each sigma.
    if schedule.whole and plan.schedule.steps == schedule.steps:
        simple = Schedule.even(schedule.steps)
        planned = SkipPlan(simple, replace(plan.traits, sigmas=simple.sigmas[:-1]), plan.limits)
        yield Advice("BasicScheduler", "plans skips", {"scheduler": "simple"}, len(planned.steps))


def to_skip_more(changes: Iterable[Advice]) -> str | None:
    """A sentence on the first of `changes` that plans a skip. So no setting is advised that would not help."""
    if (advice := next((advice for advice in changes if advice.amount), None)) is None:
        return None
    return f"To let it skip up to {advice.amount} step{'s' * (advice.amount != 1)}, {advice.give()}."
