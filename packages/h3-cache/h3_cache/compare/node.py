"""The comparison node: schema and wiring."""

from typing import Any

from comfy_api.latest import io, ui
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from .._common.node.report import Reporter
from .._common.node.schema import reporting_schema
from .chart import draw, require_matplotlib
from .comparison import compare
from .report import describe
from .trial import Task


class H3PacksCacheCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksCacheCompare",
            display_name="H3 Cache Compare",
            search_aliases=["benchmark", "quality", "report"],
            description="Samples one seed with a stock and a patched H3 model, and reports what the patch saved and "
            "how far picture and sound moved. Works with any pack's cache, attention or memory saver.",
            inputs=[
                io.Model.Input("stock_model", tooltip="The model before the patch that you want to judge."),
                io.Model.Input("patched_model", tooltip="The same model after it."),
                io.Noise.Input("noise"),
                io.Conditioning.Input("positive"),
                io.Sampler.Input("sampler"),
                io.Sigmas.Input("sigmas"),
                io.Latent.Input("latent_image"),
                io.Boolean.Input(
                    "fewer_steps",
                    default=True,
                    tooltip="Also sample the stock model with fewer steps, at the patched run's cost. "
                    "A speed-up is only worth using if it beats that. Turn it off to save that third run.",
                ),
                io.Conditioning.Input("negative", optional=True),
                io.Float.Input(
                    "cfg",
                    default=1.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    optional=True,
                    tooltip="Other than 1 needs a negative.",
                ),
            ],
            outputs=[
                io.Latent.Output("stock_latent"),
                io.Latent.Output("patched_latent"),
                io.String.Output("report"),
                io.Image.Output("chart"),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        stock_model: Any,
        patched_model: Any,
        noise: Any,
        positive: Any,
        sampler: Any,
        sigmas: Tensor,
        latent_image: dict[str, Any],
        fewer_steps: bool = True,
        negative: Any = None,
        cfg: float = 1.0,
    ) -> io.NodeOutput:
        reporter, task = Reporter.for_node(cls), Task(noise, positive, sampler, latent_image, negative, cfg)
        require_matplotlib(reporter.title)
        comparison = compare(stock_model, patched_model, task, sigmas, fewer_steps, reporter)
        report, chart = describe(comparison, stock_model, patched_model, task, reporter.title), draw(comparison)
        reporter.show(report)
        shown = ui.PreviewImage(chart).as_dict() | ui.PreviewText(report).as_dict()
        stock_latent = comparison.stock.latent or ExecutionBlocker(None)  # then what it feeds is quietly left out
        return io.NodeOutput(stock_latent, comparison.patched.latent, report, chart, ui=shown)
