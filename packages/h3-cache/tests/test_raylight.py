"""H3 Cache (Raylight), on real Ray. Each wait has a limit, so that a hang fails."""

import os
import sys
import time
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
from comfy_execution.utils import CurrentNodeContext

from h3_common.host.server import Job as Prompt
from h3_common.node.receipts import receipt_of
from h3_kit import ROOT, host, raylight
from h3_kit.sampling import Job, Shape, sample, sample_counted

JOB = Job(steps=14, sampler="euler", shape=Shape(2, 8, 8, 8))
LIMIT = 40  # seconds: less than a collective's patience, so that no test passes by waiting that out
NOISY = 0.3  # A worker whose answers are this noisy would skip less than the other.


@pytest.fixture(scope="module")
def model(shallow):
    """With the same weights as the workers'."""
    return shallow


@pytest.fixture(scope="module")
def ray():
    with raylight.local_ray() as started:
        yield started


@pytest.fixture(scope="module")
def alive():
    """The RAY_ACTORS that the tests share. A test that kills a worker empties it."""
    return {}


@pytest.fixture
def actors(ray, alive, tmp_path):
    if not alive:
        alive.update(raylight.start_workers(ray, tmp_path))
    ray.get([worker.arrange.remote() for worker in alive["workers"]], timeout=300)
    return dict(alive)


@pytest.fixture(scope="module")
def node():
    return host.pack_node("h3-cache", "H3PacksCacheRaylight")


@pytest.fixture
def with_cache(node):
    return lambda actors, **settings: node.execute(actors, **settings).result[0]


def start(actors, jobs=(JOB, JOB), on_step=None):
    """As Raylight's sampler nodes do."""
    pairs = zip(actors["workers"], jobs, strict=True)
    return [worker.custom_sampler_advanced.remote({"ray_actors": actors}, job, on_step) for worker, job in pairs]


@pytest.fixture
def run(ray):
    return lambda *args, **kwargs: ray.get(start(*args, **kwargs), timeout=LIMIT)


def arrange(ray, actors, noise, **how):
    """The noise is the second worker's."""
    first, second = actors["workers"]
    ray.get([first.arrange.remote(**how), second.arrange.remote(noise=noise, **how)])


def awaited(shown, count):
    """Summaries come on a thread of Ray's."""
    end = time.monotonic() + LIMIT
    while len(shown) < count and time.monotonic() < end:
        time.sleep(0.01)
    assert len(shown) == count
    return shown


def test_its_settings_are_those_of_h3_cache(node):
    plain = {each.id: each.as_dict() for each in host.pack_node("h3-cache", "H3PacksCache").define_schema().inputs}
    socket, *widgets = node.define_schema().inputs
    assert (socket.id, socket.io_type, node.define_schema().outputs[0].io_type) == ("ray_actors", *["RAY_ACTORS"] * 2)
    assert [each.id for each in widgets] == ["reuse_threshold", "start_percent", "end_percent", "max_steps"]
    assert all(each.as_dict() == plain[each.id] for each in widgets)


def test_bad_input_is_refused_before_any_worker_is_asked(with_cache, model):
    with pytest.raises(TypeError, match=r"needs the ray_actors .* got a ModelPatcher\w* .* use H3 Cache"):
        with_cache(model)
    with pytest.raises(ValueError, match="start_percent"):
        with_cache({"workers": [object()]}, start_percent=0.9, end_percent=0.1)


def test_no_clone_keeps_the_weights_that_a_worker_drops_as_it_begins_to_sample(model):
    """As under FSDP, where each clone of the patcher refers to the whole checkpoint."""
    from h3_cache.raylight import worker

    own, clones = model.clone(), []
    own.add_callback("on_clone", lambda _, clone: clones.append(weakref.ref(clone)))
    actor = SimpleNamespace(model_function_runner_get_values=lambda read: read(own), run=lambda: [c() for c in clones])
    assert worker.sample(actor, "H3 Cache", {}, (0,), "run")[0] == [None]


def test_the_clip_is_that_of_one_process_and_the_summary_reaches_the_node(
    actors, node, with_cache, run, model, cached, monkeypatch
):
    kept = receipt_of(host.prompt_server(), Prompt("a prompt", "unknown"))["own"]
    monkeypatch.setattr(node, "hidden", SimpleNamespace(unique_id="7"))
    wired = with_cache(actors)
    with CurrentNodeContext("a prompt", "sampler"):
        results = run(wired)
    (summary,) = awaited(kept, 1)
    assert (summary["node"], summary["during"]) == ("7", "sampler")
    clip, evaluations = sample_counted(cached(model), JOB)
    assert evaluations < JOB.steps
    assert all(result.clip.equals(clip) and result.evaluations == evaluations for result in results)
    assert summary["text"].startswith(f"Skipped {JOB.steps - evaluations:.0f} of {JOB.steps} steps")


