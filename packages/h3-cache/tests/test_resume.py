"""H3 Resume gives the undisturbed clip, whenever a run stops and whatever has happened to the disk."""

import errno
import itertools
import os
import shutil
import stat
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from h3_kit import foreign, foreign_caches, host, miniature, summaries, weights
from h3_kit.resuming import resuming
from h3_kit.sampling import Shape, blocks_run, keyframes, references, sample, sample_counted
from h3_kit.survival import JOBS, SHORT, SurvivesExactly

JOB = replace(SHORT, steps=6)


class Stop(Exception):
    pass


@pytest.fixture(autouse=True, scope="module")
def as_after_a_restart():
    """Earlier tests may have written a pack and loaded it, which H3 Resume takes for an update of a running ComfyUI."""
    files = host.pack_module("h3-cache", "resume.files")
    files.of_code.cache_clear()
    files.start.note()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    import folder_paths

    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    return tmp_path / "__h3_resume"


@contextmanager
def failing(model, error, evaluations, blocks=slice(None)):
    """Fail once, in the first of those blocks that runs after they have done the work of that many evaluations."""
    blocks, ran = model.model.diffusion_model.blocks[blocks], itertools.count()

    def strike(*_):
        if next(ran) == evaluations * len(blocks):
            raise error

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.adaln_proj.register_forward_pre_hook(strike))
        yield ran


def stopped(model, job, evaluations):
    with failing(model, Stop, evaluations), pytest.raises(Stop):
        sample(model, job)


@pytest.fixture(scope="module")
def model(shallow):
    """Clips are compared to the bit here, so the weights need no training."""
    return shallow


@pytest.fixture
def tiny():
    return weights.random_model(weights.SMALL, blocks=2)


def call_files(folder):
    return sorted(folder.glob("*.[0-9]*.safetensors"), key=lambda path: int(path.suffixes[0][1:]))


def assert_resumes(base, job, stop, job_name="job", undisturbed=None):
    clip, whole = undisturbed or sample_counted(base, job)
    stopped(resuming(base, job_name), job, stop)
    for expected in (whole - stop, 0):
        again, evaluations = sample_counted(resuming(base, job_name), job)
        assert (again.equals(clip), evaluations) == (True, expected)


class TestSurvives(SurvivesExactly):
    def patch(self, model):
        return resuming(model, uuid.uuid4().hex)


def test_every_sampler_resumes_to_the_bit():
    from comfy.samplers import SAMPLER_NAMES

    tiny, job = weights.random_model(weights.SMALL, blocks=1), replace(JOB, steps=4, shape=Shape(1, 2, 2, 2))
    resumed = []
    for name in sorted(set(SAMPLER_NAMES) - {"dpm_adaptive"}):  # which has a test of its own
        each = replace(job, sampler=name)
        with summaries.collected():
            try:
                clip, whole = sample_counted(tiny, each)
            except IndexError:  # It cannot sample H3 at all.
                continue
        if all(stream.isfinite().all() for stream in clip):
            assert_resumes(tiny, each, 2, name, (clip, whole))
            resumed.append(name)
    assert len(resumed) > 35


@pytest.mark.parametrize(
    "job",
    [
        replace(JOB, cfg=3.0, cfg_until=0.5),
        replace(JOB, conditions=references()),
        replace(JOB, conditions=keyframes(JOB.shape)),
        replace(JOBS["denoise mask"], steps=6),
        replace(JOBS["denoise 0.5"], steps=6),
    ],
    ids=["cfg that ends", "references", "keyframe", "mask", "denoise"],
)
def test_a_job_resumes_to_the_bit(tiny, job):
    assert_resumes(tiny, job, 3)


def test_both_halves_of_a_split_schedule_resume(tiny):
    assert_resumes(tiny, replace(JOB, in_halves=True), 4)


