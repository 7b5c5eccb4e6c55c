"""The receipt's lines for mode `sparse`."""

import math
from collections import Counter
from collections.abc import Iterator

from .. import tuning
from .._common.node.advice import Advice
from .._common.node.facts import Facts
from ..evidence.reference import PICTURE, REFERENCE_VIDEO, SOUND
from ..records import RunRecord
from ..sparse import call
from ..sparse.call import SparseSettings

# Up to this error, a stream's attention differs from exact by no more than the rounding of a 16-bit type.
_ROUNDING = 0.01
_FRAMES_A_SECOND = 24
_WHY_DENSE = {
    call.SHORT: "the clip is too short to gain from it",
    call.NO_ALLOWANCE: "max_sparse_error 0 allows nothing",
    call.TOO_ROUGH: "max_sparse_error {ceiling:g} allows too little on this clip to save time",
    call.DENSE_START: "the start of a clip is always computed in full, and this run went no further",
    call.NO_GAIN: "too much of this job is prompt, sound and references, which stay exact",
    call.UNKNOWN_ROWS: "another node changes the clip's length inside the model, so the picture cannot be found",
    call.MASKED: "another node gives the attention a mask or a scale of its own",
    call.IN_PARTS: "another node computes the attention in parts",
    call.IN_GROUPS: "on this GPU the clip is too short to gain from it while H3 Low VRAM works in small parts",
}
_FORMS = {tuning.PLAIN: "by place", tuning.EXTRA_KEYS: "by place with extra detail", tuning.REGROUPED: "by likeness"}


def what_happened(facts: Facts, on_cpu: bool) -> str:
    if on_cpu:  # There the kernel is kitchen's reference, whose time says nothing of a GPU's.
        time = ", which saves no time on a CPU"
    elif (saved := facts.get("seconds_saved")) is None:
        time = ", with no full step to measure the time saved against"
    else:
        time = f", which {'saved' if saved > 0 else 'cost'} {abs(saved):.1f} s against this run's full steps"
    sound = facts["error"].get(SOUND, 0)
    exact = "exact" if sound <= _ROUNDING else f"exact, but for rounding ({sound:.0%} at worst)"
    return f"Left out {facts['attention_left_out']:.0%} of the attention{time}. The sound's attention was {exact}."


def why_dense(settings: SparseSettings, record: RunRecord) -> str:
    return _WHY_DENSE[record.why_dense or call.DENSE_START].format(ceiling=settings.ceiling)


def from_what_size(record: RunRecord) -> str | None:
    if record.why_dense != call.SHORT or not record.frames_to_be_sparse:
        return None
    frames = max(record.frames_to_be_sparse)
    return (
        f"At this width and height, sparse attention starts at {frames:,} frames "
        f"({frames / _FRAMES_A_SECOND:,.1f} seconds). With a larger picture it starts sooner."
    )


def what_to_do(settings: SparseSettings, facts: Facts) -> str:
    if facts.get("seconds_saved", 0) < 0:
        fastest = Advice(tuning.TITLE, "runs", {"mode": "fastest"})
        return f"On this GPU and clip, full attention is faster: {fastest.give()}."
    half = math.floor(round(50 * settings.ceiling, 6)) / 100
    closer = Advice(tuning.TITLE, "leaves out less", {"max_sparse_error": half})
    return f"The clip differs from the one with full attention. If you see ripples or flicker, {closer.give()}."


def details(settings: SparseSettings, record: RunRecord, facts: Facts) -> Iterator[str]:
    answers = record.answers
    yield (
        f"Sparse from step {min(answer['step'] for answer in answers) + 1}: there at most "
        f"{1 - record.left_out / record.sparse_queries:.0%} of the attention was computed. "
        f"Full attention ran on {record.backend}"
    )
    for stream, name in ((PICTURE, "picture"), (REFERENCE_VIDEO, "reference video")):
        if (error := facts["error"].get(stream)) is not None:
            where = next(answer for answer in answers if answer["errors"].get(stream) == error)
            yield f"Worst {name} error: {error:.2g}, in block {where['block']} of step {where['step'] + 1}"
    forms = Counter(answer["form"] for answer in answers).most_common()
    shares = ", ".join(f"{_FORMS[form]} in {count / len(answers):.0%}" for form, count in forms)
    yield f"To find what could be left out, the picture's patches were grouped {shares} of the blocks"
    if mended := sum(answer["dense_heads"] > 0 for answer in answers):
        yield f"In {mended} of {len(answers)} blocks a part was computed again in full, to stay near max_sparse_error"
    if record.why_dense not in ("", call.DENSE_START):
        yield f"Some blocks were computed in full, as {why_dense(settings, record)}"
