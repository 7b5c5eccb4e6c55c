"""The server's side of the summaries: which pack serves the scripts, and what is remembered for which prompt."""

import copy
import importlib.util
import itertools
import json
import re
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import requests
import websocket
from aiohttp import web

from h3_common.node import front_end, legacy
from h3_common.node.outline import outline
from h3_common.node.summaries import digests
from h3_kit import ROOT, host
from h3_kit.server import PACKS, Server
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
    called = set(re.findall(r'api.fetchApi\("(.*?)"', scripts))
    assert set(routes) - called == {"/h3-packs/summaries"}  # which programs may call
    assert len(called) == scripts.count("api.fetchApi(") == len(routes) - 1


@pytest.mark.parametrize("later_first", [True, False])
def test_the_pack_of_a_later_release_answers_for_all(load, later_first):
    versions = [front_end.VERSION + 1, front_end.VERSION]
    for version in versions if later_first else reversed(versions):
        load(PACKS[0], version=version)
    for answer in front_end.shared(host.prompt_server())["answers"].values():
        library = answer.func.__module__.partition(".")[0]
        assert sys.modules[f"{library}.node.front_end"].VERSION == front_end.VERSION + 1


def test_the_saved_nodes_of_an_original_pack_are_left_alone_where_it_is_installed(monkeypatch):
    known, server = host.load_nodes(ROOT / "packages" / "h3-cache"), host.prompt_server()
    assert legacy.answer(server, None)["MiniMaxH3Cache"]["spellings"] == {"resuse_threshold": "reuse_threshold"}
    monkeypatch.setitem(known, "MiniMaxH3Cache", object)
    assert "MiniMaxH3Cache" not in legacy.answer(server, None)


def remembered(comfyui, outcome):
    answer = comfyui.request("/api/h3-packs/summaries", [outcome.prompt_id]).json()[outcome.prompt_id]
    return {node_id: output["text"][0] for node_id, output in answer["outputs"].items()}


def unmetered(**changes):
    """The meter would make the server sample again every time."""
    prompt = replace(GRAPH, seed=next(SEEDS), **changes).prompt()
    prompt["sample"]["inputs"]["guider"] = prompt.pop("meter")["inputs"]["guider"]
    return prompt


def test_a_summary_holds_for_as_long_as_its_sampler_is_reused(comfyui):
    prompt = unmetered()
    first, again = comfyui.run(prompt), comfyui.run(prompt)
    assert (set(first.texts), again.texts) == ({"h3-cache"}, {})
    assert remembered(comfyui, first) == remembered(comfyui, again) == first.texts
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
    assert remembered(comfyui, again)["h3-cache"] == texts["h3-cache"]

    # Now it serves neither.
    prompt["guider"]["inputs"]["model"] = ["later", 0]
    assert remembered(comfyui, comfyui.run(prompt))["h3-cache"].startswith("This node was ignored")


def test_a_node_before_two_samplers_reports_both_passes_also_when_one_is_reused(comfyui):
    prompt = unmetered(steps=20)
    prompt["sigmas 2"] = node("BasicScheduler", **prompt["sigmas"]["inputs"] | {"steps": 2, "denoise": 0.3})
    second = prompt["sample"]["inputs"] | {"sigmas": ["sigmas 2", 0], "latent_image": ["sample", 0]}
    prompt["sample 2"] = node("SamplerCustomAdvanced", **second)
    prompt["latent"]["inputs"]["latent"] = ["sample 2", 0]
    text = comfyui.run(prompt).texts["h3-cache"]
    first, _, last = text.partition("\nPass 2 of 2: ")
    assert re.match(r"Pass 1 of 2: Skipped \d+ of 20 steps", first)
    assert last.startswith("No step was skipped")
    assert "clip is unchanged" not in text

    prompt["sigmas 2"]["inputs"]["steps"] = 3
    again = comfyui.run(prompt)
    assert "sample" in again.reused
    assert again.texts == remembered(comfyui, again)
    assert again.texts["h3-cache"].startswith(f"{first}\nPass 2 of 2: ")
    assert again.texts["h3-cache"] != text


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


def test_a_workflow_that_a_program_attaches_is_not_taken_for_the_graph_that_ran(comfyui, monkeypatch):
    """The program also goes on getting its summaries as texts."""
    prompt, request = unmetered(), Server.request
    workflow = {"nodes": [{"id": "h3-cache", "type": "H3PacksCache"}], "links": []}
    for source, expected in (("a script", set()), ("comfyui-frontend", {"h3-cache"})):
        extra = {"extra_data": {"extra_pnginfo": {"workflow": workflow}, "comfy_usage_source": source}}
        with monkeypatch.context() as patch:
            patch.setattr(Server, "request", lambda self, path, body, extra=extra: request(self, path, body | extra))
            assert set(comfyui.run(prompt).texts) == {"h3-cache"} - expected
        assert set(comfyui.request("/h3-packs/open-graph", workflow).json()["summaries"]) == expected


def test_a_prompt_that_the_server_does_not_know_and_a_wrong_request(comfyui):
    assert comfyui.request("/h3-packs/summaries", ["x"]).json() == {"x": {"state": "unknown", "outputs": {}}}
    for body in ({"x": 1}, [1], "x"):
        refused = comfyui.request("/h3-packs/summaries", body)
        assert (refused.status_code, refused.json()) == (400, {"error": "Send a JSON list of prompt ids."})


