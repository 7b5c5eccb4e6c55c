"""The node: schema and wiring."""

from typing import Any

from comfy_api.latest import io

from . import tuning
from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import reporting_schema
from .modes import MODES
from .patch import apply_strict
from .sampling.run import EarlierRuns

DEFAULT_MODE = "pytorch"
EARLIER_RUNS = EarlierRuns()


class H3PacksStrictAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksStrictAttention",
            display_name="H3 Strict Attention",
            search_aliases=["faster", "sparse", "sage", "speed up", "flash attention"],
            description="Samples with sparse attention, the fastest accurate backend or the one that you name, and "
            "never falls back. Ends each run with a receipt, which shows whether segments match.",
            inputs=[
                io.Model.Input("model", tooltip="A MiniMax H3 model with no other attention node."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    default=DEFAULT_MODE,
                    tooltip="sparse: the speed-up for 4 to 8 steps. It leaves out attention that matters little to the "
                    "picture, so the clip will differ from the dense one. "
                    "fastest: tries each installed backend once, and keeps its choice until ComfyUI restarts. "
                    "pytorch, sub_quad and split run anywhere. flash and xformers need their packages. ck_int8, sage "
                    "and sage3 are faster approximations for recent GPUs.",
                ),
                io.Float.Input(
                    "max_error",
                    default=tuning.DEFAULT_MAX_ERROR,
                    min=0.0,
                    max=1.0,
                    step=tuning.MAX_ERROR_STEP,
                    optional=True,
                    tooltip="For fastest, and the dense steps of sparse: how far a backend may be from exact "
                    "attention, in picture and in sound. By their published errors, 0.05 admits sage and ck_int8 but "
                    "not sage3, and 0.01 admits only exact backends.",
                ),
                io.Float.Input(
                    "max_sparse_error",
                    default=tuning.DEFAULT_MAX_SPARSE_ERROR,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip="For mode sparse only: how far each block's attention on the picture may be from exact. "
                    "Lower it if you see ripples or flicker, and raise it for more speed. 0 leaves nothing out.",
                ),
                io.Int.Input(
                    "sparse_from_rows",
                    default=tuning.DEFAULT_SPARSE_FROM_ROWS,
                    min=0,
                    max=tuning.MOST_ROWS,
                    optional=True,
                    advanced=True,
                    tooltip="For mode sparse only: shorter clips stay dense, which is faster for them. 124 frames "
                    "are about 15,400 rows at 864×480, and 37,700 at 1344×768.",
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
        sparse_from_rows: int = tuning.DEFAULT_SPARSE_FROM_ROWS,
    ) -> io.NodeOutput:
        reporter = Reporter.for_node(cls)
        return io.NodeOutput(
            apply_strict(model, mode, reporter, EARLIER_RUNS, max_error, max_sparse_error, sparse_from_rows)
        )


ORIGINAL = Original("DirectorStrictModelAttentionBackend", sockets=["model"], widgets=["mode"], outputs=1)


def pack() -> Pack:
    return Pack([H3PacksStrictAttention], {H3PacksStrictAttention: ORIGINAL})