def ours(pack, node_id, **settings):
    def patch(model):
        return host.pack_node(pack, node_id).execute(model, **settings).result[0]

    return patch


def easy_cache(model):
    from comfy_extras.nodes_easycache import EasyCacheNode

    return EasyCacheNode.execute(model, 0.5, 0.15, 0.95, False).result[0]


CACHE, FIT = ours("h3-cache", "H3PacksCache"), ours("h3-residency", "H3PacksFit")
HOLD = ours("h3-cache", "H3PacksCache", reuse="hold", reuse_threshold=0.4)
BLOCK_CACHE = ours("h3-block-cache", "H3PacksBlockCache")
LOW_VRAM = ours("h3-attn-chunk", "H3PacksLowVRAM", memory_mode="low_vram", chunk_tokens=256)
SPARSE = ours("h3-strict-backend", "H3PacksStrictAttention", mode="sparse", sparse_from_rows=0)
TWELVE = replace(JOB, steps=12, sampler="euler")
# The patches, the job, the evaluations after which it stops, and the most evaluations that a stop may waste.
BESIDE = {
    "H3 Cache": ([CACHE], TWELVE, (2, 4, 7), 0),
    "hold": ([HOLD], TWELVE, (2, 4), 1),
    "hold with cfg": ([HOLD], replace(TWELVE, cfg=3.0), (7,), 2),
    "H3 Block Cache": (
        [BLOCK_CACHE],
        TWELVE,
        (2, 4, 5, 8),
        3,
    ),  # two whole steps, and a part of the one that it stops in
    "EasyCache": ([easy_cache], TWELVE, (3,), 0),
    "Low VRAM and Fit": ([LOW_VRAM, FIT], replace(JOB, steps=3, shape=Shape(3, 20, 20, 8)), (2,), 0),
    "sparse": ([SPARSE], replace(JOB, steps=4, sampler="euler", shape=Shape(7, 12, 16, 8)), (2,), 0),
}


@pytest.mark.parametrize("name", BESIDE)
def test_beside_other_packs_the_clip_is_the_undisturbed_one(model, name):
    patches, job, stops, most_wasted = BESIDE[name]

    def wired(base):
        for patch in patches:
            base = patch(base)
        return base

    clip, whole = sample_counted(wired(model), job)
    assert name == "Low VRAM and Fit" or not clip.equals(sample(model, job))
    for stop in stops:
        stopped(wired(resuming(model, stop)), job, stop)
        again, evaluations = sample_counted(wired(resuming(model, stop)), job)
        assert again.equals(clip), stop
        assert stop + evaluations <= whole + most_wasted, stop
    again, evaluations = sample_counted(resuming(wired(model), stops[-1]), job)
    assert (again.equals(clip), evaluations) == (True, 0)


def with_a_counting_forward(model):
    """Repeats the previous answer in every other call, from the network's own forward."""
    clone, net, answers = model.clone(), model.model.diffusion_model, []

    def caching(*args, **kwargs):
        answers.append(answers[-1] if len(answers) % 2 else type(net)._forward(net, *args, **kwargs))
        return [stream.clone() for stream in answers[-1]]

    clone.add_object_patch("diffusion_model._forward", caching)
    return clone


@pytest.mark.parametrize("cached", [lambda model: foreign_caches.first_block_cache(model, 3), with_a_counting_forward])
def test_another_packs_cache_inside_the_model_sees_every_step(tiny, folder, shown, cached):
    clip = sample(cached(tiny), JOB)
    stopped(resuming(cached(tiny)), JOB, 2)
    assert sample(resuming(cached(tiny)), JOB).equals(clip)
    assert "No step is kept, because another node works inside the model" in shown[-1]
    assert not list(folder.iterdir())


def test_the_hosts_skip_layer_guidance_resumes(tiny):
    from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

    guided = SkipLayerGuidanceDiT.execute(tiny, 1.0, 0.0, 1.0, "1").result[0]
    assert_resumes(guided, JOB, 3)


