"""The node: schema and wiring."""

from typing import Any

from comfy_api.latest import io

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import MORE, reporting_schema
from .patch import PLACES, PROFILE_NAMES, apply_block_cache


class H3PacksBlockCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksBlockCache",
            display_name="H3 Block Cache",
            category=MORE,
            description="Samples faster, also in a speed LoRA's 8 steps, by forecasting the middle blocks "
            "on some steps. An approximation: listen to the audio, and look at motion and at likeness to references.",
            inputs=[
                io.Model.Input("model"),
                io.Combo.Input(
                    "profile",
                    options=list(PROFILE_NAMES),
                    default="auto",
                    tooltip="auto and standard shorten as many steps as is worth it. The LoRA profiles apply to a "
                    "whole run of that many steps, and shorten one or two.",
                ),
                io.Combo.Input(
                    "cache_device",
                    options=list(PLACES),
                    default="auto",
                    tooltip="Where the cache is kept. auto: on the GPU while VRAM allows. cpu: in pinned RAM.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, profile: str = "auto", cache_device: str = "auto") -> io.NodeOutput:
        return io.NodeOutput(apply_block_cache(model, profile, cache_device, Reporter.for_node(cls)))


ORIGINAL = Original(
    "TuringUtilsMiniMaxH3BlockCachePatch", sockets=["model"], widgets=["profile", "cache_device"], outputs=1
)


def pack() -> Pack:
    return Pack([H3PacksBlockCache], {H3PacksBlockCache: ORIGINAL})
