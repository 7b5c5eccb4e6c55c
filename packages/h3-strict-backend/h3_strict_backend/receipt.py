"""What a run's attention was, as text and as a fingerprint."""

import hashlib
import json
from dataclasses import dataclass

Settings = dict[str, str]  # all that decides the attention's arithmetic, and nothing of the clip, seed or prompt


@dataclass
class Counts:
    calls: int = 0
    blocks: int = 0
    skipped: int = 0  # blocks, by foreign replacements
    reshaped: int = 0  # calls
    steps: int = 0


def fingerprint(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def text(settings: Settings, counts: Counts) -> str:
    lines = [
        f"Backend {settings['backend']}, fingerprint {fingerprint(settings)}",
        f"{counts.calls} attention calls verified, in {counts.blocks} blocks over {counts.steps} steps",
        f"Kernel: {settings['kernel']}",
        f"Device: {settings['device']}, {settings['type']}, {settings['heads']}",
        f"torch {settings['torch']}, comfy-kitchen {settings['comfy-kitchen']}, ComfyUI {settings['ComfyUI']}",
        f"Token refiner, not verified: {settings['token refiner']}",
    ]
    if counts.reshaped:
        lines.append(f"{counts.reshaped} calls were past the kernel's 32-bit limit, and were made safe")
    if counts.skipped:
        lines.append(f"{counts.skipped} blocks were skipped by another pack")
    if "SDPA math" in settings["kernel"]:
        lines.append("The math kernel builds the whole attention matrix: long clips will run out of memory")
    return "\n".join(lines)


class History:
    """Each node's last settings. It is keyed by node id, because a node with a new input is executed afresh."""

    def __init__(self) -> None:
        self._last: dict[str | None, Settings] = {}

    def change(self, node_id: str | None, settings: Settings) -> str | None:
        """Remember `settings`, and say how they differ from this node's last, if they do."""
        last = self._last.get(node_id, settings)
        self._last[node_id] = settings
        if last == settings:
            return None
        changes = "; ".join(
            f"{key} changed from {last[key]} to {now}" for key, now in settings.items() if now != last[key]
        )
        return f"The fingerprint differs from this node's previous run ({fingerprint(last)}): {changes}."
