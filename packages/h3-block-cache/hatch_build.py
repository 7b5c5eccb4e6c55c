"""Where git makes no symlinks, `_common` is a text file that names its target: ship that folder in its place."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrivateCommon(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        (link,) = Path(self.root).glob("*/_common")
        if link.is_file():
            build_data["force_include"][str(link.parent / link.read_text())] = link.relative_to(self.root).as_posix()
