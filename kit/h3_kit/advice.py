"""Run a small workflow in this process, hear the advice that our nodes give, and follow it as a user would."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from h3_common.node.advice import Advice, WidgetValue, log

from . import host, miniature, real_size, sampling, summaries, weights
from .sampling import Clip, Job, Shape
from .server import PACKS

# The host's nodes that every set-up has, with the field of `Job` that each of their inputs is.
JOB_INPUTS = {
    "KSamplerSelect": {"sampler_name": "sampler"},
    "BasicScheduler": {"scheduler": "scheduler", "steps": "steps", "denoise": "denoise"},
}
LATENT_NODE = "Empty MiniMax H3 AV Latent"
SMALL = Job(shape=Shape(2, 4, 4, 8))


def node_class(title: str) -> Any:
    """One of our nodes, or of the host's sampling nodes, by its display name."""
    extras = [host.boot() / "comfy_extras" / name for name in ("nodes_custom_sampler.py", "nodes_minimax_h3.py")]
    for folder in (*PACKS, *extras):
        known = host.load_nodes(folder)
    import nodes

    (node,) = (node for key, node in known.items() if nodes.NODE_DISPLAY_NAME_MAPPINGS.get(key, key) == title)
    return node


def wire(set_up: "SetUp", model: Any) -> Any:
    """`model` after the set-up's nodes."""
    for title, widgets in set_up.nodes.items():
        model = widgets(model) if callable(widgets) else node_class(title).execute(model, **widgets).result[0]
    return model


@dataclass(frozen=True)
class SetUp:
    # In the order of wiring: our nodes by display name, with their widgets, and others as a function of the model.
    nodes: Mapping[str, Mapping[str, WidgetValue] | Callable[[Any], Any]]
    job: Job = SMALL
    promises: tuple[str, ...] | None = None  # those that its advice must make, where that is known. () is no advice.
    model: Callable[[], Any] = lambda: weights.load(miniature.checkpoint())
    within: Callable[[], AbstractContextManager[Any]] = nullcontext  # such as a small card, from before the loading
    sample: Callable[["SetUp", Any], Clip] = lambda set_up, model: sampling.sample(wire(set_up, model), set_up.job)


@dataclass
class Outcome:
    set_up: SetUp
    clip: Clip | None = None
    error: Exception | None = None  # the refusal, if there is no clip
    evaluations: float = 0.0
    texts: list[str] = field(default_factory=list)  # all that was said, with the refusal last
    advice: list[Advice] = field(default_factory=list)


def run(set_up: SetUp) -> Outcome:
    outcome = Outcome(set_up)
    with set_up.within(), summaries.collected() as outcome.texts, _heard() as given:
        model = set_up.model()
        with sampling.blocks_run(model) as ran:
            try:
                outcome.clip = set_up.sample(set_up, model)
            except (RuntimeError, ValueError) as error:
                outcome.error = error
                outcome.texts.append(str(error))
    outcome.evaluations = len(ran) / len(model.model.diffusion_model.blocks)
    said = "\n".join(outcome.texts).lower()
    outcome.advice = list({repr(advice): advice for advice in given if str(advice).lower() in said}.values())
    return outcome


def follow(set_up: SetUp, advice: Advice) -> SetUp:
    """The set-up after a user has done as advised. An added node goes last."""
    if advice.node == LATENT_NODE:
        frames = advice.settings["length"]
        assert frames == as_widget_takes(LATENT_NODE, "length", frames)
        _, height, width, _ = set_up.job.shape
        return replace(set_up, job=replace(set_up.job, shape=real_size.shape(16 * width, 16 * height, int(frames))))
    nodes = dict(set_up.nodes)
    is_there = advice.node in nodes or advice.node in JOB_INPUTS
    assert is_there == (advice.action != "add"), f"Cannot {advice} where the nodes are {', '.join(nodes)}."
    if advice.action == "remove":
        del nodes[advice.node]
        return replace(set_up, nodes=nodes)
    typed = {name: as_widget_takes(advice.node, name, value) for name, value in advice.settings.items()}
    assert typed == advice.settings, f"{advice.node} turns {advice.settings} into {typed}."
    if advice.node in JOB_INPUTS:
        fields: dict[str, Any] = {JOB_INPUTS[advice.node][name]: value for name, value in typed.items()}
        return replace(set_up, job=replace(set_up.job, **fields))
    widgets = nodes.get(advice.node, {})
    assert not callable(widgets), f"{advice.node} has no widgets here."
    return replace(set_up, nodes=nodes | {advice.node: {**widgets, **advice.settings}})


def as_widget_takes(title: str, name: str, value: Any) -> WidgetValue | None:
    """What the front end makes of a value that is typed in. None if it is not among a list's choices."""
    inputs = {entry.id: entry for entry in node_class(title).define_schema().inputs}
    assert name in inputs, f"{title} has no input {name}."
    widget = inputs[name]
    match widget.get_io_type():
        case "COMBO":
            return value if value in widget.options else None
        case "BOOLEAN":
            return bool(value)
        case "INT":
            step = widget.step or 1
            offset = (widget.min or 0) % step
            value = round((value - offset) / step) * step + offset
        case "FLOAT":
            digits = max(0, -math.floor(math.log10(widget.step or 0.5)))
            unit = widget.round or (10**-digits if digits else None)
            value = round(round(value / unit) * unit, digits) if unit else value
    return min(max(value, widget.min or 0), 2048 if widget.max is None else widget.max)


@contextmanager
def _heard() -> Iterator[list[Advice]]:
    given: list[Advice] = []

    def keep(record: logging.LogRecord) -> bool:
        given.append(vars(record)["advice"])
        return False

    # By name, this logger is also that of each pack's private copy of the library.
    log.setLevel(logging.DEBUG)
    log.addFilter(keep)
    try:
        yield given
    finally:
        log.removeFilter(keep)
        log.setLevel(logging.NOTSET)
