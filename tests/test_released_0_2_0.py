"""What release 0.2.0 gave stays: its nodes, public names, routes and flags, and its packs installed beside today's.

`test_workflows.py` runs its frozen workflows, and `test_browser.py` opens them.
"""

import ast
import asyncio
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import json
import re
import sys
from dataclasses import replace

import pytest

from h3_kit import ROOT, host, weights
from h3_kit.bench.residency import GIB, NARROW, plan
from h3_kit.release.imports import sources
from h3_kit.release.projects import packs
from h3_kit.sampling import Job, Shape, conditioning, latent, sample, sample_counted
from h3_kit.stack import CACHES, PATCHES
from h3_kit.survival import SHORT

OLD, NEW = "0.2.0", "today's"
JOB = replace(SHORT, sampler="euler", steps=12)
TWO_CHUNKS = replace(JOB, steps=2, shape=Shape(2, 22, 22, 8))  # 262 rows
EXACT = [name for name in PATCHES if name not in CACHES]
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def nodes_of(module):
    return {node.define_schema().node_id: node for node in asyncio.run(module.comfy_entrypoint().get_node_list())}


@pytest.fixture(scope="module")
def nodes(second_release):
    """The node classes of each age by id. The old ones are not registered with the host, so today's stay in place."""
    old, new = {}, {}
    for pack in packs(second_release):
        spec = importlib.util.spec_from_file_location(f"second_{pack.package}", pack.folder / "__init__.py")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        old |= nodes_of(module)
        new |= {node_id: host.pack_node(pack.name, node_id) for node_id in nodes_of(module)}
    return {OLD: old, NEW: new}


@pytest.fixture(scope="module")
def old_library(nodes):
    return lambda module: importlib.import_module(f"second_h3_cache.h3_cache._common.{module}")


def test_each_node_takes_what_it_took_and_gives_what_it_gave(nodes):
    assert len(nodes[OLD]) == 11
    for node_id, node in nodes[OLD].items():
        then, now = node.define_schema(), nodes[NEW][node_id].define_schema()
        assert [each.io_type for each in now.outputs][: len(then.outputs)] == [each.io_type for each in then.outputs]
        kept, added = now.inputs[: len(then.inputs)], now.inputs[len(then.inputs) :]
        assert [(each.id, each.io_type) for each in kept] == [(each.id, each.io_type) for each in then.inputs]
        assert [each.id for each in added if not each.optional] == [], node_id
        for before, after in zip(then.inputs, kept, strict=True):
            was, became = before.as_dict(), after.as_dict()
            assert after.optional or not before.optional, (node_id, before.id)
            assert set(was.get("options", ())) <= set(became.get("options", ())), (node_id, before.id)
            assert became.get("min", 0) <= was.get("min", 0), (node_id, before.id)
            assert became.get("max", 0) >= was.get("max", 0), (node_id, before.id)
        assert_same_calls(node.execute, nodes[NEW][node_id].execute)


