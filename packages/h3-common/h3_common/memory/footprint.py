"""The memory of one call of the stock model, by arithmetic. A pack that changes it declares its own from these terms.

Each term is a tensor that the host, kitchen or torch allocates: nothing is fitted. A call is a sequence of phases, and
its peak is that of the largest.
"""

from functools import lru_cache

from ..host.layouts import INT8
from .attention import FP32, FUSED_KERNEL, kernel_workspace
from .limits import spans
from .projection import is_eager, module_bytes, projection_bytes
from .sizes import FUSED, Sizes
from .tuning import SPARSE_CARRIER_BYTES, SPARSE_CHUNK

_VECTORS = 18  # of adaLN: six for each of three modalities


@lru_cache(maxsize=512)  # a planner asks about the same clip under several reserves
def peak_bytes(sizes: Sizes) -> int:
    """The most that one call of the stock model holds at once, beyond weights and inputs."""
    s = sizes
    block = modulated_bytes(s, whole_block_bytes(s, s.rows, attention_bytes(s, s.heads, s.rows)))
    return int(lasting_bytes(s) + dead_embedding_bytes(s) + max(block, ending_bytes(s, s.rows)))


def timestep_bytes(s: Sizes) -> int:
    """A block's modulation for one timestep. At sigma 1 the two streams share theirs."""
    return _VECTORS * s.hidden * (s.itemsize if s.time_dim else FP32)


def first_chunk(count: int, most: int) -> int:
    """The rows of the first chunk, which gives some away if a very short one follows."""
    return count if count <= most else spans(min(count, 2 * most), most)[0][1]


def lasting_bytes(s: Sizes) -> int:
    """The hidden state and patches' copies of it, the rotation table, and the latents, padded and as fp32 rows."""
    video = s.video * s.patch * (s.itemsize + FP32)
    audio = s.audio * s.audio_patch * (FP32 * (s.itemsize < FP32) + s.itemsize * s.rescales_audio)
    # References are made into rows, and then joined to those of their stream in another copy.
    references = sum(
        (2 * reference + target) * patch * FP32
        for reference, target, patch in (
            (s.reference_video, s.video, s.patch),
            (s.reference_audio, s.audio, s.audio_patch),
        )
        if reference
    )
    return (1 + s.held) * s.width_bytes + s.rows * s.rope * s.itemsize + video + audio + references


def dead_embedding_bytes(s: Sizes) -> int:
    """Earlier hosts keep the embedded latents through all blocks, beside their copy in the hidden state."""
    return 0 if s.frees_embedding else (s.rows - s.text) * s.hidden * s.itemsize


def modulated_bytes(s: Sizes, block: float) -> float:
    """A block with its adaLN, at the timestep of each stream and of each kind of reference."""
    timesteps = 2 + bool(s.reference_video) + bool(s.reference_audio)
    return timesteps * timestep_bytes(s) + max(block, s.time_dim * _VECTORS * s.hidden * s.cast)


def ending_bytes(s: Sizes, chunk: int) -> float:
    """The final layer on `chunk` rows of each stream at a time, and its output on the way back to a latent."""
    video, audio = first_chunk(s.video, chunk), first_chunk(s.audio, chunk)
    outputs = (s.video * s.patch + s.audio * s.audio_patch) * FP32
    earlier = outputs - (video * s.patch + audio * s.audio_patch) * FP32

    def modulating(rows: int) -> float:
        return max(norm_bytes(s, rows), rows * s.hidden * (2 * FP32 + (s.itemsize if s.on_cpu else 0) % FP32))

    normed = video * s.hidden * FP32
    heads = max(modulating(video), normed + modulating(audio), normed + audio * s.hidden * FP32 + outputs - earlier)
    return max(earlier + heads, 3 * outputs)


def whole_block_bytes(s: Sizes, rows: int, attention: float) -> float:
    """The host's block on `rows` rows, beside its input. `attention` is its kernel's output and workspace."""
    normed = rows * s.hidden * s.itemsize
    return normed + max(norm_bytes(s, rows), _attention_module(s, rows, attention), mlp_bytes(s, rows))


def stock_attention_bytes(s: Sizes) -> float:
    """The host's whole `attn.forward` beside its input, or its sparse attention, which builds no whole q, k or v."""
    if not s.sparse:
        return _attention_module(s, s.rows, attention_bytes(s, s.heads, s.rows))
    carriers = s.rows * s.inner * SPARSE_CARRIER_BYTES + module_bytes(s, min(s.rows, SPARSE_CHUNK), "qkv_proj")
    return s.sparse * s.rows * s.inner * s.itemsize + max(carriers, module_bytes(s, s.rows, "out_proj"))


def _attention_module(s: Sizes, rows: int, attention: float) -> float:
    inner = rows * s.inner * s.itemsize
    return max(
        module_bytes(s, rows, "qkv_proj"),
        3 * inner + rope_bytes(s, rows, s.inner),
        (3 + s.clones_v) * inner + attention,
        # A host that clones V has let go of q and k by now.
        (1 if s.clones_v else 4) * inner + module_bytes(s, rows, "out_proj"),
    )


def mlp_bytes(s: Sizes, rows: int) -> float:
    """The host's whole `mlp.forward`, beside its input."""
    if s.layout == INT8:  # the host runs this fc2 without calling its forward
        return max(module_bytes(s, rows, "fc1"), down_bytes(s, rows))
    return max(module_bytes(s, rows, "fc1"), 3 * rows * s.ffn * s.itemsize + module_bytes(s, rows, "fc2"))


def down_bytes(s: Sizes, rows: int) -> float:
    """fc1's output, its activation and fc2. Kitchen's int8 kernel applies the activation as it quantises."""
    # The eager kernel computes the activation, but lets go of it once it has a rotated copy.
    activation = 0 if s.layout == INT8 and (s.rotated or not is_eager(s)) else s.ffn
    return rows * (2 * s.ffn + activation) * s.itemsize + projection_bytes(s, rows, s.ffn, s.hidden)


def attention_bytes(s: Sizes, heads: int, queries: int) -> float:
    """The output and the workspace of one call, over all keys."""
    call = {"heads": heads, "queries": queries, "keys": s.rows, "head_dim": s.head_dim, "itemsize": s.itemsize}
    call |= {"on_cpu": s.on_cpu, "threads": s.threads, "score_room": s.score_room}
    kind = FUSED_KERNEL if s.override == FUSED else s.scores
    workspace = s.workspace(**call) if s.workspace else kernel_workspace(kind, **call)
    return queries * heads * s.head_dim * s.itemsize + workspace


def norm_bytes(s: Sizes, rows: int) -> float:
    """The output and workspace of an RMS norm. Unfused, it has two fp32 copies at a time, and one of a 16-bit input."""
    return rows * s.hidden * _norm_bytes_a_value(s)


def _norm_bytes_a_value(s: Sizes) -> int:
    return FP32 * (2 + (s.itemsize < FP32)) if s.on_cpu else s.itemsize


def rope_bytes(s: Sizes, rows: int, width: int) -> float:
    """The workspace for q and k of `width`. The fused kernel has none. The eager one keeps q while it works on k."""
    rotated = s.rope / 2 / s.head_dim
    return is_eager(s) * rows * width * (s.itemsize + max(_norm_bytes_a_value(s), (2 + rotated) * s.itemsize))
