"""The memory of the stages around sampling, as upper bounds on what the host's text encoder and VAEs hold."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import host as codecs
from .._common.host import layouts
from .._common.memory.clip import CHANNELS
from .._common.memory.sizes import kernel_in_force
from .._common.memory.tuning import ALLOWANCE
from .._common.model.kernels import FP32, kernel_workspace
from ..tuning import AUDIO_DECODER_CHANNELS
from .lengths import frames_of

_RGB = 3
_VISION_WIDTHS = 12  # a bound on a block of the vision tower: four hidden states, and its MLP twice at under four
PIXELS_A_LATENT, SAMPLES_A_TICK = 16, 800


class Load(NamedTuple):
    """The peak of a stage beside its weights. On a CPU all of it is on the device."""

    device: int
    ram: int = 0

    @classmethod
    def of(cls, device: float, ram: float, on_cpu: bool) -> "Load":
        if on_cpu:
            return cls(math.ceil(ALLOWANCE * (device + ram)))
        return cls(math.ceil(ALLOWANCE * device), math.ceil(ALLOWANCE * ram))


def frame_bytes(shape: Sequence[int]) -> int:
    """Of the decoded frames of a video latent `[..., t, h, w]`, which the host keeps in fp32."""
    frames, height, width = shape[-3:]
    return frames_of(frames) * _RGB * height * width * PIXELS_A_LATENT**2 * FP32


def decodes_in_chunks(vae: Any) -> bool:
    """Whether each finished chunk of frames leaves the device. On ComfyUI 0.30 the whole clip stays there."""
    return bool(getattr(vae.first_stage_model, "comfy_has_chunked_io", False))


def is_tiled(vae: Any) -> bool:
    """The newer decoder takes the whole clip at once."""
    return hasattr(vae.first_stage_model.decoder, "transformer_blocks")


def leaner_decoding(vae: Any) -> str | None:
    """How to decode the same frames in less memory. For H3's own VAE, VAE Decode (Tiled) would run the same code."""
    if not codecs.is_h3_video_vae(vae.first_stage_model):
        return "use VAE Decode (Tiled)"
    if not is_tiled(vae):
        return "use the usual video VAE, which decodes in tiles"
    return None if decodes_in_chunks(vae) else "update ComfyUI, whose tiled decode keeps only a few frames at a time"


def video_decoding(vae: Any, shape: Sequence[int]) -> Load:
    """The usual VAE decodes a few frames at a time, and those tile by tile onto a canvas."""
    network, itemsize, on_cpu = vae.first_stage_model, vae.vae_dtype.itemsize, vae.device.type == "cpu"
    if not is_tiled(vae):
        return Load.of(_untiled(vae, shape), frame_bytes(shape), on_cpu)
    latent_frames, height, width = shape[-3], shape[-2] * network.vae_ratio, shape[-1] * network.vae_ratio
    at_once = 1 if latent_frames == 1 else network.tokens_chunk_size + network.token_overlap
    decoded = codecs.latents_for_a_still(network) if latent_frames == 1 else at_once
    frame, result = _RGB * height * width, frame_bytes(shape)
    canvas = at_once * network.vae_ratio_t * frame * itemsize
    overlap = network.frame_overlap * frame * itemsize * (latent_frames > 1)
    later = latent_frames > at_once  # whether there is a second chunk
    written = min(network.clip_length, frames_of(latent_frames)) * frame

    # While a chunk is decoded, a view still holds the canvas of the one before. Then its frames are blended, in fp32.
    decoding = later * (canvas + overlap) + _tiled(vae, decoded, height, width, canvas)
    finishing = canvas + overlap + written * (itemsize + FP32 * (1 + (on_cpu and itemsize < FP32)))
    latents = 3 * math.prod(shape) * itemsize
    if decodes_in_chunks(vae):
        return Load.of(latents + max(decoding, finishing), result, on_cpu)
    whole = result // FP32 * itemsize
    on_device = latents + max(later * whole + decoding, whole + finishing, whole + result * (itemsize < FP32))
    # The host then copies the frames to RAM, and from there into its result.
    return Load.of(max(on_device, 2 * result), 0, True) if on_cpu else Load.of(on_device, 2 * result, False)


def _untiled(vae: Any, shape: Sequence[int]) -> float:
    """An upper bound: the whole clip's hidden state, a ring of q, k, v and outputs, and the work on a few frames."""
    decoder, itemsize, frame = vae.first_stage_model.decoder, vae.vae_dtype.itemsize, shape[-2] * shape[-1]
    width, inner, few = decoder.x_embedder.out_features, decoder.blocks[0].ff.w2.in_features, decoder.block * frame
    hidden = max(shape[-3] * frame, few) * width * itemsize
    blocks = few * ((4 * decoder.ring + 5) * width + 3 * inner) * itemsize
    pixels = few * (width * itemsize + decoder.proj_out.out_features * (3 * itemsize + 2 * FP32))
    return 3 * math.prod(shape) * itemsize + hidden + max(hidden, blocks, pixels)


