"""The official templates at 4 to 8 steps on the real server, without and with mode `sparse`."""

import copy
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..server import Server
from ..workflows import Prompt, official
from ..workflows.editing import inputs_of, insert_before
from ..workflows.usual import Size, node
from . import Settings, device_name, table

SIZE = Size(256, 192, 39)  # 576 rows of picture, which is nine tiles of the kernel's
MOST_STEPS = 8
# The miniature cannot sample a clip of the default `sparse_from_rows`.
SPARSE = node("H3PacksStrictAttention", mode="sparse", sparse_from_rows=0)

Sample = Callable[[Server, Prompt], Any]  # gives `clip`, `steps` and `summaries`


class Found(NamedTuple):
    steps: int
    share: float  # of the whole run's attention, that was computed
    decibels: tuple[float, float]  # from the dense clip


def compare(server: Server, prompt: Prompt, sample: Sample) -> Found:
    with_sparse = copy.deepcopy(prompt)
    insert_before(with_sparse, ("BasicGuider", "CFGGuider"), "model", SPARSE)
    dense, sparse = sample(server, prompt), sample(server, with_sparse)
    (left_out,) = re.findall(r"^Left out (\d+)% of the attention", "\n".join(sparse.summaries), re.MULTILINE)
    return Found(sum(sparse.steps), 1 - int(left_out) / 100, sparse.clip.decibels_from(dense.clip))


def print_table(
    server: Server, templates: Sequence[official.Template], texts: Sequence[str], sample: Sample, settings: Settings
) -> None:
    def is_short(template: official.Template) -> bool:
        schedulers = inputs_of(template.shrunk(SIZE, texts[0], turbo=False), "BasicScheduler")
        return template.has_turbo_switch or all(scheduler["steps"] in range(MOST_STEPS + 1) for scheduler in schedulers)

    def row(template: official.Template) -> list[str]:
        found = [compare(server, template.shrunk(SIZE, text, template.has_turbo_switch), sample) for text in texts]
        streams = list(zip(*(each.decibels for each in found), strict=True))
        closeness = (" / ".join(f"{of(stream):.1f}" for stream in streams) for of in (statistics.fmean, min))
        return [
            f"`{template.name}`",
            str(found[0].steps),
            f"{statistics.fmean(f.share for f in found):.2f}",
            *closeness,
        ]

    table(
        f"The official turbo templates in mode sparse: the miniature at {SIZE}, {len(texts)} prompts, on "
        f"{device_name()}. dB are video / audio, against the dense clip",
        ["Template", "Steps", "Share computed", "dB, mean", "dB, worst"],
        map(row, [template for template in templates if is_short(template)][: 1 if settings.quick else None]),
    )
