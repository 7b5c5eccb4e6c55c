"""What the workflow shows the planner beyond its inputs: who takes its policy, and who patches its model later."""

from typing import NamedTuple

from ._common.host.server import Prompt, executing, running_prompt
from ._common.node.receipts import sources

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
    def of(cls, prompt: Prompt | None, node_id: str | None) -> "Wiring":
        if not prompt or node_id is None or node_id not in prompt:
            return cls()
        applied = any(node["inputs"].get("vram_policy") == [node_id, 0] for node in prompt.values())
        link = prompt[node_id]["inputs"].get("model")
        source = link[0] if isinstance(link, list) else None
        ours = {key: _TITLES[node["class_type"]] for key, node in prompt.items() if node["class_type"] in _TITLES}
        after = (title for key, title in ours.items() if source in _upstream(prompt, key))
        return cls(applied, tuple(dict.fromkeys(after)))

    @classmethod
    def queued(cls) -> "Wiring":
        """Of the planner whose fingerprint the server is asking for. The host passes no workflow to that method."""
        _, node_id = executing() or (None, None)
        return cls.of(running_prompt(), node_id)


def _upstream(prompt: Prompt, node_id: str) -> set[str]:
    found, waiting = set[str](), [node_id]
    while waiting:
        fresh = set(sources(prompt, waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found