def test_the_control_network_of_later_hosts_resumes_unless_it_hides_a_cache(tiny, shown):
    class MiniMaxH3FunControlBlockPatch:
        __module__, __qualname__ = "/comfy_extras/nodes_minimax_h3", "MiniMaxH3FunControlBlockPatch"
        previous = None

        def __call__(self, args, extra):
            return self.previous(args, extra) if self.previous else extra["original_block"](args)

    tiny.set_model_patch_replace(control := MiniMaxH3FunControlBlockPatch(), "dit", "double_block", 0)
    assert_resumes(tiny, JOB, 3)
    control.previous = lambda args, extra: extra["original_block"](args)
    sample(resuming(tiny, "another job"), JOB)
    assert "No step is kept, because another node" in shown[-1]


def test_an_adaptive_sampler_resumes_to_the_bit(tiny):
    from comfy.samplers import ksampler

    sampler = ksampler("dpm_adaptive", {"rtol": 2.0, "atol": 2.0})  # At its defaults it takes hundreds of calls.
    assert_resumes(tiny, replace(JOB, sampler=sampler, shape=Shape(1, 2, 2, 2)), 4)


def test_the_block_cache_computes_again_only_what_a_later_skip_uses(model):
    with summaries.collected_facts() as facts:
        clip = sample(BLOCK_CACHE(model), TWELVE)
    first, *_, last = facts[-1]["skipped_steps"]
    base = BLOCK_CACHE(model)
    for step, repeated in ((first, 2), (first + 1, 1), (last + 1, 0)):
        with failing(model, Stop, step - 1, blocks=slice(1)), pytest.raises(Stop):
            sample(resuming(base, step), TWELVE)
        with blocks_run(model) as ran:
            assert sample(resuming(base, step), TWELVE).equals(clip)
        assert ran.count(0) == TWELVE.steps - step + 1 + repeated, step


def test_a_cache_gets_back_what_it_needs_to_mend_a_torn_step(model, folder):
    clip = sample(resuming(BLOCK_CACHE(model)), TWELVE)
    for torn in (3, 4):  # one is a shortened step
        call_files(folder)[torn].write_bytes(b"")
        again, evaluations = sample_counted(resuming(BLOCK_CACHE(model)), TWELVE)
        assert again.equals(clip)
        assert evaluations <= 3


def test_a_step_that_is_computed_again_need_not_repeat_itself_for_the_rest_to_be_found(model):
    stopped(resuming(HOLD(model)), TWELVE, 4)
    with summaries.collected_facts() as facts:
        sample(resuming(HOLD(foreign.attention_override(model))), TWELVE)  # as a GPU's rounding would, but more so
    assert max(each.get("resumed_from_step", 0) for each in facts) > 4


def test_the_summary_tells_each_stage(model, folder, shown):
    with summaries.collected_facts() as facts:
        stopped(resuming(model), JOB, 4)
        assert shown[-1].startswith(
            "[H3 Resume] Everything up to step 4 of 6 is kept.\nQueue the same job again, with seed 7,"
        )
        sample(resuming(model), JOB)
        assert shown[-1].startswith("[H3 Resume] Resumed at step 5 of 6, which saved ")
        assert (facts[-1]["resumed_from_step"], facts[-1]["reused_evaluations"]) == (5, 4)
        assert facts[-1]["kept_bytes"] == sum(path.stat().st_size for path in folder.iterdir())
        sample(resuming(model), JOB)
        assert "All 6 steps were kept from an earlier run" in shown[-1]
        assert facts[-1]["seconds_saved"] > facts[-3]["seconds_saved"] > 0
    assert folder.name in shown[-1]
    assert str(folder.parent) not in "".join(shown)


