"""The memory of the stages around sampling, as upper bounds on what the host's text encoder and VAEs hold."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import host as codecs
from .._common.host import layouts
from .._common.memory.sizes import CHANNELS, kernel_in_force
from .._common.model.bounds import FP32, CallSize, kernel_workspace
from ..tuning import AUDIO_DECODER_CHANNELS
from .lengths import frames_of

_RGB = 3
_VISION_WIDTHS = 12  # a bound on a block of the vision tower: four hidden states, and its MLP twice at under four
PIXELS_A_LATENT, SAMPLES_A_TICK = 16, 800


class Load(NamedTuple):
    """The peak of a stage beside its weights, in bytes. On a CPU the two add up."""

    device: float
    ram: float
    host_estimate: float | None = None  # what the host keeps free of weights. None is taken to be enough.


def frame_bytes(shape: Sequence[int]) -> int:
    """Of the decoded frames of a video latent `[..., t, h, w]`, which the host keeps in fp32."""
    frames, height, width = shape[-3:]
    return frames_of(frames) * _RGB * height * width * PIXELS_A_LATENT**2 * FP32


def leaner_decoding(vae: Any) -> str | None:
    """How to decode the same frames in less memory. For H3's own VAE, VAE Decode (Tiled) would run the same code."""
    network = vae.first_stage_model
    if codecs.h3_codec(network) != "video":
        return "use VAE Decode (Tiled)"
    if not hasattr(network.decoder, "transformer_blocks"):
        return "use the usual video VAE, which decodes in tiles"
    return None if _leaves_in_chunks(network) else "update ComfyUI, whose decoding keeps only a few frames at a time"


def reference_encoding(vae: Any, shapes: Sequence[Sequence[int]]) -> Load:
    """It runs in convolution libraries, whose workspace only the host's own estimate knows."""
    pixels = [[1, _RGB, frames_of(t), h * PIXELS_A_LATENT, w * PIXELS_A_LATENT] for t, h, w in shapes]
    frames = [frame_bytes(shape) for shape in shapes]
    # The frames as they were loaded and as they were resized, and two copies of one reference on its way in.
    return Load(max(vae.memory_used_encode(each, vae.vae_dtype) for each in pixels), 2 * sum(frames) + 2 * max(frames))


def video_decoding(vae: Any, shape: Sequence[int]) -> Load:
    """The usual VAE decodes a few frames at a time, and those tile by tile onto a canvas."""
    network, itemsize, on_cpu = vae.first_stage_model, vae.vae_dtype.itemsize, vae.device.type == "cpu"
    estimate, result = vae.memory_used_decode(shape, vae.vae_dtype), frame_bytes(shape)
    if codecs.h3_codec(network) != "video":
        return Load(estimate, 2 * result, estimate)
    latents = 3 * math.prod(shape) * itemsize
    if not hasattr(network.decoder, "transformer_blocks"):
        return Load(latents + _untiled(vae, shape), result, estimate)
    latent_frames, height, width = shape[-3], shape[-2] * network.vae_ratio, shape[-1] * network.vae_ratio
    at_once = network.tokens_chunk_size + network.token_overlap
    decoded, frame = at_once if latent_frames > 1 else codecs.latents_for_a_still(network), _RGB * height * width
    canvas = (decoded * network.vae_ratio_t + network.frame_overlap * (latent_frames > 1)) * frame * itemsize
    later = latent_frames > at_once  # whether there is a second chunk

    # While a chunk is decoded, a view still holds the canvas of the one before.
    decoding = (1 + later) * canvas + _tiles(vae, decoded, height, width)
    if _leaves_in_chunks(network):  # each is blended, and then finished in fp32
        written = min(network.clip_length, frames_of(latent_frames)) * frame
        finishing = canvas + written * (itemsize + FP32 * (1 + (on_cpu and itemsize < FP32)))
        return Load(latents + max(decoding, finishing), result, estimate)
    frames = result // FP32 * itemsize
    whole = latents + max(later * frames + decoding, frames + max(canvas, result * (itemsize < FP32)))
    # The host then copies the frames to RAM, and from there into its result.
    return Load(whole, max(0, 2 * result - whole * on_cpu), estimate)


def _leaves_in_chunks(network: Any) -> bool:
    """Whether each finished chunk of frames leaves the device. On ComfyUI 0.30 the whole clip stays there."""
    return bool(getattr(network, "comfy_has_chunked_io", False))


def _untiled(vae: Any, shape: Sequence[int]) -> float:
    """The newer decoder holds the whole clip's hidden state, a ring of q, k, v and outputs, and a few frames' work."""
    decoder, itemsize, frame = vae.first_stage_model.decoder, vae.vae_dtype.itemsize, shape[-2] * shape[-1]
    width, inner, few = decoder.x_embedder.out_features, decoder.blocks[0].ff.w2.in_features, decoder.block * frame
    hidden = max(shape[-3] * frame, few) * width * itemsize
    blocks = few * ((4 * decoder.ring + 5) * width + 3 * inner) * itemsize
    pixels = few * (width * itemsize + decoder.proj_out.out_features * (3 * itemsize + 2 * FP32))
    return hidden + max(hidden, blocks, pixels)


def _tiles(vae: Any, latent_frames: int, height: int, width: int) -> float:
    """Beside a chunk's canvas: the tiles in the transformer, the one before, and the edges that wait to be blended."""
    network, itemsize = vae.first_stage_model, vae.vae_dtype.itemsize
    (_, (tall, *_), down), (_, (wide, *beside), across) = (network.split_tiles(side) for side in (height, width))
    pixel, columns = latent_frames * network.vae_ratio_t * _RGB * itemsize, 1 + len(beside)
    tile, together = tall * wide * pixel, min(columns, codecs.tiles_at_once(network))
    block, patches = network.decoder.transformer_blocks[0], latent_frames * tall * wide // network.vae_ratio**2
    rows = patches + 1 + network.decoder.num_register_tokens
    call = CallSize(block.attn.heads, rows, rows, block.attn.dim_head, itemsize)
    hidden, workspace = call.query_bytes, kernel_workspace(kernel_in_force(vae.device), call)
    # The hidden state and its norm, with qkv and its rotation, or with the gated MLP, or on its way to pixels.
    feeding = 3 * hidden + 3 * rows * block.ff.w2.in_features * itemsize
    transformer = together * max(8 * hidden + max(2 * hidden, workspace), feeding, 2 * (hidden + tile * rows / patches))
    if not down and not across:  # the canvas is then made after the one tile
        return transformer - tile
    # The lower edges of the row above stay until this row is done, and it makes its own unless it is the last.
    edges = (columns * sum(down[:2]) * wide + tall * max(across, default=0)) * pixel
    return edges + max(tile + transformer, (together + 3) * tile)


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
    return Load(FP32 * (projected + max(filtering, first_weight)), 2 * waveform * (not on_cpu))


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
    # The host estimates nothing for this encoder, and so fills the card with its weights.
    estimate = None if hasattr(encoder, "memory_estimation_function") else 0
    return Load(FP32 * (lasting + max(feeding, attending, seeing)), FP32 * rows * hidden, estimate)
