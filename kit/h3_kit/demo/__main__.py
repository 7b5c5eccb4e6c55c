"""Start a real ComfyUI server, sample an H3 clip without and with each pack, and report what each did."""

import argparse
import re
import signal
import sys
from pathlib import Path

from .. import ROOT, host, miniature, server
from ..miniature import clips
from ..workflows.usual import Graph, Size
from .checkpoint import Checkpoint, examine
from .report import Report
from .serve import serve
from .tour import Tour

SMALL_CLIP, REAL_CLIP = Size(128, 128, 22), Size(864, 480, 124)
_WIDEST_MINIATURE = 512
_RESULTS = ("stock.mp4", "cached.mp4", "fewer-steps.mp4", "side-by-side.png", "report.md")


def _size(text: str) -> Size:
    if match := re.fullmatch(r"(\d+)[x×](\d+)[x×](\d+)", text.lower()):
        size = Size(*map(int, match.groups()))
        if all(0 < side <= 16384 and side % 32 == 0 for side in size[:2]) and size.length in range(5, 3600, 17):
            return size
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a size like 864x480x124: width and height in multiples of 32, and 5, 22, 39 … frames"
    )


def _seed(text: str) -> int:
    if text.isdecimal() and int(text) < 2**64:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**64 - 1")


def _prompt(text: str) -> str:
    try:
        return str(clips.parse(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hatch run demo", description=__doc__)
    parser.add_argument("--checkpoint", type=_path, metavar="FILE", help="H3 weights to use in place of the miniature")
    parser.add_argument("--serve", action="store_true", help="leave the UI up with the example workflows instead")
    parser.add_argument("--prompt", type=_prompt, default=Graph.text, help=clips.VOCABULARY)
    parser.add_argument("--seed", type=_seed, default=0)
    parser.add_argument("--size", type=_size, metavar="WxHxFRAMES", help="default: 128x128x22, 864x480x124 for real H3")
    parser.add_argument(
        "--out", type=_path, default=ROOT / "out" / "demo", help="folder for results (default: out/demo)"
    )
    return parser


def tour(running: server.Server, checkpoint: Checkpoint, graph: Graph, out: Path, may_kill: bool = True) -> None:
    report, stats = Report(), running.request("/system_stats").json()
    decodable = checkpoint.path.samefile(miniature.checkpoint())
    report.say(
        f"ComfyUI {stats['system']['comfyui_version']} on {stats['devices'][0]['name']}, with {graph.checkpoint} "
        f"({checkpoint.blocks} blocks, hidden {checkpoint.hidden}). {graph.size}, seed {graph.seed}."
    )
    report.say(
        "These weights are not real H3: they are its architecture in miniature, trained to draw a coloured blob "
        f'with a tone that follows it. The prompt is "{graph.text}".'
        if decodable
        else "No text encoder or VAE is loaded. The prompt is a seeded stand-in embedding, which means nothing to "
        "real H3. The figures compare latents, and the clips are silent previews in ComfyUI's latent colours."
    )
    report.say(
        "An evaluation is one pass through all blocks. dB is the signal-to-error ratio of the final latent against "
        "stock: higher is closer, and 6 dB halves the error. Seconds are one run's, so small differences are noise."
    )
    if checkpoint.hidden > _WIDEST_MINIATURE and stats["devices"][0]["type"] == "cpu":
        report.say("ComfyUI found no GPU, so a model of this size will take many hours. Ctrl+C stops.")
    Tour(running, graph, decodable, out, report).run(may_kill)


def _demo(args: argparse.Namespace) -> None:
    checkpoint = examine(args.checkpoint or miniature.checkpoint())
    host.locate()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "server.log").touch()
    except OSError as error:
        raise host.UsageError(
            f"Cannot write to {args.out}: {error.strerror}. Name another folder with --out."
        ) from None
    print("Starting ComfyUI, which takes about 20 seconds.", flush=True)
    if args.serve:
        serve(args.size or SMALL_CLIP, [checkpoint.path], args.out)
        return
    for name in _RESULTS:  # so that a failed run leaves no earlier one's results to be taken for its own
        (args.out / name).unlink(missing_ok=True)
    size = args.size or (SMALL_CLIP if checkpoint.hidden <= _WIDEST_MINIATURE else REAL_CLIP)
    graph = Graph(checkpoint.path.name, checkpoint.text_width, args.prompt, size, args.seed)
    with server.running(args.out / "server.log", [checkpoint.path]) as running:
        tour(running, checkpoint, graph, args.out)
    print(
        f"The server has stopped. In {args.out}: {', '.join(name for name in _RESULTS if (args.out / name).exists())}"
    )
    print("To try the packs in the UI: hatch run demo --serve")


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _demo(args)
    except host.UsageError as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        print("\nThe server has stopped.", file=sys.stderr)
        sys.exit(0 if args.serve else 130)


if __name__ == "__main__":
    main()
