"""The caches' tuned constants. They were chosen on the first miniature and the judge, and none on real H3.

What depends on guidance, on the sampler's noise or on the model is measured in the run: see `forecast.py`.
"""

DEFAULT_THRESHOLD = 0.05  # of `SkipLimits`. The limits marked "grows" grow with the square root of the threshold.

# The plan.

SKIPS_PER_EVALUATION = 2 / 3  # every other step but for the ends (grows). A sampler that adds noise gets half.
# One step fewer changes a clip so little that a single skip does not reliably beat it. Under CFG it takes one more.
LEAST_SKIPS = 2
# A step that removes more than this share of the remaining noise leaves too few steps to heal an error. Methods of
# higher order than Euler extrapolate H3's long last steps from the ones before, so they must stop earlier.
LARGEST_SHARE_EULER, LARGEST_SHARE = 0.24, 0.2
MOST_LEVERAGE = 5.0  # Euler has 1, and the host's others under 4 or over 20, where any skip ruins the clip
# The same, by the end of the run. Most samplers stay under 5, `deis` reaches 22, and `lms` and `ipndm_v` over 100.
MOST_LASTING_LEVERAGE = 30.0
# Fresh noise is 0 without any, 0.4 for er_sde, and 0.8 or more for ancestral and SDE samplers. With those, skipping
# one step in four mostly left the miniature's picture under 22 dB from the uncached one.
LEAST_FRESH_NOISE, MOST_FRESH_NOISE = 0.02, 0.6

# The audits. A step's risk is its forecast's error as a share of the picture or sound that the latent holds by then.

TOLERATED_RISK = 1.0  # times the length of a step (grows), because the error of fewer steps shrinks in that way too
BAD_GUESS_MARGIN = 2.0  # a skip that turns out this many times worse than tolerated ends the skipping
SAMPLED_VALUES = 4096  # of each stream. That gives an error's size to about 2%.

# The estimates.

FIRST_BEND = 0.5  # the share of a parabola's bend that is trusted until an audit has measured it
INTERPOLATION_POINTS = 4  # a cubic is up to 2 dB better than a parabola at 20 steps
INTERPOLATION_REACH = 0.3  # in time. A point further back misleads: at 8 steps a line is up to 2 dB better.
# The step after a skip is computed from a latent that the correction then moves. A latent holds 1 − σ of the clip, so
# the denoised answer should move by that much divided by 1 − σ. This share is added to the divisor, to cap the factor.
RESPONSE_DAMPING = 0.1
LONGEST_STEP_WITH_RESPONSE = 0.1  # in time. At 20 steps the picture gains 3 dB, after a longer step the sound loses.

# Without a plan of the run's memory, the cache stays on a device that has this many hidden widths a row to spare. A
# stock model call takes 14, a cache up to 8, and the rest is for references.
ROOMY_WIDTHS = 32
