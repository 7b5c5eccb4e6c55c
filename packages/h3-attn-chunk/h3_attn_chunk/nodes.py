"""The nodes: schema and wiring."""

from typing import Any

from comfy_api.latest import io, ui

from ._common.node.extension import Pack
from ._common.node.legacy import Original
from ._common.node.report import Reporter
from ._common.node.schema import FOR_OLD_WORKFLOWS, MORE, check_widgets, reporting_schema
from .patch import apply_to_guider, apply_to_model, offer
from .run import LowMemory
from .settings import AUTO, LEAST_TOKENS, MODES, MOST_TOKENS, NORMAL, ChunkSettings
from .summary import describe
from .tuning import DEFAULT_TOKENS

StateSocket = io.Custom("H3_ATTENTION_CHUNK_STATE")
REQUESTS = (AUTO, *MODES)


def _mode(name: str) -> Any:
    return io.Combo.Input(
        name,
        options=list(REQUESTS),
        default=AUTO,
        tooltip="auto: splits the work only as far as the clip needs, and further if memory runs out all the same. "
        "normal: splits attention only, which saves little on a GPU. low_vram: about a quarter of a step's memory, "
        "and a little slower. ultra_low_vram: less again, by using system RAM, and slower.",
    )


def _chunk_tokens() -> Any:
    return io.Int.Input(
        "chunk_tokens",
        default=DEFAULT_TOKENS,
        min=LEAST_TOKENS,
        max=MOST_TOKENS,
        step=256,
        tooltip="The largest part of the clip worked on at once. 8192 is about a second at 1344×768. Lower needs a "
        "little less memory, and is slower. Unless you lower it, auto takes larger parts where they fit.",
    )


def _state() -> Any:
    return StateSocket.Output(display_name="attention_chunk_state", tooltip="What the run did, for H3 Chunk Report.")


class H3PacksAttentionChunking(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksAttentionChunking",
            display_name="H3 Attention Chunking",
            category=FOR_OLD_WORKFLOWS,
            description="A guider that samples the same MiniMax H3 clip in less memory.",
            inputs=[
                io.Guider.Input("guider"),
                io.Combo.Input(
                    "memory_mode",
                    options=list(MODES),
                    default=NORMAL,
                    tooltip="Counts only when requested_memory_mode is auto, which then never picks a mode that "
                    "needs more memory than this one.",
                ),
                _mode("requested_memory_mode"),
                _chunk_tokens(),
            ],
            outputs=[io.Guider.Output(display_name="guider"), _state()],
        )

    @classmethod
    def execute(
        cls,
        guider: Any,
        memory_mode: str = NORMAL,
        requested_memory_mode: str = AUTO,
        chunk_tokens: int = DEFAULT_TOKENS,
    ) -> io.NodeOutput:
        check_widgets(cls, locals())
        reporter = Reporter.for_node(cls)
        settings = ChunkSettings(requested_memory_mode, chunk_tokens, memory_mode, reporter.title, on_guider=True)
        return io.NodeOutput(*apply_to_guider(guider, LowMemory(settings, reporter)))


class H3PacksLowVRAM(io.ComfyNode):
    chunking_offer = staticmethod(offer)  # other packs find it here, through the host's list of nodes

    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksLowVRAM",
            display_name="H3 Low VRAM",
            category=MORE,
            description="Samples the same MiniMax H3 clip in less memory, with any sampler node.",
            inputs=[io.Model.Input("model"), _mode("memory_mode"), _chunk_tokens()],
            outputs=[io.Model.Output(), _state()],
        )

    @classmethod
    def execute(cls, model: Any, memory_mode: str = AUTO, chunk_tokens: int = DEFAULT_TOKENS) -> io.NodeOutput:
        check_widgets(cls, locals())
        settings = ChunkSettings(memory_mode, chunk_tokens)
        return io.NodeOutput(*apply_to_model(model, LowMemory(settings, Reporter.for_node(cls))))


class H3PacksChunkReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return reporting_schema(
            node_id="H3PacksChunkReport",
            display_name="H3 Chunk Report",
            category=FOR_OLD_WORKFLOWS,
            description="Shows which memory mode ran, its peak, and what could not be split.",
            inputs=[
                StateSocket.Input("state", tooltip="From H3 Attention Chunking or H3 Low VRAM."),
                io.Latent.Input("latent", tooltip="The sampler's output, so that the report comes after sampling."),
            ],
            outputs=[io.Latent.Output(), io.String.Output(display_name="text")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, state: Any, latent: Any) -> io.NodeOutput:
        text = describe(state)
        Reporter.for_node(cls).show(text)
        return io.NodeOutput(latent, text, ui=ui.PreviewText(text))


ORIGINAL = Original(
    "MiniMaxH3LatentLabAttentionChunking",
    sockets=["guider"],
    widgets=["memory_mode", "requested_memory_mode", "chunk_tokens"],
    outputs=2,
    earlier_layouts=[["chunk_tokens"]],
)


def pack() -> Pack:
    return Pack([H3PacksAttentionChunking, H3PacksLowVRAM, H3PacksChunkReport], {H3PacksAttentionChunking: ORIGINAL})
