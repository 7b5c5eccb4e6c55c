"""What does the recommended cache gain in real workflows? Each runs on the real server, without it and with it."""

import copy
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..demo.takes import saved_clip
from ..miniature.clips import PROMPTS
from ..sampling import Clip
from ..server import Server, running
from ..workflows import Prompt, community, official
from ..workflows.editing import inputs_of, insert_before
from ..workflows.usual import Size, node
from . import Settings, device_name, table, turbo

CACHE = "H3PacksCache"
_SAMPLER, _GUIDERS = "SamplerCustomAdvanced", ("BasicGuider", "CFGGuider")
_HEADER = ["Workflow", "Steps", "Evaluations", "Gain", "Seconds", "dB, mean", "dB, worst", "dB, fewer steps"]


class Workflow(NamedTuple):
    name: str
    build: Callable[[Size, str], Prompt]  # for a size and a prompt of the miniature's


@dataclass(frozen=True)
class Result:
    clip: Clip  # of the workflow's last sampler node
    steps: list[int]  # of each run
    evaluations: float
    seconds: float
    summaries: list[str]


@dataclass(frozen=True)
class Comparison:
    stock: Result
    cached: Result
    fewer_steps: Result | None  # None if nothing was skipped, or if the schedule is split at a fixed step

    @property
    def gain(self) -> float:
        return self.stock.evaluations / self.cached.evaluations


def run(settings: Settings) -> None:
    size, count = (Size(128, 128, 5), 1) if settings.quick else (Size(128, 128, 22), 2)
    texts = [str(PROMPTS[(11 * i + 5) % len(PROMPTS)]) for i in range(count)]
    settings.out.mkdir(parents=True, exist_ok=True)
    with running(settings.out / "workflows.log", threads=1) as server:
        known_nodes = server.request("/object_info").json()
        cache = default_node(known_nodes, CACHE)
        templates = [official.template(name, known_nodes) for name in official.names()]
        groups = {
            "The official templates": [workflow for template in templates for workflow in variants(template)],
            "Graphs of our own": [Workflow(*entry) for entry in community.GRAPHS.items()],
        }
        sample(server, groups["Graphs of our own"][-1].build(size, texts[0]))  # The first run pays for warming up.
        remarks = [f"`{t.name}` ran without {', '.join(t.bypassed)}." for t in templates if t.bypassed]

        def rows(workflows: Sequence[Workflow]) -> Iterator[list[str]]:
            for name, build in workflows:
                comparisons = [compare(server, build(size, text), cache) for text in texts]
                if idle := [comparison.cached for comparison in comparisons if comparison.gain <= 1]:
                    said = " ".join(idle[0].summaries[-1].splitlines()[:2])
                    remarks.append(f"{name}: no gain on {len(idle)} of {count} prompts. The node said: {said}")
                yield [name, *_cells(comparisons)]

        for title, workflows in groups.items():
            method = f"the miniature at {size}, {count} prompts, on {device_name()}. dB are video / audio"
            table(f"{title}, without → with H3 Cache at its defaults: {method}", _HEADER, rows(workflows))
        turbo.print_table(server, templates, texts, sample, settings)
    print("", *(f"- {remark}" for remark in remarks), sep="\n")


def variants(template: official.Template) -> list[Workflow]:
    """With its turbo switch off and, if it has one, on."""
    labels = {False: "", True: ", turbo"} if template.has_turbo_switch else {False: ""}
    return [Workflow(f"`{template.name}`{text}", partial(template.shrunk, turbo=on)) for on, text in labels.items()]


def default_node(known_nodes: dict[str, Any], class_type: str) -> dict[str, Any]:
    """A node with every widget at the default that the server declares."""
    declared = known_nodes[class_type]["input"]
    widgets = declared["required"] | declared.get("optional", {})
    return node(class_type, **{name: spec[1]["default"] for name, spec in widgets.items() if "default" in spec[1]})


def compare(server: Server, prompt: Prompt, cache: dict[str, Any]) -> Comparison:
    stock = sample(server, prompt)
    with_cache = copy.deepcopy(prompt)
    insert_before(with_cache, _GUIDERS, "model", cache)
    cached = sample(server, with_cache)
    steps = math.ceil(stock.steps[0] * cached.evaluations / stock.evaluations)  # rounded against the cache
    if steps >= stock.steps[0] or any(inputs_of(prompt, "SplitSigmas")):
        return Comparison(stock, cached, None)
    shortened = copy.deepcopy(prompt)
    for scheduler in inputs_of(shortened, "BasicScheduler"):
        scheduler["steps"] = steps
    return Comparison(stock, cached, sample(server, shortened))


def sample(server: Server, prompt: Prompt) -> Result:
    prompt = copy.deepcopy(prompt)
    *_, last = (key for key, entry in prompt.items() if entry["class_type"] == _SAMPLER)
    prompt["latent"] = node("H3KitSaveLatent", latent=[last, 0])
    insert_before(prompt, [_SAMPLER], "guider", node("H3KitMeter", memory=False, processor_time=True))
    steps: list[int] = []
    outcome = server.run(prompt, lambda done, total: steps.append(total) if done == total else None)
    evaluations, seconds = (sum(reading[name] for reading in outcome.readings) for name in ("evaluations", "seconds"))
    return Result(saved_clip(server, outcome), steps, evaluations, seconds, list(outcome.texts.values()))


def _cells(comparisons: Sequence[Comparison]) -> list[str]:
    sides = [c.stock for c in comparisons], [c.cached for c in comparisons]
    evaluations = [statistics.fmean(result.evaluations for result in side) for side in sides]
    seconds = [statistics.fmean(result.seconds for result in side) for side in sides]
    closeness = [c.cached.clip.decibels_from(c.stock.clip) for c in comparisons if c.gain > 1]
    fewer = [c.fewer_steps.clip.decibels_from(c.stock.clip) for c in comparisons if c.fewer_steps]
    return [
        " + ".join(map(str, comparisons[0].stock.steps)),
        "{:.3g} → {:.3g}".format(*evaluations),
        f"{evaluations[0] / evaluations[1]:.2f}×",
        "{:.2f} → {:.2f}".format(*seconds),
        _decibels(closeness, statistics.fmean),
        _decibels(closeness, min),
        _decibels(fewer, statistics.fmean),
    ]


def _decibels(clips: Sequence[tuple[float, float]], combine: Callable[[Sequence[float]], float]) -> str:
    return " / ".join(f"{combine(stream):.1f}" for stream in zip(*clips, strict=True)) or "–"
