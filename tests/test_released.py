"""What release 0.1.0 gave stays: its import paths, and its packs installed beside today's."""

import ast
import asyncio
import importlib
import importlib.util
import itertools
import json
import pkgutil
import re
import sys
from dataclasses import fields, replace

import pytest

from h3_kit import ROOT, host
from h3_kit.release.imports import LIBRARY, sources
from h3_kit.release.projects import packs, projects
from h3_kit.sampling import Shape, conditioning, latent, sample, sample_counted
from h3_kit.stack import CACHES, PATCHES, wired
from h3_kit.survival import SHORT

PACKAGES = ["kit/h3_kit", *(f"packages/{project.name}/{project.package}" for project in projects())]
# Today's names that only happen to equal one of 0.1.0, which named something that is gone.
NAMESAKES = {
    "h3_attn_chunk.run.Plan",
    "h3_attn_chunk.survey.Route",
    "h3_cache.policy.Audit",
    "h3_cache.compare.comparison.describe",
}

JOB = replace(SHORT, sampler="euler", steps=8)
TWO_CHUNKS = replace(JOB, steps=2, shape=Shape(2, 22, 22, 8))  # 262 rows
FIRST_PATCHES = {
    "cache": lambda run, model: run("H3PacksCache", model),
    "block cache": lambda run, model: run("H3PacksBlockCache", model),
    "low VRAM": lambda run, model: run("H3PacksLowVRAM", model, "low_vram", 256),
    "strict": lambda run, model: run("H3PacksStrictAttention", model),
    "policy": lambda run, model: run("H3PacksApplyPolicy", model, run("H3PacksResidencyStrategy", "faster")),
}


def definitions(package):
    """Each public name that a file of `package` defines, with its module."""
    for path in sources(package):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            names = [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else []
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                parts = (part for target in targets for part in ast.walk(target))
                names = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
            yield from ((module, name) for name in names if not name.startswith("_"))


def resolves(module, name):
    try:
        return hasattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        return False


@pytest.mark.parametrize("package", PACKAGES)
def test_a_name_that_has_moved_is_still_at_its_old_path(first_release, package):
    then, now = set(definitions(first_release / package)), set(definitions(ROOT / package))
    assert then
    arrived = {name: module for module, name in now - then}
    if (ROOT / package / "_common").exists():  # A pack's names may also have moved into the library.
        library_then = set(definitions(first_release / LIBRARY.relative_to(ROOT)))
        arrived = {name: module for module, name in set(definitions(LIBRARY)) - library_then} | arrived
    moved = {(module, name) for module, name in then - now if name in arrived and f"{module}.{name}" not in NAMESAKES}
    assert {f"{module}.{name}": arrived[name] for module, name in moved if not resolves(module, name)} == {}


def test_an_old_path_gives_the_same_object_and_an_unknown_name_the_usual_error():
    from h3_common import loop
    from h3_common.run.stages import Stage

    assert (loop.STACK_CACHE, loop.SPAN_CACHE, loop.VERIFY, loop.FOREIGN, loop.COUNT) == (10, 20, 30, 40, 50)
    assert loop.LOW_MEMORY is Stage.LOW_MEMORY
    with pytest.raises(AttributeError, match=r"'h3_common\.loop' has no attribute 'absent'"):
        _ = loop.absent


def test_an_old_module_can_be_found_and_imported_whole():
    names = {}
    exec("from h3_common.loop import *", names)
    assert names["COUNT"] == 50
    assert importlib.util.find_spec("h3_common.loop").name == "h3_common.loop"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("h3_attn_chunk.shelves:Shelf", "h3_attn_chunk.chunked.heads:FinishedHeads"),
        ("h3_attn_chunk.shelves:HostShelf", "h3_attn_chunk.chunked.heads:OffloadedHeads"),
        ("h3_attn_chunk.weights:layout", "h3_attn_chunk._common.host.layouts:layout_name"),
        ("h3_block_cache.span:sketch", "h3_block_cache.span:sample_of"),
        ("h3_residency.fit:Plan", "h3_residency.strategy:StrategyPlan"),
    ],
)
def test_what_was_renamed_keeps_its_old_name(old, new):
    assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("packages/h3-common/h3_common/footprint.py", "Sizes"),
        ("packages/h3-residency/h3_residency/planner.py", "Fit"),
        ("kit/h3_kit/server.py", "Outcome"),
    ],
)
def test_a_released_record_keeps_the_order_of_its_fields(first_release, path, name):
    statements = ast.parse((first_release / path).read_text(encoding="utf-8")).body
    (record,) = (each for each in statements if getattr(each, "name", None) == name)
    then = [field.target.id for field in record.body if isinstance(field, ast.AnnAssign)]
    module = ".".join(path.removesuffix(".py").split("/")[-2:])
    assert [field.name for field in fields(pkgutil.resolve_name(f"{module}:{name}"))][: len(then)] == then


