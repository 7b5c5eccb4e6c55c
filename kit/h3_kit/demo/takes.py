"""Sample one graph on the server, and bring back its latents and figures."""

from collections.abc import Callable
from dataclasses import dataclass

from safetensors.torch import load

from ..sampling import Clip
from ..server import Outcome, Server
from ..workflows import Prompt


@dataclass(frozen=True)
class Take:
    clip: Clip
    outcome: Outcome
    evaluations: float
    seconds: float
    peak_bytes: int


def saved_clip(server: Server, outcome: Outcome, node: str = "latent") -> Clip:
    """What an H3KitSaveLatent node saved."""
    return Clip(**load(server.file(outcome.outputs[node]["latents"][0]).read_bytes()))


def take(server: Server, prompt: Prompt, on_step: Callable[[int, int], None] | None = None) -> Take:
    """Of a prompt from `Graph`."""
    outcome = server.run(prompt, on_step)
    (reading,) = outcome.readings
    return Take(saved_clip(server, outcome), outcome, **reading)
