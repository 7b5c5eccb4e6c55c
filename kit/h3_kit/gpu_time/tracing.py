"""Sample at real size on the recorder, with the real host and the real nodes."""

import functools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch import Tensor

from .. import card, quantised, real_size, sampling, summaries, weights
from ..miniature import clips
from ..sampling import Clip, Job, Shape
from . import hollow, sage
from .answers import Answers
from .cards import RTX_4090, Gpu
from .recorder import RECORDER, CardEvent
from .timeline import BLOCKS, GIB, Clock, Trace, Wait, at_full_depth, real_blocks

_CHECKPOINT = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}  # the usual one


def trace(
    wire: Callable[[Any], Any] = lambda model: model,
    job: Job | None = None,
    gpu: Gpu = RTX_4090,
    *,
    blocks: int = 6,
    attention: str = "sage",
    answers: Answers | None = None,
    make_guider: Callable[[Any, Job], Any] = sampling.guider,
) -> Trace:
    """Sample `job` with the MODEL that `wire` makes of real-size H3 in int8. Too large a job runs out of memory.

    Only `blocks` blocks are traced, and each inner one stands for its neighbours. Take all 50 where a node treats
    blocks differently by their number, or weighs the model against the card. `attention` is the host's own choice:
    "sage" or "pytorch".
    """
    if blocks < 3 or (BLOCKS - 2) % (blocks - 2):
        raise ValueError(f"{blocks} blocks cannot stand for {BLOCKS}. Take 3, 4, 5, 6, 8, 10, 14, 18, 26 or 50.")
    recorder, job = RECORDER, job or Job(shape=sampling.REAL_CLIPS["1344×768, 124 frames"], steps=8)
    with patch.object(card, "CARD", recorder), card.plugged_in(), torch.inference_mode(), recorder.operations:
        model = _model(blocks)
        with _as_on_a_gpu(gpu, attention), summaries.collected() as said:
            recorder.begin(Clock(gpu), answers or Answers())
            job = replace(job, start=_latents(job.shape), add_noise=False)
            guider = make_guider(wire(model), job)
            recorder.begin(Clock(gpu), answers or Answers())  # What a node tries when it is wired is not in the run.
            before = recorder.used
            sampling.sample_guider(guider, job)
    events = list(at_full_depth(recorder.events, blocks))
    block = model.model.diffusion_model.blocks[0]
    block_bytes = sum(each.numel() * (1 if hasattr(each, "_qdata") else each.itemsize) for each in block.parameters())
    return Trace(events, gpu, recorder.peak - before, block_bytes, said)


def with_references(job: Job, *sizes: tuple[int, int, int]) -> Job:
    """The job with references of these widths, heights and frames. One frame is a picture."""
    made = []
    for size in sizes:
        shape = real_size.shape(*size)
        video, audio = _latents(shape if size[2] > 1 else shape._replace(frames=1))
        made.append(real_size.reference(*size) | {"latent": video} | ({"audio_latent": audio} if size[2] > 1 else {}))
    return replace(job, conditions=job.conditions | {"minimax_refs": made})


def _latents(shape: Shape) -> Clip:
    video = 1, clips.VIDEO_CHANNELS, shape.frames, shape.height, shape.width
    return Clip(hollow.make(video, torch.float32, 0.0), torch.zeros(1, clips.AUDIO_CHANNELS, 2, shape.ticks))


