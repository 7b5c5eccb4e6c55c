"""The server's side of the summaries: which pack serves the scripts, and what is remembered for which prompt."""

import copy
import gzip
import importlib.util
import itertools
import json
import re
import sys
from collections import deque
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import requests
import websocket
from aiohttp import web

from h3_common.host.server import job
from h3_common.node import front_end, legacy, receipts, shown, summaries
from h3_common.node.facts import Facts, RunFacts
from h3_common.node.receipts import ancestries
from h3_common.node.report import Reporter
from h3_kit import ROOT, host
from h3_kit.server import PACKS
from h3_kit.workflows.usual import Graph, Size, node

GRAPH = Graph(size=Size(64, 64, 5), steps=2, packs=("h3-cache",))
SEEDS = itertools.count(700)


@pytest.fixture
def load(monkeypatch):
    """Starts a pack's own copy of the library as the host does, on a server that has seen no pack yet."""
    server = host.prompt_server()
    import nodes

    monkeypatch.setattr(nodes, "EXTENSION_WEB_DIRS", {})
    monkeypatch.setattr(server, "routes", web.RouteTableDef())
    monkeypatch.setattr(server, "h3_packs", None, raising=False)  # so that its state of now is put back afterwards
    del server.h3_packs
    names = (f"library_{number}" for number in SEEDS)

    def load(pack, extension="node.extension", version=None):
        (library,) = pack.glob("*/_common/__init__.py")
        spec = importlib.util.spec_from_file_location(next(names), library)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
        module = importlib.import_module(f"{spec.name}.{extension}")
        if version:
            module.front_end.VERSION = version
        server.loop.run_until_complete(module.Pack([], {}).on_load())
        (folder,) = nodes.EXTENSION_WEB_DIRS.values()
        return Path(folder), [route.path for route in server.routes]

    return load


@pytest.mark.parametrize("pack", PACKS, ids=lambda pack: pack.name)
def test_any_pack_alone_serves_the_scripts_and_the_routes_that_they_call(load, pack):
    folder, routes = load(pack)
    scripts = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.js"))
    called = set(re.findall(r'"(/h3-packs/.*?)"', scripts))
    assert set(routes) - called == {"/h3-packs/summaries"}  # which programs may call
    assert len(called) == len(routes) - 1


@pytest.mark.parametrize("later_first", [True, False])
def test_the_pack_of_a_later_release_answers_for_all(load, later_first):
    versions = [front_end.VERSION + 1, front_end.VERSION]
    for version in versions if later_first else reversed(versions):
        load(PACKS[0], version=version)
    for answer in front_end.shared(host.prompt_server())["answers"].values():
        library = answer.func.__module__.partition(".")[0]
        assert sys.modules[f"{library}.node.front_end"].VERSION == front_end.VERSION + 1


def test_a_pack_of_release_0_3_that_loaded_first_keeps_what_it_writes_to_and_loses_the_scripts(load):
    server = host.prompt_server()
    answers = dict.fromkeys(["/h3-packs/summaries", "/h3-packs/open-graph", "/h3-packs/originals"])
    server.h3_packs = {"version": 3, "answers": answers, "summaries": deque(), "originals": {}}
    folder, routes = load(PACKS[0])
    assert (folder / "graph.js").is_file()
    assert routes == ["/h3-packs/queued", "/h3-packs/shown"]  # the host refuses a route that is added twice
    assert answers["/h3-packs/summaries"](["x"])["x"]["format"] == 1
    del server.h3_packs
    assert front_end.shared(server).keys() >= {"version", "answers", "summaries", "originals"}  # if it loads later


def test_the_saved_nodes_of_an_original_pack_are_left_alone_where_it_is_installed(monkeypatch):
    known, server = host.load_nodes(ROOT / "packages" / "h3-cache"), host.prompt_server()
    assert legacy.answer(server, None)["MiniMaxH3Cache"]["spellings"] == {"resuse_threshold": "reuse_threshold"}
    monkeypatch.setitem(known, "MiniMaxH3Cache", object)
    assert "MiniMaxH3Cache" not in legacy.answer(server, None)


def receipt(comfyui, outcome):
    return comfyui.request("/api/h3-packs/summaries", [outcome.prompt_id]).json()[outcome.prompt_id]


def remembered(comfyui, outcome):
    return {node_id: output["text"][0] for node_id, output in receipt(comfyui, outcome)["outputs"].items()}


def unmetered(**changes):
    """The meter would make the server sample again every time."""
    prompt = replace(GRAPH, seed=next(SEEDS), **changes).prompt()
    prompt["sample"]["inputs"]["guider"] = prompt.pop("meter")["inputs"]["guider"]
    return prompt


