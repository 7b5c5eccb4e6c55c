"""What makes two runs the same job. Only then may one take the other's answers.

All of these must be equal: ComfyUI's own cache signature of the sampler's node, the files that the nodes before it
name, the code of ComfyUI and of all packs, and how ComfyUI computes. After a restart those nodes run again, and one
that asks a language model or draws a random word may then give something else. So what they gave counts too: the
conditions, the LoRAs and the sigmas here, and the latent at each call in `layer.py`.
"""

import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._common.host.installed import comfyui_version
from .._common.run.patch import Run
from . import files, host
from .digest import digest

_COMPARE = "H3PacksCacheCompare"
_SAMPLED_VALUES = 64  # of each tensor of a LoRA

_jobs_begun: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()  # by prompt
_loaded_models: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # a random name for each


class CannotKnow(Exception):
    """Why no later run could be known for the same job, in words for the user."""


@dataclass(frozen=True)
class JobIdentity:
    key: str
    workflow: str  # equal for prompts of the same nodes, whatever their widgets hold
    seeds: dict[str, int]  # by the id of the node that holds it
    until_restart: str | None  # why the job can be known again only while its model stays loaded


def identify(run: Run, graph: host.Graph) -> JobIdentity:
    nodes = graph.leading_to(*graph.samplers)
    if nodes[graph.executing]["class_type"] == _COMPARE:
        raise CannotKnow("H3 Cache Compare times its runs, so they must all be computed")
    if "multigpu" in run.model.additional_models:
        raise CannotKnow("the prompts are computed on several GPUs at once, in no fixed order")
    if (signature := graph.signature()) is None:
        culprit = next((f"the node {host.display_name(node)}" for node in graph.never_reused()), "a node")
        raise CannotKnow(f"{culprit} comes before the sampler, and ComfyUI runs it anew for every job")
    named = {node_id: files.of_node(node) for node_id, node in nodes.items()}
    code = sorted(map(files.of_code, host.sources([*nodes.values()])))
    doubt = next(_doubts(graph, nodes, named, code), None)
    key = digest(
        signature,
        [file.digest for each in named.values() for file in each],
        [source.digest for source in code],
        doubt and _loaded_models.setdefault(run.model, uuid.uuid4().hex),
        (comfyui_version(), str(torch.__version__), files.start.kernels),
        host.arithmetic(),
        {name: [_without_uuid(prompt) for prompt in prompts] for name, prompts in run.guider.conds.items()},
        _sampled(run.model.patches),
        run.schedule.sigmas,
        run.latent_shapes,
    )
    # One node may sample several times with all of that equal, and with patches that differ only inside.
    begun = _jobs_begun.setdefault(graph.prompt, Counter())
    begun[key] += 1
    workflow = digest({node_id: node["class_type"] for node_id, node in graph.nodes.items()})
    return JobIdentity(digest(key, begun[key]), workflow, seeds(nodes), doubt)


def seeds(nodes: dict[str, host.Node]) -> dict[str, int]:
    """By node id. Where a seed comes through a link, it is the number in the node at the link's other end."""
    found: dict[str, int] = {}
    for node_id, node in nodes.items():
        for value in (value for name, value in node["inputs"].items() if name.endswith("seed")):
            linked = isinstance(value, list) and value and value[0] in nodes
            holder, values = (value[0], nodes[value[0]]["inputs"].values()) if linked else (node_id, [value])
            found.update((holder, number) for number in values if type(number) is int)
    return found


def _doubts(
    graph: host.Graph, nodes: dict[str, host.Node], named: dict[str, list[files.Identity]], code: list[files.Identity]
) -> Iterator[str]:
    """Why the disk may not tell what ComfyUI has loaded."""
    if any(source.changed for source in code):
        yield "ComfyUI or a pack was updated while it was running"
    for node_id, node in nodes.items():
        if any(file.changed for file in named[node_id]):
            yield f"the file of {host.display_name(node)} was replaced, and ComfyUI may still be using the old one"
        if host.gives_a_model(node) and not any(named[each] for each in graph.leading_to(node_id)):
            yield f"{host.display_name(node)} names no file by which its model could be known again"


def _without_uuid(prompt: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in prompt.items() if name != "uuid"}  # Each new guider draws its own.


def _sampled(patch: Any) -> Any:
    """Weight patches, with a few values in place of each tensor. Some loaders name a LoRA only inside a text."""
    patch = getattr(patch, "weights", patch)  # one of the host's adapters
    if isinstance(patch, dict):
        return {name: _sampled(each) for name, each in patch.items()}
    if isinstance(patch, list | tuple):
        return [_sampled(each) for each in patch]
    if type(patch) in (Tensor, torch.nn.Parameter):
        return patch.flatten()[patch.numel() // 2 :][:_SAMPLED_VALUES].float()
    return None if isinstance(patch, Tensor) else patch  # Quantised weights, as in a merge, cannot be sliced.
