"""The official templates at 4 to 8 steps on the real server, without and with mode `sparse`."""

import copy
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ..server import Server
from ..workflows import Prompt, official
from ..workflows.editing import inputs_of, insert_before
from ..workflows.usual import Size, node
from . import Settings, device_name, table

SIZE = Size(256, 192, 39)  # 576 rows of picture, which is nine tiles of the kernel's
MOST_STEPS = 8
# The miniature cannot sample a clip of the default `sparse_from_rows`.
_STRICT, _SETTINGS = "H3PacksStrictAttention", {"mode": "sparse", "sparse_from_rows": 0}

Sample = Callable[[Server, Prompt], Any]  # gives `clip`, `steps` and `summaries`


class Found(NamedTuple):
    steps: int
    share: float  # of the whole run's attention, that was computed
    decibels: tuple[float, float]  # from the dense clip
    receipt: str


def compare(server: Server, prompt: Prompt, sample: Sample) -> Found:
    with_sparse = copy.deepcopy(prompt)
    for entry in with_sparse.values():
        if entry["class_type"] == "ModelAttentionBackend":  # Only one node can set the attention.
            entry.update(node(_STRICT, model=entry["inputs"]["model"], **_SETTINGS))
    if not any(inputs_of(with_sparse, _STRICT)):
        insert_before(with_sparse, ("BasicGuider", "CFGGuider"), "model", node(_STRICT, **_SETTINGS))
    dense, sparse = sample(server, prompt), sample(server, with_sparse)
    receipt = "\n".join(sparse.summaries)
    (left_out,) = re.findall(r"^Left out (\d+)% of the attention", receipt, re.MULTILINE)
    return Found(sum(sparse.steps), 1 - int(left_out) / 100, sparse.clip.decibels_from(dense.clip), receipt)


def with_a_reference_video(prompt: Prompt, text: str) -> Prompt:
    """The miniature's picture of `text`, repeated, is the video."""
    prompt = copy.deepcopy(prompt)
    prompt["reference still"] = node("H3KitPicture", text=text)
    prompt["reference video"] = node("RepeatImageBatch", image=["reference still", 0], amount=SIZE.length)
    for inputs in inputs_of(prompt, "MiniMaxH3ReferenceToVideo"):
        inputs["ref_videos.ref_video_0"] = ["reference video", 0]
    return prompt


def print_table(
    server: Server, templates: Sequence[official.Template], texts: Sequence[str], sample: Sample, settings: Settings
) -> None:
    def build(template: official.Template, text: str) -> Prompt:
        return template.shrunk(SIZE, text, template.has_turbo_switch)

    def is_short(template: official.Template) -> bool:
        """Other nodes may work the steps out, so a small run tells."""
        small = template.shrunk(Size(64, 64, 5), texts[0], template.has_turbo_switch)
        return sum(sample(server, small).steps) <= MOST_STEPS

    def rows(template: official.Template) -> Iterator[list[str]]:
        prompts = {text: build(template, text) for text in texts}
        yield row(f"`{template.name}`", prompts.values())
        if template.name.endswith("minimax_h3_r2v"):
            yield row("The same with a reference video", map(with_a_reference_video, prompts.values(), texts))

    def row(name: str, prompts: Iterable[Prompt]) -> list[str]:
        found = [compare(server, prompt, sample) for prompt in prompts]
        streams = list(zip(*(each.decibels for each in found), strict=True))
        closeness = (" / ".join(f"{of(stream):.1f}" for stream in streams) for of in (statistics.fmean, min))
        return [
            name,
            str(found[0].steps),
            f"{statistics.fmean(f.share for f in found):.2f}",
            *closeness,
        ]

    table(
        f"The official turbo templates in mode sparse: the miniature at {SIZE}, {len(texts)} prompts, on "
        f"{device_name()}. dB are video / audio, against the dense clip",
        ["Template", "Steps", "Share computed, at most", "dB, mean", "dB, worst"],
        chain.from_iterable(map(rows, islice(filter(is_short, templates), 1 if settings.quick else None))),
    )