def test_a_summary_holds_for_as_long_as_its_sampler_is_reused(comfyui):
    prompt = unmetered()
    first, again = comfyui.run(prompt), comfyui.run(prompt)
    assert (set(first.texts), again.texts) == ({"h3-cache"}, {})
    assert remembered(comfyui, first) == first.texts
    assert remembered(comfyui, again) == {"h3-cache": f"Not sampled again. {first.texts['h3-cache']}"}
    # The node itself is reused here, but no longer reaches the sampler.
    prompt["guider"]["inputs"]["model"] = ["unet", 0]
    unused = comfyui.run(prompt)
    assert "h3-cache" in unused.reused
    assert remembered(comfyui, unused) == {}


def test_a_node_that_serves_one_sampler_keeps_its_summary_when_another_ignores_it(comfyui):
    prompt = unmetered()
    prompt["later"] = node("H3PacksCache", **prompt["h3-cache"]["inputs"] | {"model": ["h3-cache", 0]})
    prompt["guider 2"] = node("BasicGuider", model=["later", 0], conditioning=["text", 0])
    second = prompt["sample"]["inputs"] | {"guider": ["guider 2", 0], "latent_image": ["sample", 0]}
    prompt["sample 2"] = node("SamplerCustomAdvanced", **second)
    prompt["latent"]["inputs"]["latent"] = ["sample 2", 0]
    texts = comfyui.run(prompt).texts
    assert set(texts) == {"h3-cache", "later"}
    assert "ignored" not in texts["h3-cache"]

    # Only the second sampler runs again, and the server reuses the one that the earlier node served.
    prompt["later"]["inputs"]["max_steps"] = 1
    again = comfyui.run(prompt)
    assert "sample" in again.reused
    assert remembered(comfyui, again)["h3-cache"] == f"Not sampled again. {texts['h3-cache']}"

    # Now it serves neither.
    prompt["guider"]["inputs"]["model"] = ["later", 0]
    assert remembered(comfyui, comfyui.run(prompt))["h3-cache"].startswith("This node was ignored")


def test_a_node_before_two_samplers_reports_both_passes_also_when_one_is_reused(comfyui):
    prompt = unmetered(steps=4)
    prompt["sigmas 2"] = node("BasicScheduler", **prompt["sigmas"]["inputs"] | {"steps": 2, "denoise": 0.3})
    second = prompt["sample"]["inputs"] | {"sigmas": ["sigmas 2", 0], "latent_image": ["sample", 0]}
    prompt["sample 2"] = node("SamplerCustomAdvanced", **second)
    prompt["latent"]["inputs"]["latent"] = ["sample 2", 0]
    outcome = comfyui.run(prompt)
    labels = ["Pass 1 of 2 (SamplerCustomAdvanced #sample)", "Pass 2 of 2 (SamplerCustomAdvanced #sample 2)"]
    assert re.findall(r"^Pass .*?\)", outcome.texts["h3-cache"], re.M) == labels
    first, second = receipt(comfyui, outcome)["outputs"]["h3-cache"]["facts"]
    assert first.items() >= {"sampler": "sample", "steps": 4, "outcome": "finished", "reused": False}.items()
    assert second.items() >= {"sampler": "sample 2", "steps": 2}.items()
    assert first["seconds"] > 0

    prompt["sigmas 2"]["inputs"]["steps"] = 3
    again = comfyui.run(prompt)
    assert "sample" in again.reused
    assert again.texts == remembered(comfyui, again)
    assert again.texts["h3-cache"].startswith(f"{labels[0]}: Not sampled again. ")
    kept, new = receipt(comfyui, again)["outputs"]["h3-cache"]["facts"]
    assert (kept, new["steps"], new["reused"]) == (first | {"reused": True}, 3, False)


@pytest.mark.parametrize(("kind", "ending"), [("stall", "cancelled"), ("error", "failed")])
def test_a_receipt_says_how_its_prompt_and_its_run_ended(comfyui, kind, ending):
    prompt = unmetered()
    prompt["fault"] = node("H3TestFault", guider=["guider", 0], block=1, kind=kind)
    prompt["sample"]["inputs"]["guider"] = ["fault", 0]
    answer = receipt(comfyui, comfyui.attempt(prompt, lambda _, total: total or comfyui.request("/interrupt", {})))
    ((text,), (facts,)) = (answer["outputs"]["h3-cache"][key] for key in ("text", "facts"))
    assert answer["outcome"] == facts["outcome"] == ending
    assert re.match(rf"The run (was )?{ending}\.", text)
    assert "a kernel failed" not in json.dumps(answer)


