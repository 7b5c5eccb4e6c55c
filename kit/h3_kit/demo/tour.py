"""The demo's scenes. Each samples one seed without and with a pack, and reports both."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from h3_common.node.report import size

from .. import host, miniature
from ..miniature import clips, stand_ins
from ..sampling import Clip
from ..server import Server, ServerError
from ..workflows import Prompt
from ..workflows.usual import Graph, Size, filmed
from . import picture
from .report import Report
from .takes import Take, saved_clip, take

# Of the miniature's memory scene. Its usual clip has too few rows to split.
_LARGE, _CHUNK_TOKENS = Size(640, 384, 22), 256
_TILED = Size(256, 192, 39)  # Of its sparse scene, in which the kernel needs tiles of 64 rows to choose from.
_STOCK = "stock"


@dataclass(frozen=True)
class Tour:
    server: Server
    graph: Graph  # the stock run
    decodable: bool  # the latents are the miniature's, which the kit turns into picture and sound
    out: Path
    report: Report

    def run(self, may_kill: bool) -> None:
        """The last scene kills the server, and starts it again."""
        # The first step of a server pays for loading and for warming up, which must not count against stock.
        self._sample("loading the model", replace(self.graph, steps=1).prompt())
        stock = self.cache()
        try:
            self.block_cache()
            self.sparse()
            self.memory()
            self.strict(stock)
            self.together(stock)
            if may_kill:
                self.crash(stock)
        finally:  # with real weights, the scenes that did finish have taken minutes
            (self.out / "report.md").write_text(self.report.markdown, encoding="utf-8")

    def cache(self) -> Take:
        self.report.heading(f"h3-cache: {self.graph.steps} steps for the price of fewer")
        takes = self._against_fewer_steps(self.graph, "h3-cache", films=("stock", "cached", "fewer-steps"))
        if not self.decodable:
            host.boot()  # for its preview colours
        picture.draw(
            {f"{label}\n{found.evaluations:.3g} evaluations": found.clip for label, found in takes.items()},
            clips.pictures if self.decodable else stand_ins.preview,
            f"{self.graph.checkpoint}, seed {self.graph.seed}. Darker errors are closer to stock.",
            self.out / "side-by-side.png",
        )
        return takes[_STOCK]

    def block_cache(self) -> None:
        lora = miniature.speed_lora(8).name if self.decodable else None
        self.report.heading(f"h3-block-cache: 8 steps of euler{', with a speed LoRA' if lora else ''}")
        self._against_fewer_steps(replace(self.graph, steps=8, sampler="euler", lora=lora), "h3-block-cache")

    def sparse(self) -> None:
        pack, lora = "h3-strict-backend", miniature.speed_lora(4).name if self.decodable else None
        self.report.heading(f"{pack}: sparse attention at 4 steps{', with a speed LoRA' if lora else ''}")
        graph = replace(
            self.graph, steps=4, sampler="euler", lora=lora, size=max(self.graph.size, _TILED, key=math.prod)
        )
        prompt = replace(graph, packs=(pack,)).prompt()
        prompt[pack]["inputs"] |= {"mode": "sparse", "sparse_from_rows": 0}
        takes = {_STOCK: self._sample(_STOCK, graph.prompt()), "sparse": self._sample("sparse", prompt)}
        # No times: on a CPU the kernel is a slow reference. On a GPU the receipt gives the time saved.
        rows = [[label, *_closeness(found, takes[_STOCK])] for label, found in takes.items()]
        self.report.table(["Run", "Video dB", "Audio dB"], rows)
        self.report.quote(pack, takes["sparse"].outcome.texts[pack])

    def memory(self) -> None:
        self.report.heading("h3-attn-chunk and h3-residency: less memory, known before the run")
        graph = replace(self.graph, steps=2, weigh=True, size=max(self.graph.size, _LARGE, key=math.prod))
        stock = self._sample(_STOCK, replace(graph, packs=("h3-residency",)).prompt())
        prompt = replace(graph, packs=("h3-attn-chunk", "h3-residency")).prompt()
        if graph.size == _LARGE:
            prompt["h3-attn-chunk"]["inputs"]["chunk_tokens"] = _CHUNK_TOKENS
        low = self._sample("low_vram", prompt)
        rows = []
        for label, found in ((_STOCK, stock), ("h3-attn-chunk, low_vram", low)):
            plan = json.loads(found.outcome.outputs["plan json"]["text"][0])
            predicted = size(plan["predicted_activation_bytes"])
            rows.append([label, predicted, size(found.peak_bytes), *_closeness(found, stock)])
        self.report.say(f"Activation memory of one model call at {graph.size}: {plan['rows']:,} rows.")
        self.report.table(["Run", "Peak, predicted", "Peak, measured", "Video dB", "Audio dB"], rows)
        self.report.quote("h3-attn-chunk", low.outcome.texts["h3-attn-chunk"])
        self.report.quote("h3-residency", low.outcome.texts["plan"])

    def strict(self, stock: Take) -> None:
        pack = "h3-strict-backend"
        self.report.heading(f"{pack}: the attention that was chosen is the attention that ran")
        found = self._sample(pack, replace(self.graph, packs=(pack,)).prompt())
        self._table({_STOCK: stock, pack: found})
        self.report.quote(pack, found.outcome.texts[pack])

    def together(self, stock: Take) -> None:
        self.report.heading("Together: cache, low VRAM, strict attention and a VRAM policy on one model")
        packs = ("h3-cache", "h3-attn-chunk", "h3-strict-backend", "h3-residency")
        prompt = replace(self.graph, packs=packs).prompt()
        prompt["h3-attn-chunk"]["inputs"]["memory_mode"] = "auto"
        found = self._sample("four packs", prompt)
        self._table({_STOCK: stock, "four packs": found})

    def crash(self, stock: Take) -> None:
        self.report.heading("H3 Resume: ComfyUI is killed in the middle of a run, and the run goes on")
        prompt = replace(self.graph, resumable=True).prompt()
        with self.report.progress("until the crash") as show, suppress(ServerError):

            def on_step(done: int, steps: int) -> None:
                show(done, steps)
                if done >= steps // 2 and self.server.process.poll() is None:
                    self.server.kill()
                    self.report.say(f"ComfyUI was killed after step {done} of {steps}. It is started again.")

            self.server.run(prompt, on_step)
        self.server.kill()  # in case the run failed by itself. It will then fail again, and say why.
        self.server.start()
        with self.report.progress("the same job again") as show:
            outcome = self.server.run(prompt, show)
        closeness = _decibels(saved_clip(self.server, outcome), stock.clip)
        self.report.table(["Run", "Video dB", "Audio dB"], [[_STOCK, "–", "–"], ["killed and resumed", *closeness]])
        self.report.quote("H3 Resume", outcome.texts["resume"])

    def _against_fewer_steps(
        self, graph: Graph, pack: str, films: tuple[str | None, ...] = (None, None, None)
    ) -> dict[str, Take]:
        takes = {_STOCK: self._sample(_STOCK, graph.prompt(), films[0])}
        takes[pack] = cached = self._sample(pack, replace(graph, packs=(pack,)).prompt(), films[1])
        if (steps := math.ceil(cached.evaluations)) < graph.steps:  # rounded in stock's favour
            label = f"stock, {steps} steps"
            takes[label] = self._sample(label, replace(graph, steps=steps).prompt(), films[2])
        self._table(takes)
        self.report.quote(pack, cached.outcome.texts[pack])
        return takes

    def _sample(self, label: str, prompt: Prompt, film: str | None = None) -> Take:
        with self.report.progress(label) as on_step:
            found = take(self.server, filmed(prompt, self.decodable) if film else prompt, on_step)
        if film:
            shutil.copyfile(self.server.file(found.outcome.outputs["film"]["images"][0]), self.out / f"{film}.mp4")
        return found

    def _table(self, takes: dict[str, Take]) -> None:
        self.report.table(
            ["Run", "Evaluations", "Seconds", "Video dB", "Audio dB"],
            [
                [label, f"{found.evaluations:.3g}", f"{found.seconds:.2f}", *_closeness(found, takes[_STOCK])]
                for label, found in takes.items()
            ],
        )


def _closeness(found: Take, stock: Take) -> list[str]:
    return ["–", "–"] if found is stock else _decibels(found.clip, stock.clip)


def _decibels(clip: Clip, stock: Clip) -> list[str]:
    return ["same" if db == math.inf else f"{db:.1f}" for db in clip.decibels_from(stock)]
