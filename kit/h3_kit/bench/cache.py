"""h3-cache: fidelity against evaluations, beside fewer steps, the host's EasyCache and a peer; and a skip's cost."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import host
from . import Settings, device_name, step_cost, table
from .fidelity import Clips, Patch, Score, miniatures

Curves = dict[str, list[Score]]


def ours(**inputs: Any) -> Patch:
    node = host.pack_node("h3-cache", "H3PacksCache")
    return lambda model: node.execute(model, **inputs).result[0]


def at_defaults(node: Any) -> Patch:
    """Any node that takes a MODEL and returns one, V1 or V3."""
    declared = node.INPUT_TYPES()
    inputs = {name: spec for group in ("required", "optional") for name, spec in declared.get(group, {}).items()}
    socket = next((name for name, spec in inputs.items() if spec[0] == "MODEL"), None)
    options: dict[str, Any] = {name: spec[1] if len(spec) > 1 else {} for name, spec in inputs.items()}
    choices = {
        name: spec[0] if isinstance(spec[0], list) else options[name].get("options") for name, spec in inputs.items()
    }
    values = {name: found[0] for name, found in choices.items() if found}
    values |= {name: found["default"] for name, found in options.items() if "default" in found}
    if socket is None or set(declared["required"]) - {socket, *values}:
        raise host.UsageError(
            f"{node.__name__} cannot be a peer: it must take a MODEL, and need nothing else but widgets."
        )
    function = node.execute if hasattr(node, "define_schema") else getattr(node(), node.FUNCTION)
    return lambda model: function(**{socket: model}, **values)[0]


def contenders(settings: Settings) -> list[tuple[str, str, Patch]]:
    """Method, settings and patch."""
    from comfy_extras.nodes_easycache import EasyCacheNode

    found = [("forecast", "defaults", ours()), ("hold", "defaults", ours(reuse="hold"))]
    if not settings.quick:
        found[1:1] = [
            ("forecast", "threshold 0.01", ours(reuse_threshold=0.01)),
            ("forecast", "threshold 0.2", ours(reuse_threshold=0.2)),
        ]
        found.append(("hold", "threshold 0.15", ours(reuse="hold", reuse_threshold=0.15)))
    found.append(("EasyCache", "defaults", at_defaults(EasyCacheNode)))
    if settings.peer:
        folder, node_id = settings.peer
        found.append((node_id, "defaults", at_defaults(host.load_nodes(folder)[node_id])))
    return found


def run(settings: Settings) -> None:
    models, count, entries = miniatures(settings), 1 if settings.quick else 4, contenders(settings)
    curves: dict[str, Curves] = {}

    def usual(clips: Clips, curve: Curves) -> Iterator[list[object]]:
        for method, label, patch in entries:
            curve.setdefault(method, []).append(score := clips.score(patch))
            yield [method, label, *score]
        for steps in (12,) if settings.quick else (10, 12, 14, 16):
            curve.setdefault("fewer steps", []).append(score := clips.fewer_steps(steps))
            yield ["fewer steps", steps, *score]

    def eight_steps() -> Iterator[list[object]]:
        for name, model in models.items():
            clips = Clips(model, count, sampler="euler", steps=8)
            for method, label, patch in entries:
                if label == "defaults":
                    yield [name, method, *clips.score(patch)]
            yield [name, "fewer steps", *clips.fewer_steps(6)]

    for name, model in models.items():
        table(
            f"20 steps of res_multistep: {name} weights on {device_name()}, means of {count} clips",
            ["Method", "Settings", "Evaluations", "Video dB", "Audio dB"],
            usual(Clips(model, count), curves.setdefault(name, {})),
        )
    print(f"\nChart: {draw(curves, settings.out / 'cache-fidelity.png')}")
    table(
        f"8 steps of euler, each method at its defaults, on {device_name()}, means of {count} clips",
        ["Weights", "Method", "Evaluations", "Video dB", "Audio dB"],
        eight_steps(),
    )
    step_cost.report(settings, {reuse: ours(reuse=reuse, reuse_threshold=1) for reuse in ("forecast", "hold")})


def draw(curves: dict[str, Curves], path: Path) -> Path:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.9 + 3 * len(curves)), dpi=100, layout="constrained")
    grid = figure.subplots(len(curves), 2, squeeze=False, sharex=True)
    for row, (name, methods) in zip(grid, curves.items(), strict=True):
        for axes, stream in zip(row, ("video", "audio"), strict=True):
            for (method, scores), marker in zip(methods.items(), "oDsv^x", strict=False):
                points = sorted((score.evaluations, getattr(score, stream)) for score in scores)
                axes.plot(*zip(*points, strict=True), marker=marker, label=method)
            axes.set(
                title=f"{stream}, {name} weights", xlabel="evaluations of 20", ylabel="dB against the uncached run"
            )
            axes.grid(alpha=0.3)
    figure.suptitle(f"Higher and further left is better. Miniatures on {device_name()}, not real H3.")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return path
