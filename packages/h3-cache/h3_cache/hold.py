"""`reuse = hold`, the published algorithm: repeat the last residual while the stack's input has barely changed.

It stands in for the node MiniMaxH3Cache, and decides as that does: on video and audio together, with steps counted
from 1. Unlike that node, it keeps a residual for each condition.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from . import tuning
from ._common.caching import rivals, summary
from ._common.caching.conditions import Conditions
from ._common.caching.rehearsal import SamplerTraits
from ._common.caching.skip_plan import IN_A_ROW, NOT_FINITE, OUTSIDE_WINDOW, ROUTINE, TOO_EARLY, SkipPlan, Verdict
from ._common.host.sampling import is_guided, is_sampler
from ._common.memory.storage import Store
from ._common.model.rows import Rows
from ._common.model.schedule import Schedule
from ._common.node.advice import Advice
from ._common.node.report import Reporter
from ._common.run.layer import BlockArgs, Call, Layer, snapshot
from ._common.run.patch import Run
from ._common.run.stages import Stage
from .forecast import PACK, VerboseLog, evaluations
from .settings import PLACES, Settings


def signature(stream: Tensor) -> Tensor:
    """`[rows, hidden]` to the mean magnitude of about a hundred of its rows."""
    rows = stream[:: max(1, len(stream) // tuning.SIGNATURE_ROWS), : tuning.SIGNATURE_COLUMNS]
    return rows.abs().mean(1).float()


@dataclass
class Held:
    """One condition since its last computed step."""

    name: Hashable
    step: int = -1
    signature: Tensor | None = None
    finite: bool = True
    change: float = 0.0  # accumulated

    def decide(self, settings: Settings, step: int, steps: int, signature: Tensor) -> Verdict:
        if self.signature is None or step <= self.step:
            return TOO_EARLY
        self.change += float((signature - self.signature).abs().mean() / (self.signature.mean() + 1e-6))
        figures = f"the input changed by {self.change:.4f}"
        if not settings.limits.in_window(step + 1, steps):
            return OUTSIDE_WINDOW._replace(figures=figures)
        if step - self.step > settings.max_steps:
            return IN_A_ROW._replace(figures=figures)
        if not self.finite:
            return NOT_FINITE
        if self.change < settings.reuse_threshold:
            return Verdict(True, "held", figures)
        return Verdict(False, "the input changed by more than reuse_threshold", figures)


class HoldLayer(Layer):
    _held: Held
    _rows: Rows
    _signature: Tensor

    def __init__(
        self, settings: Settings, schedule: Schedule, store: Store, note: Callable[[int, Verdict], None]
    ) -> None:
        self._settings, self._schedule, self._store, self._note = settings, schedule, store, note
        self._conditions = Conditions(Held, lambda held: store.drop(held.name))
        self._step, self._first_in_step, self._skipping = -1, False, False
        self.watch = rivals.BlockWatch()
        self.refusal: str | None = None
        self.skipped: dict[int, None] = {}  # this and the next are ordered sets
        self.reasons: dict[Verdict, None] = {}

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self, self._conditions, *self._conditions.states())

    def before_call(self, call: Call) -> None:
        sigma = float(call["timestep"].flatten()[0]) / 1000
        step, self._skipping = self._schedule.step_of(sigma), False
        if "multigpu_thread_device" in call["options"]:
            self.refusal = self.refusal or rivals.SEVERAL_GPUS
        elif not self._schedule.is_at(step, sigma):
            self.refusal = self.refusal or "this sampler calls the model between its steps. Use res_multistep or euler"
        if self.refusal is not None:
            return
        self._first_in_step = step != self._step
        if self._first_in_step:
            self._step = step
            self._conditions.begin_step()
        self._held = self._conditions.state_of(call)
        self._rows = Rows.of(call["latents"], call["net"].patch_size)

    def watches_blocks(self, call: Call) -> bool:
        return self.refusal is None

    def before_block(self, call: Call, index: int, args: BlockArgs) -> BlockArgs | None:
        if index == 0:
            self._enter_stack(args["img"])
        return {"img": args["img"]} if self._skipping else None

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        if index < len(call["net"].blocks) - 1:
            return
        # The residual takes the place of the input, so a condition never holds more than one tensor.
        held = self._held
        residual = self._store.get(held.name).neg_().add_(self._rows.target(result["img"]))
        self._store.put(held.name, residual)
        held.step, held.signature, held.change = self._step, self._signature, 0.0
        held.finite = bool(residual.sum(dtype=torch.float32).isfinite())

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        if self._first_in_step and not self._skipping:
            self.refusal = self.refusal or self.watch.rival()
        self.watch.overlook()

    def _enter_stack(self, hidden: Tensor) -> None:
        """Apply the residual, or else keep the input, which the blocks will overwrite."""
        self._signature = torch.cat([signature(stream) for stream in self._rows.streams(hidden)])
        verdict = self._held.decide(self._settings, self._step, self._schedule.steps, self._signature)
        self._note(self._step, verdict)
        self._skipping, target = verdict.skip, self._rows.target(hidden)
        if verdict.skip:
            self.skipped[self._step] = None
            target.add_(self._store.get(self._held.name))
        else:
            self.reasons[verdict._replace(figures="")] = None
            self._store.put(self._held.name, target.clone())


@contextmanager
def holding(settings: Settings, reporter: Reporter, run: Run) -> Iterator[list[str]]:
    """The scope of a run. It yields the summary's lines, which it fills in when the run has ended."""
    lines: list[str] = []
    with closing(Store.for_run(run, PLACES[settings.device])) as store:
        layer = HoldLayer(settings, run.schedule, store, VerboseLog(settings, reporter))
        layer.refusal = rivals.refusal_before_sampling(run, PACK, tuning.KNOWN_CACHES)
        if layer.refusal is None:
            run.add_layer(Stage.STACK_CACHE, layer)
            run.add_layer(Stage.COUNT, layer.watch)
        yield lines
    steps = run.schedule.steps
    lines += [*_opening(layer, run, settings, reporter.title), evaluations(steps, steps - len(layer.skipped))]
    if layer.skipped:
        lines.append(f"{summary.skipped_steps(layer.skipped)}; {store.describe()}.")


