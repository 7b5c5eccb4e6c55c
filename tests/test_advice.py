"""Advice is tested by following it: each piece is applied as its widget would take it, and must keep its promise.

Each file in `advice/` has `set_ups(random)`, which gives `SetUp`s by name, and `PROMISES`, which has a check
`(advice, before, after)` for each promise that its nodes make.
"""

import re
import runpy
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from h3_common.node.advice import Advice, rounded_up
from h3_kit.advice import SetUp, as_widget_takes, follow, run

FILES = {path.stem: runpy.run_path(path) for path in sorted((Path(__file__).parent / "advice").glob("*.py"))}
SET_UPS = {f"{stem}: {name}": each for stem, file in FILES.items() for name, each in file["set_ups"](Random(0)).items()}
NAMES_A_SETTING = re.compile(r"\b(?:set|raise|lower) (?:[\w ]+'s )?\w+ to \S+", re.IGNORECASE)


@pytest.mark.parametrize("name", SET_UPS)
def test_advice_keeps_its_promise(name):
    set_up, before = SET_UPS[name], run(SET_UPS[name])
    said = "\n".join(before.texts)
    if before.error and not before.advice and set_up.promises != ():
        raise before.error
    if set_up.promises is not None:
        assert {advice.promise for advice in before.advice} == set(set_up.promises), said
    for advice in before.advice:
        said = re.sub(re.escape(str(advice)), "", said, flags=re.IGNORECASE)
    assert not NAMES_A_SETTING.search(said), "This names a setting, and is no Advice."

    for advice in before.advice:
        after = run(follow(set_up, advice))
        assert advice not in after.advice, f"It says again: {advice}"
        checks = [file["PROMISES"][advice.promise] for file in FILES.values() if advice.promise in file["PROMISES"]]
        assert checks, f"Nothing checks the promise {advice.promise!r}."
        for check in checks:
            check(advice, before, after)


@pytest.mark.parametrize(
    ("advice", "objection"),
    [
        (Advice("H3 Cache", "", {"reuse_threshold": 0.025}), "turns"),
        (Advice("H3 Cache", "", {"max_steps": 11}), "turns"),
        (Advice("KSamplerSelect", "", {"sampler_name": "fast"}), "turns"),
        (Advice("H3 Cache", "", {"threshold": 0.1}), "has no input"),
        (Advice("H3 Low VRAM", "", {"memory_mode": "low_vram"}), "Cannot set"),
        (Advice("H3 Cache", "", action="add"), "Cannot add"),
    ],
    ids=str,
)
def test_what_a_user_could_not_do_is_not_followed(advice, objection):
    with pytest.raises(AssertionError, match=objection):
        follow(SetUp({"H3 Cache": {}}), advice)


def test_following_changes_one_node():
    start = SetUp({"H3 Cache": {"max_steps": 2}})
    assert follow(start, Advice("BasicScheduler", "", {"steps": 9})) == replace(start, job=replace(start.job, steps=9))
    assert follow(start, Advice("H3 Cache", "", action="remove")).nodes == {}
    assert list(follow(start, Advice("H3 Fit", "", action="add")).nodes) == ["H3 Cache", "H3 Fit"]
    changed = follow(start, Advice("H3 Cache", "", {"reuse": "hold"}))
    assert changed.nodes == {"H3 Cache": {"max_steps": 2, "reuse": "hold"}}


@pytest.mark.parametrize(("value", "setting"), [(0.0428, 0.05), (0.004, 0.01), (0.07, 0.07), (0.29, 0.29)])
def test_a_figure_is_rounded_up_to_what_its_widget_keeps(value, setting):
    assert rounded_up(value, 0.01) == setting == as_widget_takes("H3 Cache", "reuse_threshold", setting)
