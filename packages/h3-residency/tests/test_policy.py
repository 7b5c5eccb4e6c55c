"""The policy's format, which users store and the T8 pack shares."""

import hashlib
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3_residency.policies.policy import EXTERNAL, FIXED, GIB, Policy

# As the T8 pack's own planner wrote it. Every release must read it: never edit it.
STORED = """{"schema": "t8.minimax_h3.vram_policy.v1", "mode": "fixed_total_reserved_exp",
"fixed_total_reserved_gib": 6.0, "external_margin_gib": 1.0, "maximum_reserved_gib": 8.0, "clean_before_load": false,
"require_dynamic_vram": true, "minimum_current_headroom_mib": 512.0, "minimum_commit_headroom_gib": 16.0,
"block_when_commit_below_gate": true, "policy_epoch": 3,
"fingerprint": "e16bece7f6958f0673b844aad2094997392c56f1b9b368d358f52b13cb817327"}"""


def signed(**changes):
    values = json.loads(STORED) | changes
    del values["fingerprint"]
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return values | {"fingerprint": hashlib.sha256(text.encode()).hexdigest()}


def test_a_stored_policy_is_read_and_is_what_we_write():
    assert Policy.read(json.loads(STORED)).reserve_bytes() == 6 * GIB
    assert Policy.make(FIXED, 6.0, 3).signed() == json.loads(STORED)


def test_a_policy_that_a_browser_stored_without_its_floats_is_read():
    assert Policy.read(json.loads(STORED.replace(".0", ""))).reserve_bytes() == 6 * GIB


@given(st.floats(0, 64), st.integers(0, 2**31 - 1))
def test_any_reserve_survives_json(gib, epoch):
    read = Policy.read(json.loads(json.dumps(Policy.make(FIXED, gib, epoch).signed())))
    assert (read.reserve_bytes(), read.maximum_reserved_gib) == (round(gib * GIB), max(8, gib))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("schema", "t8.minimax_h3.vram_policy.v2"),
        ("mode", "greedy"),
        ("mode", EXTERNAL),
        ("mode", ["report_only"]),
        *(("fixed_total_reserved_gib", value) for value in (-1.0, 8.5, 65.0, math.nan, "4", True, None, 10**400)),
        ("external_margin_gib", -0.1),
        ("maximum_reserved_gib", 0.1),
        ("maximum_reserved_gib", 65.0),
        ("minimum_current_headroom_mib", -1.0),
        ("minimum_commit_headroom_gib", math.inf),
        ("clean_before_load", "false"),
        ("require_dynamic_vram", 1),
        ("block_when_commit_below_gate", None),
        *(("policy_epoch", value) for value in (-1, 2**31, 1.5, True)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_field_is_named_even_under_a_right_fingerprint(field, value):
    with pytest.raises(ValueError, match=f"refused: {field} ") as refusal:
        Policy.read(signed(**{field: value}))
    assert "fingerprint" not in str(refusal.value)


@pytest.mark.parametrize("change", [{"fixed_total_reserved_gib": 5.0}, {"fingerprint": None}, {"mode": object()}])
def test_an_edit_breaks_the_fingerprint(change):
    with pytest.raises(ValueError, match="fingerprint does not match"):
        Policy.read(json.loads(STORED) | change)


@pytest.mark.parametrize("field", json.loads(STORED))
def test_a_missing_field_is_named(field):
    with pytest.raises(ValueError, match=field):
        Policy.read({name: value for name, value in json.loads(STORED).items() if name != field})


@pytest.mark.parametrize("given", [None, STORED, [1]], ids=type)
def test_what_is_no_dict_is_refused(given):
    with pytest.raises(ValueError, match=f"vram_policy must be a dict.*{type(given).__name__}"):
        Policy.read(given)


def test_the_t8_packs_third_mode_adds_its_margin_up_to_its_maximum():
    policy = Policy.read(signed(mode=EXTERNAL, clean_before_load=True))
    assert [policy.reserve_bytes(used * GIB) for used in (2, 20)] == [3 * GIB, 8 * GIB]
