"""h3-residency at H3's real size, by arithmetic: against other people's GPU measurements, and for each size of card."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from h3_common.memory import footprint
from h3_common.memory.sizes import Sizes

from .. import foreign, host, real_size
from ..real_size import GIB
from ..sampling import Job, latent
from . import table

_MIB = 2**20
_TEXT_ROWS = 400
# docs/benchmarks/planner.md names their sources.
BLOCK_GIB = {21_710: 2.401, 37_898: 4.189, 54_082: 5.978}
_PROCESS_MIB = {
    ("kitchen's int8 attention", 124): 6193,
    ("kitchen's int8 attention", 243): 10_849,
    ("Sage", 124): 6737,
    ("Sage and another pack's chunking", 124): 2801,
    ("Sage and another pack's chunking", 243): 4787,
}
_OUTCOMES = {("Sage, 243 frames", 12, 75_514): "out of memory", ("Sage and Sol", 24, 78_019): "ran"}
_OUTCOMES |= {("Sage and Sol", 24, 182_092): "out of memory"}


def tables() -> None:
    source = f"Plans for real H3's sizes under Dynamic VRAM, ComfyUI {host.version()}."
    model = real_size.model()
    table(f"{source} Other people's measurements.", ("Job", "Measured", "Planned", "Error"), _against_others(model))
    header = ("Card GiB", "864×480, stock", "with H3 Fit", "1344×768, stock", "with H3 Fit")
    table(f"{source} The most frames whose sampling fits, in int8.", header, _longest(model))


def block_bytes(rows: int) -> float:
    """One bf16 block on a GPU, with its input and the rotation table."""
    s = Sizes(rows, 5376, 56, 128, 14336, itemsize=2)
    block = footprint.whole_block_bytes(s, rows, footprint.attention_bytes(s, s.heads, rows))
    return s.width_bytes + rows * s.rope * s.itemsize + block


def _report(model: Any, width: int, height: int, frames: int, text: int = _TEXT_ROWS) -> dict[str, Any]:
    node = host.pack_node("h3-residency", "H3PacksResidencyStrategy")
    words = [[torch.zeros(1, text, 1).expand(-1, -1, model.model.diffusion_model.hidden_size), {}]]
    clip = latent(Job(shape=real_size.shape(width, height, frames)))
    return json.loads(node.execute(model=model, latent=clip, conditioning=words).result[3])


def _against_others(model: Any) -> Iterator[tuple[object, ...]]:
    for rows, gib in BLOCK_GIB.items():
        planned = block_bytes(rows) / GIB
        yield f"One bf16 block, {rows:,} rows", f"{gib} GiB", f"{planned:.3f} GiB", f"{planned / gib - 1:+.1%}"
    patched = foreign.replaced_attention(model)
    with real_size.card(12):
        for (attention, frames), mib in _PROCESS_MIB.items():
            need = _report(patched, 1376, 768, frames)["fit"]["need_bytes"] / _MIB
            yield (
                f"1376×768, {frames} frames, {attention}",
                f"{mib:,} MiB",
                f"{need:,.0f} MiB",
                f"{need / mib - 1:+.0%}",
            )
    for (attention, gib, rows), outcome in _OUTCOMES.items():
        with real_size.card(gib):
            beyond = rows - real_size.shape(1376, 768, 243).rows  # which stand for the text and the references
            need = _report(patched, 1376, 768, 243, max(_TEXT_ROWS, beyond))["fit"]["need_bytes"]
        yield f"{rows:,} rows on {gib} GiB, {attention}", outcome, f"{need / GIB:.1f} GiB", ""


def _longest(model: Any) -> Iterator[tuple[object, ...]]:
    host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    fitted = host.pack_node("h3-residency", "H3PacksFit").execute(model).result[0]
    for gib in (6, 8, 12, 16, 24):
        with real_size.card(gib):
            sides = (864, 480), (1344, 768)
            reports = [_report(each, *size, 5) for size in sides for each in (model, fitted)]
            yield gib, *(report["fit"]["longest_frames"] for report in reports)
