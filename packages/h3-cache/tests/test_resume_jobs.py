"""Which prompts H3 Resume takes for the same job, under the host's own executor."""

import os
import re
import uuid
from typing import NamedTuple

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from h3_kit import host, miniature, summaries
from h3_kit.sampling import Clip
from h3_kit.workflows.usual import Graph, Size, node

STEPS = 3
A_PACK = """
class Through:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "text": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    def run(self, model, text):
        return (model,)

class Restless(Through):
    IS_CHANGED = classmethod(lambda cls, **_: float("nan"))

class Expanding:
    INPUT_TYPES = classmethod(lambda cls: {"required": {name: ("*",) for name in SOCKETS}})
    RETURN_TYPES, FUNCTION = ("LATENT",), "run"
    def run(self, **inputs):
        from comfy_execution.graph_utils import GraphBuilder
        graph = GraphBuilder()
        links = {name: graph.node("Source", name=name).out(0) for name in SOCKETS}
        GIVEN.update(inputs)
        return {"result": (graph.node("SamplerCustomAdvanced", **links).out(0),), "expand": graph.finalize()}

class Source:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"name": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("*",), "run"
    def run(self, name):
        return (GIVEN[name],)

SOCKETS, GIVEN = ("noise", "guider", "sampler", "sigmas", "latent_image"), {}
NODE_CLASS_MAPPINGS = {"Through": Through, "Restless": Restless, "Expanding": Expanding, "Source": Source}
"""


class Ran(NamedTuple):
    clip: Clip
    reused: list[int]  # evaluations, in each run
    said: str  # at the end of the last


class Session:
    """ComfyUI in this process. `restart` forgets all that a new process would not know."""

    def __init__(self, base):
        self.base = base
        self.files = host.pack_module("h3-cache", "resume.files")
        self.restart()

    def restart(self, cache="CLASSIC"):
        import execution

        self.files._first_seen.clear()
        self.files.of_code.cache_clear()
        self.files.start.note()
        arguments = {"ram": 0, "ram_inactive": 0}
        self.executor = execution.PromptExecutor(host.prompt_server(), execution.CacheType[cache], arguments)

    def run(self, prompt, restart=True):
        if restart:
            self.restart()
        queued = host.prompt_server().trigger_on_prompt({"prompt": prompt})["prompt"]
        with summaries.collected() as texts, summaries.collected_facts() as facts:
            fresh = {key: {**entry} for key, entry in queued.items()}  # The host writes fingerprints into them.
            self.executor.execute(fresh, uuid.uuid4().hex, {}, ["latent"])
        assert self.executor.success, self.executor.status_messages[-1][1]["exception_message"]
        (saved,) = self.executor.history_result["outputs"]["latent"]["latents"]
        clip = Clip(**load_file(self.base / "temp" / saved["filename"]))
        return Ran(clip, [each.get("reused_evaluations", 0) for each in facts], texts[-1] if texts else "")


def first_two_blocks(path):
    """And all that lies outside the blocks. No clip here needs a meaning."""
    blocks = {name: re.match(r"(?:diffusion_model\.)?blocks\.(\d+)", name) for name in load_file(path)}
    return {name: each for name, each in load_file(path).items() if not blocks[name] or int(blocks[name][1]) < 2}


@pytest.fixture
def session(tmp_path, monkeypatch):
    import folder_paths

    for name in ("user", "input", "temp"):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(folder_paths, f"{name}_directory", str(tmp_path / name))
    for kind, source in (("diffusion_models", miniature.checkpoint()), ("loras", miniature.speed_lora(8))):
        (tmp_path / kind).mkdir()
        save_file(first_two_blocks(source), tmp_path / kind / "mine.safetensors")
        monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, ([str(tmp_path / kind)], {".safetensors"}))
    Image.new("RGB", (32, 32), "red").save(tmp_path / "input/picture.png")
    (tmp_path / "a_pack.py").write_text(A_PACK)
    extras = [host.locate() / "comfy_extras" / f"nodes_{name}.py" for name in ("custom_sampler", "minimax_h3")]
    (tmp_path.parent / "kit_nodes.py").write_text("from h3_kit.nodes import comfy_entrypoint\n")
    for source in (*extras, tmp_path / "a_pack.py", tmp_path.parent / "kit_nodes.py"):
        host.load_nodes(source)
    return Session(tmp_path)


