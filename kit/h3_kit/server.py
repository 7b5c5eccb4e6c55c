"""Run the real ComfyUI server with our packs in `custom_nodes/`, and queue prompts through its HTTP API."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import requests
import websocket

from . import ROOT, host, miniature
from .workflows import Prompt

PACKS = sorted(path.parent for path in ROOT.glob("packages/*/__init__.py"))
READING = "h3_kit.reading"  # the event in which H3KitMeter reports a run
_LOOPBACK = "127.0.0.1"
_START_SECONDS = 300
_TEXT_FRAME = (3).to_bytes(4)  # the host's BinaryEventTypes.TEXT
# Runs ComfyUI's main.py. Python would look for garbage in all that is imported, again and again, and after prompts.
_LAUNCHER = """\
import gc, os, runpy, sys
gc.disable()  # until the kit's nodes are loaded
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_KIT_STUB = """\
import gc, os, threading
from h3_kit.nodes import comfy_entrypoint

gc.freeze()
gc.enable()

# Standard input ends when the process that started this server does, even by SIGKILL.
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
"""


class ServerError(host.UsageError):
    """The server stopped, refused a prompt or failed in it."""


@dataclass
class Outcome:
    """What the server told its client about one prompt."""

    ending: str = ""  # "success", "error" or "interrupted"
    error: str = ""
    prompt_id: str = ""
    reused: list[str] = field(default_factory=list)  # nodes whose outputs the server still had
    texts: dict[str, str] = field(default_factory=dict)  # the last that each node showed
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by node
    readings: list[dict[str, Any]] = field(default_factory=list)  # one for each metered run
    filed: bool = False  # whether the prompt is in the history. The server announces its ending before that.


