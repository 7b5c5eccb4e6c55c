"""The node: schema and wiring."""

from typing import Any

from comfy_api.latest import io

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import reporting_schema
from .patch import MODES, apply_strict
from .sampling.run import EarlierRuns
from .tuning import DEFAULT_MAX_ERROR

DEFAULT_MODE = "pytorch"
EARLIER_RUNS = EarlierRuns()


class H3PacksStrictAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksStrictAttention",
            display_name="H3 Strict Attention",
            search_aliases=["faster", "speed up", "sage", "flash attention", "sparse attention"],
            description="Samples with the chosen attention backend, or the fastest accurate one, and never falls "
            "back. Ends each run with a receipt, so that the segments of a film can be seen to match.",
            inputs=[
                io.Model.Input("model", tooltip="A MiniMax H3 model with no other attention node."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    default=DEFAULT_MODE,
                    tooltip="fastest: tries each installed backend once, and keeps its choice until ComfyUI restarts. "
                    "pytorch, sub_quad and split run anywhere. flash and xformers need their packages. ck_int8, sage "
                    "and sage3 are faster approximations for recent GPUs.",
                ),
                io.Float.Input(
                    "max_error",
                    default=DEFAULT_MAX_ERROR,
                    min=0.0,
                    max=1.0,
                    step=0.001,
                    optional=True,
                    tooltip="For mode fastest only: how far a backend may be from exact attention, in picture and in "
                    "sound. By their published errors, 0.05 admits sage and ck_int8 but not sage3, and 0.01 admits "
                    "only exact backends.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, mode: str = DEFAULT_MODE, max_error: float = DEFAULT_MAX_ERROR) -> io.NodeOutput:
        return io.NodeOutput(apply_strict(model, mode, Reporter.for_node(cls), EARLIER_RUNS, max_error))


ORIGINAL = Original("DirectorStrictModelAttentionBackend", sockets=["model"], widgets=["mode"], outputs=1)


def pack() -> Pack:
    return Pack([H3PacksStrictAttention], {H3PacksStrictAttention: ORIGINAL})
