"""What the user asked for."""

from dataclasses import dataclass

from ._common.footprint import MODES

NORMAL, LOW, ULTRA = MODES
AUTO = "auto"
LEAST_TOKENS, MOST_TOKENS, DEFAULT_TOKENS = 256, 65536, 8192


@dataclass(frozen=True)
class Settings:
    mode: str = AUTO
    chunk_tokens: int = DEFAULT_TOKENS
    ceiling: str = NORMAL  # the hungriest mode that `auto` may pick

    def __post_init__(self) -> None:
        if type(self.chunk_tokens) is not int or not LEAST_TOKENS <= self.chunk_tokens <= MOST_TOKENS:
            raise ValueError(
                f"chunk_tokens must be a whole number from {LEAST_TOKENS} to {MOST_TOKENS}, not {self.chunk_tokens!r}."
            )


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value
