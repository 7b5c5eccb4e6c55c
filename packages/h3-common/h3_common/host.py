"""Everything that depends on which ComfyUI is running. It tests for features, never for version numbers.

ComfyUI is imported at the point of use, so that the modules around this one load without it.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Options = dict[str, Any]  # the host's `transformer_options`
PREFETCH_FLAG = "prefetch_dynamic_vbars"


def h3_class() -> type:
    from comfy.ldm.minimax.model import MiniMaxH3Model

    return MiniMaxH3Model


def sigma_shifts(net: Any, options: Options) -> tuple[float, float]:
    """The video's and the audio's shift, as the model will read them."""
    return (
        float(options.get("minimax_h3_sigma_shift_video", net.sigma_shift_video)),
        float(options.get("minimax_h3_sigma_shift_audio", net.sigma_shift_audio)),
    )


@contextmanager
def prefetched(block: Any, device: torch.device) -> Iterator[None]:
    """Stream one block's weights through the host's Dynamic VRAM queue.

    The host's queue fetches a block when it is popped and never looks further, so a queue for each block
    issues the same transfers in the same order, and nobody has to know ahead which blocks will run.
    """
    from comfy.model_prefetch import make_prefetch_queue, prefetch_queue_pop

    queue = make_prefetch_queue([block], device, {PREFETCH_FLAG: True})
    prefetch_queue_pop(queue, device, block)
    try:
        yield
    finally:
        prefetch_queue_pop(queue, device, None)


@contextmanager
def without_malloc_graph() -> Iterator[None]:
    """Turn off, with the host's own switch, the recording of allocations that hosts from 0.35 make of a model call.

    A recorded step that allocates differently, or keeps a tensor, can crash the process, and pausing is not enough.
    """
    from comfy.cli_args import args

    if not hasattr(args, "disable_comfy_compiler"):
        yield
        return
    before, args.disable_comfy_compiler = args.disable_comfy_compiler, True
    try:
        yield
    finally:
        args.disable_comfy_compiler = before


def attention_function(name: str) -> Any | None:
    """One of the host's attention functions, or None if this host lacks it."""
    from comfy.ldm.modules import attention

    return vars(attention).get(name)


def default_attention() -> Any:
    """The function that H3's blocks call. It hands over to an override, if their options hold one."""
    from comfy.ldm.minimax import model

    return model.optimized_attention


def versions() -> dict[str, str]:
    """Of torch, comfy-kitchen and ComfyUI. For reports, never for decisions."""
    # Kitchen has no `__version__`, and the registry's scanner flags the standard way to ask an installer.
    kitchen = sys.modules.get("comfy_kitchen")
    records = sorted(Path(kitchen.__path__[0]).parent.glob("comfy_kitchen-*.dist-info")) if kitchen else []
    return {
        "torch": str(torch.__version__),
        "comfy-kitchen": records[-1].stem.partition("-")[2] if records else "unknown",
        "ComfyUI": comfyui_version(),
    }


def spare_vram(device: torch.device) -> int:
    """Free bytes on `device` beyond the host's reserve and its minimum for inference. No weight is counted as free."""
    import comfy.model_management as management

    return int(management.get_free_memory(device) - management.minimum_inference_memory())


def pin(tensor: Tensor) -> bool:
    """Page-lock a CPU tensor within the host's budget. It may decline."""
    import comfy.model_management

    return bool(comfy.model_management.pin_memory(tensor))


def unpin(tensor: Tensor) -> None:
    import comfy.model_management

    comfy.model_management.unpin_memory(tensor)


def prompt_server() -> Any | None:
    """The running server, or None in a plain script."""
    # Importing `server` in a script would pull in the whole application.
    module = sys.modules.get("server")
    return getattr(getattr(module, "PromptServer", None), "instance", None)


def serve_scripts(name: str, folder: Path) -> None:
    """Have the front end load the scripts in `folder`, unless that name is taken. Without a server there is none."""
    if prompt_server() is not None:
        import nodes

        nodes.EXTENSION_WEB_DIRS.setdefault(name, str(folder))


def comfyui_version() -> str:
    """For reports only."""
    import comfyui_version

    return str(comfyui_version.__version__)


def audio_velocity_gain(sigma: float, video_shift: float, audio_shift: float) -> float:
    """What the model has multiplied audio's own velocity by: dσ_audio/dσ_video on 0.30, and nothing later."""
    from comfy.ldm.minimax import model

    if hasattr(model, "time_shift_slope"):
        return float(model.time_shift_slope(sigma, video_shift, audio_shift))
    return 1.0


