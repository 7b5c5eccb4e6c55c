"""This pack's chosen numbers, each with its reason. None was measured on a GPU or on real H3.

An *error* is the norm of a kernel's difference from exact attention, as a share of that attention's norm. The
published errors that are quoted here have their sources in docs/benchmarks/attention.md.
"""

from typing import NamedTuple

TITLE = "H3 Strict Attention"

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

# The reference covers this many queries of each stream in each head, for under 1% of the arithmetic on the
# shortest usual clip (15,399 rows). The trial of `fastest` measures its winner's error on this many heads.
SAMPLED_QUERIES, SAMPLED_HEADS = 32, 4

# The fp32 reference takes the keys in this many chunks, so that its fp32 copies stay below the call's output in bf16.
REFERENCE_CHUNKS = 8

# `fastest` plans its trial to take as long as this many blocks' attention on the best kernel. Four steps of real H3
# are 200 blocks, so that is 1% of a run that did nothing but attention.
TRIAL_BLOCKS = 2.0

# One head does not fill a GPU, and launch costs then hide a kernel's speed. So all that are within this factor of the
# best on one head are timed again on more.
CLOSE_FACTOR = 2.0

# Of the backends within this factor of the best, the first in the table wins. Several are the same kernel at heart, and
# the noise in their timings would otherwise choose another after each restart, and so change the clip.
TIE_FACTOR = 1.05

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

MOST_ROWS = 2**24  # of `sparse_from_rows`: beyond any clip that fits a GPU

# The first of this many parts of a schedule is dense, as in ComfyUI's own sparse node: early errors decide the clip.
DENSE_START_PARTS = 5

# A pass that adds noise above this sigma makes a new clip, though its scheduler may not start at 1.
FRESH_START_SIGMA = 0.95


class Form(NamedTuple):
    """A way to call the kernel. What it adds to a call is read from its source."""

    usual_roughness: float  # for a block that has not been measured: about what is published for real H3
    share: float  # of the attention, that it adds to a call
    rows: int  # It also adds as much as if each query saw this many more keys.


# With extra keys, one query for each 128 scores every key twice, and the best 64 keys are computed too. Regrouping
# gives each query one pooled term for each 64 keys, and sorting the keys takes some passes over them.
PLAIN, EXTRA_KEYS, REGROUPED = "plain", "extra keys", "regrouped"
FORMS = {PLAIN: Form(0.085, 0, 0), EXTRA_KEYS: Form(0.06, 1.5 / 128, 64), REGROUPED: Form(0.05, 1 / 64, 1500)}

# A block costs at least this share of the tiles: about half of what ComfyUI's own node keeps on real H3, which the
# better forms make up for. Below that the rest of the block takes nearly all the time. No form keeps under the second.
LEAST_COST, LEAST_KEPT = 0.07, 0.03

# Published for real H3: a pair of rows takes the sparse kernel 1.26 times as long as Sage, and preparing a call as long
# as 2,500 more keys. Both are rounded up here, the second for the check too. Past the third no GPU gains.
PAIR_TIME, CALL_ROWS, MOST_COST = 1.5, 4000, 0.6

# The check of a head keeps one multiprocessor busy, so that of a few heads takes as long as if all were: each checks
# 128 queries at a third of Sage's speed, which over H3's 56 heads is this many keys a query for each multiprocessor.
IDLE_ROWS = 7

# In these modes H3 Low VRAM makes up to this many calls a block. What its mode auto does depends on the free memory,
# which must not change the clip. It takes so many on a short clip only on a small card, where they cost little.
GROUPED_CALLS = {"low_vram": 10, "ultra_low_vram": 14}

# Each block checks this many queries, shared among its heads: on real H3 128 each, which is one tile of a fused kernel.
# In each head, this many of them are the sound's, which only check the kernel.
CHECKED_QUERIES, CHECKED_SOUND_QUERIES = 56 * 128, 8

# A block aims at the ceiling, and its heads are computed again only past this multiple of it, as its error moves by a
# few percent from step to step.
CEILING_SLACK = 1.1

# This much of each later head's part of the allowance is held back for it. Real H3's heads differ several times over,
# and this way the few rough ones are computed again, not all that come after them.
HELD_BACK = 0.5

# One head in this many tries each form, at this share, before the block's first sparse step. A block that then stays
# dense tries its best form again in these sparse steps, as attention sharpens while the noise goes.
TRIED_ONE_IN, TRIED_KEPT, TRIED_AGAIN_AT = 10, LEAST_COST, (1, 4, 16)

# The hidden state is moved, and q, k and v are copied, in this many parts, which keeps both below the kernel's memory.
PERMUTED_IN_PARTS, COPIED_IN_PARTS = 8, 4

# On a CPU the kernel builds its score matrix several times over, so a call gets only as many heads as have this many.
REFERENCE_SCORES = 2**26
