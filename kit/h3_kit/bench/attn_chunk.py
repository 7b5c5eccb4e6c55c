"""h3-attn-chunk: the peak and the speed of one model call, under the patches and formats that people use."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from h3_common.memory.sizes import Sizes
from h3_common.memory.tuning import ALLOWANCE
from h3_common.run.declarations import declared

from .. import foreign, gpu_time, host, memory, prefetch, quantised, server, weights
from ..sampling import REAL_CLIPS, Clip, Job, Shape
from ..workflows.usual import Graph, Size
from . import Settings, device, device_name, table
from .model_call import peak_and_seconds, widths

MODES = ("normal", "low_vram", "ultra_low_vram")


class Case(NamedTuple):
    name: str
    patch: Callable[[Any], Any] = lambda model: model
    form: str | None = None  # of `quantised.FORMATS`
    dynamic: bool = False  # under the kit's Dynamic VRAM on a CPU, with no weight resident


def _idle_attention(_attn: Any, x: Tensor, **_: Any) -> Tensor:
    return x


CASES = (
    Case("Nothing"),
    Case("Bypass LoRA", foreign.bypass_lora),
    Case("Bypass LoRA of the Turbo loader's kind", partial(foreign.bypass_lora, kind="in place")),
    Case("Bypass LoHa", partial(foreign.bypass_lora, kind="loha")),
    Case("Bypass LoKr", partial(foreign.bypass_lora, kind="lokr")),
    Case("An attention override, left whole", foreign.attention_override),
    Case("Control block", foreign.control_block),
    Case("Own attention that allocates nothing", partial(foreign.own_attention, attention=_idle_attention)),
    Case("attn.forward replaced", foreign.replaced_attention),
    Case("attn.forward replaced, bypass LoRA", lambda model: foreign.replaced_attention(foreign.bypass_lora(model))),
    Case("Dynamic VRAM, merged LoRA", foreign.lora, dynamic=True),
    Case("int8", form="int8 convrot"),
    Case("W4A8", form="w4a8"),
    Case("W6A8", form="w6a8"),
    Case("fp8", form="fp8"),
)


def run(settings: Settings) -> None:
    size, shape = (weights.SMALL, Shape(2, 32, 32, 14)) if settings.quick else (weights.QUARTER, Shape(20, 40, 40, 140))
    state = weights.build(size, 1).state_dict()
    cases = [case for case in CASES if not case.dynamic or device().type == "cpu"]
    title = f"Random weights of width {size.hidden}, fp32, one block, chunk_tokens 256"
    compare(title, state, torch.float32, shape, cases[:2] if settings.quick else cases, MODES[1:2], 256)
    print(f"\nThe replaced attn.forward allocates {attention_widths(state, shape):.2f} widths a row by itself.")
    table(
        "Real H3 in bf16 on a GPU, chunk_tokens 8192: GiB of activations. Computed, not measured.",
        ("Clip", "Rows", *MODES),
        _computed(weights.from_state(state)),
    )
    table(
        "Real H3 in int8: time beyond stock's, by the room for one model call in hidden widths a row. Modelled.",
        ("Rows", "Attention", "Room", "Cuts", "Launches a block", *(gpu.name for gpu in gpu_time.GPUS)),
        modelled(settings.quick),
    )
    if device().type != "cuda":
        print("\nNo GPU: the full width, ultra_low_vram and the real Dynamic VRAM are not measured.")
    elif not settings.quick:
        state, title = weights.build(weights.FULL, 2).state_dict(), "Full-width random weights, bf16, two blocks"
        # On the longer clip stock's int8 fc1 overflows, and the patches outgrow most cards.
        for shape, some in zip(list(REAL_CLIPS.values())[1:], (cases, cases[:1]), strict=True):
            compare(f"{title}, chunk_tokens 8192", state, torch.bfloat16, shape, some, MODES[1:], 8192)
        on_the_server(title, state, Size(1344, 768, 124), settings.out)


def compare(
    title: str,
    state: dict[str, Tensor],
    dtype: torch.dtype,
    shape: Shape,
    cases: Iterable[Case],
    modes: tuple[str, ...],
    chunk_tokens: int,
) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for case in cases:
            if case.form and not quantised.loadable(case.form):
                yield case.name, "this host or its comfy-kitchen cannot open it", *[""] * 5
                continue
            model = quantised.model(state, case.form, dtype) if case.form else weights.from_state(state, dtype)
            try:
                yield from ((case.name, *row) for row in _against_stock(case, model, shape, modes, chunk_tokens))
            except torch.OutOfMemoryError:
                yield case.name, "out of memory: the comparison needs room for stock", *[""] * 5

    header = "Also in the workflow", "Stock", "Mode", "Peak", "Reported", "Speed", "dB from stock"
    table(f"{title}, {device_name()}. One model call at {shape.rows:,} rows, in hidden widths a row.", header, rows())


def with_room(model: Any, room: float | None) -> Any:
    """H3 Low VRAM at `auto`, with so many hidden widths a row for one model call. With no `room`, at `low_vram`."""
    patched, _ = _in_mode(model, "auto" if room else "low_vram", 8192)
    pack = declared(patched.model_options)["h3-attn-chunk"]
    offered = pack["ways_to_run"](model, model.model_options)

    def fitting(sizes: Sizes) -> list[Any]:
        ways = offered(sizes)
        return [way for way in ways if not room or ALLOWANCE * way["peak_bytes"] <= room * sizes.width_bytes]

    pack["ways_to_run"] = lambda *_: fitting
    return patched


def modelled(quick: bool) -> Iterator[tuple[object, ...]]:
    roomy = gpu_time.RTX_4090._replace(gib=96)
    for shape, attention in product(list(REAL_CLIPS.values())[: 1 if quick else None], ("pytorch", "sage")):
        trace = partial(gpu_time.trace, job=Job(shape=shape, steps=2), gpu=roomy, blocks=3, attention=attention)
        stock = trace()
        for room in (8,) if quick else (8, 5, None):
            ours = trace(partial(with_room, room=room))
            cuts = next(line for line in ours.summaries[-1].splitlines() if line.startswith("In each block"))
            slower = (f"{ours.seconds(gpu) / stock.seconds(gpu) - 1:+.1%}" for gpu in gpu_time.GPUS)
            yield f"{shape.rows:,}", attention, room or "low_vram", cuts, round(ours.a_block().launches), *slower


@torch.inference_mode()
def attention_widths(state: dict[str, Tensor], shape: Shape) -> float:
    model = weights.from_state(state)
    attn = model.model.diffusion_model.blocks[0].attn
    x = torch.ones(shape.rows, attn.qkv_proj.in_features, device=attn.qkv_proj.weight.device)
    rope = x.new_ones(1, shape.rows, 1, 3 * attn.head_dim // 8, 2, 2)
    return memory.peak_bytes(lambda: foreign.soft_attention(attn, x, rope), x.device) / x.nbytes


def on_the_server(title: str, state: dict[str, Tensor], size: Size, out: Path) -> None:
    """The server turns the real Dynamic VRAM on by itself, where the GPU allows it."""
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        checkpoint = Path(stack.enter_context(tempfile.TemporaryDirectory()), "random-h3.safetensors")
        save_file(
            {
                name: value.bfloat16() if "proj.weight" in name or ".fc" in name else value
                for name, value in state.items()
            },
            checkpoint,
        )
        running = stack.enter_context(server.running(out / "attn-chunk-server.log", [checkpoint]))
        save_file(
            foreign.adapter_state(weights.from_state(state)), running.base / "models" / "loras" / "random.safetensors"
        )
        graph = Graph(checkpoint.name, size=size, steps=3, lora="random.safetensors", weigh=True)
        outcomes = [running.run(replace(graph, packs=packs).prompt()) for packs in ((), ("h3-attn-chunk",))]
        clips = [Clip(**load_file(running.file(outcome.outputs["latent"]["latents"][0]))) for outcome in outcomes]
        dynamic = "prepared for dynamic VRAM" in running.log.read_text(errors="replace")
    table(
        f"{title}, a merged LoRA, {size}, on the server, Dynamic VRAM {'on' if dynamic else 'off'}, {device_name()}.",
        ("Mode", "Peak MiB", "Seconds", "dB from stock"),
        (
            (mode, reading["peak_bytes"] / 2**20, reading["seconds"], min(clip.decibels_from(clips[0])))
            for mode, reading, clip in zip(
                ("stock", "low_vram"), (o.readings[-1] for o in outcomes), clips, strict=True
            )
        ),
    )


def _against_stock(
    case: Case, model: Any, shape: Shape, modes: tuple[str, ...], chunk_tokens: int
) -> Iterator[tuple[object, ...]]:
    patched = case.patch(model)
    loading: AbstractContextManager[tuple[Any, Any]] = (
        prefetch.dynamic_vram(patched, resident=False) if case.dynamic else nullcontext((patched, None))
    )
    with loading as (loaded, _), _fast_int8_products():
        stock_peak, stock_seconds, stock = peak_and_seconds(loaded, shape)
        for mode in modes:
            chunked, state = _in_mode(loaded, mode, chunk_tokens)
            count, took, clip = peak_and_seconds(chunked, shape)
            before, after, reported = (
                f"{widths(model, shape, n):.2f}" for n in (stock_peak, count, state["peak_bytes"])
            )
            yield before, mode, after, reported, f"{stock_seconds / took:.2f}×", min(clip.decibels_from(stock))


def _fast_int8_products() -> AbstractContextManager[Any]:
    """Without int8 instructions, torch's CPU kernel is 30 times slower than a float one, and would hide our overhead.

    NumPy gives the same sums in float64, in memory that the profiler does not see.
    """

    def product(a: Tensor, b: Tensor) -> Tensor:
        sums = torch.empty(len(a), b.shape[1], dtype=torch.int32)
        sums.numpy()[:] = a.numpy().astype("float64") @ b.numpy().astype("float64")
        return sums

    return patch("torch._int_mm", product) if device().type == "cpu" else nullcontext()


def _in_mode(model: Any, mode: str, chunk_tokens: int) -> Any:
    return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, mode, chunk_tokens).result


def _computed(model: Any) -> Iterator[tuple[object, ...]]:
    full = weights.FULL
    real = Sizes(0, full.hidden, full.heads, full.head_dim, full.ffn, itemsize=2)
    packs = [declared(_in_mode(model, mode, 8192)[0].model_options)["h3-attn-chunk"] for mode in MODES]
    formulas = [pack["ways_to_run"](model, model.model_options) for pack in packs]
    for name, shape in REAL_CLIPS.items():
        sizes = replace(real, rows=shape.rows)
        yield name, f"{shape.rows:,}", *(ways(sizes)[0]["peak_bytes"] / 2**30 for ways in formulas)
