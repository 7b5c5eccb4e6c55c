"""An upper bound on the memory of one call of the stock model. A pack that changes the call builds its own from these.

A call is a sequence of phases, and its peak is that of the largest. Where hosts differ, the hungriest counts.
"""

from ..model.bounds import FP32, FUSED_KERNEL, SOL, CallSize, kernel_workspace
from ..run.declarations import STOCK, Way
from .sizes import FUSED, Sizes

_VECTORS = 18  # of adaLN: six for each of three modalities
_SPARSE_CHUNK = 4096  # the rows that the host's sparse attention projects at a time


def stock_way(s: Sizes) -> Way:
    return Way(
        mode=STOCK,
        chunk_tokens=0,
        cuts=0,
        chunked=False,
        peak_bytes=peak_bytes(s),
        lasting_bytes=lasting_bytes(s) + dead_embedding_bytes(s),
        host_bytes=0,
        extra_bytes=0,
        last_resort=False,
    )


def peak_bytes(s: Sizes) -> int:
    """The most that one call of the stock model holds at once, beyond weights and inputs."""
    block = modulated_bytes(s, whole_block_bytes(s, s.rows, attention_bytes(s, s.heads, s.rows)))
    return int(lasting_bytes(s) + dead_embedding_bytes(s) + max(block, ending_bytes(s, s.rows)))


def lasting_bytes(s: Sizes) -> int:
    """The hidden state and a control network's, the rotation table, and the latents, padded and as fp32 rows."""
    video, audio = s.video * s.patch, s.audio * s.audio_patch
    # References are made into rows, and then joined to those of their stream in another copy.
    joined = video * bool(s.reference_video) + audio * bool(s.reference_audio)
    references = 2 * (s.reference_video * s.patch + s.reference_audio * s.audio_patch) + joined
    latents = (video + audio) * (s.itemsize + FP32) + references * FP32
    return (1 + s.control) * s.width_bytes + s.rows * s.rope * s.itemsize + latents


def dead_embedding_bytes(s: Sizes) -> int:
    """Earlier hosts keep the embedded latents through all blocks, beside their copy in the hidden state."""
    return (s.rows - s.text) * s.hidden * s.itemsize


def modulated_bytes(s: Sizes, block: float) -> float:
    """A block with its adaLN, at the timestep of each stream and of each kind of reference."""
    timesteps, vectors = 2 + bool(s.reference_video) + bool(s.reference_audio), _VECTORS * s.hidden
    return timesteps * vectors * FP32 + max(block, s.time_dim * vectors * s.itemsize * bool(s.weights.kept))


def ending_bytes(s: Sizes, chunk: int) -> float:
    """The final layer, in fp32 on `chunk` rows of each stream at a time, and its output on the way back to a latent."""
    rows, outputs = min(s.video, chunk) + min(s.audio, chunk), (s.video * s.patch + s.audio * s.audio_patch) * FP32
    converted = outputs * s.itemsize // FP32 * (s.itemsize < FP32)
    return max(outputs + max(norm_bytes(s, rows), 2 * rows * s.hidden * FP32), 3 * outputs + converted)


def whole_block_bytes(s: Sizes, rows: int, attention: float) -> float:
    """The host's block on `rows` rows, beside its input. `attention` is its kernel's output and workspace."""
    normed = rows * s.hidden * s.itemsize
    return normed + max(norm_bytes(s, rows), _attention_module(s, rows, attention), mlp_bytes(s, rows))


def stock_attention_bytes(s: Sizes) -> float:
    """The host's whole `attn.forward` beside its input, or its sparse attention, which builds no whole q, k or v."""
    if not s.sparse:
        return _attention_module(s, s.rows, attention_bytes(s, s.heads, s.rows))
    attending = _workspace(s, SOL, s.heads, s.rows) + module_bytes(s, min(s.rows, _SPARSE_CHUNK), "qkv_proj")
    return s.sparse * s.rows * s.inner * s.itemsize + max(attending, module_bytes(s, s.rows, "out_proj"))


def _attention_module(s: Sizes, rows: int, attention: float) -> float:
    inner = rows * s.inner * s.itemsize
    # Beside q, k and v, some hosts hold a copy of v while they attend, and the others the output while they project it.
    beside_qkv = rope_bytes(s, rows, s.inner), inner + max(attention, module_bytes(s, rows, "out_proj"))
    return max(module_bytes(s, rows, "qkv_proj"), 3 * inner + max(beside_qkv))


def mlp_bytes(s: Sizes, rows: int) -> float:
    """The host's whole `mlp.forward`, beside its input."""
    activated = rows * s.ffn * (2 * s.itemsize + (s.itemsize if "fc2" in s.bypassed else s.weights.activation))
    return max(module_bytes(s, rows, "fc1"), activated + module_bytes(s, rows, "fc2"))


def module_bytes(s: Sizes, rows: int, name: str) -> float:
    """The projection `name` of a block, called through its own forward, and so with its bypass adapter."""
    inputs, outputs = {
        "qkv_proj": (s.hidden, 3 * s.inner),
        "out_proj": (s.inner, s.hidden),
        "fc1": (s.hidden, 2 * s.ffn),
        "fc2": (s.ffn, s.hidden),
    }[name]
    bare = s.weights.projection_bytes(rows, inputs, outputs)
    if name not in s.bypassed:
        return bare
    # The projection's output, the adapter's, and that scaled or their sum.
    adapted = rows * (3 * outputs + s.bypass_rank) * s.itemsize
    # Of the other adapters, LoKr copies its output twice more, and LoHa builds a matrix of the weight's size.
    others = max(2 * rows, inputs) * outputs * s.itemsize
    return max(bare, adapted + others * (not s.plain_bypass))


def attention_bytes(s: Sizes, heads: int, queries: int) -> float:
    """The output and the workspace of one call, over all keys."""
    kernel = FUSED_KERNEL if s.override == FUSED and s.scores else s.kernel
    return queries * heads * s.head_dim * s.itemsize + _workspace(s, kernel, heads, queries)


def _workspace(s: Sizes, kernel: str, heads: int, queries: int) -> int:
    call = CallSize(heads, queries, s.rows, s.head_dim, s.itemsize, s.on_cpu, s.score_room)
    return s.workspace(call) if s.workspace else kernel_workspace(kernel, call)


def norm_bytes(s: Sizes, rows: int) -> float:
    """The output and workspace of an RMS norm."""
    return rows * s.hidden * _norm_bytes_a_value(s)


def rope_bytes(s: Sizes, rows: int, width: int) -> float:
    """The workspace for q and k of `width`. The fused kernel has none. The eager one keeps q while it works on k."""
    return s.eager * rows * width * (s.itemsize + max(_norm_bytes_a_value(s), 3 * s.itemsize))


def _norm_bytes_a_value(s: Sizes) -> int:
    """Unfused, it has two fp32 copies at a time, and one more of a 16-bit input."""
    return FP32 * (2 + (s.itemsize < FP32)) if s.on_cpu else s.itemsize
