"""What the queued workflow shows about the planner: who applies its policy, and which of our nodes it cannot see."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._common import host

# The nodes that change a run's memory, by their ids.
_TITLES = {
    "H3PacksLowVRAM": "H3 Low VRAM",
    "H3PacksAttentionChunking": "H3 Attention Chunking",
    "H3PacksFit": "H3 Fit",
    "H3PacksCache": "H3 Cache",
    "H3PacksBlockCache": "H3 Block Cache",
    "H3PacksStrictAttention": "H3 Strict Attention",
}
ADD_MEMORY = {_TITLES[node] for node in ("H3PacksCache", "H3PacksBlockCache", "H3PacksStrictAttention")}


class Wiring(NamedTuple):
    policy_applied: bool | None = None  # None where a script called the node, and there is no workflow
    unseen: tuple[str, ...] = ()  # titles of our nodes that patch the model after the planner has taken it

    @classmethod
    def of(cls, prompt: Mapping[str, Any] | None, node_id: str | None) -> "Wiring":
        if not prompt or node_id is None or node_id not in prompt:
            return cls()
        applied = any(node["inputs"].get("vram_policy") == [node_id, 0] for node in prompt.values())
        source = set(_sources([prompt[node_id]["inputs"].get("model")]))
        ours = [node for node in prompt.values() if node["class_type"] in _TITLES]
        after = [_TITLES[node["class_type"]] for node in ours if source & _upstream(prompt, node)]
        return cls(applied, tuple(dict.fromkeys(after)))

    @classmethod
    def queued(cls) -> "Wiring":
        """Of the planner whose fingerprint the server is asking for. The host passes no workflow to that method."""
        server, executing = host.server.prompt_server(), host.server.executing()
        if server is None or executing is None:
            return cls()
        prompt_id, node_id = executing
        return cls.of(host.server.job(server, prompt_id).prompt, node_id)


def _upstream(prompt: Mapping[str, Any], node: Mapping[str, Any]) -> set[str]:
    found: set[str] = set()
    waiting = list(_sources(node["inputs"].values()))
    while waiting:
        if (key := waiting.pop()) in prompt and key not in found:
            found.add(key)
            waiting += _sources(prompt[key]["inputs"].values())
    return found


def _sources(values: Any) -> Iterator[str]:
    """A link is `[node id, output index]`, and any other value is a widget's."""
    return (value[0] for value in values if isinstance(value, list) and value and isinstance(value[0], str))
