"""This pack's own constants, chosen on the first miniature. Those that decide which steps are shortened serve both
caches, and are in `_common/caching/tuning.py`.
"""

# Spans, as shares of the depth. The blocks outside a span fit the guess to the new latent.
WIDE_SPAN = (0.06, 0.94)  # blocks 3 to 46 of 50
EARLY_SPAN = (0.06, 0.6)  # blocks 3 to 29, for 4 steps. Those that matter least to real H3 lie there.
RESIDUALS = 2  # a parabola measured no better than a line, and each residual is a whole hidden state
# The most that the span's residual may change in a step, against its own size. Unrelated residuals differ by √2.
MOST_DRIFT = 1.0

FOUR_STEP_SHARE = 0.35  # of the remaining noise. Step 2 of 4 removes a third.