SELF_HOLDING = {"id": "loop", "inputs": [], "links": [], "nodes": [{"id": 1, "type": "loop"}]}
WIRED = [{"id": 1, "type": 5}, {"id": 2, "type": "a", "inputs": [{"name": "a", "link": 1}]}]
# A subgraph that hands its input on, wired to itself.
HANDS_ON = {"id": "on", "inputs": [{"name": "a"}], "nodes": [], "links": [[1, -10, 0, -20, 0]]}
CIRCLE = {
    "nodes": [WIRED[1] | {"id": 1, "type": "on"}, WIRED[1]],
    "links": [[1, 1, 0, 1, 0]],
    "definitions": {"subgraphs": [HANDS_ON]},
}
MANY_INPUTS = {"id": 1, "type": "a", "inputs": [{"name": "a"}] * 200_000}
BAD_REQUESTS = {
    "cut short": ("summaries", b'["x"', "utf-8", "cannot be read"),
    "too deep": ("summaries", b"[" * 100_000, "utf-8", "cannot be read"),
    "wrong bytes": ("summaries", b'["\xff"]', "utf-8", "cannot be read"),
    "unknown charset": ("summaries", b'["x"]', "no-such", "cannot be read"),
    "too many ids": ("summaries", list(map(str, range(200_000))), "utf-8", "at most 1,000"),
    "huge": ("open-graph", b" " * 17 * 2**20, "utf-8", "at most 16 MiB"),
    "no body": ("open-graph", b"", "utf-8", "as the front end saves it"),
    "no workflow": ("open-graph", {"nodes": [3], "links": []}, "utf-8", "as the front end saves it"),
    "short link": ("open-graph", {"nodes": [], "links": [[1]]}, "utf-8", "as the front end saves it"),
    "wrong type": ("open-graph", {"nodes": WIRED, "links": [[1, 1, 0, 2, 0]]}, "utf-8", "as the front end saves it"),
    "endless": ("open-graph", SELF_HOLDING | {"definitions": {"subgraphs": [SELF_HOLDING]}}, "utf-8", "more than"),
    "circle": ("open-graph", CIRCLE, "utf-8", "more than"),
    "many inputs": ("open-graph", {"nodes": [MANY_INPUTS], "links": []}, "utf-8", "more than"),
}


@pytest.mark.parametrize(("route", "body", "charset", "cause"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_is_refused_with_its_cause(comfyui, route, body, charset, cause):
    with requests.Session() as session:
        session.trust_env = False  # a proxy cannot reach our port
        headers = {"Content-Type": f"application/json; charset={charset}"}
        body = body if isinstance(body, bytes) else json.dumps(body)
        refused = session.post(f"{comfyui.url}/h3-packs/{route}", body, headers=headers, timeout=60)
    assert refused.status_code == 400
    assert cause in refused.json()["error"]


@pytest.mark.parametrize(
    ("node_type", "change", "is_edit"),
    [
        ("H3PacksCache", {"pos": [9, 9], "size": [9, 9], "title": "mine", "flags": {"collapsed": True}}, False),
        ("MarkdownNote", {"widgets_values": ["another note"]}, False),
        ("SaveVideo", {"widgets_values": {"preview": "the last clip.mp4"}}, False),
        ("RandomNoise", {"widgets_values": [2, "fixed"]}, True),
        ("H3PacksCache", {"mode": 4}, True),
        ("H3PacksCache", {"inputs": []}, True),
    ],
    ids=str,
)
def test_what_makes_a_graph_another_one(node_type, change, is_edit):
    saved = json.loads((Path(__file__).parent / "fixtures/frozen/0.1.0/h3-cache.json").read_bytes())
    changed = copy.deepcopy(saved)
    next(entry for entry in changed["nodes"] if entry["type"] == node_type).update(change)
    assert outline(saved).is_same_graph(outline(changed)) != is_edit


@pytest.mark.parametrize(
    ("node_type", "ran", "shown", "is_edit"),
    [
        ("Seed (rgthree)", [81, "", ""], [-1, "", ""], False),
        ("Seed (rgthree)", [81, "", ""], [82, "", ""], True),
        ("CLIPSetLastLayer", [-2], [-1], True),
        ("ShowText|pysssss", [["a prompt"]], ["a prompt"], False),
        ("VHS_LoadVideo", {"video": "a", "videopreview": {}}, {"video": "a", "videopreview": {"paused": True}}, False),
        ("VHS_LoadVideo", {"video": "a", "videopreview": {}}, {"video": "b", "videopreview": {}}, True),
        ("PrimitiveNode", ["a.png", "increment-wrap"], ["b.png", "increment-wrap"], False),
        ("KSampler", [1, "randomize", 20], [2, "randomize", 19], True),
    ],
    ids=str,
)
def test_a_value_that_a_node_changes_by_itself_is_no_edit(node_type, ran, shown, is_edit):
    def feeding(values):
        nodes = [{"id": 1, "type": node_type, "widgets_values": values}, WIRED[1]]
        return outline({"nodes": nodes, "links": [[1, 1, 0, 2, 0]]})

    assert feeding(ran).is_same_graph(feeding(shown)) != is_edit


def test_a_digest_changes_with_all_that_leads_to_its_node_and_nothing_else():
    length = 2 * sys.getrecursionlimit()
    chain = {str(index): node("Step", a=[str(index - 1), 0], b=[str(index - 2), 0]) for index in range(length)}
    changed = copy.deepcopy(chain)
    changed["5"]["inputs"]["seed"] = 1
    changed["2"]["_meta"] = {"title": "a title is not an input"}
    before, after = (digests(prompt, [str(length - 1)]) for prompt in (chain, changed))
    assert len(before) == length
    assert {key for key in before if before[key] == after[key]} == set("01234")
