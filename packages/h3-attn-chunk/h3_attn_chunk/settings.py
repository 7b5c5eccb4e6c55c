"""What the user asked for."""

from dataclasses import dataclass

from .tuning import DEFAULT_TOKENS

MODES = NORMAL, LOW, ULTRA = "normal", "low_vram", "ultra_low_vram"  # from the fastest and hungriest down
AUTO = "auto"
LEAST_TOKENS, MOST_TOKENS = 256, 65536


@dataclass(frozen=True)
class ChunkSettings:
    mode: str = AUTO
    chunk_tokens: int = DEFAULT_TOKENS
    ceiling: str = NORMAL  # the hungriest mode that `auto` may pick
    node: str = "H3 Low VRAM"  # empty where another pack has switched chunking on, so that there is nothing to set
    on_guider: bool = False

    @property
    def mode_input(self) -> str:
        """The node's input that sets `mode`."""
        return "requested_memory_mode" if self.on_guider else "memory_mode"

    @property
    def asks_for_small_parts(self) -> bool:
        """If not, `auto` takes parts as large as the room allows."""
        return self.chunk_tokens < DEFAULT_TOKENS
