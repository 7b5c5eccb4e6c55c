"""The node H3 Resume."""

from typing import Any

from comfy_api.latest import io

from .._common.node.report import Reporter
from .._common.node.schema import check_widgets, reporting_schema
from .patch import KEEP_GIB, MOST_GIB, apply_resume


class H3PacksResume(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksResume",
            display_name="H3 Resume",
            search_aliases=["continue", "crash", "restart", "save progress"],
            description="Keeps each step on disk. After a cancel, an error or a crash, queue the same job again and "
            "it goes on where it stopped, to the same clip.",
            inputs=[
                io.Model.Input("model"),
                io.Float.Input(
                    "keep_gib",
                    default=KEEP_GIB,
                    min=0.0,
                    max=MOST_GIB,
                    step=0.1,
                    tooltip="The most disk space for the kept steps of all runs together, in GiB. The oldest runs are "
                    "deleted first. 0 deletes them all, and keeps nothing.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, keep_gib: float = KEEP_GIB) -> io.NodeOutput:
        check_widgets(cls, locals())
        return io.NodeOutput(apply_resume(model, keep_gib, Reporter.for_node(cls)))