def test_a_script_has_no_graph_so_nothing_is_kept(model, folder, shown):
    patched = host.pack_node("h3-cache", "H3PacksResume").execute(model).result[0]
    assert sample(patched, JOB).equals(sample(model, JOB))
    assert "No step is kept, because this run has no workflow" in shown[-1]
    assert not folder.exists()


@pytest.mark.parametrize(
    "other",
    [replace(JOB, seed=1), replace(JOB, prompt=miniature.clips.PROMPTS[1]), replace(JOB, conditions=references())],
    ids=["noise", "prompt", "references"],
)
def test_the_same_graph_is_sampled_again_if_its_nodes_gave_something_else(model, other):
    sample(resuming(model), JOB)
    assert_resumes(model, other, 2)


def test_conditions_may_hold_anything(model):
    odd = [
        torch.ones(()),
        torch.ones(2, 0),
        torch.ones(()).expand(1),
        torch.ones(2, 3).T.bfloat16(),
        object(),
        "\ud800",
    ]
    assert_resumes(model, replace(JOB, steps=2, conditions={"another pack's": odd}), 1)


def test_a_lora_that_no_widget_names_still_counts(model):
    sample(resuming(model), JOB)
    assert_resumes(foreign.lora(model), JOB, 2)


def test_an_answer_that_is_not_finite_is_not_kept(model):
    hook = model.model.diffusion_model.blocks[-1].register_forward_hook(lambda *call: call[-1].mul_(torch.nan))
    try:
        sample(resuming(model), JOB)
    finally:
        hook.remove()
    assert sample(resuming(model), JOB).equals(sample(model, JOB))


def flip_a_bit(path, other):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def with_metadata(**changes):
    def change(path, other):
        with safe_open(path, "pt") as file:
            metadata = file.metadata() | changes
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)

    return change


def replaced_by(make):
    return lambda path, other: (path.unlink(), make(path))


DAMAGE = {
    "cut short": lambda path, other: path.write_bytes(path.read_bytes()[:-100]),
    "zeros after a power cut": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "one bit": flip_a_bit,
    "another step's file": lambda path, other: shutil.copyfile(other, path),
    "another program's": lambda path, other: save_file({"answer/0": torch.ones(2)}, path),
    "a later format": with_metadata(format="h3-packs kept steps 2"),
    "another record": with_metadata(record="[]"),
    "deleted": lambda path, other: path.unlink(),
    "a pipe": replaced_by(lambda path: os.mkfifo(path)),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_step_is_computed_afresh_and_no_other(model, folder, name):
    job = replace(JOB, steps=3)
    clip = sample(resuming(model), job)
    first, second, _ = call_files(folder)
    (run_file,) = folder.glob("*.run.*")
    for damaged in (second, run_file):
        DAMAGE[name](damaged, first)
    for expected in (1, 0):
        again, evaluations = sample_counted(resuming(model), job)
        assert (again.equals(clip), evaluations) == (True, expected)


def test_another_comfyui_may_clear_the_folder_in_the_middle_of_a_run(model, folder):
    clip = sample(resuming(model), JOB)
    with blocks_run(model) as ran:
        again = sample(resuming(model), JOB, lambda step: step == 2 and shutil.rmtree(folder))
    assert again.equals(clip)
    assert ran.count(0) == len(call_files(folder)) == 3


def test_a_cache_that_loses_its_steps_in_the_middle_of_a_run_leaves_no_other_clip_behind(model, folder, shown):
    clip = sample(resuming(HOLD(model)), TWELVE)
    sample(resuming(HOLD(model)), TWELVE, lambda step: step == 3 and shutil.rmtree(folder))
    assert any("A kept step vanished" in text for text in shown)
    assert sample(resuming(HOLD(model)), TWELVE).equals(clip)


@pytest.mark.parametrize("fault", ["no space", "nearly full", "a file in the folder's place"])
def test_a_disk_that_takes_nothing_costs_only_the_keeping(model, folder, monkeypatch, shown, fault):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no space":
        monkeypatch.setattr(os, "replace", no_space)
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**29))
    else:
        folder.write_text("mine")
    assert sample(resuming(model), JOB).equals(sample(model, JOB))
    assert "No step was kept.\nNot every step can be kept, because the " in shown[-1]
    assert folder.is_file() or not list(folder.iterdir())


