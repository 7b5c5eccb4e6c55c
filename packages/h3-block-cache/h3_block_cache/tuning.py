"""This pack's own constants, chosen on the first miniature. Those that decide which steps are shortened serve both
caches, and are in `_common/caching/tuning.py`.
"""

# The span, as shares of the depth: blocks 3 to 46 of 50. The blocks outside it fit the guess to the new latent.
SPAN_BOUNDS = (0.06, 0.94)
RESIDUALS = 2  # a parabola measured no better than a line, and each residual is a whole hidden state
# The most that the span's residual may change in a step, against its own size. Unrelated residuals differ by √2.
MOST_DRIFT = 1.0

FOUR_STEP_SHARE = 0.35  # of the remaining noise. Step 2 of 4 removes a third.

# Against a cache that knows only the step count, the higher claim runs. Release 0.1.0 of h3-cache claims 2, and skips
# less than this pack in runs of up to FEW_STEPS.
FEW_STEPS, CLAIM_IN_FEW_STEPS, CLAIM = 8, 3, 1

# Other packs' caches, by a word in the keys of their wrappers. Beside one of these ours stands down before any skip.
KNOWN_CACHES = {"easycache": "EasyCache", "lazycache": "LazyCache", "spectrum": "Spectrum"}
