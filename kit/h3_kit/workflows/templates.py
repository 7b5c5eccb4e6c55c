"""What each example workflow holds. `python -m h3_kit.workflows` makes the files from this.

Only the widgets that differ from their node's defaults are named, so a template follows when a default changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import ROOT
from .usual import Size

_WEIGHTS = "https://huggingface.co/Comfy-Org/MiniMax-H3/resolve/main"
_LORAS = "https://huggingface.co/lightx2v/Minimax-h3-Turbo/resolve/main"
_PROMPT = (
    "A lighthouse keeper in a yellow raincoat climbs onto the gallery at dawn, looks out over a rough grey sea and "
    'says: "The storm has passed." One slow tracking shot, natural light.\n\n'
    "Audio: wind, waves on the rocks, distant gulls, her clear voice."
)
_CHECK = "The clip will differ a little. Listen to the speech, and look at the motion and at faces."
_SPARE = 30  # pixels on each node of ours, for a summary that is two lines longer than usual
_BARS = 45  # pixels for the bars of a plan
_SMALL, _LARGE, _LONG = Size(864, 480, 124), Size(1344, 768, 124), Size(1344, 768, 362)
_HALF = Size(672, 384, 124)  # of _LARGE, on each side
_REFERENCE_MODEL = "minimax_h3_ref2va_pruned_int8_convrot.safetensors"
_EIGHT_STEP_LORA = "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors"
_REFERENCE_LORA = "minimax_h3_ref2v_turbo_4step_v0.1_comfyui_bf16.safetensors"


class Link(NamedTuple):
    key: str
    output: int = 0


@dataclass(frozen=True)
class Node:
    key: str
    type: str
    inputs: Mapping[str, Any] = field(default_factory=dict)  # each a Link, or a widget's value
    title: str | None = None
    room: int = 0  # pixels beyond the node's least height, for its text and for what a run puts on it
    collapsed: bool = False
    beside: bool = False  # it takes the right half of the row that the node before it began
    download: Mapping[str, str] | None = None  # the front end offers this file where it is missing


class Column(NamedTuple):
    width: int
    nodes: Sequence[Node]


class Thumbnail(NamedTuple):
    headline: str
    node_type: str  # whose summary it shows
    # The idea, as rows of cells: "#" is work, "+" is good, "x" is too much, "o" is orange and "." is left out.
    sketch: Sequence[str]


@dataclass(frozen=True)
class Template:
    name: str
    pack: str | None  # None for one that needs several packs
    thumbnail: Thumbnail
    columns: Sequence[Column]

    @property
    def path(self) -> Path:
        return (ROOT / "packages" / self.pack if self.pack else ROOT) / "example_workflows" / f"{self.name}.json"


def _loader(key: str, kind: str, widget: str, folder: str, file: str, title: str | None = None, **more: Any) -> Node:
    url = f"{_LORAS}/{file}" if file == _EIGHT_STEP_LORA else f"{_WEIGHTS}/{folder}/{file}"
    return Node(key, kind, {widget: file, **more}, title, download={"name": file, "url": url, "directory": folder})


_UNET = _loader(
    "unet", "UNETLoader", "unet_name", "diffusion_models", "minimax_h3_fl2va_pruned_int8_convrot.safetensors"
)
_REFERENCE_UNET = _loader("unet", "UNETLoader", "unet_name", "diffusion_models", _REFERENCE_MODEL)
_LORA = _loader("lora", "LoraLoaderModelOnly", "lora_name", "loras", _EIGHT_STEP_LORA, model=Link("unet"))
_CLIP = _loader(
    "clip", "CLIPLoader", "clip_name", "text_encoders", "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors", type="minimax"
)
_VAE = _loader("vae", "VAELoader", "vae_name", "vae", "minimax_h3_video_vae_fp16.safetensors", "Video VAE")
_AUDIO_VAE = _loader("audio vae", "VAELoader", "vae_name", "vae", "minimax_h3_audio_vae_fp32.safetensors", "Audio VAE")
_SAMPLER_INPUTS = {
    "noise": Link("noise"),
    "sampler": Link("sampler"),
    "sigmas": Link("sigmas"),
    "latent_image": Link("prompt", 1),
}
_CLIP_INPUTS = {"latent": Link("prompt", 1), "conditioning": Link("prompt")}


def _note(title: str, text: str, room: int = 60) -> Node:
    return Node("note", "MarkdownNote", {"text": text}, title, room)


def _prompt(size: Size) -> Node:
    inputs = {"clip": Link("clip"), "vae": Link("vae"), "prompt": _PROMPT, **size._asdict()}
    return Node("prompt", "MiniMaxH3ImageToVideo", inputs, room=30)


def _schedule(model: str, sampler: str = "res_multistep", steps: int = 20) -> list[Node]:
    return [
        Node("noise", "RandomNoise", {"noise_seed": 1, "control_after_generate": "fixed"}),
        Node("sampler", "KSamplerSelect", {"sampler_name": sampler}),
        Node("sigmas", "BasicScheduler", {"model": Link(model), "scheduler": "simple", "steps": steps}),
    ]


def _patch(kind: str, after: str, room: int = 0, **inputs: Any) -> Node:
    """A node of ours on the model. Its key is its type."""
    return Node(kind, kind, {"model": Link(after), **inputs}, room=_SPARE + room)


def _guider(model: str) -> Node:
    return Node("guider", "BasicGuider", {"model": Link(model), "conditioning": Link("prompt")}, collapsed=True)


def _sample(guider: str = "guider") -> Node:
    return Node("sample", "SamplerCustomAdvanced", {"guider": Link(guider), **_SAMPLER_INPUTS}, collapsed=True)


def _save(latent: Link, name: str = "", room: int = 0) -> list[Node]:
    """The front end shrinks Save Video when it loads it, and then shows the video below it. So it ends a column."""
    frames, sound, video = (f"{name} {part}" for part in ("frames", "sound", "video"))
    inputs = {"video": Link(video), "filename_prefix": f"video/H3_{name}".rstrip("_")}
    return [
        Node(frames, "VAEDecode", {"samples": latent, "vae": Link("vae")}, collapsed=True),
        Node(sound, "VAEDecodeAudio", {"samples": latent, "vae": Link("audio vae")}, collapsed=True),
        Node(video, "CreateVideo", {"images": Link(frames), "audio": Link(sound), "fps": 24}, collapsed=True),
        Node(f"{name} save", "SaveVideo", inputs, f"Save the {name} clip" if name else None, room),
    ]


def _usual(
    note: Node, ours: Sequence[Node], size: Size = _SMALL, lora: bool = False, last: Sequence[Node] = ()
) -> list[Column]:
    """Models, prompt and schedule, our nodes, and the clip. `last` replaces the usual guider, sampler and decoders."""
    schedule = _schedule("lora", "euler", 8) if lora else _schedule("unet")
    vaes = [replace(vae, collapsed=lora) for vae in (_VAE, _AUDIO_VAE)]  # The LoRA loader needs their room.
    last_width = 340 if any("H3Packs" in node.type for node in last) else 270
    return [
        Column(290, [note, _UNET, *[_LORA] * lora, _CLIP, *vaes]),
        Column(280, [_prompt(size), *schedule]),
        Column(400, ours),
        Column(last_width, last or [_guider(ours[-1].key), _sample(), *_save(Link("sample"))]),
    ]


_CACHE, _BLOCK_CACHE, _COMPARE = "H3PacksCache", "H3PacksBlockCache", "H3PacksCacheCompare"
_CHUNKING, _CHUNK_REPORT, _STRICT = "H3PacksAttentionChunking", "H3PacksChunkReport", "H3PacksStrictAttention"
_FIT, _STRATEGY, _RESUME = "H3PacksFit", "H3PacksResidencyStrategy", "H3PacksResume"
_COMPARE_INPUTS = {
    "stock_model": Link("unet"),
    "patched_model": Link(_CACHE),
    "positive": Link("prompt"),
} | _SAMPLER_INPUTS
_STOCK, _PATCHED = _save(Link(_COMPARE), "stock", room=280), _save(Link(_COMPARE, 1), "patched")
_DECODE_BOTH = [
    node for pair in zip(_STOCK[:-1], _PATCHED[:-1], strict=True) for node in (pair[0], replace(pair[1], beside=True))
]


def _picture(key: str, title: str) -> Node:
    return Node(key, "LoadImage", {"image": "example.png"}, title)


def _segment(number: int, action: str, *pictures: str) -> tuple[Node, list[Node]]:
    """Its prompt, and its own seed with the nodes that sample it small, enlarge it, refine it and decode it."""

    def link(part: str, output: int = 0) -> Link:
        return Link(f"{part} {number}", output)

    def node(part: str, kind: str, **inputs: Any) -> Node:
        return Node(f"{part} {number}", kind, inputs, f"{part.capitalize()} {number}", collapsed=True)

    inputs: dict[str, Any] = {"clip": Link("clip"), "vae": Link("vae"), "audio_vae": Link("audio vae")}
    inputs |= {f"ref_images.ref_image_{index}": Link(picture) for index, picture in enumerate(pictures)}
    inputs |= {"prompt": action, **_HALF._asdict()}
    shared = {"noise": link("seed"), "guider": link("guider"), "sampler": Link("sampler")}
    return Node(f"segment {number}", "MiniMaxH3ReferenceToVideo", inputs, f"Segment {number}"), [
        node("seed", "RandomNoise", noise_seed=number, control_after_generate="fixed"),
        node("guider", "BasicGuider", model=Link(_CACHE), conditioning=link("segment")),
        node("sample", "SamplerCustomAdvanced", **shared, sigmas=Link("sigmas"), latent_image=link("segment", 1)),
        node("split", "LTXVSeparateAVLatent", av_latent=link("sample")),
        node("enlarge", "LatentUpscaleBy", samples=link("split"), upscale_method="bicubic", scale_by=2),
        node("rejoin", "LTXVConcatAVLatent", video_latent=link("enlarge"), audio_latent=link("split", 1)),
        node("refine", "SamplerCustomAdvanced", **shared, sigmas=Link("refining"), latent_image=link("rejoin")),
        node("frames", "VAEDecode", samples=link("refine"), vae=Link("vae")),
        node("sound", "VAEDecodeAudio", samples=link("refine"), vae=Link("audio vae")),
    ]


def _chained(note: Node) -> list[Column]:
    """Two segments side by side. The second has the first one's last frame as a second reference."""
    first, first_nodes = _segment(1, "The person in <Picture 1> walks to a window and opens it.", "picture")
    action = "<Picture 2> is the first frame. The person in <Picture 1> leans out and waves."
    second, second_nodes = _segment(2, action, "picture", "last frame")
    _, sampler, sigmas = _schedule("unet")
    refining = {**sigmas.inputs, "steps": 4, "denoise": 0.25}
    frames = {"images.image0": Link("frames 1"), "images.image1": Link("frames 2")}
    pairs = [
        (replace(sigmas, title="First steps"), Node("refining", "BasicScheduler", refining, "Refining steps")),
        *zip(first_nodes, second_nodes, strict=True),
        (
            Node("last frame", "ImageFromBatch", {"image": Link("frames 1"), "batch_index": -1}, "Last frame of 1"),
            Node("frames", "BatchImagesNode", frames, "All frames"),
        ),
        (
            Node("sound", "AudioConcat", {"audio1": Link("sound 1"), "audio2": Link("sound 2")}, "All sound"),
            Node("video", "CreateVideo", {"images": Link("frames"), "audio": Link("sound"), "fps": 24}),
        ),
    ]
    rows = [replace(node, collapsed=True, beside=node is pair[1]) for pair in pairs for node in pair]
    folded = [replace(node, collapsed=True) for node in (_REFERENCE_UNET, _CLIP, sampler, _VAE)]
    folded.append(replace(_AUDIO_VAE, collapsed=True, beside=True))
    return [
        Column(290, [*folded, _picture("picture", "Reference"), replace(_patch(_RESUME, "unet"), room=0)]),
        Column(260, [replace(first, room=-8), second]),  # closer than usual, to be readable on a laptop
        Column(400, [_patch(_FIT, _RESUME, 126), replace(_patch(_CACHE, _FIT), room=0)]),
        Column(400, [note, *rows, Node("save", "SaveVideo", {"video": Link("video"), "filename_prefix": "video/H3"})]),
    ]


