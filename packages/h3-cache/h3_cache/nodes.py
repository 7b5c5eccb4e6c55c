"""The nodes: schema and wiring."""

from typing import Any

from comfy_api.latest import io, ui
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import MORE, check_widgets, reporting_schema
from .compare.chart import draw, require_matplotlib
from .compare.clips import ClipRequest
from .compare.comparison import compare
from .compare.host import with_samples
from .compare.report import describe, facts
from .patch import apply_cache
from .raylight.driver import with_cache
from .resume.files import watch_files
from .resume.patch import KEEP_GIB, MOST_GIB, apply_resume
from .settings import PLACES, REUSES, CacheSettings

DEFAULTS = CacheSettings()

_NO_CHART = "- The chart could not be saved in ComfyUI's temp folder. The output named chart still gives it."


class H3PacksCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksCache",
            display_name="H3 Cache",
            search_aliases=["faster", "speed up", "skip steps", "teacache"],
            description="Samples faster by guessing some steps instead of computing them. That changes the clip: "
            "listen to the sound, and look at the motion and at the likeness to references.",
            inputs=[
                io.Model.Input("model"),
                io.Float.Input(
                    "reuse_threshold",
                    default=DEFAULTS.reuse_threshold,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="A higher value skips more steps, and changes the clip more. Use 0.1 for drafts. "
                    "0 turns the cache off.",
                ),
                io.Float.Input(
                    "start_percent",
                    default=DEFAULTS.start_percent,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="No step is skipped before this share of the run. Use 0.5 for finals: it keeps the "
                    "composition, but 20 steps gain only 1.33× and 8 steps nothing.",
                ),
                io.Float.Input(
                    "end_percent",
                    default=DEFAULTS.end_percent,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="No step is skipped after this share of the run. Use 0.6 if speech or fine detail "
                    "suffers: 20 steps then gain 1.54× in place of 1.67×.",
                ),
                io.Int.Input(
                    "max_steps", default=DEFAULTS.max_steps, min=1, max=10, tooltip="The most steps skipped in a row."
                ),
                io.Combo.Input(
                    "device",
                    options=list(PLACES),
                    default=DEFAULTS.device,
                    tooltip="Where the cache is kept. auto takes the GPU's memory if there is room, and RAM otherwise.",
                ),
                io.Boolean.Input(
                    "verbose",
                    default=DEFAULTS.verbose,
                    tooltip="Write to the console why each step was skipped or computed.",
                ),
                io.Combo.Input(
                    "reuse",
                    options=list(REUSES),
                    default=DEFAULTS.reuse,
                    tooltip="forecast corrects its guesses, and changes the clip far less. hold repeats the last "
                    "computed step's work, as the node MiniMaxH3Cache does.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        reuse_threshold: float = DEFAULTS.reuse_threshold,
        start_percent: float = DEFAULTS.start_percent,
        end_percent: float = DEFAULTS.end_percent,
        max_steps: int = DEFAULTS.max_steps,
        device: str = DEFAULTS.device,
        verbose: bool = DEFAULTS.verbose,
        reuse: str = DEFAULTS.reuse,
    ) -> io.NodeOutput:
        check_widgets(cls, locals())
        settings = CacheSettings(reuse_threshold, start_percent, end_percent, max_steps, device, verbose, reuse)
        return io.NodeOutput(apply_cache(model, settings, Reporter.for_node(cls)))


class H3PacksCacheRaylight(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        actors = io.Custom("RAY_ACTORS")
        shared = ("reuse_threshold", "start_percent", "end_percent", "max_steps")
        return reporting_schema(
            node_id="H3PacksCacheRaylight",
            display_name="H3 Cache (Raylight)",
            category=MORE,
            search_aliases=["multi gpu", "several gpus", "xdit"],
            description="H3 Cache for a model that Raylight runs on several GPUs. Put it after Raylight's loader.",
            inputs=[actors.Input("ray_actors"), *(i for i in H3PacksCache.define_schema().inputs if i.id in shared)],
            outputs=[actors.Output(display_name="ray_actors")],
        )

    @classmethod
    def execute(
        cls,
        ray_actors: Any,
        reuse_threshold: float = DEFAULTS.reuse_threshold,
        start_percent: float = DEFAULTS.start_percent,
        end_percent: float = DEFAULTS.end_percent,
        max_steps: int = DEFAULTS.max_steps,
    ) -> io.NodeOutput:
        check_widgets(cls, locals())
        settings = CacheSettings(reuse_threshold, start_percent, end_percent, max_steps)
        return io.NodeOutput(with_cache(ray_actors, settings, Reporter.for_node(cls)))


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


ORIGINAL = Original(
    "MiniMaxH3Cache",
    sockets=["model"],
    widgets=["reuse_threshold", "start_percent", "end_percent", "max_steps", "device", "verbose"],
    outputs=1,
    constants={"reuse": "hold"},
    spellings={"resuse_threshold": "reuse_threshold"},  # as the first pack with this id spells it
)


def pack() -> Pack:
    watch_files()
    return Pack([H3PacksCache, H3PacksResume, H3PacksCacheCompare, H3PacksCacheRaylight], {H3PacksCache: ORIGINAL})
