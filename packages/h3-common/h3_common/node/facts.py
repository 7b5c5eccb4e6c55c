"""What a run did, as values that a program can read. `docs/receipts.md` describes the format for users."""

from typing import Literal, TypedDict

Outcome = Literal["running", "finished", "failed", "cancelled"]


class Facts(TypedDict, total=False):
    """What a pack knows of a run, in values that JSON can hold. It leaves out what it did not measure."""

    evaluations: float  # the work done, in steps computed whole: 13 for 20 steps with 7 skipped
    skipped_steps: list[int]  # those that were skipped or shortened. The first step is 1.
    seconds_saved: float
    mode: str  # the setting that was in effect at the end, in the words of the node's widget
    peak_bytes: int  # of GPU memory, measured, without the model's weights
    planned_bytes: int  # the same, as it was foreseen
    recoveries: int  # how often memory ran out, and the run went on with a saving
    error: dict[str, float]  # of "picture", "sound" or "reference": the distance from the exact result, as a share
    attention_left_out: float  # the least share of the attention that was not computed
    fingerprint: str  # equal in two runs that computed in the same way
    resumed_from_step: int  # the first step that was not taken from disk
    reused_evaluations: int  # taken from disk
    kept_bytes: int  # on disk
    unfinished_seeds: list[int]  # of other runs that could go on from disk
    stood_down: str  # why the node did not do its job, in words
    ignored: bool  # a later node of the same pack took this one's place


class RunFacts(TypedDict):
    """What the library knows of every sampling run. It is filled in as the run goes on."""

    steps: int | None  # None where the sampler runs in another process
    seconds: float | None  # None until the run has ended. Loading the weights counts.
    outcome: Outcome
