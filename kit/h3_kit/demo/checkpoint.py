"""Tell from a file's header alone whether it is an H3 checkpoint, before a server starts or 20 GB are read."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..host import UsageError

_WAY_OUT = "Name an H3 file from models/diffusion_models, or leave --checkpoint out to use the miniature."
_SUFFIXES = (".safetensors", ".sft")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    blocks: int
    hidden: int
    text_width: int


def examine(path: Path) -> Checkpoint:
    def refuse(cause: str) -> UsageError:
        return UsageError(f"The checkpoint {path} {cause}. {_WAY_OUT}")

    try:
        if not path.is_file():
            raise refuse("is a folder" if path.is_dir() else "does not exist")
        if path.suffix.lower() not in _SUFFIXES:
            raise refuse("is not a .safetensors file")
        with path.open("rb") as raw:
            if not raw.read(1):
                raise refuse("is empty")
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118  (not a dict)
    except OSError as error:
        raise refuse(f"cannot be read: {error.strerror or error}") from None
    except SafetensorError as error:
        raise refuse(f"is cut short, as by a broken download, or is not in safetensors format ({error})") from None

    first = next((name for name in shapes if name.endswith("video_patch_proj.weight")), None)
    if first is None:
        lora = any(mark in name.lower() for name in shapes for mark in ("lora", "lokr_", "hada_"))
        raise refuse("is a LoRA, not a whole MiniMax H3 model" if lora else "is not a MiniMax H3 diffusion model")
    prefix = first.removesuffix("video_patch_proj.weight")
    for name in (
        "video_patch_proj",
        "audio_patch_proj",
        "condition_proj",
        "blocks.0.attn.qkv_proj",
        "final_layer.video_out",
    ):
        if len(shapes.get(f"{prefix}{name}.weight", ())) != 2:
            raise refuse(f"is not a whole MiniMax H3 model: it lacks the matrix {name}.weight")
    blocks = {name.removeprefix(prefix).split(".")[1] for name in shapes if name.startswith(f"{prefix}blocks.")}
    return Checkpoint(path, len(blocks), shapes[first][0], shapes[f"{prefix}condition_proj.weight"][1])