def test_the_released_formula_takes_its_arguments_and_says_who_knows_the_chunked_modes():
    from h3_common import footprint, pieces
    from h3_common.memory.footprint import peak_bytes

    sizes = footprint.Sizes(pieces.padded(rows=1000), 128, 4, 32, 256, 4)
    assert footprint.peak_bytes(sizes, "stock", chunk_tokens=8192) == peak_bytes(sizes)
    with pytest.raises(ValueError, match="known to h3-attn-chunk"):
        footprint.peak_bytes(sizes, "low_vram")


@pytest.fixture(scope="module")
def first_nodes(first_release):
    """The node classes of 0.1.0 by id. They are not registered with the host, so today's stay in place."""
    nodes = {}
    for pack in packs(first_release):
        spec = importlib.util.spec_from_file_location(f"first_{pack.package}", pack.folder / "__init__.py")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        nodes |= {node.define_schema().node_id: node for node in asyncio.run(module.comfy_entrypoint().get_node_list())}
    return nodes


@pytest.fixture(scope="module")
def first(first_nodes):
    """Wires a pack of 0.1.0, by its name in `PATCHES`."""

    def run(node_id, *inputs):
        return first_nodes[node_id].execute(*inputs).result[0]

    return lambda model, name: FIRST_PATCHES[name](run, model)


@pytest.mark.parametrize(
    ("old", "new"), [pair for pair in itertools.product(FIRST_PATCHES, PATCHES) if pair[0] != pair[1]]
)
def test_a_pack_of_the_first_release_beside_one_of_today_in_both_orders(model, first, shown, old, new):
    job = JOB if {old, new} & set(CACHES) else TWO_CHUNKS
    one, one_count = sample_counted(wired(first(model, old), [new]), job)
    assert len({text.partition("]")[0] for text in shown}) >= 2, "each pack says what it did"
    other, other_count = sample_counted(first(wired(model, [new]), old), job)
    assert one.equals(other)
    assert one_count == other_count
    # The result is that of one cache alone, or the stock one where there is no cache.
    alone = [first(model, old)] * (old in CACHES) + [wired(model, [new])] * (new in CACHES) or [model]
    runs = [sample_counted(candidate, job) for candidate in alone]
    assert any(count == one_count and min(one.decibels_from(clip)) > 80 for clip, count in runs)
    assert (one_count < job.steps) == (job is JOB)


@pytest.mark.parametrize("planner_is_old", [True, False])
def test_a_planner_counts_the_packs_of_the_other_age(model, first, first_nodes, skipped_call, planner_is_old):
    node_id, job = "H3PacksResidencyStrategy", replace(JOB, shape=Shape(7, 48, 48, 37))
    planner = first_nodes[node_id] if planner_is_old else host.pack_node("h3-residency", node_id)

    def inputs(patched):
        return {"model": patched, "latent": latent(job), "conditioning": conditioning(model, job.prompt)}

    def plan(*names):
        patched = model
        for name in names:
            patched = wired(patched, [name]) if planner_is_old else first(patched, name)
        return json.loads(planner.execute("report_only", **inputs(patched)).result[3])

    stock, patched = plan(), plan("cache", "low VRAM")
    chunked = plan("low VRAM")["predicted_activation_bytes"]
    assert chunked < stock["predicted_activation_bytes"] / 2
    # The old planner knows of no skipped call. In one, an old cache holds three hidden states in fp32.
    skipped = skipped_call(patched, 3 * 4 * patched["rows"] * model.model.diffusion_model.hidden_size)
    assert patched["predicted_activation_bytes"] == (chunked if planner_is_old else skipped)
    first_stock = json.loads(first_nodes[node_id].execute("report_only", **inputs(model)).result[3])
    assert patched["predicted_activation_bytes"] < first_stock["predicted_activation_bytes"] / 2
    assert patched["predicted_cache_bytes"] > stock["predicted_cache_bytes"]


def test_the_example_of_adding_a_pack_runs(model, shown):
    page = (ROOT / "docs/adding-a-pack.md").read_text(encoding="utf-8")
    example = {"__package__": "h3_block_cache"}  # the pack that the page says to copy
    patch, node, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(patch + node, example)
    (counter,) = asyncio.run(example["pack"]().get_node_list())
    sample(counter.execute(model).result[0], JOB)
    assert shown == [f"[H3 Counter] {JOB.steps * 12} blocks ran."]


def test_the_public_names_in_the_readme_exist():
    page = (LIBRARY.parent / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (.+?) \|", page, re.MULTILINE)
    listed = [(f"h3_common.{module}", name) for module, names in rows for name in re.findall(r"\w+", names)]
    assert len(listed) > len(rows) > 0
    assert [entry for entry in listed if not resolves(*entry)] == []
