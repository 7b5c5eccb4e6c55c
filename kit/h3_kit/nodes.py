"""Nodes for the demo and the server tests: stand-ins for the text encoder and the VAEs, and instruments."""

import uuid
from fractions import Fraction
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import InputImpl, Types, io
from safetensors.torch import save_file

from h3_common.node.extension import Pack

from . import codecs, dual_clock, meter
from .miniature import clips, stand_ins

CATEGORY = "h3-packs/miniature"


class H3KitTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitTextEncoder",
            display_name="Miniature Text Encoder",
            category=CATEGORY,
            description=f"Stands in for Load CLIP, with seeded embeddings. {clips.VOCABULARY}",
            inputs=[io.Int.Input("width", default=clips.TEXT_DIM, min=1, max=65536, tooltip="The model's text width.")],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(cls, width: int) -> io.NodeOutput:
        return io.NodeOutput(stand_ins.TextEncoder(width))


class H3KitFixedText(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitFixedText",
            display_name="Miniature Fixed Text",
            category=CATEGORY,
            description=f"Stands in for Load CLIP, and reads this text in place of any other. {clips.VOCABULARY}",
            inputs=[io.String.Input("text", default=str(clips.PROMPTS[0]))],
            outputs=[io.Clip.Output()],
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, text: str) -> io.NodeOutput:
        return io.NodeOutput(stand_ins.FixedText(clips.TEXT_DIM, clips.parse(text)))


class H3KitPicture(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitPicture",
            display_name="Miniature Picture",
            category=CATEGORY,
            description=f"Stands in for Load Image, with a picture like the miniature's clips. {clips.VOCABULARY}",
            inputs=[io.String.Input("text", default=str(clips.PROMPTS[0]))],
            outputs=[io.Image.Output()],
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, text: str) -> io.NodeOutput:
        return io.NodeOutput(stand_ins.still(clips.parse(text)))


class H3KitVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitVideo",
            display_name="Miniature Video",
            category=CATEGORY,
            description=f"Stands in for Load Video, with five equal frames and no sound. {clips.VOCABULARY}",
            inputs=[io.String.Input("text", default=str(clips.PROMPTS[0]))],
            outputs=[io.Video.Output()],
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, text: str) -> io.NodeOutput:
        frames = stand_ins.still(clips.parse(text)).repeat(5, 1, 1, 1)
        return io.NodeOutput(InputImpl.VideoFromComponents(Types.VideoComponents(frames, Fraction(24))))


class H3KitDualClockEuler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitDualClockEuler",
            display_name="H3 Kit Dual-Clock Euler",
            category=CATEGORY,
            description="Euler with the audio on its own sigmas. Use the sampler with the model that comes out here.",
            inputs=[io.Model.Input("model"), io.Latent.Input("latent")],
            outputs=[io.Sampler.Output(), io.Model.Output()],
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, model: Any, latent: dict[str, Any]) -> io.NodeOutput:
        model, sampler = dual_clock.prepare(model, latent)
        return io.NodeOutput(sampler, model)


class H3KitVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitVAE",
            display_name="Miniature VAE",
            category=CATEGORY,
            description="Stands in for Load VAE. Only video encodes. preview shows real H3's latents roughly.",
            inputs=[io.Combo.Input("kind", options=list(stand_ins.DECODERS), default="video")],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def execute(cls, kind: str) -> io.NodeOutput:
        return io.NodeOutput(stand_ins.DECODERS[kind])


class H3KitPlannedTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitPlannedTextEncoder",
            display_name="Text Encoder to Plan With",
            category=CATEGORY,
            description="A narrow text encoder of H3's class, for the planner's bar. Its answers are the miniature's.",
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        clip, answers = codecs.text_encoder(), stand_ins.TextEncoder(clips.TEXT_DIM)
        clip.tokenize, clip.encode_from_tokens_scheduled = answers.tokenize, answers.encode_from_tokens_scheduled
        return io.NodeOutput(clip)


class H3KitPlannedVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitPlannedVAE",
            display_name="Video VAE to Plan With",
            category=CATEGORY,
            description="A narrow video VAE of H3's class, for the planner's bars. Its weights are random.",
            outputs=[io.Vae.Output()],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(codecs.video_vae())


class H3KitMeter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitMeter",
            display_name="H3 Kit Meter",
            category=CATEGORY,
            description="Sends the client the evaluations and seconds of each run.",
            inputs=[
                io.Guider.Input("guider"),
                io.Boolean.Input("memory", default=False, tooltip="Also a model call's peak. It slows a CPU."),
                io.Boolean.Input(
                    "processor_time", default=False, optional=True, tooltip="On a CPU, do not count time spent waiting."
                ),
            ],
            outputs=[io.Guider.Output()],
            is_dev_only=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # A reading needs a run. This never equals the last, as `math.nan` would, by identity.

    @classmethod
    def execute(cls, guider: Any, memory: bool, processor_time: bool = False) -> io.NodeOutput:
        return io.NodeOutput(meter.attach(guider, memory, processor_time))


class H3KitSaveLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KitSaveLatent",
            display_name="H3 Kit Save Latent",
            category=CATEGORY,
            description="Saves both streams to the temporary folder. Save Latent cannot save an H3 latent.",
            inputs=[io.Latent.Input("latent")],
            is_output_node=True,
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, latent: dict[str, Any]) -> io.NodeOutput:
        path = Path(folder_paths.get_temp_directory(), f"{uuid.uuid4().hex}.safetensors")
        path.parent.mkdir(exist_ok=True)
        video, audio = (stream.cpu().clone().contiguous() for stream in latent["samples"].unbind())
        save_file({"video": video, "audio": audio}, path)
        return io.NodeOutput(ui={"latents": [{"filename": path.name, "subfolder": "", "type": "temp"}]})


def comfy_entrypoint() -> Pack:
    stand_in_nodes = [H3KitTextEncoder, H3KitFixedText, H3KitPicture, H3KitVideo, H3KitVAE, H3KitDualClockEuler]
    return Pack([*stand_in_nodes, H3KitPlannedTextEncoder, H3KitPlannedVAE, H3KitMeter, H3KitSaveLatent], {})
