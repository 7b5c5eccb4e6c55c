"""The comparison node: schema and wiring."""

from typing import Any

from comfy_api.latest import io, ui
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from .._common.node.report import Reporter
from .._common.node.schema import check_widgets, reporting_schema
from .chart import draw, require_matplotlib
from .comparison import compare
from .host import with_samples
from .report import describe, facts
from .sampled_clip import ClipRequest

_NO_CHART = "- The chart could not be saved in ComfyUI's temp folder. The output named chart still gives it."


class H3PacksCacheCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksCacheCompare",
            display_name="H3 Cache Compare",
            search_aliases=["benchmark", "quality", "report"],
            description="Makes the same clip with and without a speed-up or a memory saver, from any pack. It says how "
            "much time and memory you save, and how much the picture and the sound change.",
            inputs=[
                io.Model.Input("stock_model", tooltip="The model without the speed-up that you want to judge."),
                io.Model.Input("patched_model", tooltip="The same model with that speed-up."),
                io.Noise.Input("noise"),
                io.Conditioning.Input("positive"),
                io.Sampler.Input("sampler"),
                io.Sigmas.Input("sigmas"),
                io.Latent.Input("latent_image"),
                io.Boolean.Input(
                    "fewer_steps",
                    default=True,
                    tooltip="Also make a clip with fewer steps and no speed-up, in about the same time. "
                    "A speed-up is only worth using if it beats that clip. Turn this off to save the third run.",
                ),
                io.Conditioning.Input("negative", optional=True),
                io.Float.Input(
                    "cfg",
                    default=1.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    optional=True,
                    tooltip="H3 usually runs at 1. Any other value needs the negative input.",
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
        check_widgets(cls, locals())
        reporter, request = Reporter.for_node(cls), ClipRequest(noise, positive, sampler, latent_image, negative, cfg)
        require_matplotlib(reporter.title)
        comparison = compare(stock_model, patched_model, request, sigmas, fewer_steps, reporter)
        report, chart = describe(comparison, stock_model, patched_model, request, reporter.title), draw(comparison)
        try:
            shown = ui.PreviewImage(chart).as_dict()
        except OSError as error:
            reporter.warn(f"The chart cannot be saved: {error}")
            report, shown = f"{report}\n{_NO_CHART}", {}
        reporter.show(report, facts(comparison))
        stock, patched = (with_samples(latent_image, clip.samples) for clip in (comparison.stock, comparison.patched))
        stock_output = (
            stock if comparison.stock.streams else ExecutionBlocker(None)
        )  # what it feeds is quietly left out
        return io.NodeOutput(stock_output, patched, report, chart, ui=shown | ui.PreviewText(report).as_dict())
