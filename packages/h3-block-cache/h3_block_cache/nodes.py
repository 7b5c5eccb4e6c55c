"""The node: schema and wiring."""

from typing import Any

from comfy_api.latest import io

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import MORE, check_widgets, reporting_schema
from .cache import PLACES, PROFILE_NAMES, apply_block_cache


class H3PacksBlockCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksBlockCache",
            display_name="H3 Block Cache",
            category=MORE,
            description="Samples faster, also with a 4-step or 8-step speed LoRA, by leaving out a part of the model "
            "in some steps. That changes the clip: listen to the sound, and look at the motion.",
            inputs=[
                io.Model.Input("model"),
                io.Combo.Input(
                    "profile",
                    options=list(PROFILE_NAMES),
                    default="auto",
                    tooltip="Which steps are shortened. auto takes the LoRA profile that matches a whole run of 4 or 8 "
                    "steps, and standard for any other run.",
                ),
                io.Combo.Input(
                    "cache_device",
                    options=list(PLACES),
                    default="auto",
                    tooltip="Where the cache is kept. auto takes the GPU's memory if there is room, and RAM otherwise.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, profile: str = "auto", cache_device: str = "auto") -> io.NodeOutput:
        check_widgets(cls, locals())
        return io.NodeOutput(apply_block_cache(model, profile, cache_device, Reporter.for_node(cls)))


ORIGINAL = Original(
    "TuringUtilsMiniMaxH3BlockCachePatch", sockets=["model"], widgets=["profile", "cache_device"], outputs=1
)


def pack() -> Pack:
    return Pack([H3PacksBlockCache], {H3PacksBlockCache: ORIGINAL})