def test_a_read_only_folder_still_gives_what_it_has(model, folder, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    stopped(resuming(model), JOB, 4)
    with monkeypatch.context() as disk:
        disk.setattr(os, "open", read_only)
        disk.setattr(os, "unlink", read_only)
        again, evaluations = sample_counted(resuming(model), JOB)
    assert (again.equals(sample(model, JOB)), evaluations) == (True, 2)


def test_the_runs_used_longest_ago_go_first_and_nothing_else_ever(model, folder, tmp_path):
    job = replace(JOB, steps=2)
    sample(resuming(model, "first"), job)
    room = 2.5 * sum(path.stat().st_size for path in folder.iterdir())
    (tmp_path / "outside").write_bytes(bytes(2**20))
    (folder / "notes.safetensors").write_bytes(bytes(2**20))
    (folder / f"{'a' * 64}.0.safetensors").symlink_to(tmp_path / "outside")
    (folder / f"{'b' * 64}.0.safetensors").mkdir()
    not_ours = {path for path in folder.iterdir() if path.name[:9] in ("notes.saf", "a" * 9, "b" * 9)}

    def evaluations(name):
        return sample_counted(resuming(model, name, keep_gib=room / 2**30), job)[1]

    assert [evaluations(name) for name in ("second", "first", "third", "first", "second")] == [2, 0, 2, 0, 2]
    assert sum(path.stat().st_size for path in set(folder.iterdir()) - not_ours) <= room
    sample(resuming(model, keep_gib=0), job)
    assert set(folder.iterdir()) == not_ours
    assert (len(not_ours), (tmp_path / "outside").stat().st_size) == (3, 2**20)


def test_what_another_comfyui_writes_meanwhile_counts_towards_the_limit(model, folder):
    theirs, limit, totals = folder / f"{'c' * 64}.0.safetensors", 2**20, []

    def on_step(step):
        totals.append(sum(path.stat().st_size for path in folder.iterdir()))
        if step == 1:
            time.sleep(0.02)  # a tick of the file system's clock
            theirs.write_bytes(bytes(limit - totals[-1]))

    sample(resuming(model, keep_gib=limit / 2**30), JOB, on_step)
    assert max(totals) <= limit
    assert (theirs.exists(), len(call_files(folder))) == (False, JOB.steps)


def test_a_run_larger_than_the_limit_keeps_its_first_steps(model, folder, shown):
    sample(resuming(model, "to measure"), replace(JOB, steps=1))
    limit = 3.5 * call_files(folder)[0].stat().st_size / 2**30
    assert [sample_counted(resuming(model, keep_gib=limit), JOB)[1] for _ in range(2)] == [6, 3]
    assert "more room than keep_gib allows" in shown[-1]


def test_only_the_owner_can_read_the_folder(model, folder):
    sample(resuming(model), replace(JOB, steps=1))
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_a_call_that_runs_out_of_memory_is_kept_once(model):
    base, job = FIT(model), replace(JOB, steps=4)
    with failing(model, torch.OutOfMemoryError("CUDA out of memory."), 2, blocks=slice(1, 2)) as calls:
        clip = sample(resuming(base), job)
        again, evaluations = sample_counted(resuming(base), job)
    assert (next(calls), again.equals(clip), evaluations) == (5, True, 0)


def test_it_takes_no_vram(card):
    model, peaks = weights.random_model(weights.SMALL, 2), []
    for sampled in (model, model, resuming(model), resuming(model)):
        torch.cuda.reset_peak_memory_stats()
        sample(sampled, JOB)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] == peaks[2] >= peaks[3]
