"""h3-residency: predictions against measured peaks, H3 Fit under a limit, and on a GPU, whether a fit is one."""

import gc
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from h3_common.host.patches import bypass_adapters
from h3_common.memory.plan import plan_for
from h3_common.node.report import Reporter
from h3_common.run.declarations import Plan
from h3_common.run.patch import Run, patch_model

from .. import codecs, foreign, host, memory, miniature, quantised, weights
from ..sampling import REAL_CLIPS, Job, Shape, conditioning, keyframes, latent, references, sample
from ..stack import wired
from . import Settings, device, device_name, real_plans, table
from .model_call import in_model_call

MODES = ("stock", "low_vram")
TWELFTH = weights.Widths(448, 14, 32, 1216)
NARROW = weights.Widths(256, 8, 32, 768)  # H3's proportions, as near as every format's group size allows
PATCHES: dict[str, Callable[[Any], Any]] = {
    "none": lambda model: model,
    "merged LoRA": foreign.lora,
    "bypass LoRA": foreign.bypass_lora,
    "control block": foreign.control_block,
    "block replacement": foreign.block_replacement,
    "attention override": foreign.attention_override,
    "attn.forward": lambda model: foreign.replaced_attention(model, _as_the_host),
    "strict": lambda model: wired(model, ["strict"]),
}
FORMATS = ("fp32", "bf16", "int8", "int8 convrot", "fp8", "nvfp4", "w4a8", "w4a4")
CONDITIONS = ("none", "image", "image, audio", "keyframe", "audio")
GIB, MIB = 2**30, 2**20


class Case(NamedTuple):
    patch: str
    form: str
    mode: str
    cache: str | None
    job: Job

    def model(self) -> Any:
        """A cache needs blocks to skip. It keeps latents, which would outweigh a narrower model's hidden states."""
        bare = in_format(self.form, TWELFTH, 3) if self.cache else in_format(self.form, NARROW)
        patched = in_mode(PATCHES[self.patch](bare), self.mode)
        return wired(patched, [self.cache] if self.cache else [])


def run(settings: Settings) -> None:
    source = f"{device_name()}, ComfyUI {host.version()}"
    _sampling(f"Random weights, {source}.", drawn_cases(4 if settings.quick else 48))
    _under_limits(f"Random weights, two blocks, {source}.", 300 if settings.quick else 2500)
    _stages(f"ComfyUI's own classes with random weights, {source}.", settings.quick)
    real_plans.tables()
    table(
        f"Time of a plan: strategy auto, H3 Low VRAM in auto, small random weights in 50 blocks, {source}.",
        ("Clip", "Rows", "Median ms"),
        _times(1 if settings.quick else 5),
    )
    if device().type != "cuda":
        print("\nNo GPU: the full width, the memory cap and comfy-aimdo are not measured.")
    elif not settings.quick:
        _full_width()


def plan(model: Any, job: Job, strategy: str = "auto", **inputs: Any) -> dict[str, Any]:
    """The planner's report."""
    node = host.pack_node("h3-residency", "H3PacksResidencyStrategy")
    inputs |= {"latent": latent(job), "conditioning": conditioning(model, job.prompt, **job.conditions)}
    return json.loads(node.execute(strategy, model=model, **inputs).result[3])


def measured(model: Any, job: Job) -> float:
    """Bytes at the peak of the job's last model call."""
    return in_model_call(model, job, lambda call: memory.peak_bytes(call, device()))[0]


def watched(model: Any) -> tuple[Any, list[Plan]]:
    """A clone, and the list to which each of its runs adds its plan."""
    plans: list[Plan] = []

    @contextmanager
    def note(run: Run) -> Iterator[None]:
        plans.append(plan_for(run))
        yield

    return patch_model(model, "h3-kit plan", Reporter("h3-kit plan"), note), plans


def run_peak(model: Any, job: Job) -> int:
    """Bytes at the peak of a whole run, from a model that is not loaded. On a CPU its weights are not among them."""
    import comfy.model_management

    comfy.model_management.unload_all_models()
    gc.collect(1)  # what an earlier run left would be freed within this one, and lower its figure
    return memory.peak_bytes(partial(sample, model, job), device())


def fitted(model: Any, limit_bytes: float = 0, when_too_large: str = "stop") -> Any:
    return host.pack_node("h3-residency", "H3PacksFit").execute(model, limit_bytes / GIB, when_too_large).result[0]


