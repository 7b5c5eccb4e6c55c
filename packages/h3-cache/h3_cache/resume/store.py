"""The folder of kept steps. Nothing in it is trusted, and another ComfyUI may change it at any moment.

Format 1. A job has the files `KEY.N.safetensors`, one for its Nth model call, and `KEY.run.safetensors`. The metadata
of each holds `format`, `record` (JSON), and `checksum`, which covers the file's name, the record and all tensors. A
file is written as `KEY.RANDOM.part`, and then renamed. Every later format keeps these names, so that any release can
make room.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .digest import digest

FORMAT = "h3-packs kept steps 1"
RUN = "run"
LEFT_FREE = 2**30  # bytes of the disk, so that the clip itself can still be saved
_OUR_NAME = re.compile(r"([0-9a-f]{64})\.(?:(\d{1,9}|run)\.safetensors|\w+\.part)", re.ASCII)

OVER_LIMIT = "this run needs more room than keep_gib allows"
DISK_FULL = "the disk is nearly full"
UNWRITABLE = "the folder cannot be written to"


class KeptFile(NamedTuple):
    record: dict[str, Any]
    tensors: dict[str, Tensor]


class _File(NamedTuple):
    path: str
    part: str | None  # a call's number, or RUN. None while it is being written.
    size: int
    modified: int


class StepFolder:
    """The folder, as one job uses it."""

    def __init__(self, folder: Path, limit_bytes: int, key: str) -> None:
        self._folder, self._limit, self._key = folder, limit_bytes, key
        self.problem: str | None = None  # why something could not be kept
        # To list thousands of files would cost a short clip 1% of each step, so the room that was found is remembered.
        self._spare_bytes, self._last_change = 0, 0

    def calls(self) -> list[int]:
        """The numbers of this job's calls that have a file, be it sound or not."""
        files = self._jobs().get(self._key, ())
        return sorted(int(file.part) for file in files if file.part and file.part != RUN)

    def read(self, part: int | str, key: str | None = None) -> KeptFile | None:
        """None unless the file is whole, of this format, and was written under this very name."""
        path = self._path(part, key)
        with suppress(OSError, SafetensorError, RuntimeError, ValueError):
            if not path.is_file():  # To open a pipe would be to wait for ever.
                return None
            with safe_open(path, "pt") as file:
                said = file.metadata() or {}
                if said.get("format") != FORMAT:
                    return None
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (no dict)
            if said.get("checksum") == digest(path.name, said.get("record"), tensors):
                return KeptFile(json.loads(said["record"]), tensors)
        return None

    def write(self, part: int | str, kept: KeptFile) -> bool:
        """Whether it is now on disk. There is no wait for the disk: what a power cut tears, the checksum rejects."""
        path, record = self._path(part), json.dumps(kept.record)
        checksum = digest(path.name, record, kept.tensors)
        data = save(kept.tensors, {"format": FORMAT, "record": record, "checksum": checksum})
        try:
            has_room = len(data) <= self._spare_bytes and self._changed_at() == self._last_change
            problem = (None if has_room else self.make_room(len(data))) or self._disk_is_full(len(data))
            if not problem:
                self._write_atomically(path, data)
                self._spare_bytes, self._last_change = self._spare_bytes - len(data), self._changed_at()
        except OSError:
            problem = UNWRITABLE
        self.problem = self.problem or problem
        return not problem

    def forget(self, first_call: int) -> None:
        """Delete this job's calls from that one on."""
        for number in self.calls():
            if number >= first_call:
                _delete(self._path(number))

    def sweep(self) -> None:
        """Delete what a crash left half written of this job, and what two writers at once put over the limit."""
        self.make_room(0)
        kept_a_step = bool(self.calls())
        for file in self._jobs().get(self._key, ()):
            if file.part is None or not kept_a_step:
                _delete(file.path)

    def bytes_kept(self) -> tuple[int, int]:
        """Of this job, and of all jobs."""
        sizes = {key: _size(files) for key, files in self._jobs().items()}
        return sizes.get(self._key, 0), sum(sizes.values())

    def other_runs(self) -> Iterator[dict[str, Any]]:
        """The records of the other jobs that have a step kept, the newest first."""
        for key, files in reversed(self._jobs().items()):
            has_a_step = any(file.part not in (RUN, None) for file in files)
            if key != self._key and has_a_step and (kept := self.read(RUN, key)):
                yield kept.record

    def make_room(self, wanted: int) -> str | None:
        """Delete the oldest other jobs until `wanted` more bytes are within the limit, or else say why not."""
        others = self._jobs()
        own = _size(others.pop(self._key, []))
        fits = own + wanted <= self._limit
        excess = own + wanted * fits + sum(map(_size, others.values())) - self._limit
        for files in others.values():
            if excess > 0:
                excess -= sum(file.size for file in files if _delete(file.path))
        self._spare_bytes = wanted * fits - excess
        if not fits:
            return OVER_LIMIT
        return UNWRITABLE if excess > 0 else None

    def _changed_at(self) -> int:
        """When a file last came or went, be it another ComfyUI's."""
        return self._folder.stat().st_mtime_ns if self._folder.exists() else 0

    def _disk_is_full(self, wanted: int) -> str | None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return DISK_FULL if shutil.disk_usage(self._folder).free < wanted + LEFT_FREE else None

    def _write_atomically(self, path: Path, data: bytes) -> None:
        descriptor, scratch = tempfile.mkstemp(".part", f"{self._key}.", self._folder)  # for its owner's eyes only
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(scratch, path)
        finally:
            _delete(scratch)

    def _jobs(self) -> dict[str, list[_File]]:
        """Our files by job, the job that was used longest ago first. Links and folders are never ours."""
        jobs: dict[str, list[_File]] = {}
        with suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(OSError):  # another ComfyUI has just deleted it
                    if (name := _OUR_NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        file = _File(entry.path, name[2], status.st_size, status.st_mtime_ns)
                        jobs.setdefault(name[1], []).append(file)
        return dict(sorted(jobs.items(), key=lambda job: max(file.modified for file in job[1])))

    def _path(self, part: int | str, key: str | None = None) -> Path:
        return self._folder / f"{key or self._key}.{part}.safetensors"


def _size(files: list[_File]) -> int:
    return sum(file.size for file in files)


def _delete(path: Path | str) -> bool:
    """Whether it is gone."""
    try:
        Path(path).unlink(missing_ok=True)
    except OSError:
        return False
    return True
