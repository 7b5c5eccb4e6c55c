"""Tell the files that a job names, and the code that runs it, from others of the same name.

What counts is what ComfyUI has loaded. It goes on using a model or a module after its file has been replaced, so the
file on disk speaks for it only if it has not changed since it could have been loaded.
"""

import functools
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._common.host.installed import package_version
from . import host
from .digest import digest

_KERNELS = ("comfy_kitchen", "comfy_aimdo", "sageattention", "sageattn3", "flash_attn", "xformers")
_PIECES, _PIECE_BYTES = 32, 4096  # read from each file. All of a checkpoint would take longer than a step.
_LONGEST_NAME = 1024
_NO_CODE = ("__pycache__", "node_modules", "site-packages")


class Stamp(NamedTuple):
    path: Path
    size: int
    modified: int
    changed: int  # This one also tells of a replacement that kept the time, but `chown` moves it too.


class Identity(NamedTuple):
    digest: str
    changed: bool  # while ComfyUI was running, so that it may hold an earlier version


@dataclass
class _Start:
    time: float = 0.0
    kernels: tuple[str, ...] = ()  # their versions. These are read from disk, which tells the truth only at the start.

    def note(self) -> None:
        self.time, self.kernels = time.time(), tuple(map(package_version, _KERNELS))


start = _Start()
_first_seen: dict[str, list[Stamp]] = {}  # by the name in a prompt


def watch_files() -> None:
    """Note the files of every prompt that is queued, since one without H3 Resume may load what a later one uses."""
    host.on_each_prompt(_note)
    start.note()
    host.once_started(start.note)  # Some packs write their own code as they load, which is no update.


def of_node(node: host.Node) -> list[Identity]:
    """The files that a node's widgets name."""
    found = []
    for name in _names(node["inputs"]):
        # A node with a fingerprint, such as Load Image, is run again when its picture changes. A loader is not.
        if (stamps := _stamps(name)) and not ("is_changed" in node and stamps[0].path == host.input_file(name)):
            found.append(Identity(digest(*map(_content, stamps)), _first_seen.setdefault(name, stamps) != stamps))
    return found


@functools.cache  # What has been imported stays as it is, whatever happens to its files later.
def of_code(source: Path) -> Identity:
    """A Python file, or all those in a folder."""
    texts, changed = [], False
    for path in [source] if source.is_file() else sorted(_python_files(source)):
        with suppress(OSError):  # Then ComfyUI could not read it either.
            texts.append(digest(path.relative_to(source).as_posix(), path.read_bytes()))
            changed |= start.time < path.stat().st_mtime <= time.time()
    return Identity(digest(texts), changed)


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if _may_hold_code(Path(parent, name))]
        yield from filter(Path.is_file, (Path(parent, name) for name in names if name.endswith(".py")))


def _may_hold_code(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NO_CODE:
        return False
    # A link may lead back to a folder that the walk has come through.
    return not folder.is_symlink() or not any(
        above.resolve().is_relative_to(os.path.realpath(folder)) for above in folder.parents
    )


def _note(prompt: Any) -> None:
    for name in set(_names(prompt)) - _first_seen.keys():
        if stamps := _stamps(name):
            _first_seen.setdefault(name, stamps)


def _names(value: Any) -> Iterator[str]:
    """The texts in a value that could name a file. Some loaders hold a dict for each LoRA."""
    if isinstance(value, str):
        on_a_network = value.replace("\\", "/").startswith("//")  # To look for it would be to connect to its server.
        if "." in value and len(value) < _LONGEST_NAME and not on_a_network:
            yield value
    elif isinstance(value, dict | list):
        for each in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            yield from _names(each)


def _stamps(name: str) -> list[Stamp]:
    found = []
    for path in (*host.model_files(name), host.input_file(name)):
        with suppress(OSError, ValueError):  # Most texts name no file, and some cannot.
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                found.append(Stamp(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return found


@functools.lru_cache(maxsize=256)
def _content(stamp: Stamp) -> str:
    pieces = []
    with stamp.path.open("rb") as file:
        for piece in range(_PIECES):
            file.seek(stamp.size * piece // _PIECES)
            pieces.append(file.read(_PIECE_BYTES))
    return digest(stamp.size, stamp.modified, pieces)