def assert_same_calls(then, now):
    """Every call that `then` took, by position or by keyword, `now` takes and means the same by."""
    before, after = (inspect.signature(each).parameters for each in (then, now))
    by_position = [name for name, each in before.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    assert list(after)[: len(by_position)] == by_position, now
    assert set(before) <= set(after), now
    needed = [
        {name for name, each in parameters.items() if each.default is each.empty and each.kind not in VARIADIC}
        for parameters in (before, after)
    ]
    assert needed[1] <= needed[0], now


def test_the_names_that_its_library_listed_take_the_same_calls(second_release, old_library):
    page = (second_release / "packages/h3-common/README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (.+?) \|", page, re.MULTILINE)
    assert len(rows) == 12
    for module, name in ((module, name) for module, names in rows for name in re.findall(r"\w+", names)):
        then, now = getattr(old_library(module), name), getattr(importlib.import_module(f"h3_common.{module}"), name)
        if isinstance(then, str | int):
            assert now == then, name
        elif isinstance(then, enum.EnumType):
            assert {stage.name: now[stage.name].value for stage in then} == {stage.name: stage.value for stage in then}
        elif inspect.isfunction(then) or dataclasses.is_dataclass(then):
            assert_same_calls(then, now)
        if inspect.isclass(then):
            for member in (member for member in vars(then) if not member.startswith("_")):
                assert hasattr(now, member), f"{name}.{member}"
                if inspect.isroutine(getattr(then, member)):
                    assert_same_calls(getattr(then, member), getattr(now, member))


def test_its_routes_are_served(old_library):
    from h3_common.node.extension import ROUTES

    assert {route[:2] for route in old_library("node.extension").ROUTES} <= {route[:2] for route in ROUTES}


def flags(root):
    """Of each command line: its file, and the name of an argument."""
    for path in (*sources(root / "kit/h3_kit"), *sources(root / "packages/h3-common/h3_common")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "add_argument":
                yield path.relative_to(root), call.args[0].value


def test_its_commands_take_their_flags(second_release):
    assert set() < set(flags(second_release)) <= set(flags(ROOT))


def test_the_frozen_workflows_are_those_that_it_shipped(second_release):
    shipped = list(second_release.glob("packages/*/example_workflows/*.json"))
    assert shipped
    for path in shipped:
        assert (ROOT / "tests/fixtures/frozen/0.2.0" / path.name).read_bytes() == path.read_bytes()


def test_the_pack_that_it_taught_runs_on_the_library_of_today(second_release, model, shown):
    page = (second_release / "docs/adding-a-pack.md").read_text(encoding="utf-8")
    example = {"__package__": "h3_block_cache"}
    patch, node, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(patch + node, example)
    (counter,) = asyncio.run(example["pack"]().get_node_list())
    sample(counter.execute(model).result[0], replace(JOB, steps=2))
    assert shown == ["[H3 Counter] 24 blocks ran."]


@pytest.fixture(scope="module")
def wire(nodes):
    """Wires patches in order, each given by its age and its name in `PATCHES`."""

    def one(model, age, name):
        def run(node_id, *inputs):
            return nodes[age][node_id].execute(*inputs).result[0]

        if name == "policy":
            return run("H3PacksApplyPolicy", model, run("H3PacksResidencyStrategy", "faster"))
        if name == "low VRAM":
            return run("H3PacksLowVRAM", model, "low_vram", 256)
        node_ids = {"cache": "H3PacksCache", "block cache": "H3PacksBlockCache", "strict": "H3PacksStrictAttention"}
        return run(node_ids[name], model)

    return lambda model, patches: functools.reduce(lambda model, patch: one(model, *patch), patches, model)


@pytest.fixture(scope="module")
def alone(model, wire):
    return functools.cache(lambda *patch: sample_counted(wire(model, [patch]), JOB))


def other(age):
    return NEW if age == OLD else OLD


@pytest.mark.parametrize("old", EXACT)
def test_an_exact_pack_among_those_of_today_in_both_orders(model, wire, shown, old):
    patches = [(OLD if name == old else NEW, name) for name in EXACT]
    clip = sample(wire(model, patches), TWO_CHUNKS)
    assert len({text.partition("]")[0] for text in shown}) >= len(EXACT), "each pack says what it did"
    assert clip.equals(sample(wire(model, patches[::-1]), TWO_CHUNKS))
    assert min(clip.decibels_from(sample(model, TWO_CHUNKS))) > 80


@pytest.mark.parametrize("age", [OLD, NEW])
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_among_the_exact_packs_of_the_other_age(model, wire, alone, age, cache):
    first, *rest = ((other(age), name) for name in EXACT)
    clip, evaluations = sample_counted(wire(model, [first, (age, cache), *rest]), JOB)
    assert evaluations == alone(age, cache)[1] < JOB.steps
    assert min(clip.decibels_from(alone(age, cache)[0])) > 80


@pytest.mark.parametrize("age", [OLD, NEW])
def test_of_two_caches_of_different_ages_one_runs_in_both_orders(model, wire, alone, age):
    patches = [(age, "cache"), (other(age), "block cache")]
    clip = sample(wire(model, patches), JOB)
    assert clip.equals(sample(wire(model, patches[::-1]), JOB))
    assert any(clip.equals(alone(*patch)[0]) for patch in patches)


@pytest.mark.parametrize("age", [OLD, NEW])
def test_a_planner_counts_the_packs_of_the_other_age(model, nodes, wire, skipped_call, age):
    job = replace(JOB, shape=Shape(7, 48, 48, 37))

    def report(model, age=age):
        inputs = {"model": model, "latent": latent(job), "conditioning": conditioning(model, job.prompt)}
        return json.loads(nodes[age]["H3PacksResidencyStrategy"].execute("report_only", **inputs).result[3])

    stock, patched = report(model), report(wire(model, [(other(age), "cache"), (other(age), "low VRAM")]))
    chunked = report(wire(model, [(other(age), "low VRAM")]))
    assert chunked["predicted_activation_bytes"] < stock["predicted_activation_bytes"] / 2
    latent_bytes = sum(stream.nbytes for stream in latent(job)["samples"].unbind())
    assert patched["predicted_activation_bytes"] == skipped_call(patched, 4 * latent_bytes)  # as both caches declare
    assert patched["predicted_activation_bytes"] < report(model, OLD)["predicted_activation_bytes"] / 2
    assert patched["predicted_cache_bytes"] > stock["predicted_cache_bytes"]


@pytest.mark.parametrize("age", [OLD, NEW])
def test_h3_fit_switches_on_the_chunking_of_the_other_age(nodes, shown, monkeypatch, age):
    import nodes as host_nodes

    for node_id in ("H3PacksAttentionChunking", "H3PacksLowVRAM"):
        monkeypatch.setitem(host_nodes.NODE_CLASS_MAPPINGS, node_id, nodes[other(age)][node_id])
    narrow, job = weights.random_model(NARROW, 1), Job(steps=1, shape=Shape(12, 16, 20, 65))
    fit = plan(narrow, job)["fit"]
    limit = (fit["weights_bytes"] + 0.8 * fit["need_bytes"]) / GIB
    clip = sample(nodes[age]["H3PacksFit"].execute(narrow, limit).result[0], job)
    assert re.search(r"low_vram|Low VRAM", shown[-1]), shown
    assert min(clip.decibels_from(sample(narrow, job))) > 80


@pytest.mark.parametrize("sampler", ["er_sde", "ddpm"])
def test_a_sampler_that_adds_noise_gains_as_much_and_stays_as_close(nodes, model, sampler):
    job = replace(SHORT, sampler=sampler)
    stock = sample(model, job)
    (then, cost_then), (now, cost_now) = (
        sample_counted(nodes[age]["H3PacksCache"].execute(model).result[0], job) for age in (OLD, NEW)
    )
    assert cost_now <= cost_then < job.steps
    for decibels_now, decibels_then in zip(now.decibels_from(stock), then.decibels_from(stock), strict=True):
        assert decibels_now > decibels_then - 1
