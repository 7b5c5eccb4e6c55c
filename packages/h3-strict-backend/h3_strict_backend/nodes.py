"""The node: schema and wiring."""

from typing import Any

from comfy_api.latest import io

from . import tuning
from ._common.model.attention import SPARSE_FROM_ROWS
from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import check_widgets, reporting_schema
from .patch import MODES, REFERENCE_VIDEO_MODES, apply_strict
from .run import EarlierRuns

DEFAULT_MODE = "pytorch"
EARLIER_RUNS = EarlierRuns()


class H3PacksStrictAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksStrictAttention",
            display_name=tuning.TITLE,
            search_aliases=["faster", "sparse", "sage", "speed up", "flash attention"],
            description="Makes long clips faster with sparse attention, or runs the attention that you name. It never "
            "changes to another one quietly. After each run it says what ran, and whether your segments match.",
            inputs=[
                io.Model.Input("model", tooltip="A MiniMax H3 model with no other attention node."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    default=DEFAULT_MODE,
                    tooltip="sparse is the fastest on long clips. It leaves out the attention that matters least to "
                    "the picture, so the clip will differ a little from the usual one. fastest leaves nothing out: it "
                    "times each kind of attention that you have installed, and keeps the best until ComfyUI restarts. "
                    "pytorch, sub_quad and split run anywhere. flash and xformers need their packages. ck_int8, sage "
                    "and sage3 round their numbers to be faster, and need a recent GPU.",
                ),
                io.Float.Input(
                    "max_error",
                    default=tuning.DEFAULT_MAX_ERROR,
                    min=0.0,
                    max=1.0,
                    step=tuning.MAX_ERROR_STEP,
                    optional=True,
                    tooltip="For the modes fastest and sparse: how far a kind of attention may be from exact and still "
                    "be chosen. 0.05 means 5%, and should admit sage and ck_int8 but not sage3. 0.01 admits only exact "
                    "ones.",
                ),
                io.Float.Input(
                    "max_sparse_error",
                    default=tuning.DEFAULT_MAX_SPARSE_ERROR,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip="For mode sparse: the most that the picture's attention may differ from exact, in any "
                    "layer of the model. 0.17 means 17%. Lower it if you see ripples or flicker, and raise it for more "
                    "speed. 0 leaves nothing out.",
                ),
                io.Int.Input(
                    "sparse_from_rows",
                    default=SPARSE_FROM_ROWS,
                    min=0,
                    max=tuning.MOST_ROWS,
                    optional=True,
                    advanced=True,
                    tooltip="For mode sparse: nothing is left out of a smaller clip, as that would save no time. A "
                    "row is a small patch of the clip. 5 seconds are about 15,400 rows at 864×480, and 37,700 at "
                    "1344×768.",
                ),
                io.Combo.Input(
                    "reference_video",
                    options=list(REFERENCE_VIDEO_MODES),
                    default=REFERENCE_VIDEO_MODES[0],
                    optional=True,
                    advanced=True,
                    tooltip="For mode sparse: whether attention to a reference video may be left out too. exact "
                    "follows the reference more closely, but loses much of the speed-up. Reference pictures, "
                    "keyframes, sound and the prompt are always exact.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        mode: str = DEFAULT_MODE,
        max_error: float = tuning.DEFAULT_MAX_ERROR,
        max_sparse_error: float = tuning.DEFAULT_MAX_SPARSE_ERROR,
        sparse_from_rows: int = SPARSE_FROM_ROWS,
        reference_video: str = REFERENCE_VIDEO_MODES[0],
    ) -> io.NodeOutput:
        check_widgets(cls, locals())
        settings = max_error, max_sparse_error, sparse_from_rows, reference_video
        return io.NodeOutput(apply_strict(model, mode, Reporter.for_node(cls), EARLIER_RUNS, *settings))


ORIGINAL = Original("DirectorStrictModelAttentionBackend", sockets=["model"], widgets=["mode"], outputs=1)


def pack() -> Pack:
    return Pack([H3PacksStrictAttention], {H3PacksStrictAttention: ORIGINAL})