def _tiled(vae: Any, latent_frames: int, height: int, width: int, canvas: int) -> float:
    """One chunk: its canvas, the tile in the transformer, the tile before it, and the edges that wait to be blended."""
    network, itemsize = vae.first_stage_model, vae.vae_dtype.itemsize
    (_, (tall, *below), down), (_, (wide, *beside), across) = (network.split_tiles(side) for side in (height, width))
    pixel = latent_frames * network.vae_ratio_t * _RGB * itemsize
    tile = tall * wide * pixel
    columns = 1 + len(beside)
    together = min(columns, codecs.tiles_at_once(network))
    transformer = together * _transformer(vae, latent_frames * tall * wide // network.vae_ratio**2, tile)
    if not below and not beside:
        return max(transformer, tile + canvas)
    # The lower edges of the row above stay until this row is done, and it makes its own unless it is the last.
    edges = (columns * sum(down[:2]) * wide + tall * max(across, default=0)) * pixel
    return canvas + edges + max(tile + transformer, (together + 3) * tile)


def _transformer(vae: Any, patches: int, tile: int) -> float:
    decoder, itemsize = vae.first_stage_model.decoder, vae.vae_dtype.itemsize
    block, rows = decoder.transformer_blocks[0], patches + 1 + decoder.num_register_tokens
    heads, head_dim, inner = block.attn.heads, block.attn.dim_head, block.ff.w2.in_features
    width = rows * heads * head_dim * itemsize
    call = {"heads": heads, "queries": rows, "keys": rows, "head_dim": head_dim, "itemsize": itemsize}
    workspace = kernel_workspace(kernel_in_force(vae.device), **call, on_cpu=vae.device.type == "cpu")
    # The hidden state and its norm, with qkv, the normed q and k and their rotation, or with the gated MLP.
    attending = 7 * width + max(3 * width, width + workspace)
    feeding = 3 * width + 3 * rows * inner * itemsize
    return rows * 2 * head_dim * itemsize + max(attending, feeding, width + tile * (1 + rows / patches))


def audio_decoding(ticks: int, on_cpu: bool, channels: int = AUDIO_DECODER_CHANNELS) -> Load:
    """The host's audio VAE decodes the whole sound at once, in fp32. Each of its seven stages halves `channels`."""
    widest = CHANNELS * ticks * channels * 25 // 4  # values of a tensor in each of the last six stages
    projected = CHANNELS * ticks * 2 * channels
    # A convolution copies its input and output with the channels padded to a vector's length, and the last has few.
    narrow = on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2"
    padding = max(1, (8 if narrow else 16) / (channels >> 7))
    # The stage's input, the sum so far, a block's value and its convolution's output, and two of twice the length.
    filtering = (8 + 3 * padding) * widest
    first_weight = 2 * channels * channels * 7 + 2 * projected  # reordered for the first convolution
    waveform = CHANNELS * ticks * SAMPLES_A_TICK * FP32
    # The waveform is copied twice on its way out, by when the decoder's tensors are gone.
    return Load.of(FP32 * (projected + max(filtering, first_weight)), 2 * waveform * (not on_cpu), on_cpu)


def text_encoding(encoder: Any, rows: int, patches: int, device: torch.device) -> Load:
    """A layer of the language model on `rows` tokens, or of the vision tower on a picture of `patches`.

    The host runs both in fp32, and casts each weight at its use.
    """
    tower = next(module for module in encoder.modules() if hasattr(module, "visual"))
    language, vision, scored = tower.model, tower.visual, codecs.encoder_builds_scores(device)
    config = language.config
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    # The embeddings, a layer's input, sum and norm, three more embeddings of pictures, the mask and the rotation table.
    lasting = rows * ((4 + 3 * bool(patches)) * hidden + rows + 2 * config.head_dim)
    quantised = any(map(layouts.layout_name, language.layers[0].parameters()))
    copies = 3 if quantised else 1  # dequantising goes by way of two more
    feeding = 2 * rows * inner + max(rows * inner, copies * hidden * inner)
    attending = 5 * rows * heads * config.head_dim + 2 * heads * rows**2 * scored
    seeing = patches * (_VISION_WIDTHS * vision.hidden_size + 2 * vision.num_heads * patches * scored)
    return Load.of(FP32 * (lasting + max(feeding, attending, seeing)), FP32 * rows * hidden, device.type == "cpu")


def by_the_host(estimate: float, ram: int, device: torch.device) -> Load:
    """For what runs in convolution libraries, whose workspace only the host's own estimate knows."""
    return Load(int(estimate) + ram) if device.type == "cpu" else Load(int(estimate), ram)