def graph(lora_loader="LoraLoaderModelOnly", **changes):
    """With a LoRA, a first frame, a node of another pack, and H3 Resume. `changes` has inputs by node."""
    name = "mine.safetensors"
    prompt = Graph(name, size=Size(32, 32, 5), steps=STEPS, lora=name, resumable=True).prompt()
    prompt["lora"]["class_type"] = lora_loader
    prompt["picture"] = node("LoadImage", image="picture.png")
    prompt["theirs"] = node("Through", model=["resume", 0], text="a")
    wiring = {"text": {"first_frame": ["picture", 0]}, "guider": {"model": ["theirs", 0]}}
    for key, inputs in (*wiring.items(), *changes.items()):
        prompt[key]["inputs"] |= inputs
    return prompt


def without_resume(prompt):
    return prompt | {"resume": node("Through", model=["lora", 0], text="")}


def in_two_passes(seed):
    prompt = graph(latent={"latent": ["second", 0]})
    second = prompt["sample"]["inputs"] | {"noise": ["second noise", 0], "latent_image": ["sample", 0]}
    return prompt | {
        "second": node("SamplerCustomAdvanced", **second),
        "second noise": node("RandomNoise", noise_seed=seed),
    }


def replace_weights(path):
    """By others of the same size, with the same time on the file."""
    before, tensors = path.stat(), {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in tensors:
        if name.startswith(("blocks.", "diffusion_model.blocks.")) and tensors[name].ndim == 2:
            tensors[name] *= 0.9
    save_file(tensors, path.with_suffix(".new"))
    os.replace(path.with_suffix(".new"), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("cache", ["CLASSIC", "NONE"])
def test_the_same_prompt_costs_nothing_after_a_restart(session, cache):
    first = session.run(graph())
    session.restart(cache)
    again = session.run(graph(), restart=False)
    assert (first.reused[-1], again.reused[-1]) == (0, STEPS)
    assert again.clip.equals(first.clip)
    assert first.clip.equals(session.run(without_resume(graph())).clip)


def test_any_widget_before_the_sampler_makes_another_job(session):
    session.run(graph())
    for changes in (
        {"theirs": {"text": "b"}},
        {"lora": {"strength_model": 0.5}},
        {"solver": {"sampler_name": "euler"}},
    ):
        assert session.run(graph(**changes)).reused[-1] == 0, changes


def test_a_change_after_a_sampler_loses_nothing_of_it(session):
    session.run(in_two_passes(1))
    assert session.run(in_two_passes(2)).reused == [0, STEPS, 0, 0]  # at the start and at the end of each


@pytest.mark.parametrize("replaced", ["diffusion_models", "loras", "picture", "pack"])
def test_a_file_replaced_under_the_same_name_makes_another_job(session, replaced):
    first = session.run(graph())
    if replaced == "picture":
        Image.new("RGB", (32, 32), "blue").save(session.base / "input/picture.png")
    elif replaced == "pack":
        (session.base / "a_pack.py").write_text(f"{A_PACK}\nVERSION = 2\n")
    else:
        replace_weights(session.base / replaced / "mine.safetensors")
    again = session.run(graph())
    assert again.reused[-1] == 0
    assert again.clip.equals(first.clip) == (replaced == "pack")
    assert session.run(graph()).reused[-1] == STEPS


@pytest.mark.parametrize(
    ("kind", "loader"), [("diffusion_models", "LoraLoaderModelOnly"), ("loras", "LoraLoaderBypassModelOnly")]
)
def test_steps_of_weights_that_comfyui_still_held_are_not_taken_for_the_new_files(session, kind, loader):
    host.load_nodes(host.locate() / "comfy_extras/nodes_lora_debug.py")
    old = session.run(without_resume(graph(loader)))
    replace_weights(session.base / kind / "mine.safetensors")
    held = session.run(graph(loader), restart=False)
    assert held.clip.equals(old.clip)  # which is ComfyUI's own doing
    assert "was replaced, and ComfyUI may still be using the old one" in held.said
    new = session.run(graph(loader))
    assert (new.reused[-1], new.clip.equals(old.clip)) == (0, False)


def test_steps_of_code_that_was_updated_on_disk_only_are_not_taken_for_the_new_codes(session):
    (session.base / "a_pack.py").write_text(f"{A_PACK}\nVERSION = 2\n")
    os.utime(session.base / "a_pack.py", (session.files.time.time(),) * 2)  # The file system's own clock is coarse.
    assert "was updated while it was running" in session.run(graph(), restart=False).said
    assert session.run(graph()).reused[-1] == 0


def test_an_updated_pack_counts_though_it_has_no_node(session):
    (pack := session.base / "patcher").mkdir()
    (pack / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}")
    for name in ("again", "and again"):
        (pack / name).symlink_to(pack)
    host.load_nodes(pack)
    assert [session.run(graph()).reused[-1] for _ in range(2)] == [0, STEPS]
    (pack / "__init__.py").write_text("NODE_CLASS_MAPPINGS, VERSION = {}, 2")
    assert session.run(graph()).reused[-1] == 0


def test_a_kernel_counts_in_the_version_that_was_loaded(session, monkeypatch):
    session.restart()
    monkeypatch.setattr(session.files, "package_version", lambda name: "updated while ComfyUI runs")
    session.run(graph(), restart=False)
    assert session.run(graph()).reused[-1] == 0


def test_a_file_counts_in_a_folder_that_a_pack_has_added(session, monkeypatch):
    import folder_paths

    monkeypatch.setitem(folder_paths.folder_names_and_paths, "theirs", ([str(session.base)], set()))
    for content in ("first", "second"):
        (session.base / "adapter.safetensors").write_text(content)
        assert session.run(graph(theirs={"text": "adapter.safetensors"})).reused[-1] == 0


def test_a_new_picture_needs_no_restart_to_be_kept_for_good(session):
    session.run(graph())
    Image.new("RGB", (32, 32), "blue").save(session.base / "input/picture.png")
    assert session.run(graph(), restart=False).reused[-1] == 0
    assert session.run(graph()).reused[-1] == STEPS


def test_another_comfyui_or_other_arithmetic_makes_another_job(session, monkeypatch):
    import comfyui_version
    from comfy.cli_args import args

    session.run(graph())
    monkeypatch.setattr(args, "reserve_vram", 1.0)
    assert session.run(graph()).reused[-1] == STEPS
    for owner, name, value in ((comfyui_version, "__version__", "9.9"), (args, "use_sage_attention", True)):
        monkeypatch.setattr(owner, name, value)
        assert session.run(graph()).reused[-1] == 0, name


def test_a_node_that_comfyui_never_reuses_is_named(session):
    prompt = graph()
    prompt["theirs"]["class_type"] = "Restless"
    assert "No step is kept, because the node Restless comes before the sampler" in session.run(prompt).said
    assert not (session.base / "user/__h3_resume").exists()


def test_a_sampler_that_another_node_makes_counts_that_nodes_inputs(session):
    def expanded(**changes):
        prompt = graph(**changes)
        prompt["sample"]["class_type"] = "Expanding"
        return prompt

    assert [session.run(expanded()).reused[-1] for _ in range(2)] == [0, STEPS]
    assert session.run(expanded(theirs={"text": "b"})).reused[-1] == 0


def test_the_seed_of_an_unfinished_run_is_named_until_it_is_finished(session, monkeypatch):
    from comfy.ldm.minimax.model import MiniMaxH3Model

    def failing(net, x, timestep, *args, **kwargs):
        if timestep < 900:
            raise RuntimeError("a kernel failed")
        return forward(net, x, timestep, *args, **kwargs)

    forward = MiniMaxH3Model._forward
    with monkeypatch.context() as fault, pytest.raises(AssertionError, match="a kernel failed"):
        fault.setattr(MiniMaxH3Model, "_forward", failing)
        session.run(graph(noise={"noise_seed": 1234}))
    assert "with seed 1234, was left unfinished" in session.run(graph(noise={"noise_seed": 5})).said
    assert "Resumed at step 3 of 3" in session.run(graph(noise={"noise_seed": 1234})).said
    assert "unfinished" not in session.run(graph(noise={"noise_seed": 6})).said


def test_one_of_several_seeds_is_named_without_its_nodes_title(session, monkeypatch):
    from comfy.ldm.minimax.model import MiniMaxH3Model

    def titled(seed):
        prompt = graph(noise={"noise_seed": seed}) | {"other": node("RandomNoise", noise_seed=7)}
        prompt["noise"]["_meta"] = {"title": "Ann's wedding"}
        return prompt

    forward = MiniMaxH3Model._forward
    with monkeypatch.context() as fault, pytest.raises(AssertionError, match="division"):
        fault.setattr(MiniMaxH3Model, "_forward", lambda *args, **kw: 1 / 0 if args[2] < 900 else forward(*args, **kw))
        session.run(titled(1234))
    assert "with seed 1234 in RandomNoise #noise, was left unfinished" in session.run(titled(5)).said


def test_compare_times_real_runs(session):
    prompt = graph()
    inputs = {name: link for name, link in prompt["sample"]["inputs"].items() if name != "guider"}
    models = {"stock_model": ["resume", 0], "patched_model": ["theirs", 0], "positive": ["text", 0]}
    prompt["sample"] = node("H3PacksCacheCompare", **inputs, **models, fewer_steps=False)
    with summaries.collected() as texts:
        session.run(prompt)
    assert any("No step is kept, because H3 Cache Compare times its runs" in text for text in texts)
