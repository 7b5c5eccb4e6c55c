"""The summary of one cached pass. Its first two lines are for a video maker, and the rest is detail."""

from collections.abc import Iterable

from ..memory.storage import Store
from .advice import Adviser
from .outcome import Outcome
from .replay import BAD_GUESS
from .skip_plan import ROUTINE, Verdict

STOPPED_EARLY = "The run stopped early, so there is nothing to report."
_STREAM_WORDS = ("picture", "sound")


def opening(verb: str, outcome: Outcome, adviser: Adviser) -> list[str]:
    """The first two lines. `verb` says what the cache does to a step."""
    if outcome.skipped:
        return [_gain(verb, outcome), _course(outcome, adviser)]
    if outcome.refusal is not None or outcome.plan is None:
        return ["No step was skipped.", f"Stood down: {outcome.refusal}."]
    return [f"No step was skipped: {_main_reason(outcome).reason}.", adviser.for_speed(outcome.plan)]


def details(outcome: Outcome, store: Store) -> list[str]:
    if not outcome.skipped:
        return []
    replays = f"{outcome.replays} replay{'s' * (outcome.replays != 1)}"
    lines = [f"{skipped_steps(outcome.skipped)}.", f"Corrected in {replays} of the sampler; {store.describe()}."]
    if shares := ", ".join(f"{word} {share:.0%}" for word, share in _largest_corrections(outcome).items()):
        lines.append(f"The largest correction, of what is tolerated: {shares}.")
    return lines


def skipped_steps(steps: Iterable[int]) -> str:
    return f"Skipped steps: {', '.join(str(step + 1) for step in steps)}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def _gain(verb: str, outcome: Outcome) -> str:
    unit = "partial steps" if outcome.plan and outcome.plan.splits_steps else "steps"
    done, saved = f"{verb} {len(outcome.skipped)} of {outcome.steps} {unit}", outcome.seconds_saved
    speed_up = round((outcome.seconds + saved) / outcome.seconds, 1)
    if round(saved, 1) <= 0:
        return f"{done}, but they were so quick that it saved no time."
    if speed_up == 1:
        return f"{done}, which saved {duration(saved)}."
    return f"{done}, about {speed_up:.1f}× faster (saved {duration(saved)})."


def _course(outcome: Outcome, adviser: Adviser) -> str:
    """How the guesses compared with the steps that were computed after them, which is all that a run can see."""
    assert outcome.plan is not None
    if outcome.refusal not in (None, BAD_GUESS):
        return f"Stood down: {outcome.refusal}. The earlier skips remain, so check the clip."
    if outcome.refusal is not None:
        doubt = f"Stood down: {outcome.refusal}."
    elif strayed := [word for word, share in _largest_corrections(outcome).items() if share > 1]:
        doubt = f"The {' and the '.join(strayed)} changed faster than expected."
    elif outcome.plan.traits.gap_moves:
        doubt = "This sampler magnifies small changes, so the clip may come out differently."
    else:
        return "Each guess agreed with the step computed after it. The clip can still differ from the uncached one."
    return f"{doubt} Check the clip, or {adviser.for_fewer_skips(outcome.plan, len(outcome.skipped))}."


def _largest_corrections(outcome: Outcome) -> dict[str, float]:
    return dict(zip(_STREAM_WORDS, map(max, zip(*outcome.risks.values(), strict=True)), strict=False))


def _main_reason(outcome: Outcome) -> Verdict:
    assert outcome.plan is not None
    if not outcome.plan.steps:
        return outcome.plan.why_none()
    verdicts = [verdict._replace(figures="") for verdict in outcome.verdicts.values()]
    return next((verdict for verdict in verdicts if verdict not in ROUTINE), verdicts[-1])
