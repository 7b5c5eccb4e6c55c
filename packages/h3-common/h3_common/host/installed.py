"""The versions of what is installed. They are for reports, never for decisions."""

import platform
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
    package = sys.modules.get(name)
    folders = list(getattr(package, "__path__", ()))
    return (folders and _installed_version(Path(folders[0]))) or str(getattr(package, "__version__", "unknown"))


def pack_versions() -> dict[str, str]:
    """Of each of our packs that is loaded, of whichever release. They are found by their copies of the library."""
    modules = sys.modules.copy()
    packs = (
        module for name, module in modules.items() if re.search(r"\bh3_\w+$", name) and f"{name}._common" in modules
    )
    folders = sorted(Path(pack.__path__[0]) for pack in packs)
    return {folder.name.replace("_", "-"): _installed_version(folder) or _stated_version(folder) for folder in folders}


def versions_line() -> str:
    """All that a report of a fault or of a measurement needs."""
    kernels = {name: package_version(name) for name in ("comfy_aimdo", "sageattention", "flash_attn")}
    found = {name: version for name, version in kernels.items() if version != "unknown"}
    every = pack_versions() | versions() | found | {"Python": platform.python_version()}
    return ", ".join(f"{name} {version}" for name, version in every.items())


def comfyui_version() -> str:
    """For reports only."""
    import comfyui_version

    return str(comfyui_version.__version__)


def _installed_version(package: Path) -> str | None:
    # Several have no `__version__`, and the registry's scanner flags the standard way to ask an installer.
    records = sorted(package.parent.glob(f"{package.name}-*.dist-info"))
    return records[-1].stem.partition("-")[2] if records else None


def _stated_version(package: Path) -> str:
    """Of a clone, or of the registry's archive."""
    project = package.with_name("pyproject.toml")
    stated = project.is_file() and re.search(r'^version = "(.+)"', project.read_text(encoding="utf-8"), re.MULTILINE)
    return stated[1] if stated else "unknown"
