from dataclasses import replace

import pytest

from h3_kit import ROOT, host, weights
from h3_kit.sampling import Job, Shape, references


@pytest.fixture(scope="session")
def nodes():
    return host.load_nodes(ROOT / "packages" / "h3-attn-chunk")


@pytest.fixture(scope="session")
def low_vram(nodes):
    """`low_vram(model)` gives the patched model and its state."""
    return lambda model, mode="low_vram", tokens=256: nodes["H3PacksLowVRAM"].execute(model, mode, tokens).result


@pytest.fixture(scope="session")
def state_dict():
    """Random weights whose 7 heads divide into nothing."""
    return weights.build(weights.Widths(128, 7, 64, 192), 2).state_dict()


@pytest.fixture
def small(state_dict):
    """A model of this test's own."""
    return weights.from_state(state_dict)


@pytest.fixture(scope="session")
def job():
    """Odd sizes and references, in two chunks of 256 rows."""
    return Job(steps=2, shape=Shape(3, 15, 21, 9), conditions=references())


@pytest.fixture
def in_pack():
    """A module of the pack as the host has loaded it."""
    return lambda name: host.pack_module("h3-attn-chunk", name)


@pytest.fixture
def cutting_theirs(in_pack, monkeypatch):
    """Other packs' code is cut, as if the clip did not fit otherwise. On so short a clip no plan gains by it."""
    ways = in_pack("planning.ways")

    def last_resorts(settings, sizes, found):
        grades = (grade._replace(cuts_theirs=grade.chunks_blocks) for grade in ways._candidates(settings, sizes))
        return {grade: ways.peak_bytes(sizes, grade, found) for grade in grades}

    monkeypatch.setattr(ways, "grades", last_resorts)


@pytest.fixture
def take(in_pack, monkeypatch):
    """Leaves the plan only one way."""
    ways = in_pack("planning.ways")

    def only(tokens, groups):
        grade = ways.Grade("low_vram", tokens, groups)
        monkeypatch.setattr(ways, "grades", lambda _, sizes, found: {grade: ways.peak_bytes(sizes, grade, found)})

    return only


@pytest.fixture
def as_on_a_gpu(in_pack, monkeypatch):
    """The pack takes the CPU for a device that has host memory to spill to."""
    sizes = in_pack("_common.memory.sizes").Sizes
    measure = sizes.of
    monkeypatch.setattr(sizes, "of", lambda *args: replace(measure(*args), on_cpu=0))