@dataclass
class Server:
    base: Path  # its models, nodes, inputs and outputs
    log: Path
    threads: int | None = None
    port: int = field(init=False)
    process: subprocess.Popen[bytes] = field(init=False)

    def start(self) -> None:
        """Start ComfyUI on a free local port, and wait for it. After `kill`, it starts on the same folder."""
        with socket.create_server((_LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [sys.executable, "-c", _LAUNCHER, str(host.locate() / "main.py"), *host.device_flags()]
        command += ["--listen", _LOOPBACK, "--port", str(self.port), "--base-directory", str(self.base)]
        # The default database is a file in the checkout, which a second server would find locked.
        command += ["--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
        command += ["--cache-classic"]  # keeps the last prompt's outputs only, so that memory does not grow by design
        env = os.environ | ({"OMP_NUM_THREADS": str(self.threads)} if self.threads else {})
        with self.log.open("ab") as sink:
            earlier = sink.tell()
            self.process = subprocess.Popen(
                command, cwd=self.base, env=env, stdin=subprocess.PIPE, stdout=sink, stderr=sink, start_new_session=True
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            # By its log and not by asking the port, which another program may have taken since we chose it.
            while f"go to: {self.url}".encode() not in self.log.read_bytes()[earlier:]:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise self.stopped("before it was ready")
                time.sleep(0.05)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """End ComfyUI at once, as a crash does. A prompt that is being followed raises ServerError."""
        with self.process:  # closes its standard input
            self.process.kill()
            self.process.wait()

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.port}"

    def request(self, path: str, body: Any = None) -> requests.Response:
        """GET, or POST if there is a body."""
        with requests.Session() as session:
            session.trust_env = False  # a proxy cannot reach our port
            return session.request("GET" if body is None else "POST", self.url + path, json=body, timeout=120)

    def attempt(self, prompt: Prompt, on_step: Callable[[int, int], None] | None = None) -> Outcome:
        """Queue `prompt` and follow it into the history, however it ends. `on_step` gets steps done and in all."""
        client, outcome = uuid.uuid4().hex, Outcome()
        address = f"ws://{_LOOPBACK}:{self.port}/ws?clientId={client}"
        try:
            with closing(websocket.create_connection(address, http_no_proxy=[_LOOPBACK])) as events:
                events.recv()  # the greeting: from here on the server knows us
                answer = self.request("/prompt", {"prompt": prompt, "client_id": client})
                if not answer.ok or answer.json()["node_errors"]:
                    raise ServerError(f"ComfyUI refused the prompt (HTTP {answer.status_code}): {answer.text}")
                outcome.prompt_id = answer.json()["prompt_id"]
                while not outcome.filed:
                    _take(events.recv(), outcome, on_step)
        except (websocket.WebSocketException, ConnectionError, requests.ConnectionError):
            raise self.stopped("in the middle of a prompt") from None
        return outcome

    def run(self, prompt: Prompt, on_step: Callable[[int, int], None] | None = None) -> Outcome:
        """The same, for a prompt that must succeed."""
        outcome = self.attempt(prompt, on_step)
        if outcome.ending != "success":
            raise ServerError(f"{outcome.error or 'The prompt was cancelled.'}\nComfyUI's log is {self.log}")
        return outcome

    def wait_until_idle(self) -> None:
        """For prompts that another client queued, such as a browser."""
        while self.request("/prompt").json()["exec_info"]["queue_remaining"]:
            time.sleep(0.05)

    def file(self, entry: dict[str, str]) -> Path:
        """Where an entry of a node's output lies."""
        return self.base / entry["type"] / entry["subfolder"] / entry["filename"]

    def stopped(self, when: str) -> ServerError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        return ServerError(f"ComfyUI stopped {when}. The end of {self.log}:\n{tail}")


def _take(message: str | bytes, outcome: Outcome, on_step: Callable[[int, int], None] | None) -> None:
    if not message:
        raise ConnectionError
    if isinstance(message, bytes):
        if message.startswith(_TEXT_FRAME):
            end = 8 + int.from_bytes(message[4:8])
            outcome.texts[message[8:end].decode()] = message[end:].decode()
        return
    event = json.loads(message)
    kind, data = event["type"], event["data"]
    if data.get("prompt_id", outcome.prompt_id) != outcome.prompt_id:  # every client is told of a cancel
        return
    if kind == "progress" and on_step:
        on_step(data["value"], data["max"])
    elif kind == "executed":
        outcome.outputs[data["node"]] = data["output"]
    elif kind == "executing" and data["node"] is None:
        outcome.filed = True
    elif kind == "execution_cached":
        outcome.reused = data["nodes"]
    elif kind == READING:
        outcome.readings.append(data)
    elif kind in ("execution_success", "execution_error", "execution_interrupted"):
        outcome.ending = kind.removeprefix("execution_")
        if kind == "execution_error":
            outcome.error = f"{data['node_type']} failed: {data['exception_message'].strip()}"


@contextmanager
def running(
    log: Path,
    checkpoints: Iterable[Path] = (),
    custom_nodes: Iterable[Path] = (),
    output: Path | None = None,
    threads: int | None = None,
) -> Iterator[Server]:
    """A server on a free local port, with every pack, the kit's nodes and the miniature. It ends with the block."""
    host.locate()  # a wrong COMFYUI_PATH is named before anything is made
    log.write_bytes(b"")
    with tempfile.TemporaryDirectory(prefix="h3-packs-") as folder:
        base = Path(folder)
        _link(base / "custom_nodes", [*PACKS, *custom_nodes])
        _link(base / "models" / "diffusion_models", [miniature.checkpoint(), *checkpoints])
        _link(base / "models" / "loras", miniature.WEIGHTS.glob("*-lora.safetensors"))
        (base / "custom_nodes" / "h3_kit_nodes.py").write_text(_KIT_STUB)
        if output is not None:
            (base / "output").symlink_to(output.absolute(), target_is_directory=True)
        server = Server(base, log, threads)
        server.start()
        try:
            yield server
        finally:
            server.kill()  # all its state is in the temporary folder


def _link(folder: Path, targets: Iterable[Path]) -> None:
    folder.mkdir(parents=True)
    for name, target in {target.name: target for target in targets}.items():
        (folder / name).symlink_to(target.absolute(), target_is_directory=target.is_dir())
