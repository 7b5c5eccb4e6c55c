"""`hatch run templates`: make the example workflows, their thumbnails and the manual's screenshots."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import ROOT, browser, server
from ..release import snapshot
from . import export
from .pictures import photograph
from .templates import TEMPLATES, Template

_FROZEN = ROOT / "tests" / "fixtures" / "frozen"


def make(ui: browser.FrontEnd, templates: Sequence[Template], frozen: Path | None) -> None:
    workflows = [export.build(ui, template) for template in templates]
    ui.set("Comfy.VueNodes.Enabled", True)
    for template, workflow in zip(templates, workflows, strict=True):
        export.lay_out(template, workflow, export.vue_heights(ui, workflow))
    ui.set("Comfy.VueNodes.Enabled", False)
    for template, workflow in zip(templates, workflows, strict=True):
        template.path.write_text(export.as_text(workflow), encoding="utf-8")
        if frozen is not None:
            ui.open(workflow)
            frozen.mkdir(exist_ok=True)
            for suffix, document in ((".json", workflow), (".api.json", ui.prompt())):
                (frozen / f"{template.name}{suffix}").write_text(export.as_text(document), encoding="utf-8")
        ui.close_other_tabs()
        photograph(ui, template, workflow)
        print(f"Made {template.path.relative_to(ROOT)}", flush=True)


def main() -> None:
    known = {template.name: template for template in TEMPLATES}
    parser = argparse.ArgumentParser(prog="hatch run templates", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all, if none is given: {', '.join(known)}")
    parser.add_argument("--freeze", metavar="VERSION", help="also keep them as the fixtures of that new release")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - known.keys()):
        parser.error(f"there is no template {unknown[0]}. Choose from: {', '.join(known)}")
    templates = [known[name] for name in args.names or known]
    frozen = _FROZEN / args.freeze if args.freeze else None
    if frozen and any((frozen / template.path.name).exists() for template in templates):
        parser.error(f"{frozen} already holds them. A release's fixtures never change: name a new version.")
    if browser.chromium() is None:
        parser.error("this needs Chromium on PATH.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        server.running(Path(scratch, "server.log")) as running,
        browser.front_end(running, pixel_ratio=1.5) as ui,
    ):
        ui.visit(running.url)
        make(ui, templates, frozen)
    if args.freeze:
        snapshot.store(args.freeze, snapshot.todays_nodes())


if __name__ == "__main__":
    main()
