"""What the user asked for."""

from dataclasses import dataclass

from ._common.node.inputs import require_range
from .tuning import DEFAULT_TOKENS

MODES = NORMAL, LOW, ULTRA = "normal", "low_vram", "ultra_low_vram"  # from the fastest and hungriest down
AUTO = "auto"
LEAST_TOKENS, MOST_TOKENS = 256, 65536


@dataclass(frozen=True)
class Settings:
    mode: str = AUTO
    chunk_tokens: int = DEFAULT_TOKENS
    ceiling: str = NORMAL  # the hungriest mode that `auto` may pick
    mode_input: str = "memory_mode"  # the node's input that sets `mode`, for advice
    node: str | None = (
        "H3 Low VRAM"  # None where another pack has switched chunking on, so that there is nothing to set
    )

    def __post_init__(self) -> None:
        require_range("chunk_tokens", self.chunk_tokens, LEAST_TOKENS, MOST_TOKENS, whole=True)
