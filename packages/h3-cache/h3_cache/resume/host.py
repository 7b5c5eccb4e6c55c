"""What H3 Resume asks of ComfyUI: the graph that is running, its cache signature, and where files and code lie."""

import asyncio
import math
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from .._common.host.patches import slot_replacements
from .._common.host.server import prompt_server
from .._common.model.attention import owner
from .._common.run.layer import Call
from .digest import digest

Node = dict[str, Any]  # of a prompt: its `class_type` and `inputs`, and `is_changed` if its class has a fingerprint

FOLDER_NAME = "h3_resume"
_ARITHMETIC_FLAGS = re.compile(r"^fast$|fp\d|bf16|attention|xformers|triton|deterministic")
# The host's control network and its Skip Layer Guidance. Its sparse attention, by contrast, uses the previous step.
_FORGETFUL_PATCHES = re.compile(r"nodes_minimax_h3\.MiniMaxH3FunControl|nodes_slg\.")


def folder() -> Path:
    """A folder of a "system user". ComfyUI serves none of those, and does not empty them when it starts."""
    import folder_paths

    return Path(folder_paths.get_system_user_directory(FOLDER_NAME))


@dataclass(frozen=True)
class Graph:
    """A queued prompt, while one of its nodes executes."""

    prompt: Any  # the host's DynamicPrompt, which also has the nodes that other nodes have made
    prompt_id: str
    executing: str

    @classmethod
    def running(cls) -> "Graph | None":
        from comfy_execution.progress import get_progress_state
        from comfy_execution.utils import get_executing_context

        context, state = get_executing_context(), get_progress_state()
        if context is None or context.prompt_id != state.prompt_id or not state.dynprompt.has_node(context.node_id):
            return None
        return cls(state.dynprompt, context.prompt_id, context.node_id)

    @property
    def nodes(self) -> dict[str, Node]:
        """As they were queued."""
        return dict(self.prompt.get_original_prompt())

    @property
    def samplers(self) -> tuple[str, str]:
        """The executing node, and the queued one that it stands for. They differ where a node has made other nodes."""
        return self.executing, self.prompt.get_real_node_id(self.executing)

    def leading_to(self, *node_ids: str) -> dict[str, Node]:
        """Those nodes and all that they take an input from, however far back."""
        ancestors = [each for last in node_ids for each in self._keys().get_ordered_ancestry(self.prompt, last)[0]]
        return {each: self.prompt.get_node(each) for each in (*node_ids, *ancestors)}

    def signature(self) -> str | None:
        """What ComfyUI would reuse the result of the `samplers` for. None if it would never reuse it."""
        # A cache provider is told such a digest, but not for a node that another has made, nor under --cache-none.
        signatures = [self._keys().get_node_signature(self.prompt, node_id) for node_id in self.samplers]
        with ThreadPoolExecutor(1) as thread:  # because this one is inside the host's event loop
            key = list(thread.map(asyncio.run, signatures))
        return digest(key) if all(map(_equals_its_copy, key)) else None

    def never_reused(self) -> list[Node]:
        """The nodes for which `signature` has just been None."""
        from comfy_execution.caching import to_hashable

        nodes = self.leading_to(*self.samplers).values()
        return [node for node in nodes if not _equals_its_copy(to_hashable(node.get("is_changed")))]

    def _keys(self) -> Any:
        from comfy_execution.caching import CacheKeySetInputSignature
        from execution import IsChangedCache

        # The fingerprints that the host took at the prompt's start are in the nodes, and are not taken again.
        return CacheKeySetInputSignature(self.prompt, [], IsChangedCache(self.prompt_id, self.prompt, None))


def _equals_its_copy(signature: Any) -> bool:
    """Not if it holds a NaN, or an object that the host has put in place of a value that it cannot compare."""
    if isinstance(signature, frozenset | tuple):
        return all(map(_equals_its_copy, signature))
    return (
        not math.isnan(signature) if isinstance(signature, float) else isinstance(signature, str | int | bytes | None)
    )


def possible_learner(call: Call) -> str | None:
    """Another node's code inside this model call that may carry something to the next one, as a cache does."""
    net, patches = call["net"], slot_replacements(call["options"])
    if getattr(net._forward, "__func__", None) is not type(net)._forward:
        patches.append(net._forward)
    while patches:
        if not _FORGETFUL_PATCHES.search(name := owner(patch := patches.pop())):
            return name
        patches += filter(None, [getattr(patch, "previous", None)])  # what a control network has found in its slot
    return None


def once_started(notice: Callable[[], None]) -> None:
    """Have the server call it when all packs are loaded."""

    async def handler(app: Any) -> None:
        notice()

    if (server := prompt_server()) is not None:
        server.app.on_startup.append(handler)


def on_each_prompt(notice: Callable[[Any], None]) -> None:
    """Have the server pass on each prompt as it is queued, before it is checked."""

    def handler(request: Any) -> Any:
        notice(request.get("prompt") if isinstance(request, dict) else None)
        return request

    if (server := prompt_server()) is not None:
        server.add_on_prompt_handler(handler)


def display_name(node: Node) -> str:
    import nodes

    return str(nodes.NODE_DISPLAY_NAME_MAPPINGS.get(node["class_type"], node["class_type"]))


def gives_a_model(node: Node) -> bool:
    import nodes

    return "MODEL" in list(nodes.NODE_CLASS_MAPPINGS[node["class_type"]].RETURN_TYPES)


def model_files(name: str) -> Iterator[Path]:
    """Where a file of this name would lie, in each folder of models that takes its kind of file."""
    import folder_paths

    suffix = Path(name).suffix.lower()
    for roots, suffixes in folder_paths.folder_names_and_paths.values():
        if suffix in suffixes or not suffixes:  # A folder that a pack has added takes any kind.
            yield from (Path(root, name) for root in roots)


def input_file(name: str) -> Path:
    """Where Load Image would look for it. A whole path stays as it is."""
    import folder_paths

    name, root = folder_paths.annotated_filepath(name)
    return Path(root or folder_paths.get_input_directory(), name)


def sources(nodes_used: list[Node]) -> set[Path]:
    """The folders and files that hold the code of ComfyUI and of all packs."""
    import nodes

    # A pack needs no node in the job to patch ComfyUI. One that is a single file is listed by its path, less ".py".
    loaded = nodes.LOADED_MODULE_DIRS.items()
    found = {Path(f"{name}.py" if Path(name).is_absolute() else folder) for name, folder in loaded}
    # The code of a node may lie elsewhere, as when its pack was installed with pip. H3 Fit uses ours without a node.
    names = {node["class_type"] for node in nodes_used} | {n for n in nodes.NODE_CLASS_MAPPINGS if "H3Packs" in n}
    for module in {"comfy", *(nodes.NODE_CLASS_MAPPINGS[name].__module__ for name in names)}:
        # ComfyUI names a module after its path, which may hold dots. So the outermost package is the first that exists.
        outer_first = accumulate(module.split("."), "{}.{}".format)
        package = next((sys.modules[name] for name in outer_first if name in sys.modules), None)
        found.update(map(Path, getattr(package, "__path__", None) or filter(None, [getattr(package, "__file__", "")])))
    return found


def arithmetic() -> dict[str, Any]:
    """How ComfyUI was told to compute. Flags for memory are left out: they are what one changes after a crash."""
    from comfy.cli_args import args
    from comfy.ldm.modules.attention import optimized_attention

    flags = {name: value for name, value in vars(args).items() if _ARITHMETIC_FLAGS.search(name)}
    flags["fast"] = sorted(map(str, args.fast))
    return flags | {"attention": optimized_attention.__name__}