def test_the_manuals_example_has_the_keys_of_a_real_receipt_and_explains_every_fact(comfyui):
    manual = (ROOT / "docs/receipts.md").read_text(encoding="utf-8")
    (example,) = json.loads(re.search(r"```json\n(.*?)```", manual, re.S)[1]).values()
    real = receipt(comfyui, comfyui.run(unmetered(steps=20)))
    assert (example.keys(), example["format"]) == (real.keys(), real["format"])
    ((shown,),) = (output["facts"] for output in example["outputs"].values())
    assert shown.keys() <= real["outputs"]["h3-cache"]["facts"][0].keys()
    assert [key for key in (*Facts.__annotations__, *RunFacts.__annotations__) if f"`{key}`" not in manual] == []


class TestABatch:
    """On the host's own queue and history, with nodes that report and sample nothing."""

    @pytest.fixture
    def server(self, monkeypatch):
        server = host.prompt_server()
        import execution

        monkeypatch.setattr(server, "prompt_queue", execution.PromptQueue(server))
        monkeypatch.setattr(server, "client_id", None)
        monkeypatch.delattr(server, "h3_packs_receipts", raising=False)
        return server

    def execute(self, server, prompt_id, seeds, says, reused=()):
        """A chain of samplers, numbered from 0. A pack says the same in each that is not `reused`."""
        from comfy_execution.utils import CurrentNodeContext

        queue = server.prompt_queue
        prompt = {str(index): node("Sampler", seed=seed, after=[str(index - 1), 0]) for index, seed in enumerate(seeds)}
        prompt["0"]["_meta"] = {"title": "Ann's\nwedding"}
        queue.put((0, prompt_id, prompt, {"create_time": next(SEEDS)}, [], {}))
        _, task = queue.get()
        for sampler in [sampler for sampler in prompt if sampler not in reused]:
            with CurrentNodeContext(prompt_id, sampler), summaries.one_pass(1):
                for node_id in "abcd":
                    Reporter("A node", node_id).show("first", Facts(evaluations=float("nan")))
                    Reporter("A node", node_id).show(says, Facts(mode=says, evaluations=float("nan")))
        queue.task_done(task, {}, queue.ExecutionStatus("success", True, [("execution_cached", {"nodes": reused})]))

    def modes(self, server, prompt_id):
        answer = json.loads(json.dumps(summaries.answer(server, [prompt_id]), allow_nan=False))
        return [facts["mode"] for facts in answer[prompt_id]["outputs"]["a"]["facts"]]

    def test_each_of_a_hundred_prompts_keeps_its_four_passes(self, server):
        ids = [str(number) for number in range(100)]
        for prompt_id in ids:
            self.execute(server, prompt_id, [prompt_id] * 4, prompt_id)
        assert [self.modes(server, prompt_id) for prompt_id in ids] == [[prompt_id] * 4 for prompt_id in ids]
        assert len(summaries.answer(server, list(map(str, range(1000))))) == 1000

    def test_a_reused_pass_outlasts_its_first_prompt_and_is_not_replaced_by_a_later_one(self, server):
        self.execute(server, "first", [1, 1], "early")
        self.execute(server, "all reused", [1, 1], "", reused=["0", "1"])
        self.execute(server, "half reused", [1, 2], "new", reused=["0"])
        server.prompt_queue.delete_history_item("first")
        self.execute(server, "sampled again", [1, 1], "late")
        assert self.modes(server, "all reused") == ["early", "early"]
        assert self.modes(server, "half reused") == ["early", "new"]
        gone = summaries.answer(server, ["first"])["first"]
        assert (gone["state"], gone["outputs"]) == ("unknown", {})
        assert "history does not have this prompt" in gone["note"]
        assert len(server.h3_packs_receipts["receipts"]) == 3

    @pytest.mark.parametrize("path", ["/home/ann/my clips/a.png", "C:\\Users\\ann", "\\\\nas\\ann", "~/ann", "D:/ann"])
    def test_a_title_and_a_path_are_on_the_node_and_never_in_the_copy(self, server, path):
        said = "Seed 1 in {} #0, and not in Sampler #01, at 2 steps/s (1 / 2).\nNot a directory: '{}"
        self.execute(server, "one", [1], said.format("Sampler", path))
        receipts.receipt_of(server, job(server, "one"))["graph"] = "mine"
        box = shown.answer(server, {"graph": "mine", "earlier": []})["a"]
        assert (box["text"], box["copy"]) == (said.format("Ann's wedding", path), said.format("Sampler", "(a path)"))

    def test_asking_for_prompts_without_our_nodes_keeps_no_more_and_more(self, server, monkeypatch):
        monkeypatch.setattr(receipts, "_MOST_RECEIPTS", 3)
        self.execute(server, "ours", [1], "kept")
        for prompt_id in "uvwxyz":
            self.execute(server, prompt_id, [2], "", reused=["0"])
            summaries.answer(server, [prompt_id])
            server.prompt_queue.delete_history_item(prompt_id)
        assert len(server.h3_packs_receipts["receipts"]) <= 3
        assert self.modes(server, "ours") == ["kept"]

    def test_an_id_that_is_used_twice_has_the_later_receipt(self, server):
        self.execute(server, "same", [1], "early")
        self.execute(server, "same", [2], "late")
        assert self.modes(server, "same") == ["late"]


