"""What the sources import, read without running them: which rooms of the library a file or a pack uses."""

import ast
from collections.abc import Iterator
from pathlib import Path

from .. import ROOT

LIBRARY = ROOT / "packages" / "h3-common" / "h3_common"
ROOMS = ("host", "model", "node", "run", "memory", "caching")  # Each imports only from those before it.


def sources(package: Path) -> list[Path]:
    """A package's own Python files, without its copy of the library."""
    return sorted(path for path in package.rglob("*.py") if "_common" not in path.relative_to(package).parts)


def imported(path: Path, package: Path) -> Iterator[tuple[str, ...]]:
    """The dotted name of all that a file imports, anywhere in it. A relative one starts with the name of `package`."""
    for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(statement, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            base = path.parents[statement.level - 1].relative_to(package.parent).parts if statement.level else ()
            module = statement.module.split(".") if statement.module else []
            yield from ((*base, *module, alias.name) for alias in statement.names)


def rooms_imported(path: Path, package: Path) -> set[str]:
    """The rooms that one file of the library, or of a pack, imports from."""
    library = (package.name,) if package == LIBRARY else (package.name, "_common")
    return {room for name in imported(path, package) for room in ROOMS if name[: len(library) + 1] == (*library, room)}


def rooms_used(package: Path) -> set[str]:
    """The rooms that a pack imports from, and those that they need in turn."""
    used = {room for path in sources(package) for room in rooms_imported(path, package)}
    for room in reversed(ROOMS):
        if room in used:
            used.update(*(rooms_imported(path, LIBRARY) for path in sources(LIBRARY / room)))
    return used


def modules_imported(package: Path) -> dict[str, set[str]]:
    """For each module of `package`, those of the same package that it imports, in a function or for types too."""
    paths = {path.relative_to(package.parent).with_suffix("").parts: path for path in sources(package)}
    modules = {name[:-1] if name[-1] == "__init__" else name: path for name, path in paths.items()}

    def home(name: tuple[str, ...]) -> tuple[str, ...]:
        return name if name in modules else name[:-1]  # a module, or a name in one

    return {
        ".".join(module): {".".join(home(name)) for name in imported(path, package) if home(name) in modules}
        for module, path in modules.items()
    }
