"""Photograph the templates after a run on the miniature: their thumbnails, and the manual's screenshots."""

import io
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from PIL import Image, ImageDraw, ImageFont, ImageOps

from .. import ROOT
from ..browser import FrontEnd
from .shrink import shrink_workflow
from .templates import Template, Thumbnail
from .usual import Graph

_IMAGES = ROOT / "docs" / "images"
_WHOLE = "stack-long-clip-16gb"  # the template that the manual shows whole, as stack.png
_SIDE, _BORDER, _HEADLINE, _CELL_GAP = 512, 24, 130, 5  # pixels of a thumbnail
_CELLS = {"#": "#3d9bd4", "+": "#2fbf8f", "x": "#e5533d", "o": "#e69f00", ".": "#2a3846"}
_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans-Bold.ttf")
# A small clip on the miniature leaves any machine room to spare, so the memory nodes would have nothing to show.
# Each limit lies midway between what this clip needs with and without chunks.
_LARGER: dict[str, dict[str, Any]] = {"MiniMaxH3ImageToVideo": {"width": 768, "height": 512, "length": 22}}
_LIMITS_GIB = {"h3-residency": 0.032, _WHOLE: 0.06}
_SPARSE: dict[str, dict[str, Any]] = {
    "MiniMaxH3ImageToVideo": {"width": 256, "height": 192, "length": 39},
    "MiniMaxH3ReferenceToVideo": {"width": 256, "height": 192, "length": 39},
    "H3PacksStrictAttention": {"sparse_from_rows": 0},
}
_WIDGETS: dict[str, dict[str, dict[str, Any]]] = {
    "h3-attn-chunk": _LARGER | {"H3PacksAttentionChunking": {"requested_memory_mode": "low_vram", "chunk_tokens": 256}},
    **{name: _LARGER | {"H3PacksFit": {"memory_limit_gib": limit}} for name, limit in _LIMITS_GIB.items()},
    "h3-residency-plan": {"MiniMaxH3ImageToVideo": {"width": 1344, "height": 768, "length": 362}},
    "stack-speed-lora": _SPARSE,
    "stack-reference-draft": _SPARSE,
}
_SHOW_ALONE = """node => {
    // Out of sight, because removing them would make the summary an earlier run's.
    for (const other of node.graph.nodes) if (other !== node) other.pos = [-1e5, 0];
    app.canvas.links_render_mode = LiteGraph.HIDDEN_LINK;
    node.setSize([node.size[0], node.computeSize()[1]]);
    app.canvas.ds.scale = Math.min(1, (innerHeight - 220) / node.size[1]);
    app.canvas.centerOnNode(node);
}"""
_TEXT_ON_SCREEN = """node => {
    const text = node.widgets.find(widget => widget.type === "h3-packs-summary").element.querySelector("pre");
    const {x, y, width} = text.getBoundingClientRect();
    const bottom = Math.max(...[...text.children].map(line => line.getBoundingClientRect().bottom));
    return {x, y, width, height: bottom - y + 6};
}"""
_ON_SCREEN = """node => {
    const {scale, offset} = app.canvas.ds, canvas = app.canvasEl.getBoundingClientRect();
    const [left, top, width, height] = node.boundingRect;
    const [x, y] = [canvas.x + (left + offset[0]) * scale, canvas.y + (top + offset[1]) * scale];
    return {x: x - 8, y: y - 28, width: width * scale + 16, height: height * scale + 36};
}"""


def photograph(ui: FrontEnd, template: Template, workflow: dict[str, Any]) -> None:
    small, widgets = shrink_workflow(workflow, Graph.size), _WIDGETS.get(template.name, {})
    types = {entry["type"] for entry in small["nodes"]}
    ui.open(small, template.name)
    ui.page.evaluate("app.canvas.links_render_mode = LiteGraph.SPLINE_LINK")
    for node_type in types & widgets.keys():
        ui.set_widgets(node_type, widgets[node_type])
    if (ending := ui.run()) != "success":
        raise RuntimeError(f"{template.name} does not run on the miniature: {ending}")
    ui.settle()
    if template.name == _WHOLE:
        _shot(ui, {"x": 150, "y": 90, "width": 1060, "height": 596}).save(_IMAGES / "stack.png", optimize=True)
    if template.name in _LIMITS_GIB and "H3 Low VRAM" not in ui.summary("H3PacksFit").inner_text():
        raise RuntimeError(f"H3 Fit had nothing to do in {template.name}. Lower its limit in {__name__}.")
    node_type = template.thumbnail.node_type
    ui.edit(node_type, _SHOW_ALONE)
    ui.settle()
    summary = _shot(ui, ui.edit(node_type, _TEXT_ON_SCREEN))
    _thumbnail(template.thumbnail, summary).save(template.path.with_suffix(".jpg"), quality=88)
    if template.pack:
        _shot(ui, ui.edit(node_type, _ON_SCREEN)).save(_IMAGES / f"{template.name}.png", optimize=True)


def _shot(ui: FrontEnd, clip: Any) -> Image.Image:
    return Image.open(io.BytesIO(ui.page.screenshot(clip=clip))).convert("RGB")


def _thumbnail(thumbnail: Thumbnail, summary: Image.Image) -> Image.Image:
    """From the top: the headline, the sketch, and what the node said."""
    card = Image.new("RGB", (_SIDE, _SIDE), "#16202a")
    pen, width = ImageDraw.Draw(card), _SIDE - 2 * _BORDER
    headline, font = textwrap.fill(thumbnail.headline, 17), ImageFont.truetype(_FONT, 38)
    pen.text((_SIDE / 2, _HEADLINE / 2 + 8), headline, "white", font, anchor="mm", align="center")

    summary = ImageOps.contain(summary, (width, _SIDE // 2), Image.Resampling.LANCZOS)
    summary_top = _SIDE - _BORDER - summary.height
    card.paste(summary, ((_SIDE - summary.width) // 2, summary_top))

    rows, room = thumbnail.sketch, summary_top - _BORDER - _HEADLINE
    across, down = (width + _CELL_GAP) / max(map(len, rows)), min(room / len(rows), 120)
    top = _HEADLINE + (room - down * len(rows)) / 2 + _CELL_GAP
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            x, y = _BORDER + column * across, top + row * down
            pen.rounded_rectangle((x, y, x + across - _CELL_GAP, y + down - _CELL_GAP), 5, _CELLS[cell])
    return card