def attention_builds_scores(device: torch.device) -> bool:
    """Whether the host's chosen attention holds a `[queries, keys]` matrix for each head, as no fused kernel does."""
    from comfy.ldm.modules import attention

    unfused = (attention.attention_basic, attention.attention_split, attention.attention_sub_quad)
    return attention.optimized_attention in unfused or device.type == "mps"


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Call the host's attention on `[1, heads, rows, head_dim]` as the module `attn` does, for any number of heads."""
    from comfy.ldm.minimax import model

    inputs = [q, k, v]
    if hasattr(model, "AttentionTensorContainer"):
        inputs = [model.AttentionTensorContainer(tensor) for tensor in inputs]
    preferred = {"preferred_attention": attn.comfy_attention} if hasattr(attn, "comfy_attention") else {}
    return model.optimized_attention(
        *inputs, q.shape[1], mask=None, skip_reshape=True, transformer_options=options, **preferred
    )


def prefers_attention(net: Any) -> bool:
    """Whether the checkpoint names an attention kernel for a block. Any override turns that kernel off."""
    hints = (module.comfy_attention for module in net.blocks.modules() if hasattr(module, "comfy_attention"))
    return any(hint.function is not None for hint in hints)


def attention_is_sub_quadratic() -> bool:
    from comfy.ldm.modules import attention

    return attention.optimized_attention is attention.attention_sub_quad


def free_memory(device: torch.device) -> int:
    import comfy.model_management

    return int(comfy.model_management.get_free_memory(device))


def kitchen_is_eager(device: torch.device) -> bool:
    """Whether kitchen falls back on plain torch. The host disables its CUDA kernels under a torch older than cu130."""
    from comfy.quant_ops import ck

    return device.type != "cuda" or not any(map(ck.registry.is_available, ("cuda", "hip", "triton")))


def clones_v() -> bool:
    """Whether H3's attention copies V out of the fused qkv. 0.32 began to, and later hosts no longer do."""
    from comfy.ldm.minimax.model import Attention

    return "clone" in Attention.forward.__code__.co_names


def rescales_audio() -> bool:
    """Whether the model takes audio off the video's schedule, in a copy, as it does from 0.31."""
    from comfy.ldm.minimax import model

    return not hasattr(model, "time_shift_slope")


def keyframe_rows(keyframe: dict[str, Any], frame_rows: int) -> tuple[int, int]:
    """The video and the audio rows that the host's layout gives a keyframe, in a clip of `frame_rows` a frame."""
    from comfy.ldm.minimax.model import PackedLayout

    reads = PackedLayout.__init__.__code__.co_consts
    if "cond_audio" not in reads:  # before 0.33 a keyframe is one silent frame
        return frame_rows, 0
    video, audio = keyframe.get("latent"), keyframe.get("audio_latent")
    if video is not None and "latent_y" in reads:  # later it may cover only a part of the frame
        frame_rows = min(frame_rows, (video.shape[3] // 2) * (video.shape[4] // 2))
    return 0 if video is None else video.shape[2] * frame_rows, 0 if audio is None else 2 * audio.shape[-1]


def aimdo() -> Any | None:
    """comfy-aimdo's `control` module while Dynamic VRAM is on, or else None."""
    import comfy.memory_management
    from comfy_aimdo import control

    return control if comfy.memory_management.aimdo_enabled and control.lib is not None else None


def aimdo_headroom(control: Any) -> int | None:
    """Before 0.5.3 there is no getter, and only the Linux library exports the variable."""
    if hasattr(control, "get_simple_vram_headroom"):
        return int(control.get_simple_vram_headroom())
    if isinstance(control.lib, ctypes.CDLL) and hasattr(control.lib, "simple_vram_headroom"):
        return ctypes.c_int64.in_dll(control.lib, "simple_vram_headroom").value
    return None


def aimdo_headroom_at_launch() -> int:
    """What the host's main.py gave it, or else aimdo's own default."""
    from comfy.cli_args import args

    return 256 * 2**20 if args.reserve_vram is None else int(args.reserve_vram * 2**30)


def set_aimdo_headroom(control: Any, count: int) -> None:
    (control if hasattr(control, "set_simple_vram_headroom") else control.lib).set_simple_vram_headroom(count)