def _draft(note: Node) -> list[Column]:
    """Two pictures and a video as references, at 4 steps."""
    inputs: dict[str, Any] = {"clip": Link("clip"), "vae": Link("vae"), "audio_vae": Link("audio vae")}
    inputs |= {f"ref_images.ref_image_{index}": Link(f"picture {index + 1}") for index in range(2)}
    action = "The person in <Picture 1> stands in the place in <Picture 2>, and moves as the person in <Video 1> does."
    inputs |= {"ref_videos.ref_video_0": Link("halved"), "prompt": action, **_LARGE._asdict()}
    lora = _loader("lora", "LoraLoaderModelOnly", "lora_name", "loras", _REFERENCE_LORA, model=Link("unet"))
    halving = {"image": Link("reference frames"), "upscale_method": "area", "scale_by": 0.5}
    video = [
        Node("halved", "ImageScaleBy", halving, "Halve Video 1"),
        Node("reference frames", "GetVideoComponents", {"video": Link("reference video")}, collapsed=True),
        Node("reference video", "LoadVideo", title="Video 1"),  # last, as it grows to show the video
    ]
    noise, *schedule = _schedule("lora", "euler", 4)
    folded = [replace(node, collapsed=True) for node in (_REFERENCE_UNET, lora, _CLIP, _VAE, _AUDIO_VAE, *schedule)]
    return [
        Column(250, [note, *folded[:5], _picture("picture 1", "Picture 1")]),
        Column(210, [_picture("picture 2", "Picture 2"), *video]),
        Column(250, [Node("prompt", "MiniMaxH3ReferenceToVideo", inputs), noise, *folded[5:]]),
        Column(380, [_patch(_STRICT, "lora", mode="sparse"), _patch(_FIT, _STRICT)]),
        Column(230, [_guider(_FIT), _sample(), *_save(Link("sample"))]),
    ]


