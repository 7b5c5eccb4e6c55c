"""One sampling run under verification."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._common import host
from .._common.memory.sizes import Sizes
from .._common.model.attention import attention_of
from .._common.model.schedule import Schedule
from .._common.node.report import Reporter
from .._common.run.layer import BlockArgs, Call, Layer, snapshot
from .._common.run.patch import Run
from .._common.run.stages import Stage
from ..evidence.reference import root_mean
from ..evidence.tally import Findings
from ..evidence.trials import Trials
from ..kernels.needs import device_name, type_name
from ..kernels.override import require_slot
from ..modes import Override
from ..sparse.ledger import Ledger
from ..sparse.override import SparseOverride
from ..sparse.steps import SPARSE_KEY, SparseCall
from . import finite
from .audit import Audit
from .receipt import REPLACES_PREFERRED, Counts, Receipt, Risks, Settings

AUDIT_KEY = "h3_strict_backend.audit"


@dataclass
class EarlierRuns:
    """All that the pack remembers until ComfyUI stops. It holds no tensor."""

    # These are keyed by node id, because a node with a new input is executed afresh. The last run's come last.
    settings: dict[str | None, list[Settings]] = field(default_factory=dict)
    trials: Trials = field(default_factory=dict)


@contextmanager
def verified(override: Override, reporter: Reporter, earlier: EarlierRuns, run: Run) -> Iterator[None]:
    verifier = Verifier(override, run.schedule)
    try:
        require_slot(override, run.options)
        if host.attention.prefers_attention(run.net):
            reporter.warn(REPLACES_PREFERRED)
        run.add_layer(Stage.VERIFY, verifier)
        run.add_layer(Stage.COUNT, BlockVerifier())
        # It goes outermost, to see each step once and the result as it is returned, even if a cache replays steps.
        host.options.add_wrapper(run.options, "sampler_sample", AUDIT_KEY, verifier.sample, outermost=True)
        yield
    except BaseException:
        # Otherwise the last run's receipt would stay on the node, and seem to vouch for this one.
        reporter.show("The run did not finish, so there is no receipt.\nIf it ended in an error, that says what to do.")
        raise
    if not verifier.counts.calls:
        reporter.show("No attention ran, so there is no receipt.\nThere is nothing to do.")
        return
    settings = verifier.settings(run.net)
    before = earlier.settings.get(reporter.node_id, [])
    risks = Risks(verifier.int8_at_risk(run.net), host.attention.prefers_attention(run.net))
    receipt = Receipt(override, settings, verifier.counts, verifier.findings, verifier.ledger, before, risks)
    earlier.settings[reporter.node_id] = [*(other for other in before if other != settings), settings]
    if change := receipt.change():
        reporter.warn(change)
    reporter.show(receipt.text())


class Verifier(Layer):
    """The layer outside other packs' block replacements, and the judge of each step."""

    def __init__(self, override: Override, schedule: Schedule) -> None:
        self._override, self._schedule = override, schedule
        self._peaks = finite.Peaks(schedule)
        self.findings = Findings()
        self.ledger = Ledger()
        self.counts = Counts()

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self.counts, self.findings, self.ledger, self._peaks)

    def before_call(self, call: Call) -> None:
        require_slot(self._override, call["options"])
        audit = call["options"][AUDIT_KEY] = Audit(self._override, call, self.findings, self._schedule)
        if isinstance(self._override, SparseOverride):
            SparseCall.begin(call, self._schedule, audit.tally, self.ledger)
        for latent in call["latents"]:
            self._peaks.note(finite.INPUT, latent, call["options"].get("sigmas"))

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        call["options"][AUDIT_KEY].enter_slot(index, args)

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        call["options"][AUDIT_KEY].leave_slot(index, args)

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        audit = call["options"][AUDIT_KEY]
        self._peaks.note_output(output, call["options"].get("sigmas"))
        self.counts.calls += audit.tally.calls
        self.counts.past_limit += audit.tally.past_limit
        self.counts.blocks += audit.verified
        self.counts.skipped += audit.skipped
        self.findings.errors |= {block: root_mean(heads) for block, heads in audit.tally.squared_errors.items()}
        if sparse := call["options"].get(SPARSE_KEY):
            sparse.end(audit.tally)

    def end_call(self, call: Call) -> None:
        call["options"].pop(SPARSE_KEY, None)
        if audit := call["options"].pop(AUDIT_KEY, None):
            audit.stop_watching()

    def sample(
        self,
        executor: Any,
        model_wrap: Any,
        sigmas: Tensor,
        extra_args: Any,
        callback: Callable[..., Any] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Judge each step in the sampler's callback, however many model calls it took, and then the result."""

        def on_step(step: int, denoised: Tensor, *rest: Any) -> Any:
            self._peaks.note(finite.DENOISED, denoised)
            self._judge(step)
            self.counts.steps += 1
            return None if callback is None else callback(step, denoised, *rest)

        try:
            result = executor(model_wrap, sigmas, extra_args, on_step, *args, **kwargs)
        except IndexError:  # H3 looks its sigma up in a table, which fails like this if the sampler made it NaN.
            self._require_finite(self.counts.steps)
            raise
        if self._schedule.steps > 0:
            self._peaks.note(finite.RESULT, result)
            self._judge(self._schedule.steps)
        return result

    def settings(self, net: Any) -> Settings:
        attn, kernels = attention_of(net), self.findings.kernels
        settings = {
            "backend": self._mode,
            "kernel": _listed(kernels.values()),
            "device": _listed(device_name(layout.device) for layout in kernels),
            "type": _listed(type_name(layout.dtype) for layout in kernels),
            "heads": f"{attn.heads} heads of {attn.head_dim}",
            "token refiner": host.attention.default_attention().__name__,
            **host.installed.versions(),
        }
        if isinstance(self._override, SparseOverride) and self.ledger.left_out and self.findings.choice:
            settings["dense backend"] = self.findings.choice.mode
            settings["max_sparse_error"] = f"{self._override.max_sparse_error:g}"
        return settings

    def int8_at_risk(self, net: Any) -> bool:
        """Whether int8 projections ran whole past their own 32-bit limit, which no attention override can mend."""
        longest = max(self.findings.kernels, key=lambda layout: (layout.shape[-2], layout.shape[1]))
        if longest.device.type == "cpu" or longest.shape[1] < attention_of(net).heads:  # H3 Low VRAM ran it in parts.
            return False
        sizes = Sizes.of(net, longest.shape[-2], longest.dtype, longest.device)
        return bool(sizes.int8) and sizes.overflows

    @property
    def _mode(self) -> str:
        choice = self.findings.choice
        return choice.mode if choice and not self.ledger.left_out else self._override.mode

    def _require_finite(self, step: int) -> None:
        if fault := self._peaks.first_fault(step):
            dtypes = {layout.dtype for layout in self.findings.kernels}
            cause = finite.likely_cause(fault, self._schedule, dtypes, self._mode)
            raise RuntimeError(
                f"In {self._step(fault.step)}, the {fault.name} is not finite (NaN or inf). Likely cause: {cause}"
            )

    def _judge(self, step: int) -> None:
        self._require_finite(step)
        # No cache can skip a run's first blocks, as it has nothing to put in their place.
        if not self.counts.blocks and not self.counts.skipped:
            raise RuntimeError(
                f"In {self._step(step)}, no block passed through ComfyUI's block slots, so its attention cannot be "
                "verified: another pack has replaced the model's forward. Remove that pack, or H3 Strict Attention."
            )
        if None in self.findings.kernels.values():
            raise RuntimeError(
                f"In {self._step(step)}, pytorch attention never reached torch's SDPA: another pack has replaced "
                "scaled_dot_product_attention. Disable that pack and restart ComfyUI."
            )

    def _step(self, step: int) -> str:
        return f"step {min(step + 1, self._schedule.steps)} of {self._schedule.steps}"


class BlockVerifier(Layer):
    """The layer inside other packs' replacements, which sees each call of the host's own block."""

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        call["options"][AUDIT_KEY].enter_block(index, args)

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        call["options"][AUDIT_KEY].leave_block(index, args)


def _listed(values: Iterable[object]) -> str:
    return " and ".join(sorted({str(value) for value in values}))
