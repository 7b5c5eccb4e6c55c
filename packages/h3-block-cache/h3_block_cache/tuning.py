"""This pack's own constants, chosen on the miniatures. Those that decide which steps are shortened serve both caches,
and are in `_common/caching/tuning.py`.
"""

from typing import NamedTuple


class Shortening(NamedTuple):
    """How a step is shortened. Its guess competes with what the neighbouring steps alone say of it."""

    bounds: tuple[float, float]  # of the span, as shares of the depth
    sound_trend: float  # how much of the latest change of the sound's residual is expected to go on
    forecast_weight: float  # in the guess, of a forecast of the whole step
    correction: float  # how far the guess is moved afterwards, towards the curve through the steps on either side


# Blocks 3 to 46 of 50. So few blocks guess the sound up to 6 dB worse than the neighbouring steps do.
WIDE = Shortening((0.06, 0.94), sound_trend=1.0, forecast_weight=0.75, correction=1.0)
# Blocks 3 to 29, where those lie that matter least to real H3. In 4 steps the neighbours are far off, and half of the
# blocks guess much better. The only trend is that of the first step, which under a speed LoRA the sound does not keep.
EARLY = Shortening((0.06, 0.6), sound_trend=0.5, forecast_weight=0.0, correction=0.25)

RESIDUALS = 2  # a parabola measured no better than a line, and each residual is a whole hidden state
# The most that the span's residual may change in a step, against its own size. Unrelated residuals differ by √2.
MOST_DRIFT = 1.0

FOUR_STEP_SHARE = 0.35  # of the remaining noise. Step 2 of 4 removes a third.