def in_format(form: str, widths: weights.Widths, blocks: int = 1) -> Any:
    if form in ("fp32", "bf16"):
        return computing_in(torch.float32 if form == "fp32" else torch.bfloat16, widths, blocks)
    return quantised.model(weights.build(widths, blocks).state_dict(), form)


def computing_in(dtype: torch.dtype, widths: weights.Widths, blocks: int = 1) -> Any:
    """Random weights. Left to itself, the host computes in fp32 on a CPU whatever the weights are."""
    model = weights.random_model(widths, blocks, dtype)
    model.set_model_compute_dtype(dtype)
    return model


def in_mode(model: Any, mode: str, chunk_tokens: int = 8192) -> Any:
    if mode == "stock":
        return model
    return host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").execute(model, mode, chunk_tokens).result[0]


def applied(model: Any, policy: dict[str, Any]) -> Any:
    return host.pack_node("h3-residency", "H3PacksApplyPolicy").execute(model, policy).result[0]


def drawn_cases(count: int, seed: int = 2028) -> Iterator[Case]:
    """Each patch in turn, in each mode. The format, the cache, the shape and the references are drawn."""
    rng = random.Random(seed)
    forms = [form for form in FORMATS if form in ("fp32", "bf16") or quantised.loadable(form)]
    for patch, mode in itertools.islice(itertools.cycle(itertools.product(PATCHES, MODES)), count):
        form, cache = rng.choice(forms), rng.choice((None, None, None, "cache", "block cache"))
        # bf16 is very slow on most CPUs, and a cache needs a whole run.
        rows = rng.randint(500, 3000) // (3 if form == "bf16" else 1) // (3 if cache else 1)
        frames = rng.randint(1, 7)
        side = 2 * (0.8 * rows / frames) ** 0.5
        height, width = (round(side * rng.uniform(0.75, 1.25)) for _ in range(2))
        job = _job(Shape(frames, height, width, rng.randint(3, 3 + rows // 30)), rng.choice(CONDITIONS))
        yield Case(patch, form, mode, cache, replace(job, steps=8, sampler="euler") if cache else job)


def _as_the_host(attn: Any, *args: Any, **kwargs: Any) -> Any:
    """A replaced forward that allocates what the host's does, as the planner assumes of any."""
    return type(attn).forward(attn, *args, **kwargs)


def _job(shape: Shape, kinds: str) -> Job:
    # A GPU's first call picks kernels and makes their workspace, once a process.
    job = Job(steps=2 if device().type == "cuda" else 1, shape=shape)
    if kinds == "none":
        return job
    height, width = shape.height // 2 * 2, shape.width // 2 * 2  # the host takes no reference of an odd size
    if kinds == "keyframe":
        even = shape._replace(height=height, width=width)
        return replace(job, shape=even, conditions=keyframes(even))
    return replace(job, conditions=references(tuple(kinds.split(", ")), height, width))


def _sampling(title: str, cases: Iterable[Case]) -> None:
    calls: list[float] = []
    runs: list[float] = []

    def rows() -> Iterator[tuple[object, ...]]:
        for case in cases:
            model, plans = watched(case.model())
            if case.cache:  # whose store grows from one model call to the next
                peak: float = run_peak(model, case.job) + _adapters_in_place(model)
                predicted = plans[0]["need_bytes"] - plans[0]["margin_bytes"]
            else:
                peak, predicted = measured(model, case.job), plan(model, case.job)["predicted_activation_bytes"]
            (runs if case.cache else calls).append(error := predicted / peak - 1)
            yield *case[:3], case.cache or "", f"{plans[0]['rows']:,}", peak / MIB, f"{error:+.1%}"

    header = ("Patch", "Format", "Mode", "Cache", "Rows", "Peak MiB", "Error")
    table(f"{title} The peak of a model call, or with a cache of a whole run, and the plan's error.", header, rows())
    _spread("A model call", calls)
    _spread("A whole run with a cache", runs)


def _adapters_in_place(model: Any) -> int:
    """The plan counts a bypass LoRA's weights. On a CPU they are there before the run, so the profiler misses them."""
    return sum(adapter.weight_bytes for adapter in bypass_adapters(model)[0]) * (device().type == "cpu")


def _spread(what: str, errors: list[float]) -> None:
    if errors:
        within = sum(0 <= error <= 0.3 for error in errors)
        figures = f"from {min(errors):+.1%} to {max(errors):+.1%}, mean {statistics.mean(errors):+.1%}"
        print(f"\n{what}: {figures}. {within} of {len(errors)} are between 0 and +30%.")


def _under_limits(title: str, rows: int) -> None:
    host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    side = 2 * int((rows / 7) ** 0.5)
    job = Job(steps=1, shape=Shape(7, side, side, 37))

    def lines() -> Iterator[tuple[object, ...]]:
        for patch in ("none", "bypass LoRA", "control block"):
            model = PATCHES[patch](in_format("fp32", NARROW, 2))
            stock, held = run_peak(model, job), plan(model, job)["fit"]["weights_bytes"] * (device().type == "cpu")
            for share in (1.2, 0.9, 0.6, 0.3):
                limit = held + share * stock
                limited, plans = watched(fitted(model, limit))
                try:
                    peak = held + run_peak(limited, job)
                except RuntimeError as error:
                    if "does not fit" not in str(error):
                        raise
                    yield patch, limit / MIB, "stopped", "", ""
                else:
                    yield patch, limit / MIB, plans[0]["mode"], peak / MIB, f"{peak / limit:.0%}"

    header = ("Patch", "Limit MiB", "H3 Fit", "Peak MiB", "Of the limit")
    table(f"{title} {job.shape.rows:,} rows under memory_limit_gib, weights included.", header, lines())


def stage_error(name: str, shape: Shape, vae: Any = None, clip: Any = None, text: int = 4) -> tuple[int, float]:
    """The measured peak of a stage beside its weights, and the error of the planner's figure for it."""
    model, job = weights.random_model(weights.SMALL, 1), Job(shape=shape)
    words = [[torch.zeros(1, text, model.model.diffusion_model.hidden_size), {}]]
    node = host.pack_node("h3-residency", "H3PacksResidencyStrategy")
    report = json.loads(node.execute(model=model, latent=latent(job), conditioning=words, vae=vae, clip=clip).result[3])
    (stage,) = (stage for stage in report["stages"] if stage["name"] == name)
    video, audio = latent(job)["samples"].unbind()
    actions = {
        "text_encoding": lambda: clip.encode_from_tokens({"qwen3vl_32b": [[(5, 1.0)] * text]}),
        "video_decoding": lambda: vae.decode(video),
        "audio_decoding": lambda: vae.decode(audio),
    }
    with torch.inference_mode():
        if device().type == "cuda":
            actions[name]()  # loads the weights
        peak = memory.peak_bytes(actions[name], device())
    return peak, stage["working_bytes"] / peak - 1


def _stages(title: str, quick: bool) -> None:
    clips = [
        (2, "fp32", Shape(*sides, 8)) for sides in ((2, 6, 10), (7, 20, 14), (17, 12, 20), (12, 30, 54), (107, 4, 6))
    ]
    clips += [(32, "fp32", Shape(7, 8, 12, 8)), (8, "fp32", Shape(12, 14, 22, 8)), (2, "fp16", Shape(17, 6, 18, 8))]
    errors: list[float] = []

    def row(name: str, network: str, size: str, shape: Shape, **inputs: Any) -> tuple[object, ...]:
        peak, error = stage_error(name, shape, **inputs)
        errors.append(error)
        return name.replace("_", " "), network, size, peak / MIB, f"{error:+.1%}"

    def rows() -> Iterator[tuple[object, ...]]:
        for heads, form, shape in clips[:1] if quick else clips:
            vae = codecs.video_vae(heads, dtype=torch.float32 if form == "fp32" else torch.float16)
            size = f"{16 * shape.width}×{16 * shape.height}, {5 + (shape.frames - 2) // 5 * 17} frames"
            yield row("video_decoding", f"{heads} heads, {form}", size, shape, vae=vae)
        for ticks in () if quick else (37, 150):
            yield row(
                "audio_decoding", "real size", f"{ticks / 40:.1f} s", Shape(2, 2, 2, ticks), vae=codecs.audio_vae()
            )
        for text in (50,) if quick else (50, 400, 1500):
            yield row("text_encoding", "width 480", f"{text} tokens", Shape(), clip=codecs.text_encoder(480), text=text)

    header = ("Stage", "Network", "Input", "Peak MiB", "Error")
    table(f"{title} Measured peaks beside the weights, and the plan's error.", header, rows())
    _spread("These stages", errors)


def _times(repeats: int) -> Iterator[tuple[object, ...]]:
    node = host.pack_node("h3-residency", "H3PacksResidencyStrategy")
    model = in_mode(weights.random_model(weights.Widths(128, weights.FULL.heads, 32, 192), 50), "auto")
    for name, shape in REAL_CLIPS.items():
        job = _job(shape, "image, audio")
        inputs = {"latent": latent(job), "conditioning": conditioning(model, job.prompt, **job.conditions)}
        times = []
        for _ in range(repeats):
            started = time.process_time()
            report = node.execute("auto", model=model, **inputs).result[3]
            times.append(time.process_time() - started)
        yield name, f"{json.loads(report)['rows']:,}", 1000 * statistics.median(times)


def _full_width() -> None:
    model = weights.random_model(weights.FULL, 2, torch.bfloat16)
    shapes = [
        Shape(2, 45, 45, 8),
        Shape(12, 31, 53, 65),
        *list(REAL_CLIPS.values())[:2],
    ]  # stock overflows its kernels on the longest

    def rows() -> Iterator[tuple[object, ...]]:
        for shape, patch, mode in itertools.product(shapes, ("none", "bypass LoRA", "control block"), MODES):
            patched, job = in_mode(PATCHES[patch](model), mode), _job(shape, "image, audio")
            report, peak = plan(patched, job), measured(patched, job)
            yield (
                patch,
                mode,
                f"{report['rows']:,}",
                peak / MIB,
                f"{report['predicted_activation_bytes'] / peak - 1:+.1%}",
            )

    title = f"Full-width random weights, two blocks, torch's allocator, {device_name()}."
    table(title, ("Patch", "Mode", "Rows", "Model call MiB", "Error"), rows())
    table(
        f"The longest clip that is said to fit, at 864×480 with the rest of the card taken. The same weights, "
        f"{device_name()}.",
        ("GiB left", "Mode", "Frames", "Rows", "Outcome"),
        (row for cap, mode in ((6, "stock"), (10, "stock"), (5, "low_vram")) for row in under_cap(model, cap, mode)),
    )
    print(f"\nUnder Dynamic VRAM: {dynamic_vram_headroom()}")


def under_cap(model: Any, gib: float, mode: str) -> Iterator[tuple[object, ...]]:
    """A tensor takes the rest of the card, so that the planner, the host and the allocator all see the same limit."""
    import comfy.model_management as management
    from comfy_extras.nodes_minimax_h3 import temporal_shape

    management.unload_all_models()
    management.soft_empty_cache()
    taken = max(0, torch.cuda.mem_get_info(device())[0] - int(gib * GIB))
    ballast = torch.empty(taken, dtype=torch.uint8, device=device())
    patched, job = in_mode(model, mode), Job(steps=2, shape=next(iter(REAL_CLIPS.values())))
    if (frames := plan(patched, job)["fit"]["longest_frames"]) is None:
        yield gib, mode, "", "", "no length is said to fit"
        return
    _, latent_frames, ticks = temporal_shape(frames)
    job = replace(job, shape=job.shape._replace(frames=latent_frames, ticks=ticks))
    report, outcome = plan(patched, job), "ran"
    try:
        sample(applied(patched, report["policy"]), job)
    except torch.OutOfMemoryError:
        outcome = "out of memory"
    del ballast
    yield gib, mode, frames, f"{report['rows']:,}", outcome


def dynamic_vram_headroom() -> str:
    """In a process of its own, because comfy-aimdo must load before torch does."""
    start = f"from comfy_aimdo import control; control.init(); import {__name__} as bench; bench._watch_headroom()"
    return subprocess.run([sys.executable, "-c", start], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _watch_headroom() -> None:
    """Turn Dynamic VRAM on as the host's main.py does, and read the native library's own figure round a run."""
    host.prompt_server()
    import comfy.memory_management
    import comfy.model_patcher
    from comfy_aimdo import control

    from h3_common.host.memory import aimdo_headroom

    if not control.init_devices([device().index]):
        raise SystemExit("comfy-aimdo could not start on this device.")
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    model, job = weights.load(miniature.checkpoint(), torch.bfloat16), Job(steps=1)
    seen = [aimdo_headroom(control)]
    sample(applied(model, plan(model, job, "balanced")["policy"]), job, lambda _: seen.append(aimdo_headroom(control)))
    seen.append(aimdo_headroom(control))
    before, during, after = ("unreadable" if count is None else f"{count / GIB:g} GiB" for count in seen)
    print(f"comfy-aimdo's headroom is {before} before a run with balanced, {during} in it, and {after} after it.")
