"""What each release gave users stays: its nodes, and the library's public names.

`test_workflows.py` runs its frozen workflows, and `browser/test_examples.py` opens them.
Its packs themselves are refused.
"""

import asyncio
import importlib
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from h3_common.run.declarations import PACKS_KEY, PROTOCOL
from h3_kit import ROOT, host
from h3_kit.release import snapshot
from h3_kit.release.imports import LIBRARY
from h3_kit.sampling import sample
from h3_kit.stack import PATCHES, wired
from h3_kit.survival import SHORT

JOB = replace(SHORT, sampler="euler", steps=2)
RELEASES = sorted(path.name for path in (ROOT / "tests/fixtures/frozen").iterdir())


@pytest.mark.parametrize("release", RELEASES)
def test_each_node_takes_what_it_took_and_gives_what_it_gave(release):
    stored = json.loads((snapshot.FOLDER / f"{release}.json").read_bytes())
    today = snapshot.describe(snapshot.todays_nodes())
    assert stored
    for node_id, then in stored.items():
        now = today[node_id]
        assert now["outputs"][: len(then["outputs"])] == then["outputs"], node_id
        kept, added = now["inputs"][: len(then["inputs"])], now["inputs"][len(then["inputs"]) :]
        assert [each["id"] for each in added if not each["optional"]] == [], node_id
        for was, became in zip(then["inputs"], kept, strict=True):
            assert (became["id"], became["type"]) == (was["id"], was["type"]), node_id
            assert became["optional"] >= was["optional"], (node_id, was["id"])
            assert set(was.get("options", ())) <= set(became.get("options", ())), (node_id, was["id"])
            assert became.get("min", 0) <= was.get("min", 0), (node_id, was["id"])
            assert became.get("max", 0) >= was.get("max", 0), (node_id, was["id"])
        assert list(now["parameters"])[: len(then["parameters"])] == list(then["parameters"]), node_id
        required = [name for name, need in now["parameters"].items() if need == "required"]
        assert [name for name in required if then["parameters"].get(name) != "required"] == [], node_id


def test_the_public_names_in_the_readme_exist():
    page = (LIBRARY.parent / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+\.\w+)` \| (.+?) \|", page, re.MULTILINE)
    listed = [(f"h3_common.{module}", name) for module, names in rows for name in re.findall(r"\w+", names)]
    assert len(listed) > len(rows) >= 12
    assert [entry for entry in listed if not hasattr(importlib.import_module(entry[0]), entry[1])] == []


def test_the_example_of_adding_a_pack_runs(model, shown):
    page = (ROOT / "docs/adding-a-pack.md").read_text(encoding="utf-8")
    example = {"__package__": "h3_block_cache"}  # the pack that the page says to copy
    patch, node, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(patch + node, example)
    (counter,) = asyncio.run(example["pack"]().get_node_list())
    sample(counter.execute(model).result[0], JOB)
    assert shown == [f"[H3 Counter] {JOB.steps * 12} blocks ran."]


def planner(model):
    return host.pack_node("h3-residency", "H3PacksResidencyStrategy").execute("report_only", model=model)


def fit(model):
    return host.pack_node("h3-residency", "H3PacksFit").execute(model)


@pytest.mark.parametrize("name", [*PATCHES, "planner"])
def test_a_model_with_a_pack_of_an_earlier_protocol_is_refused_by_name(model, name):
    old = model.clone()
    old.model_options[PACKS_KEY] = {"h3-elder": {"protocol": PROTOCOL - 1}}
    with pytest.raises(RuntimeError, match=r"h3-elder is too old to work with .*\. Update h3-elder"):
        planner(old) if name == "planner" else wired(old, [name])


@pytest.mark.parametrize("node", [fit, planner])
@pytest.mark.parametrize("offers", [{}, {"chunking_offer": lambda **_: {"declaration": {"protocol": PROTOCOL - 1}}}])
def test_an_installed_low_vram_of_an_earlier_protocol_is_refused_by_name(model, monkeypatch, node, offers):
    host.pack_node("h3-attn-chunk", "H3PacksLowVRAM")
    import nodes

    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "H3PacksLowVRAM", SimpleNamespace(**offers))
    with pytest.raises(RuntimeError, match=r"too old to work with h3-residency\. Update h3-attn-chunk"):
        node(model)


def test_low_vram_makes_no_offer_to_a_pack_that_does_not_tell_its_protocol():
    with pytest.raises(RuntimeError, match=r"too old to work with h3-attn-chunk\. Update h3-residency"):
        host.pack_node("h3-attn-chunk", "H3PacksLowVRAM").chunking_offer(mode="auto")
