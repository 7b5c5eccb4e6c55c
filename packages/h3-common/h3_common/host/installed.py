"""The versions of what is installed. They are for reports, never for decisions."""

import re
import sys
from pathlib import Path

import torch


def versions() -> dict[str, str]:
    """Of torch, comfy-kitchen and ComfyUI. For reports, never for decisions."""
    return {
        "torch": str(torch.__version__),
        "comfy-kitchen": package_version("comfy_kitchen"),
        "ComfyUI": comfyui_version(),
    }


def package_version(name: str) -> str:
    """Of a package that is already imported under `name`, or "unknown"."""
    # Several have no `__version__`, and the registry's scanner flags the standard way to ask an installer.
    package = sys.modules.get(name)
    folders = list(getattr(package, "__path__", ()))
    records = sorted(Path(folders[0]).parent.glob(f"{name}-*.dist-info")) if folders else []
    return records[-1].stem.partition("-")[2] if records else str(getattr(package, "__version__", "unknown"))


def pack_versions() -> dict[str, str]:
    """Of each of our packs that is loaded, of whichever release. They are found by their copies of the library."""
    libraries = (module for name, module in sys.modules.copy().items() if re.search(r"\bh3_\w+\._common$", name))
    found = {}
    for package in sorted(Path(library.__path__[0]).parent for library in libraries):
        version, project = package_version(package.name), package.with_name("pyproject.toml")
        if version == "unknown" and project.is_file():  # a clone, or the registry's archive
            stated = re.search(r'^version = "(.+)"', project.read_text(encoding="utf-8"), re.MULTILINE)
            version = stated[1] if stated else version
        found[package.name.replace("_", "-")] = version
    return found


def comfyui_version() -> str:
    """For reports only."""
    import comfyui_version

    return str(comfyui_version.__version__)