@functools.cache
def _model(blocks: int) -> Any:
    """Through the host's own loader. Its weights count as being on the card, and take none of its memory."""
    import comfy.ops
    from comfy.ldm.minimax.model import MiniMaxH3Model

    form = {"time_embed_dim": 8, "adaln_curve_grid": 1025, "text_dim": clips.TEXT_DIM, "num_layers": blocks}
    shapes = MiniMaxH3Model(**form, dtype=torch.bfloat16, device="meta", operations=comfy.ops.manual_cast).state_dict()
    state: dict[str, Tensor] = {}
    for key, like in shapes.items():
        layer = key.removesuffix(".weight")
        if layer.startswith("blocks.") and layer.endswith(quantised.PROJECTIONS):
            state[key] = hollow.make(like.shape, torch.int8, 1)
            state[f"{key}_scale"] = hollow.make((len(like), 1), torch.float32, 1 / like.shape[1])
            state[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(_CHECKPOINT).encode()), dtype=torch.uint8)
        else:
            state[key] = hollow.make(like.shape, like.dtype, 1 / like.shape[1] if like.ndim > 1 else 1.0)
    model, recorder = weights.from_state(state, torch.bfloat16), RECORDER
    net, model.offload_device = model.model.diffusion_model, model.load_device
    for tensor in (*net.parameters(), *net.buffers()):
        recorder.take(tensor, counted=False)
    for index, block in enumerate(net.blocks):  # Whoever runs a block projects its modulation first.
        stands_for = real_blocks(index, blocks)
        enter = functools.partial(recorder.enter_block, index, stands_for[len(stands_for) // 2])
        block.adaln_proj.register_forward_pre_hook(lambda *_, enter=enter: enter())
    net.final_layer.adaln_proj.register_forward_pre_hook(lambda *_: recorder.enter_block(None))
    return model


@contextmanager
def _as_on_a_gpu(gpu: Gpu, attention: str) -> Iterator[None]:
    """Kitchen has its kernels, Dynamic VRAM is on, there is RAM enough, and the clock is the modelled one."""
    import comfy.ldm.minimax.model
    import comfy.ldm.modules.attention
    import comfy.model_management as management
    from comfy.model_patcher import ModelPatcher
    from comfy.quant_ops import ck

    def load(models: list[Any], *_: Any, **__: Any) -> None:
        for model in models:
            model.patch_model(load_weights=False)
            stack.callback(model.unpatch_model, unpatch_weights=False)

    recorder, backends = RECORDER, comfy.ldm.modules.attention
    ram = psutil.virtual_memory()._replace(total=64 * GIB, available=48 * GIB)
    properties = torch.cuda.get_device_properties(0)
    properties.multi_processor_count, properties.total_memory = gpu.multiprocessors, int(gpu.gib * GIB)
    function = getattr(backends, f"attention_{attention}")
    stand_ins: list[tuple[Any, str, Any]] = [
        (comfy.ldm.minimax.model, "optimized_attention", function),
        (backends, "optimized_attention", function),
        (backends, "sageattn", sage.sageattn),
        (management, "load_models_gpu", load),
        (management, "NUM_STREAMS", 0),  # The timeline moves the weights.
        (ModelPatcher, "is_dynamic", lambda _: True),
        (ck.registry, "is_available", lambda backend: backend in ("cuda", "eager")),
        (ck.registry, "get_capable_backend", lambda *_, **__: "cuda"),
        (ck.registry, "get_implementation", functools.partial(_implementation, ck.registry.get_implementation)),
        (ck, "sol_attn_is_available", lambda *_, **__: True),
        (ck, "int8_attention_is_available", lambda *_, **__: False),  # Sage stands for it.
        (torch.cuda, "synchronize", lambda *_: recorder.note(Wait())),
        (torch.cuda, "Event", functools.partial(CardEvent, recorder)),
        (torch.cuda, "get_device_name", lambda *_: gpu.name),
        (torch.cuda, "get_device_properties", lambda *_: properties),
        (recorder, "capacity", int(gpu.gib * GIB)),
        (logging.getLogger("h3_packs"), "propagate", False),  # The trace keeps what the nodes say.
        (psutil, "virtual_memory", lambda: ram),
        (time, "perf_counter", recorder.now),
    ]
    with ExitStack() as stack:
        for holder, name, value in stand_ins:
            stack.enter_context(patch.object(holder, name, value, create=True))
        stack.enter_context(patch.dict(backends.REGISTERED_ATTENTION_FUNCTIONS, sage=backends.attention_sage))
        installed = sys.modules.get("sageattention")  # `patch.dict` would also forget what is imported meanwhile
        sys.modules["sageattention"] = sage
        if installed:
            stack.callback(sys.modules.update, sageattention=installed)
        else:
            stack.callback(sys.modules.pop, "sageattention")
        yield


def _implementation(find: Any, name: str, **_: Any) -> Any:
    """Kitchen calls the backend of its int8 linear directly, and the recorder must see that as one operation."""
    from comfy_kitchen.backends.eager.quantization import DTYPE_TO_CODE

    def int8_linear(out_dtype: torch.dtype, **arguments: Any) -> Any:
        return torch.ops.comfy_kitchen.int8_linear(output_dtype_code=DTYPE_TO_CODE[out_dtype], **arguments)

    return int8_linear if name == "int8_linear" else find(name, backend="eager")
