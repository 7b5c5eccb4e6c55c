"""The host's H3 class at a small size, trained on synthetic clips, so that a cache has a real trajectory to follow."""

from pathlib import Path

WEIGHTS = Path(__file__).parent / "weights"
# Settings are tuned on the first and only checked on the second. The third, of another seed, is for finding faults.
# Only H3 Block Cache's own constants were chosen with all three in view.
MINIATURE = "miniature"
HELD_OUT = "held-out"
THIRD = "third"
NAMES = (MINIATURE, HELD_OUT, THIRD)
SPEED_STEPS = (4, 8)


def checkpoint(name: str = MINIATURE) -> Path:
    return WEIGHTS / f"h3-{name}.safetensors"


def speed_lora(steps: int) -> Path:
    """A LoRA for the first miniature, distilled for that many `euler` steps."""
    return WEIGHTS / f"h3-miniature-{steps}-step-lora.safetensors"