TEMPLATES = [
    Template(
        "h3-cache",
        "h3-cache",
        Thumbnail("Skip steps, keep the clip", _CACHE, ["###.#.#.#.#.#.#.#.##"]),
        _usual(
            _note(
                "Sample faster",
                "**H3 Cache** skips some of the 20 steps, and then says what it saved. Lower **reuse_threshold** to "
                f"stay closer to the clip that all 20 steps give. At 0 nothing is skipped.\n\n{_CHECK}",
            ),
            [_patch(_CACHE, "unet")],
        ),
    ),
    Template(
        "h3-cache-compare",
        "h3-cache",
        Thumbnail("Is the cache worth it?", _COMPARE, ["############", "++.+.+.+.+++", "oooooooo"]),
        [
            Column(
                280, [_UNET, _CLIP, *(replace(vae, collapsed=True) for vae in (_VAE, _AUDIO_VAE)), *_schedule("unet")]
            ),
            Column(
                360,
                [
                    _note(
                        "Is the cache worth it?",
                        "Makes one clip without **H3 Cache**, with it, and with fewer steps. Any speed-up can take its "
                        "place. Please send us what **Copy** gives, as a *GPU report* issue.",
                        room=0,
                    ),
                    replace(_prompt(_SMALL), room=0),
                    replace(_patch(_CACHE, "unet"), room=0),
                ],
            ),
            Column(460, [Node(_COMPARE, _COMPARE, _COMPARE_INPUTS, room=285), *_DECODE_BOTH]),
            Column(270, [_STOCK[-1], _PATCHED[-1]]),
        ],
    ),
    Template(
        "h3-block-cache",
        "h3-block-cache",
        Thumbnail("Faster with a speed LoRA", _BLOCK_CACHE, ["########", "##.#.###", "##.#.###", "########"]),
        _usual(
            _note(
                "Faster with a speed LoRA",
                "In some steps **H3 Block Cache** runs only a part of the model, and then says what it saved."
                f"\n\n{_CHECK}",
            ),
            [_patch(_BLOCK_CACHE, "lora")],
            lora=True,
        ),
    ),
    Template(
        "h3-attn-chunk",
        "h3-attn-chunk",
        Thumbnail("The same clip in less memory", _CHUNKING, ["########xxxx", "+++........."]),
        _usual(
            _note(
                "The same clip in less memory",
                "Works on the clip in parts, so that it needs less memory. **auto** picks the fastest way that fits "
                "your card.\n\nIf your sampler has no guider input, put **H3 Low VRAM** on the model instead.",
            ),
            [
                Node(_CHUNKING, _CHUNKING, {"guider": Link("guider")}, room=_SPARE),
                Node(
                    _CHUNK_REPORT, _CHUNK_REPORT, {"state": Link(_CHUNKING, 1), "latent": Link("sample")}, room=_SPARE
                ),
            ],
            _LARGE,
            last=[_guider("unet"), _sample(_CHUNKING), *_save(Link(_CHUNK_REPORT))],
        ),
    ),
    Template(
        "h3-residency",
        "h3-residency",
        Thumbnail("Fit the clip to your card", _FIT, ["########xxxx", "++++++++"]),
        _usual(
            _note(
                "Fit the clip to your card",
                "**H3 Fit** picks the fastest settings that fit your card, and saves more if memory still runs out. "
                "If the clip cannot fit, it stops at once and names the longest that would.\n\n"
                "With the h3-attn-chunk pack installed, much longer clips fit.",
            ),
            [_patch(_FIT, "unet", _BARS)],
            _LARGE,
        ),
    ),
    Template(
        "h3-residency-plan",
        "h3-residency",
        Thumbnail("Will this clip fit?", _STRATEGY, ["++++++......", "+++++++++...", "xxxxxxxxxxxx"]),
        [
            Column(290, [_UNET, _CLIP, _VAE]),
            Column(
                320,
                [
                    _note(
                        "Will this clip fit?",
                        "Set the size and length, and run. This makes no clip. It shows how much memory the prompt, "
                        "the sampling and the decoding would each need.\n\nPut your LoRAs and speed-ups before "
                        "the planner, so that it counts them.",
                        room=70,
                    ),
                    _prompt(_LONG),
                ],
            ),
            Column(460, [_patch(_STRATEGY, "unet", 2 * _BARS, clip=Link("clip"), vae=Link("vae"), **_CLIP_INPUTS)]),
        ],
    ),
    Template(
        "h3-strict-backend",
        "h3-strict-backend",
        Thumbnail("Know which attention ran", _STRICT, ["++++++++++"] * 3),
        _usual(
            _note(
                "Know which attention ran",
                "**H3 Strict Attention** makes sure that the attention you choose, such as Sage, really runs. If it "
                "cannot, the run stops and says why. Use no other attention node.\n\nClips with the same "
                "**fingerprint** were computed in the same way.",
            ),
            [_patch(_STRICT, "unet")],
        ),
    ),
    Template(
        "stack-fastest-20-steps",
        None,
        Thumbnail("Fastest at 20 steps", _CACHE, ["####################", "++++++++++++"]),
        _usual(
            _note(
                "Fastest at 20 steps",
                "Needs h3-cache. Raise **reuse_threshold** for more speed. Any attention speed-up, such as Sage, "
                f"works beside it.\n\n{_CHECK}",
            ),
            [_patch(_CACHE, "unet")],
        ),
    ),
    Template(
        "stack-speed-lora",
        None,
        Thumbnail("Speed LoRA, sparse attention", _STRICT, ["############", "++.+..+...+.", "+..++...+..+"]),
        _usual(
            _note(
                "Speed LoRA, sparse attention",
                "Needs h3-strict-backend, h3-block-cache, h3-residency and h3-attn-chunk. **sparse** and **H3 Block "
                "Cache** leave out work that matters little, so the clip differs a little. If it ripples, lower "
                "**max_sparse_error**.\n\nFor the 4-step LoRA, change the file and set **steps** to 4.",
                room=75,
            ),
            [_patch(_STRICT, "lora", mode="sparse"), _patch(_BLOCK_CACHE, _STRICT)],
            _LARGE,
            lora=True,
            last=[_patch(_FIT, _BLOCK_CACHE, _BARS), _guider(_FIT), _sample(), *_save(Link("sample"))],
        ),
    ),
    Template(
        "stack-reference-draft",
        None,
        Thumbnail("Quick drafts from references", _STRICT, ["######oooooo", "++.+.+oo"]),
        _draft(
            _note(
                "Quick drafts",
                "Needs h3-strict-backend, h3-residency and h3-attn-chunk. Choose two pictures, and a video at 24 "
                "frames a second.\n\nA reference video can cost more time than the clip, so its sides are halved. "
                "Lower **scale_by** further for one that is larger than 1344×768.",
                room=100,
            )
        ),
    ),
    Template(
        "stack-long-clip-16gb",
        None,
        Thumbnail("15 seconds on a 16 GB card", _FIT, ["#####xxxxxxx", "++++."]),
        _usual(
            _note(
                "15 seconds at 1344×768 on 16 GB",
                "Needs h3-residency, h3-attn-chunk and h3-cache. **H3 Fit** picks the fastest settings that fit your "
                "card. After a cancel or a crash, run again: **H3 Resume** goes on where it stopped.",
            ),
            [_patch(_CACHE, "unet"), _patch(_FIT, _CACHE, _BARS)],
            _LONG,
            last=[_patch(_RESUME, _FIT), _guider(_RESUME), _sample(), *_save(Link("sample"))],
        ),
    ),
    Template(
        "stack-chained-segments",
        None,
        Thumbnail("Two segments, then upscaled", _CACHE, ["##.#.#.#oo..........", "..........##.#.#.#oo"]),
        _chained(
            _note(
                "Two segments, then upscaled",
                "Needs h3-cache, h3-residency and h3-attn-chunk. Choose a **Reference**. Each segment is sampled at "
                "half size, doubled, and refined in 4 steps. The second goes on from the first one's last frame."
                "\n\nChange **Seed 2** to roll the second again. **H3 Resume** keeps the first, even after a crash.",
                room=25,
            )
        ),
    ),
]
