"""Measure the packs on the real ComfyUI. With a GPU, the full-width parts run too."""

import argparse
import importlib
from pathlib import Path

import torch

from .. import ROOT, host
from . import Settings, device_name

SECTIONS = (
    "miniature",
    "cache",
    "block_cache",
    "sweep",
    "samplers",
    "replay",
    "workflows",
    "attn_chunk",
    "strict",
    "sparse",
    "residency",
    "resume",
    "stack",
    "gpu_time",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="hatch run bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "bench", help="folder for charts")
    parser.add_argument("--peer", type=Path, metavar="PATH", help="folder of another cache pack to compare with")
    parser.add_argument("--peer-node", metavar="ID", help="the id of that pack's node, which is run at its defaults")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    if (args.peer is None) != (args.peer_node is None):
        parser.error("--peer and --peer-node go together")
    if args.peer and not (args.peer / "__init__.py").is_file():
        parser.error(f"{args.peer} is not a custom node folder: it has no __init__.py")
    settings = Settings(args.quick, args.out, (args.peer.resolve(), args.peer_node) if args.peer else None)
    try:
        host.prompt_server()
        if settings.peer and args.peer_node not in host.load_nodes(settings.peer[0]):
            parser.error(f"{args.peer} has no node {args.peer_node!r}")
        torch.set_num_threads(1)
        print(f"ComfyUI {host.version()}, torch {torch.__version__}, {device_name()}. None of this is real H3.")
        for name in args.sections or SECTIONS:
            print(f"\n## {name}")
            importlib.import_module(f".{name}", __package__).run(settings)
    except host.UsageError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
