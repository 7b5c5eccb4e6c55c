"""The pack's tuned constants. Those of memory and speed were measured on a CPU, at a quarter of H3's width."""

DEFAULT_TOKENS = 8192  # the default of the original node, whose saved workflows open with ours

# The cuts that are tried where there is more room than low_vram needs: for each count of head groups, the parts of the
# MLP. A way is offered only if it needs less than all before it. Their peaks are about 6.5, 5.5, 5, 4.6 and 4.4 widths.
PARTS_BY_GROUPS = {1: (2, 3, 5, 8), 2: (3, 5, 8), 3: (4, 8, 16), 5: (5, 8, 16), 8: (6, 16)}
FEW_PARTS, FEW_CALLS = 2, 4  # Beside an MLP in more parts, a quantising kernel gets the one group in so many calls.

# A chunk of the MLP holds 10 hidden widths for each of its rows. At a 16th of the clip that stays below the peak of
# attention, which is 2.6 widths for all rows.
CHUNK_SHARE = 16
OFFLOADED_CHUNK_SHARE = 20  # the same for ultra_low_vram, whose attention peaks at 1.6 widths
EAGER_CHUNK_SHARE = 32  # kitchen's plain kernels for quantised weights hold up to five copies of their output
PLAIN_MLP_CHUNKS = 2  # with compiled kernels and no adapter, the MLP has room for so many chunks at once
ENOUGH_QKV_ROWS = 2048  # These fill any GPU. The room that more would take goes to larger groups.
LEAST_CHUNK = 256  # below this many rows, matrix products lose more than a tenth of their speed

# A qkv projection that cannot be sliced fills 4 widths beside the hidden state. A LoKr in bypass mode holds 20 more for
# each row of a chunk, and a 96th of the clip keeps the whole within 5.5 widths.
UNSLICED_CHUNK_SHARE = 96
LEAST_UNSLICED_CHUNK = 96  # below LEAST_CHUNK, because this one projection is only a fifth of a block's time
UNSLICED_HEAD_SHARE = 14  # one attention call's output is then a tenth of a width

# Beside the finished heads, the q, k and v of a group may take the room of this share of the heads. More room means
# fewer groups, each of which computes the norm again. At 2 in 7 the peak is 2.6 widths.
SPARE_HEADS = 2 / 7
OFFLOADED_GROUPS = 11  # with H3's 56 heads, two groups' worth then takes half a width
MOST_CALLS = 9  # of H3 Strict Attention's kernel in one block, before its own trials, unless chunk_tokens was lowered
BUS_SLOWNESS = 30  # a card's own memory against PCIe 4: about 900 GB/s against 30
SCORE_QUERY_SHARE = 10  # one head's scores for a tenth of `hidden` queries, and their softmax, are a fifth of a width

# More cuts are offered or advised only if they need at most this share. The allocator rounds and fragments by more than
# a smaller gain.
WORTHWHILE_SHARE = 0.97
RECOVERY_SHARE = 0.85  # after running out of memory, as each further failure costs a part of a step
ADVICE_MARGIN = 1.1  # for the same rounding, before a setting is said to fit. It was not measured on a GPU.

# The checks compare results in dB. A kernel may round a chunk differently from the whole: by about 60 dB where it
# multiplies fp32 as TF32, and 45 dB in bf16. A quantised input turns such a difference into a whole step.
ROUNDING_DB = {"fp32": 54, "fp32, quantised": 40, "16 bits": 36, "16 bits, quantised": 26}
NOISE_MARGIN_DB = 12  # what a kernel that does not repeat itself may vary by, beyond the worst of a few repeats
RESTATED_DB = 100  # our block against the host's in fp32 on a CPU, where they differ by about 130 dB
BLOCK_CHECK_BYTES = (
    1100  # for each value of a head. The check of the host's block holds it twice, or thrice in 16 bits.
)
CHECK_ROWS = 31  # of each half of a sample. It is odd, so that a tensor of rows is not mistaken for a weight.
