from contextlib import contextmanager
from dataclasses import replace
from itertools import permutations

import pytest
import torch

from h3_common.node.report import Reporter
from h3_common.run import patch
from h3_common.run.stages import Stage
from h3_kit.layers import BeforeBlocks
from h3_kit.prefetch import dynamic_vram
from h3_kit.sampling import blocks_run, sample
from h3_kit.survival import SHORT

ONE_STEP = replace(SHORT, steps=1)


def with_layer(model, rank, before, name=None):
    @contextmanager
    def scope(run):
        run.add_layer(rank, BeforeBlocks(before))
        yield

    return patch.patch_model(model, name or f"rank {rank}", Reporter("Test"), scope)


def passing(index, args):
    return None


def test_nesting_ignores_the_order_of_wiring(model):
    entered = []

    def wire(model, rank):
        def before(index, args):
            if index == 3:
                entered.append(rank)

        if rank != Stage.FOREIGN:
            return with_layer(model, rank, before)
        clone = model.clone()
        clone.set_model_patch_replace(
            lambda a, extra: before(3, a) or extra["original_block"](a), "dit", "double_block", 3
        )
        return clone

    ranks = [Stage.STACK_CACHE, Stage.VERIFY, Stage.FOREIGN, Stage.LOW_MEMORY]
    for order in permutations(ranks):
        patched = model
        for rank in order:
            patched = wire(patched, rank)
        entered.clear()
        sample(patched, ONE_STEP)
        assert entered == ranks


def test_a_replacement_set_by_a_later_wrapper_is_chained(model):
    entered = []

    def theirs(args, extra):
        entered.append("theirs")
        return extra["original_block"](args)

    def ours(index, args):
        entered.append(index)

    def reinstall(executor, x, timestep, context, options, **kwargs):
        slots = {"dit": {("double_block", 0): theirs}}
        return executor(x, timestep, context, {**options, "patches_replace": slots}, **kwargs)

    patched = with_layer(model, Stage.VERIFY, ours)
    patched.add_wrapper_with_key("diffusion_model", "theirs", reinstall)
    sample(patched, ONE_STEP)
    assert entered[:3] == [0, "theirs", 1]


def test_the_host_still_reaches_a_replacements_methods(model):
    class Replacement:
        def __init__(self):
            self.called = set()

        def __call__(self, args, extra):
            return extra["original_block"](args)

        def models(self):
            self.called.add("models")
            return []

        def cleanup(self):
            self.called.add("cleanup")

    reached = []
    for wire in (lambda m: m, lambda m: with_layer(m, Stage.STACK_CACHE, passing)):
        clone, theirs = model.clone(), Replacement()
        clone.set_model_patch_replace(theirs, "dit", "double_block", 0)
        sample(wire(clone), ONE_STEP)
        reached.append(theirs.called)
    assert reached[0] == reached[1] != set()


def test_executed_blocks_stream_as_the_host_streams_them(model):
    with dynamic_vram(model) as (dynamic, stock):
        sample(dynamic, ONE_STEP)
    with dynamic_vram(model) as (dynamic, ours):
        sample(with_layer(dynamic, Stage.STACK_CACHE, passing), ONE_STEP)
    assert stock[:4] == [("fetch", 0), ("run", 0), ("release", 0), ("fetch", 1)]
    assert ours == stock


def test_skipped_blocks_neither_run_nor_stream(model):
    def skip_the_middle(index, args):
        return args if 2 <= index < 10 else None

    with dynamic_vram(model) as (dynamic, events), blocks_run(model) as ran:
        sample(with_layer(dynamic, Stage.SPAN_CACHE, skip_the_middle), ONE_STEP)
    assert ran == [0, 1, 10, 11]
    assert events == [(event, index) for index in ran for event in ("fetch", "run", "release")]


def test_an_error_releases_the_block_being_streamed(model):
    def fail(index, args):
        raise torch.OutOfMemoryError

    with dynamic_vram(model) as (dynamic, events), pytest.raises(torch.OutOfMemoryError):
        sample(with_layer(with_layer(dynamic, Stage.STACK_CACHE, passing), Stage.LOW_MEMORY, fail), ONE_STEP)
    assert events == [("fetch", 0), ("release", 0)]


def test_the_same_pack_twice_applies_once(model, shown):
    entered = []

    def noting(name):
        return lambda index, args: entered.append(name)

    twice = with_layer(with_layer(model, Stage.VERIFY, noting("first")), Stage.VERIFY, noting("second"))
    sample(twice, ONE_STEP)
    assert set(entered) == {"second"}
    assert "only this later one applies" in shown[0]


def test_a_pack_of_another_protocol_is_refused_by_name(model):
    newer = model.clone()
    newer.model_options[patch.PACKS_KEY] = {"h3-future": {"protocol": patch.PROTOCOL + 1}}
    with pytest.raises(RuntimeError, match=r"h3-today is too old to work with h3-future\. Update h3-today"):
        with_layer(newer, Stage.VERIFY, passing, "h3-today")


@pytest.mark.parametrize(("rank", "off"), [(Stage.STACK_CACHE, True), (Stage.LOW_MEMORY, True), (Stage.COUNT, False)])
def test_the_malloc_graph_is_off_for_a_patched_run_and_on_again_after_an_error(model, monkeypatch, rank, off):
    from comfy.cli_args import args

    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)  # the flag of hosts from 0.35
    seen = []

    def fail(*_):
        seen.append(args.disable_comfy_compiler)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        sample(with_layer(model, rank, fail), ONE_STEP)
    assert (seen, args.disable_comfy_compiler) == ([off], False)
