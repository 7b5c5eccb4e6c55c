"""This pack's chosen numbers. Those of the sampling plan are the library's, in `memory/tuning.py`."""

# The reserves of the fixed strategies, in GiB. They are the original node's, and saved workflows rely on them.
PRESET_GIB = {"report_only": 4.0, "minimum_memory": 6.0, "balanced": 4.0, "faster": 2.0}

# The share of a stock model call's memory that H3 Low VRAM is taken to need where that pack is not there to be asked.
# It measures 0.20 at H3's proportions on a CPU, and a GPU's fused kernels make the stock call smaller than there.
CHUNKED_SHARE = 0.35

# The host's audio VAE has one size and one type, so it is planned without being connected. A test reads both numbers
# from its class.
AUDIO_VAE_BYTES, AUDIO_DECODER_CHANNELS = 605_149_280, 1024

# A cause of work or of memory is named if it makes the job this many times as costly.
WORTH_SAYING = 1.25

FEW_STEPS = 8  # Sparse attention is advised for runs this short, in which a cache gains little.
