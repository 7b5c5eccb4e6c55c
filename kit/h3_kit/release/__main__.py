"""`hatch run build` and `hatch run release-check`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import ROOT
from ..host import UsageError
from . import artefacts, tags
from .projects import named, packs, projects


def main(argv: Sequence[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(prog="python -m h3_kit.release")
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", prog="hatch run build", description="Build the sdist, wheel and zip.")
    build.add_argument("names", nargs="*", metavar="PACK", help="a pack, or h3-common (default: all)")
    build.add_argument("--out", type=Path, default=root / "dist", help="folder for the artefacts (default: dist)")
    check = commands.add_parser("check", prog="hatch run release-check", description=tags.__doc__)
    check.add_argument("--tag", help="check only the pack that this tag releases, and that it names its version")
    args = parser.parse_args(argv)
    try:
        if args.command == "build":
            for project in named(args.names, projects(root)):
                print(*artefacts.build(project, args.out), sep="\n", flush=True)
            return
        checked = packs(root) if args.tag is None else [tags.tagged(args.tag, packs(root))]
        if faults := [fault for fault in map(tags.fault, checked) if fault]:
            raise UsageError("\n".join(faults))
        for pack in checked:
            print(f"{pack.name} {pack.version} is in order (last release: {tags.last_release(pack) or 'none'}).")
    except (UsageError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
