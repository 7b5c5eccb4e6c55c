"""This pack's own constants. Those of `forecast` serve both caches, and are in `_common/caching/tuning.py`."""

# `hold` judges a stream by about this many of its rows and by its first columns, as the original node does.
SIGNATURE_ROWS, SIGNATURE_COLUMNS = 100, 64
# For its advice to try `forecast`: about what a rehearsal finds. The plan tells only Euler's 1 from a larger value.
USUAL_LEVERAGES = {"euler": 1.0, "res_multistep": 1.5}

# H3 Cache Compare. These were chosen, not measured.

VERY_CLOSE_DB, CLOSE_DB = 30.0, 20.0  # the least for each wording: an error of 3% of the latent, and one of 10%
LEVEL_DB = 1.0  # two runs within this of each other count as equally close, as in the caches' benchmarks
CLEAR_RATIO = 1.1  # one run's seconds or bytes over another's, below which the verdict claims no difference
CHARTED_VALUES = 2**16  # kept of each stream and step: whole estimates of a long clip would take gigabytes
