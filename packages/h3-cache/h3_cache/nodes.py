"""The nodes: schema and wiring."""

from typing import Any

from comfy_api.latest import io

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import MORE, check_widgets, reporting_schema
from .compare.node import H3PacksCacheCompare
from .patch import apply_cache
from .raylight.driver import with_cache
from .resume.files import watch_files
from .resume.node import H3PacksResume
from .settings import PLACES, REUSES, CacheSettings

DEFAULTS = CacheSettings()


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
