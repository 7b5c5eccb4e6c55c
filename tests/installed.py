"""Run by test_install.py: load each given `custom_nodes/` as ComfyUI does, and sample with its packs.

ComfyUI takes ten seconds to import, so it is imported once, and each case gets a fork that has seen no pack.
"""

import asyncio
import json
import logging
import multiprocessing
import site
import sys
import traceback
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from aiohttp import web

from h3_kit import ROOT, host, weights
from h3_kit.sampling import Job, Shape, sample

JOB = Job(shape=Shape(2, 8, 8, 8), steps=10)


def run(node_id, **inputs):
    import nodes

    return nodes.NODE_CLASS_MAPPINGS[node_id].execute(**inputs).result[0]


PATCHES = {
    "h3-attn-chunk": lambda model: run("H3PacksLowVRAM", model=model, memory_mode="low_vram"),
    "h3-block-cache": lambda model: run("H3PacksBlockCache", model=model),
    "h3-cache": lambda model: run("H3PacksCache", model=model),
    "h3-residency": lambda model: run(
        "H3PacksApplyPolicy", model=model, vram_policy=run("H3PacksResidencyStrategy", strategy="balanced")
    ),
    "h3-strict-backend": lambda model: run("H3PacksStrictAttention", model=model),
}


def observe(case):
    import folder_paths
    import nodes

    if case["site"]:
        site.addsitedir(case["site"])
    folder_paths.folder_names_and_paths["custom_nodes"] = ([case["custom_nodes"]], set())
    log = BufferingHandler(10_000)
    logging.getLogger().handlers = [log]
    logging.getLogger().setLevel(logging.INFO)
    before = set(sys.modules)
    asyncio.run(nodes.init_external_custom_nodes())
    ours = {name: node for name, node in nodes.NODE_CLASS_MAPPINGS.items() if name.startswith("H3Packs")}
    routes = web.RouteTableDef()
    host.prompt_server().custom_node_manager.add_routes(routes, web.Application(), nodes.LOADED_MODULE_DIRS.items())
    (templates,) = (route.handler for route in routes if route.path == "/workflow_templates")
    seen = {
        "complaints": [record.getMessage() for record in log.buffer if record.levelno >= logging.WARNING],
        "nodes": sorted(ours),
        "help": sorted(name for name, node in ours.items() if help_page(name, node).is_file()),
        "templates": json.loads(asyncio.run(templates(None)).text),
        "replaced": sorted(host.prompt_server().node_replace_manager.as_dict()),
        "versions": next(
            module for name, module in sys.modules.items() if name.endswith("host.installed")
        ).pack_versions(),
        "log": [record.getMessage() for record in log.buffer if record.name == "h3_packs"],
        "runs": {},
    }
    for pack in case["packs"]:
        patched = PATCHES[pack](MODEL)
        log.buffer.clear()
        closeness = min(sample(patched, JOB).decibels_from(STOCK))
        said = [record.getMessage() for record in log.buffer if record.name == "h3_packs"]
        seen["runs"][pack] = {"decibels": closeness, "said": said}
    loaded = [sys.modules[name] for name in set(sys.modules) - before if "h3_" in name]
    seen["files"] = [str(Path(vars(module)["__file__"]).resolve()) for module in loaded if vars(module).get("__file__")]
    return seen


def help_page(node_id, node):
    """Where the front end will look."""
    import nodes

    return Path(nodes.EXTENSION_WEB_DIRS[node.RELATIVE_PYTHON_MODULE.split(".")[1]], "docs", f"{node_id}.md")


def attempt(case):
    try:
        return observe(case)
    except Exception:  # noqa: BLE001  (it fails that case's test, and leaves the others their own verdict)
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    host.prompt_server()
    MODEL = weights.shallow()
    STOCK = sample(MODEL, JOB)
    # The kit needed h3-common. From here a pack that reaches for any copy but its own must fail.
    sys.path[:] = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(ROOT / "packages")]
    for module in [name for name in sys.modules if name.startswith("h3_common")]:
        del sys.modules[module]
    cases = json.loads(Path(sys.argv[1]).read_text())
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map(attempt, cases.values(), chunksize=1)
    Path(sys.argv[2]).write_text(json.dumps(dict(zip(cases, results, strict=True))))