def test_each_run_of_a_node_that_samples_several_times_is_a_pass_however_often_a_pack_speaks_in_it(comfyui):
    prompt = unmetered()
    prompt["fit"] = node("H3PacksFit", model=["unet", 0], memory_limit_gib=0, when_too_large="stop")
    wired = {name: link for name, link in prompt.pop("sample")["inputs"].items() if name != "guider"}
    models = {"stock_model": ["fit", 0], "patched_model": ["h3-cache", 0]}
    prompt["sample"] = node("H3PacksCacheCompare", **models, **wired, positive=["text", 0], fewer_steps=False)
    texts = comfyui.run(prompt).texts
    assert re.findall(r"^Pass \d of \d", texts["fit"], re.M) == ["Pass 1 of 2", "Pass 2 of 2"]  # a warm-up, and stock
    assert "Pass" not in texts["h3-cache"] + texts["sample"]


def test_a_prompt_without_a_client_sends_its_summary_to_no_browser(comfyui):
    comfyui.wait_until_idle()  # or the end of another test's prompt would be taken for this one's
    with closing(
        websocket.create_connection(f"ws://127.0.0.1:{comfyui.port}/ws", http_no_proxy=["127.0.0.1"])
    ) as events:
        events.recv()
        prompt_id = comfyui.request("/prompt", {"prompt": unmetered()}).json()["prompt_id"]
        heard = [events.recv()]
        while '"queue_remaining": 0' not in str(heard[-1]):
            heard.append(events.recv())
    assert not any(isinstance(message, bytes) for message in heard)
    assert "h3-cache" in comfyui.request("/h3-packs/summaries", [prompt_id]).json()[prompt_id]["outputs"]


BAD_REQUESTS = {
    "cut short": ("summaries", b'["x"', {}, "cannot be read"),
    "too deep": ("summaries", b"[" * 100_000, {}, "cannot be read"),
    "wrong bytes": ("summaries", b'["\xff"]', {}, "cannot be read"),
    "unknown charset": ("summaries", b'["x"]', {"Content-Type": "application/json; charset=no-such"}, "cannot be read"),
    "no list": ("summaries", {"x": 1}, {}, "Send a JSON list of prompt ids."),
    "no ids": ("summaries", [1], {}, "Send a JSON list of prompt ids."),
    "too many ids": ("summaries", list(map(str, range(1001))), {}, "at most 1,000"),
    "huge": ("summaries", b" " * 2 * 2**20, {}, "at most 1 MiB"),
    "huge once unpacked": ("summaries", gzip.compress(b" " * 2**22), {"Content-Encoding": "gzip"}, "at most 1 MiB"),
    "no body": ("shown", b"", {}, "graph and earlier"),
    "wrong count": ("queued", {"client": "a", "graph": "b", "count": "1"}, {}, "count"),
    "no digest": ("queued", {"client": "a", "graph": "b" * 65, "count": 1}, {}, "at most 64 letters"),
}


@pytest.mark.parametrize(("route", "body", "headers", "cause"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_is_refused_with_its_cause(comfyui, route, body, headers, cause):
    with requests.Session() as session:
        session.trust_env = False  # a proxy cannot reach our port
        body = body if isinstance(body, bytes) else json.dumps(body)
        refused = session.post(f"{comfyui.url}/h3-packs/{route}", body, headers=headers, timeout=60)
    assert refused.status_code == 400
    assert cause in refused.json()["error"]


def test_a_digest_changes_with_all_that_leads_to_its_node_and_nothing_else():
    length = 2 * sys.getrecursionlimit()
    chain = {str(index): node("Step", a=[str(index - 1), 0], b=[str(index - 2), 0]) for index in range(length)}
    changed = copy.deepcopy(chain)
    changed["5"]["inputs"]["seed"] = 1
    changed["2"]["_meta"] = {"title": "a title is not an input"}
    before, after = (ancestries(prompt, [str(length - 1)]) for prompt in (chain, changed))
    assert len(before) == length
    assert {key for key in before if before[key] == after[key]} == set("01234")
