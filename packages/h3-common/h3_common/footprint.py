"""The activation memory of one model call, by arithmetic: stock, and in each low-memory mode.

h3-attn-chunk declares `activation_bytes(**sizes)` on its model, where `sizes` are the fields of `Sizes` as keyword
ints. It ignores keywords that it does not know. With `free_bytes` among them, `auto` answers for the mode that it
would pick with that much memory; without, for the hungriest mode that it may pick.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch

from . import host, pieces

MODES = ("normal", "low_vram", "ultra_low_vram")  # from the fastest and hungriest down
_SCORE_QUERIES = 4096  # the host's sub-quadratic attention takes this many at once, memory permitting


@dataclass(frozen=True)
class Sizes:
    rows: int  # the packed length
    hidden: int
    heads: int
    head_dim: int
    ffn: int
    itemsize: int  # bytes of the compute type
    patch: int = 96  # values of the latent in a video row
    rope: int = 192  # values of the rotation table in a row
    on_cpu: int = 0  # 1: norm and rope are not fused, and there is nowhere to spill to
    scores: int = 0  # 1: the attention kernel builds the score matrix
    cast: int = 0  # bytes an element of the copy that a projection makes of its weight, 0 if it makes none
    int8: int = 0  # 1: projections quantise their input

    @classmethod
    def known(cls, **values: int) -> "Sizes":
        """From keywords that another pack, perhaps a newer one, passed."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    @classmethod
    def of(cls, net: Any, rows: int, dtype: torch.dtype, device: torch.device) -> "Sizes":
        """Of a MiniMaxH3Model that computes in `dtype` on `device`."""
        # By their attributes, because another pack may have wrapped or replaced a block. The refiner has its widths.
        parts = [*net.blocks.modules(), *net.token_refiner.modules()]
        attn = next(part for part in parts if hasattr(part, "head_dim"))
        mlp = next(part for part in parts if hasattr(part, "fc2") and hasattr(part.fc2, "in_features"))
        weight = mlp.fc2.weight
        layout = getattr(weight, "_layout_cls", None)
        int8 = layout == "TensorWiseINT8Layout"
        dequantised = layout is not None and not int8 and getattr(mlp.fc2, "_full_precision_mm", True)
        copied = dequantised or weight.dtype != dtype or bool(getattr(mlp.fc2, "weight_function", ()))
        return cls(
            rows=rows,
            hidden=net.hidden_size,
            heads=attn.heads,
            head_dim=attn.head_dim,
            ffn=mlp.fc2.in_features,
            itemsize=dtype.itemsize,
            patch=net.latents_dim * math.prod(net.patch_size),
            rope=12 * len(net.rope.inv_freq),
            on_cpu=int(device.type == "cpu"),
            scores=int(host.attention_builds_scores(device)),
            cast=dtype.itemsize if copied else 0,
            int8=int(int8),
        )

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    def cut(self, chunk_tokens: int, spill: bool) -> pieces.Pieces:
        widths = self.hidden, self.heads, self.head_dim, self.ffn
        return pieces.cut(self.rows, *widths, chunk_tokens, spill=spill, scores=bool(self.scores))


def peak_bytes(sizes: Sizes, mode: str = "stock", chunk_tokens: int = 8192) -> int:
    """The most that one model call holds at once beyond weights and inputs. `mode` is "stock" or one of MODES."""
    if mode in ("stock", "normal"):
        blocks = _whole_block(sizes, sizes.rows if mode == "stock" else min(chunk_tokens, sizes.rows))
    else:
        blocks = _streamed_block(sizes, chunk_tokens, spill=mode == "ultra_low_vram" and not sizes.on_cpu)
    # The hidden state, the rotation table and two fp32 copies of the latent last for the whole call.
    return int(sizes.rows * ((sizes.hidden + sizes.rope) * sizes.itemsize + 8 * sizes.patch) + blocks)


def _whole_block(s: Sizes, queries: int) -> float:
    qkv = 3 * s.inner * s.itemsize
    scores = 2 * s.heads * min(queries, _SCORE_QUERIES) * s.itemsize * s.scores
    phases = (
        _projection(s, s.rows, s.hidden, 3 * s.inner),
        s.rows * (qkv + _rope(s, s.inner)),
        s.rows * (qkv + s.inner * s.itemsize + scores),
        s.rows * qkv + s.rows * s.inner * s.itemsize + _projection(s, s.rows, s.inner, s.hidden),
        _projection(s, s.rows, s.hidden, 2 * s.ffn),
        s.rows * 3 * s.ffn * s.itemsize + _projection(s, s.rows, s.ffn, s.hidden),
    )
    # The host keeps the dead video embedding, and the block its normalised input.
    return 2 * s.rows * s.hidden * s.itemsize + max(phases)


def _streamed_block(s: Sizes, chunk_tokens: int, spill: bool) -> float:
    cut = s.cut(chunk_tokens, spill)
    chunk, head = min(cut.rows, s.rows), s.rows * s.head_dim * s.itemsize
    normed = chunk * s.hidden * s.itemsize
    phases, kept = [], 0
    for group in cut.groups:
        width, heads = group * s.head_dim, pieces.even_spans(group, cut.heads)[-1]
        projecting = normed + _projection(s, chunk, s.hidden, 3 * width, cast=False)
        call = (heads[1] - heads[0]) * min(cut.queries, s.rows) * s.itemsize * (s.head_dim + 2 * s.rows * s.scores)
        working = max(_norm(s, chunk), projecting, chunk * _rope(s, width), call)
        phases.append((kept + 3 * group) * head + working + 3 * s.inner * s.hidden * s.cast)
        kept = group if spill else kept + group
    joined = chunk * s.inner * s.itemsize
    projecting_out = joined + _projection(s, chunk, s.inner, s.hidden)
    mlp = 3 * s.ffn * s.hidden * s.cast + max(
        normed + _projection(s, chunk, s.hidden, 2 * s.ffn, cast=False), chunk * 3 * s.ffn * s.itemsize
    )
    if spill:  # the output projection and the MLP take turns, while the next chunk arrives
        return max(*phases, joined + s.inner * s.hidden * s.cast + max(projecting_out, mlp))
    return max(*phases, kept * head + projecting_out, mlp)


def _projection(s: Sizes, rows: int, inputs: int, outputs: int, cast: bool = True) -> float:
    """A projection's output and workspace."""
    weight = inputs * outputs * s.cast * cast
    if s.int8 and s.on_cpu:  # kitchen's eager kernel: int32 sums, their scaled copies, and the joined result
        return rows * (inputs + outputs * (12 + 2 * s.itemsize)) + weight
    return rows * (outputs * s.itemsize + inputs * s.int8) + weight


def _norm(s: Sizes, rows: int) -> float:
    return rows * s.hidden * (2 * 4 + (4 + s.itemsize) * (s.itemsize < 4) if s.on_cpu else s.itemsize)


def _rope(s: Sizes, width: int) -> float:
    """Bytes a row of workspace for q and k of `width`. The fused kernel has none."""
    rotated = s.rope / 2 / s.head_dim
    return width * s.on_cpu * max((2 + 3 * rotated) * s.itemsize, (12 + 2 * s.itemsize) * (s.itemsize < 4))