def _opening(layer: HoldLayer, run: Run, settings: Settings, title: str) -> list[str]:
    forecast = Advice(title, "forecasts", {"reuse": "forecast"})
    stood_down = layer.refusal and f"Stood down: {layer.refusal}."
    if layer.skipped:
        remark = stood_down or f"reuse is hold, which checks nothing afterwards. For a closer clip, {forecast.give()}."
        return [f"Skipped {len(layer.skipped)} of {run.schedule.steps} steps.", remark]
    if stood_down:
        return ["No step was skipped.", stood_down]
    # Every run has steps outside the window and steps too early, so those are the reason only if no other is.
    telling = [verdict for verdict in layer.reasons if verdict not in ROUTINE] or list(layer.reasons)
    reasons = "; ".join(verdict.reason for verdict in telling) or "the schedule has no steps"
    could_gain = _forecast_plans_skips(run, settings)
    remark = f"To let it skip, {forecast.give()}." if could_gain else "Every step ran in full, as without this node."
    return [f"No step was skipped: {reasons}.", remark]


def _forecast_plans_skips(run: Run, settings: Settings) -> bool:
    """`hold` does not rehearse the sampler, so this is known only for the two usual ones."""
    leverage = next((each for name, each in tuning.USUAL_LEVERAGES.items() if is_sampler(run.sampler, [name])), None)
    if leverage is None:
        return False
    traits = SamplerTraits(run.schedule.sigmas[:-1], leverage, guided=is_guided(run.guider))
    return bool(SkipPlan(run.schedule, traits, settings.limits).steps)
