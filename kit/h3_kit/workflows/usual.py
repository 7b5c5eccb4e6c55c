"""The usual H3 graph in API format, with stand-ins for the text encoder and the VAEs, and a meter on the guider."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import miniature
from ..miniature import clips
from . import Prompt

FPS = 24


class Size(NamedTuple):
    width: int
    height: int
    length: int  # frames

    def __str__(self) -> str:
        return f"{self.width}×{self.height}, {self.length} frames"


def node(class_type: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}


# Each pack's model node, by the id that it has in the graph. All at their defaults, but for the memory mode.
PATCHES = {
    "h3-cache": node(
        "H3PacksCache",
        reuse_threshold=0.05,
        start_percent=0.1,
        end_percent=0.9,
        max_steps=2,
        device="auto",
        verbose=False,
        reuse="forecast",
    ),
    "h3-block-cache": node("H3PacksBlockCache", profile="auto", cache_device="auto"),
    "h3-attn-chunk": node("H3PacksLowVRAM", memory_mode="low_vram", chunk_tokens=8192),
    "h3-strict-backend": node("H3PacksStrictAttention", mode="pytorch"),
    "h3-residency": node("H3PacksApplyPolicy", vram_policy=["plan", 0]),
}


@dataclass(frozen=True)
class Graph:
    checkpoint: str = miniature.checkpoint().name
    text_width: int = clips.TEXT_DIM
    text: str = "red right middle"
    size: Size = Size(128, 128, 5)  # noqa: RUF009  (a tuple)
    seed: int = 0
    steps: int = 20
    sampler: str = "res_multistep"
    lora: str | None = None
    packs: tuple[str, ...] = ()  # keys of PATCHES, in wiring order
    weigh: bool = False  # measure the peak memory of the last model call
    resumable: bool = False  # with H3 Resume in place of the meter, which has ComfyUI sample every time

    def prompt(self) -> Prompt:
        """Its node "latent" saves the result."""
        made = {"unet": node("UNETLoader", unet_name=self.checkpoint, weight_dtype="default")}
        model = ["unet", 0]
        if self.lora:
            made["lora"] = node("LoraLoaderModelOnly", model=model, lora_name=self.lora, strength_model=1.0)
            model = ["lora", 0]
        made["sigmas"] = node("BasicScheduler", model=model, scheduler="simple", steps=self.steps, denoise=1.0)
        for pack in self.packs:
            if pack == "h3-residency":
                sizes = {"model": model, "conditioning": ["text", 0], "latent": ["text", 1]}
                made["plan"] = node("H3PacksResidencyStrategy", strategy="auto", policy_epoch=0, **sizes)
                made["plan json"] = node("PreviewAny", source=["plan", 3])
            made[pack] = node(PATCHES[pack]["class_type"], model=model, **PATCHES[pack]["inputs"])
            model = [pack, 0]
        if self.resumable:
            made["resume"] = node("H3PacksResume", model=model, keep_gib=10.0)
            model = ["resume", 0]
        else:
            made["meter"] = node("H3KitMeter", guider=["guider", 0], memory=self.weigh)
        return made | {
            "clip": node("H3KitTextEncoder", width=self.text_width),
            "vae": node("H3KitVAE", kind="video"),
            "text": node(
                "MiniMaxH3ImageToVideo", clip=["clip", 0], vae=["vae", 0], prompt=self.text, **self.size._asdict()
            ),
            "guider": node("BasicGuider", model=model, conditioning=["text", 0]),
            "noise": node("RandomNoise", noise_seed=self.seed),
            "solver": node("KSamplerSelect", sampler_name=self.sampler),
            "sample": node(
                "SamplerCustomAdvanced",
                noise=["noise", 0],
                guider=["guider" if self.resumable else "meter", 0],
                sampler=["solver", 0],
                sigmas=["sigmas", 0],
                latent_image=["text", 1],
            ),
            "latent": node("H3KitSaveLatent", latent=["sample", 0]),
        }


def filmed(prompt: Prompt, decodable: bool) -> Prompt:
    """With a node "film" that saves the clip: with sound if the latents are the miniature's, else a silent preview."""
    sound = {
        "audio vae": node("H3KitVAE", kind="audio"),
        "sound": node("VAEDecodeAudio", samples=["sample", 0], vae=["audio vae", 0]),
    }
    return {
        **prompt,
        **(sound if decodable else {}),
        "video vae": node("H3KitVAE", kind="video" if decodable else "preview"),
        "frames": node("VAEDecode", samples=["sample", 0], vae=["video vae", 0]),
        "video": node("CreateVideo", images=["frames", 0], fps=FPS, **({"audio": ["sound", 0]} if decodable else {})),
        "film": node("SaveVideo", video=["video", 0], filename_prefix="demo", format="auto", codec="auto"),
    }
