"""Keeps the import paths of earlier releases working after their modules have moved.

The new homes are imported only when an old name is asked for, because some need ComfyUI and a pack ships only some
rooms. They are imported by plain statements, because the Comfy Registry's scanner flags imports by a computed name.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

Home = ModuleType | SimpleNamespace  # a namespace gives old names to things that were renamed
Homes = Callable[[], Sequence[Home]]  # imports the modules that hold an old module's names now


def keep_released_paths(package: str, moved: Mapping[Homes, Sequence[str]]) -> None:
    """Make the old modules of `package` importable. Call it in that package's `__init__.py`, with `__name__`."""
    for homes, old_modules in moved.items():
        for old in old_modules:
            stand_in = sys.modules[f"{package}.{old}"] = ModuleType(f"{package}.{old}")
            # `find_spec` needs a spec. This one has no loader, so nothing is ever imported through it.
            stand_in.__spec__ = type(__spec__)(stand_in.__name__, loader=None)
            vars(stand_in)["__getattr__"] = released_names(stand_in.__name__, homes)
            setattr(sys.modules[package], old, stand_in)


def released_names(module: str, homes: Homes) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which looks for a name in each of its new homes in turn."""

    def find(name: str) -> Any:
        missing = AttributeError(f"module {module!r} has no attribute {name!r}")
        # Tools that walk all loaded modules ask for names such as `__file__`. They must cause no import and no error.
        if name.startswith("_") and name != "__all__":
            raise missing
        try:
            if name == "__all__":  # for `import *`
                return [public for home in homes() for public in vars(home) if not public.startswith("_")]
            return next(vars(home)[name] for home in homes() if name in vars(home))
        except (StopIteration, ModuleNotFoundError) as cause:
            raise missing from cause

    return find
