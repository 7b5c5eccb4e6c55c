"""Lets a clone of the whole repository load from ComfyUI's `custom_nodes/`, with every pack. No release ships this."""

import importlib
import importlib.util
import logging
import shutil
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
COMMON = ROOT / "packages" / "h3-common" / "h3_common"
PACKAGES = sorted(link.parent for link in ROOT.glob("packages/*/*/_common"))
WEB_DIRECTORY = "web"

log = logging.getLogger("h3_packs")


def _load(package: Path) -> Any:
    """A pack's extension. Its `_common` is bound by hand, because git on Windows makes that link a text file."""
    name = ".".join((__name__, *package.relative_to(ROOT).parts))
    spec = importlib.util.spec_from_file_location(f"{name}._common", COMMON / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return importlib.import_module(name).comfy_entrypoint()


def _gather(sources: list[Path], target: Path) -> None:
    """Copy the packs' files to the top of the clone, the only place where ComfyUI looks for help and templates."""
    try:
        for source in sources:
            shutil.copytree(source, target, dirs_exist_ok=True)
        # Not in the root .gitignore, whose patterns hatchling would apply inside each pack.
        copies = {f"/{path.name}\n" for source in sources for path in source.iterdir()}
        (target / ".gitignore").write_text("".join(["/.gitignore\n", *sorted(copies)]))
    except OSError as error:
        log.warning("The h3-packs work, but node help or templates will be missing: %s", error)


# At import, because ComfyUI reads WEB_DIRECTORY before it calls the entry point.
_gather([package / WEB_DIRECTORY for package in PACKAGES], ROOT / WEB_DIRECTORY)
_gather(sorted(ROOT.glob("packages/*/example_workflows")), ROOT / "example_workflows")


def comfy_entrypoint() -> Any:
    from comfy_api.latest import ComfyExtension

    packs = []
    for package in PACKAGES:
        try:
            packs.append(_load(package))
        except Exception:
            log.exception("%s could not be loaded. The other packs are not affected.", package.parent.name)

    if packs:
        library = type(packs[0]).__module__.removesuffix(".node.extension")
        versions = importlib.import_module(f"{library}.host.installed").pack_versions()
        log.info("[h3-packs] Loaded %s.", ", ".join(f"{name} {version}" for name, version in versions.items()))

    class EveryPack(ComfyExtension):
        async def on_load(self) -> None:
            for pack in packs:
                await pack.on_load()

        async def get_node_list(self) -> list[Any]:
            return [node for pack in packs for node in await pack.get_node_list()]

    return EveryPack()
