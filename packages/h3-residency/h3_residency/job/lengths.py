"""The lengths that a clip can have, and the longest whose sampling fits."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import cache, partial

from .._common.memory.plan import Budget, Scenario
from .._common.memory.sizes import CHANNELS, Clip

# The host's latent nodes snap a length to 17k + 5 frames, which is 5k + 2 latent frames, and stop at 3600.
LENGTHS = range(5, 3600, 17)
FPS = 24
_TICKS_A_SECOND = 40
_FRAMES_OF_LATENTS = (1, 4, 4, 4, 4)


def frames_of(latent_frames: int) -> int:
    cycles, rest = divmod(latent_frames, len(_FRAMES_OF_LATENTS))
    return cycles * sum(_FRAMES_OF_LATENTS) + sum(_FRAMES_OF_LATENTS[:rest])


def lasting(clip: Clip, frames: int) -> Clip:
    """The same resolution and conditioning, at one of LENGTHS."""
    ticks = round(frames / FPS * _TICKS_A_SECOND)
    return replace(clip, latent_frames=2 + 5 * LENGTHS.index(frames), audio=CHANNELS * ticks)


def longest_sampled(scenario: Scenario, most: int = LENGTHS[-1]) -> int | None:
    """The most frames, up to `most`, that fit at this resolution, or None if no length does."""

    @cache
    def budgets(frames: int) -> list[Budget]:
        return replace(scenario, clip=lasting(scenario.clip, frames)).budgets()

    def exceeds(room: int, frames: int) -> bool:
        return not any(budget._replace(room=room).fits for budget in budgets(frames))

    # The host frees more for a longer clip, so a short one can fail where a long one fits. Both the need and the
    # room grow with the length: below one that fails, skip all that need more than even it had.
    end = bisect_right(LENGTHS, most)
    while end and not any(budget.fits for budget in budgets(LENGTHS[end - 1])):
        room = max(budget.room for budget in budgets(LENGTHS[end - 1]))
        end = bisect_left(LENGTHS, True, hi=end - 1, key=partial(exceeds, room))
    return LENGTHS[end - 1] if end else None