def test_only_what_is_wired_applies(ray, actors, with_cache, run, model, cached):
    """ComfyUI runs no node again whose inputs are the same, and calls nothing of one that is bypassed."""
    usual = with_cache(actors)
    late = with_cache(usual, start_percent=0.5)
    # A patch of Raylight's after ours keeps a clone of the model on each worker.
    ray.get([worker.model_function_runner.remote(lambda model: model.clone()) for worker in late["workers"]])
    expected = [sample(each, JOB) for each in (cached(model, start_percent=0.5), model, cached(model))]
    assert not expected[0].equals(expected[1])
    assert not expected[0].equals(expected[2])
    for wired, clip in zip((late, actors, usual), expected, strict=True):
        assert all(result.clip.equals(clip) for result in run(wired))


def test_workers_on_different_clips_decide_apart(ray, actors, with_cache, run, model, cached, shown):
    arrange(ray, actors, NOISY, side_by_side=True)
    other = replace(JOB, seed=1)
    calm, noisy = run(with_cache(actors), (other, JOB))
    assert sorted(text.split("] ")[1][:7] for text in awaited(shown, 2)) == ["Clip 1:", "Clip 2:"]
    assert calm.clip.equals(sample(cached(model), other))
    assert calm.evaluations < noisy.evaluations


@pytest.mark.parametrize(
    ("noise", "how"),
    [(1e-7, {}), (NOISY, {}), (float("nan"), {}), (NOISY, {"side_by_side": True, "fsdp": True})],
    ids=["last bit", "far apart", "not finite", "two clips under FSDP"],
)
def test_workers_that_wait_for_each_other_skip_the_same_steps(ray, actors, with_cache, run, noise, how):
    arrange(ray, actors, noise, **how)
    first, second = run(with_cache(actors))
    assert not first.clip.equals(second.clip)
    assert first.evaluations == second.evaluations
    assert first.evaluations < JOB.steps or noise != 1e-7


def test_a_worker_without_the_pack_or_with_another_version_is_named(ray, actors, node, with_cache, monkeypatch):
    def forget(_, *path):
        for name in [name for name in sys.modules if name.startswith("h3_cache")]:
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if not entry.endswith("h3-cache")] + list(path)

    second, here = actors["workers"][1], sys.modules[node.__module__.replace(".nodes", ".raylight.worker")]
    with_cache(actors)
    fingerprint = here.fingerprint()
    monkeypatch.setattr(here, "PACK_FOLDER", ROOT / "absent")
    monkeypatch.setattr(here, "fingerprint", lambda: fingerprint)
    ray.get(second.__ray_call__.remote(forget))
    with pytest.raises(RuntimeError, match=r"^The machine .* lacks the pack h3-cache. Copy it to .*absent"):
        with_cache(actors)
    ray.get(second.__ray_call__.remote(forget, str(ROOT / "packages/h3-cache")))  # as if installed with pip
    with_cache(actors)
    fingerprint = "of another version"
    with pytest.raises(RuntimeError, match=r"^The machine .* has another version of h3-cache"):
        with_cache(actors)


def test_a_worker_without_h3_is_refused(ray, actors, with_cache):
    def swap(worker):
        worker.model, worker.spare = getattr(worker, "spare", None), worker.model

    second = actors["workers"][1]
    ray.get(second.__ray_call__.remote(swap))
    try:
        with pytest.raises(TypeError, match=r"^H3 Cache \(Raylight\) needs a MiniMax H3 MODEL, but got NoneType"):
            with_cache(actors)
    finally:
        ray.get(second.__ray_call__.remote(swap))


def test_a_cancel_ends_the_run_and_leaves_no_cache(ray, actors, with_cache, run, model, shown):
    def cancel(step):
        import comfy.model_management

        comfy.model_management.interrupt_current_processing(step == 6)

    for result in start(with_cache(actors), on_step=cancel):
        with pytest.raises(ray.exceptions.RayTaskError, match="InterruptProcessingException"):
            ray.get(result, timeout=LIMIT)
    assert "stopped" in awaited(shown, 1)[0]
    assert all(result.clip.equals(sample(model, JOB)) for result in run(actors))


def test_a_death_ends_the_run_of_the_other_worker(ray, actors, alive, with_cache, shown):
    def die(step):
        if step == 6 and raylight.dist.get_rank() == 0:
            os._exit(1)

    alive.clear()
    dead, other = start(with_cache(actors), on_step=die)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(dead, timeout=LIMIT)
    with pytest.raises(ray.exceptions.RayTaskError, match="gloo"):
        ray.get(other, timeout=LIMIT)
    assert "stopped" in awaited(shown, 1)[0]
    with pytest.raises(ray.exceptions.RayActorError):
        with_cache(actors)
