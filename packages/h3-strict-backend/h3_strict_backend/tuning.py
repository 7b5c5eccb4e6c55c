"""Every number in this pack that was chosen, with its reason. None was measured on a GPU or on real H3.

An *error* is the norm of a kernel's difference from fp32 attention, as a share of that attention's norm. The
published errors that are quoted here have their sources in docs/benchmarks/attention.md.
"""

# This default admits kitchen's int8 kernel (1.5% measured, 3% in its tests) and SageAttention 2 (3.3% measured, 4% in
# its tests), and leaves out SageAttention 3 (18% measured), whose authors do not call it lossless.
DEFAULT_MAX_ERROR = 0.05
MAX_ERROR_STEP = 0.001  # of its widget

# These are the errors that a kernel may show on random inputs when the node runs. They find a broken kernel, not a
# coarse one. Exact kernels stay within rounding, and the others get at least the bound of their own tests.
EXACT_TOLERANCE, INT8_TOLERANCE, SAGE_TOLERANCE, SAGE3_TOLERANCE = 0.002, 0.05, 0.1, 0.46
SOL_TOLERANCE = 0.1  # It is int8 inside. Kitchen expects a cosine of 0.999, which is an error of 0.045.

# Those random inputs have this size: more than one tile of rows, and one row short of a whole number of tiles.
# SageAttention 1 counts the keys that pad its last tile in the softmax. A clip's thousands of rows hide that, but at
# 160 rows it would be 10% off.
CHECKED_ROWS, CHECKED_HEADS = 255, 2

# Past this error a kernel's answer counts as noise. It lies above the coarsest sound kernel, and an answer that has
# nothing to do with the inputs is at 1 or more.
NOISE_ERROR = 0.5

# The fp32 reference covers this many queries of each stream in each head, for under 1% of the arithmetic on the
# shortest usual clip (15,399 rows). The trial of `fastest` measures its winner's error on this many heads.
SAMPLED_QUERIES, SAMPLED_HEADS = 32, 4

# The reference takes the keys in this many chunks, so that its fp32 copies stay below the call's output in bf16.
REFERENCE_CHUNKS = 8

# `fastest` plans its trial to take as long as this many blocks' attention on the best kernel. Four steps of real H3
# are 200 blocks, so that is 1% of a run that did nothing but attention.
TRIAL_BLOCKS = 2.0

# One head does not fill a GPU, and launch costs then hide a kernel's speed. So all that are within this factor of the
# best on one head are timed again on more.
CLOSE_FACTOR = 2.0

# Each candidate is called this often on one head, and then on more. The least time counts, which leaves out the first
# call's compiling and planning.
FIRST_CALLS, FINAL_CALLS = 2, 3

# On one head, `sub_quad` and `split` take 128 queries a call, and on a GPU launching those calls outlasts the work.
# At an assumed 0.7 ms a call, all 15,399 queries of a short clip would cost 4% of a 4-step run, and these cost 0.5%.
FIRST_QUERIES = 2048

# A trial that must be shortened to save memory stops at this length, where times and errors still mean something.
LEAST_TRIAL_ROWS = 64

# A call with no more scores than this (4 MiB in fp32) is left whole, as chunking it would cost more than it saves.
WHOLE_SCORES = 2**20

# A chunk has at least this many queries, because matrix products of fewer are slow and may round differently.
LEAST_QUERIES = 128

# The mode `sparse`.

# Published for real H3: one threshold of 1.0 for all heads gives this error, and ComfyUI's default of 1.3 gives 0.21.
DEFAULT_MAX_SPARSE_ERROR = 0.17

# Below about this length, kitchen finds dense attention faster. The most is beyond any clip that fits a GPU.
DEFAULT_SPARSE_FROM_ROWS, MOST_ROWS = 12_288, 2**24

# The first of this many parts of a schedule is dense, as in ComfyUI's own sparse node: early errors decide the clip.
DENSE_START_PARTS = 5

# What a head may choose from, as kitchen's `tau`. The lowest computes about 70% of the tiles: with more, the kernel's
# routing would cost what it saves. The highest keeps little but the neighbouring tiles.
THRESHOLDS = (-0.5, 0.0, 0.25, 0.5, 0.75, 1.0, 1.3, 1.6, 2.0, 2.5, 3.5)

# A block's error is estimated from this many of the picture's queries, shared among its heads: 64 each on real H3.
# The sound's are only there to check the kernel, and this many are taken in each head.
SURVEYED_QUERIES, SURVEYED_SOUND_QUERIES = 56 * 64, 8

# The kernel gets copies of this many heads at a time, which is under 0.9 hidden states on real H3. The survey takes
# no more at once, nor more than have this many queries together, and so stays within the same memory.
HEADS_A_CALL, SURVEYED_AT_ONCE = 6, 6 * 64

# Where only some of a block's heads come, memory is short. Then the copies have this many rows together, or one head's:
# 512 tiles, which is several for each multiprocessor of a small card.
ROWS_A_LEAN_CALL = 2**15

# On a CPU the kernel builds its score matrix several times over, so a call gets only as many heads as have this many.
REFERENCE_SCORES = 2**26
