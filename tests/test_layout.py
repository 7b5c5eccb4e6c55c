"""The rules of the layout: who may import what, and how the host's features are found out."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from h3_kit import ROOT, host
from h3_kit.release.imports import LIBRARY, ROOMS, imported, modules_imported, rooms_imported, rooms_used, sources
from h3_kit.release.projects import packs, projects

PACKAGES = [project.folder / project.package for project in projects()]
EACH_PACKAGE = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
NODE_FILES = ("nodes.py", "node.py")
BYTECODE = {"__code__", "co_code", "co_consts", "co_names", "co_varnames", "co_name", "co_qualname", "getsource"}
QUALIFIED_NAMES = {"__qualname__", "__module__", "__name__"}
TEXT_TESTS = {"startswith", "endswith"}


def named(tree):
    """The attributes that a piece of code reads, as `x.name` or through a string."""
    return {getattr(part, "attr", None) or getattr(part, "value", None) for part in ast.walk(tree) if is_name(part)}


def is_name(part):
    return isinstance(part, ast.Attribute) or (isinstance(part, ast.Constant) and isinstance(part.value, str))


def introspections(source):
    """The lines that read bytecode, or that compare an object's name. Printing a name is fine."""
    lines = set()
    for part in ast.walk(ast.parse(source)):
        text_test = isinstance(part, ast.Call) and getattr(part.func, "attr", None) in TEXT_TESTS
        compares_name = (isinstance(part, ast.Compare) or text_test) and named(part) & QUALIFIED_NAMES
        if isinstance(part, ast.Match):
            compares_name = named(part.subject) & QUALIFIED_NAMES
        if compares_name or (is_name(part) and named(part) & BYTECODE):
            lines.add(part.lineno)
    return sorted(lines)


def test_the_library_is_its_rooms():
    entries = {path.relative_to(LIBRARY).parts[0] for path in sources(LIBRARY)}
    assert entries == {*ROOMS, "__init__.py"}


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_from_those_above_it(room):
    below = set(ROOMS[ROOMS.index(room) + 1 :])
    found = {path: rooms_imported(path, LIBRARY) & below for path in sources(LIBRARY / room)}
    assert {path: rooms for path, rooms in found.items() if rooms} == {}


def circle(package):
    """The modules of an import circle, each before the one that it imports, or none."""
    try:
        graphlib.TopologicalSorter(modules_imported(package)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.mark.parametrize("package", [*PACKAGES, ROOT / "kit/h3_kit"], ids=lambda package: package.name)
def test_no_imports_go_in_a_circle(package):
    assert circle(package) == []


def test_an_import_in_a_function_or_through_a_package_closes_a_circle_too(tmp_path):
    (tmp_path / "room").mkdir()
    (tmp_path / "room/__init__.py").write_text("from ..late import name\n")
    (tmp_path / "late.py").write_text("def name():\n    from . import room\n")
    assert set(circle(tmp_path)) == {f"{tmp_path.name}.room", f"{tmp_path.name}.late"}


@EACH_PACKAGE
def test_only_host_and_node_files_import_comfyui(package):
    comfyui = {path.stem for path in host.locate().iterdir() if path.is_dir() or path.suffix == ".py"}
    comfyui.add("comfy_aimdo")
    importers = {path for path in sources(package) if any(name[0] in comfyui for name in imported(path, package))}
    if package == LIBRARY:
        assert {path.parent for path in importers} == {LIBRARY / "host"}
    else:
        assert [
            path for path in importers if path.name not in NODE_FILES and "host" not in (path.stem, path.parent.name)
        ] == []


@EACH_PACKAGE
def test_no_package_imports_another_or_itself_by_name(package):
    ours = {"h3_kit", *(other.name for other in PACKAGES)}
    for path in sources(package):
        statements = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        absolute = [s.module for s in statements if isinstance(s, ast.ImportFrom) and not s.level]
        tops = {name[0] for name in imported(path, package)} - {package.name} | {m.split(".")[0] for m in absolute}
        assert not tops & ours, path


@EACH_PACKAGE
def test_nothing_tests_bytecode_or_qualified_names(package):
    found = {path: introspections(path.read_text(encoding="utf-8")) for path in sources(package)}
    assert {path: lines for path, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("'clone' in Attention.forward.__code__.co_names", [1]),
        ("code = getattr(function, '__code__', None)", [1]),
        ("type(net).__name__ == 'MiniMaxH3Model'", [1]),
        ("function.__qualname__.startswith('Sage')", [1]),
        ("getattr(function, '__module__', '') in KNOWN", [1]),
        ("match function.__name__:\n    case 'to': pass", [1]),
        ("message = f'{type(net).__name__} is not H3'", []),
        ("__name__ == '__main__'", []),
    ],
)
def test_what_counts_as_such_a_test(source, lines):
    assert introspections(source) == lines


def test_only_the_packs_that_plan_use_the_memory_room():
    planners = {package.name for package in PACKAGES if package != LIBRARY and "memory" in rooms_used(package)}
    assert planners == {"h3_attn_chunk", "h3_residency"}


def test_a_pack_uses_the_rooms_that_its_rooms_use(tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/patch.py").write_text("def patch():\n    from .._common.run.patch import patch_model\n")
    assert rooms_used(tmp_path) == {"host", "model", "node", "run"}


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for package in PACKAGES for path in sources(package)]
    classes = [part for tree in trees for part in ast.walk(tree) if isinstance(part, ast.ClassDef)]
    names = Counter(each.name.lstrip("_") for each in classes)
    assert [name for name, count in names.items() if count > 1] == []


def test_the_library_names_no_pack_and_no_node_of_one():
    nodes = {node_id: node for pack in packs() for node_id, node in host.load_nodes(pack.folder).items()}
    titles = [node.define_schema().display_name for node_id, node in nodes.items() if node_id.startswith("H3Packs")]
    assert "H3 Cache" in titles
    names = [*titles, *(name for pack in packs() for name in (pack.name, pack.package))]
    any_name = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, names))})(?!\w)")
    found = {path: any_name.findall(path.read_text(encoding="utf-8")) for path in sources(LIBRARY)}
    assert {path: names for path, names in found.items() if names} == {}
