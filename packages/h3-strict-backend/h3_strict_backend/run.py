"""One sampling run under verification."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from . import checks, tuning
from ._common import host
from ._common.host import patches
from ._common.model.attention import attention_of, owner
from ._common.model.limits import stock_addressable
from ._common.model.rows import STREAMS
from ._common.node.report import Reporter
from ._common.run.declarations import LAYERS_KEY, declared
from ._common.run.layer import BlockArgs, Call, Layer, Lesson, rows_of, sigma_of, snapshot
from ._common.run.patch import Run
from ._common.run.stages import Stage
from .kernels.fastest import RankingsByDevice
from .override import NOT_SDPA, RECORD_KEY, CallRecord, Override, RunRecord, one_must_go, require_slot
from .receipt import REPLACES_PREFERRED, Arithmetic, Receipt
from .sparse.call import SparseCall, SparseSettings
from .sparse.choice import dense_steps
from .watch import AttentionWatch


@dataclass
class EarlierRuns:
    """All that the pack remembers until ComfyUI stops. It holds no tensor."""

    # By workflow and node id, because a node with a new input is executed afresh. The last run's come last.
    settings: dict[tuple[int, str | None], list[Arithmetic]] = field(default_factory=dict)
    trials: RankingsByDevice = field(default_factory=dict)


@contextmanager
def verified(override: Override, reporter: Reporter, earlier: EarlierRuns, run: Run) -> Iterator[None]:
    verifier, prefers = Verifier(override, run), host.attention.prefers_attention(run.net)
    try:
        require_slot(override, run.options)
        if prefers:
            reporter.warn(REPLACES_PREFERRED)
        run.add_layer(Stage.VERIFY, verifier)
        run.add_layer(Stage.COUNT, BlockVerifier(verifier))
        # It goes outermost, to see each step once and the result as it is returned, even if a cache replays steps.
        host.options.add_wrapper(run.options, "sampler_sample", RECORD_KEY, verifier.sample, outermost=True)
        yield
    except BaseException:
        # Otherwise the last run's receipt would stay on the node, and seem to vouch for this one.
        reporter.show("The run did not finish, so there is no receipt.\nIf it ended in an error, that says what to do.")
        raise
    record = verifier.record
    if not record.calls:
        reporter.show("No attention ran, so there is no receipt.\nThere is nothing to do.")
        return
    settings, node = _settings(override, record, run.net), (_workflow(), reporter.node_id)
    before = earlier.settings.get(node, [])
    receipt = Receipt(override, record, verifier.steps, settings, before, int8_at_risk(run.net, record), prefers)
    earlier.settings[node] = [*(other for other in before if other != settings), settings]
    if change := receipt.change():
        reporter.warn(change)
    reporter.show(receipt.text(), receipt.facts)


class Verifier(Layer):
    """Checks that every block which computes sends all of its attention through the override, and judges each step.

    It lies around each *slot*: a block with another pack's replacement, if there is one. Our caches are outside it.
    """

    def __init__(self, override: Override, run: Run) -> None:
        self.override, self._schedule, self._peaks = override, run.schedule, checks.Peaks()
        attn, replaced = attention_of(run.net), patches.replaced_parts(run.model)
        self._may_move = not replaced and not patches.replaced_forward(run.model)
        modes = (pack.get("memory_mode", "") for pack in declared(run.model_options).values())
        self._calls, self._first_sparse = max((tuning.GROUPED_CALLS.get(mode, 1) for mode in modes), default=1), 0
        self._inner = attn.heads * attn.head_dim  # the values of q in a row
        self._patched = bool(replaced.keys() & {"block", "attn"})  # by another pack
        self.record = RunRecord()
        self.steps = 0

    def savepoint(self) -> Callable[[], None]:
        return snapshot(self.record, self._peaks)

    def before_call(self, call: Call) -> None:
        require_slot(self.override, call["options"])
        record = call["options"][RECORD_KEY] = CallRecord(self.record, rows=rows_of(call))
        if self.override.sparse:
            record.sparse = self._sparse_call(call, self.override.sparse)
        for latent in call["latents"]:
            self._peaks.note(checks.INPUT, latent)

    def reads_rows(self, call: Call, index: int) -> bool:
        return False

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        record: CallRecord = call["options"][RECORD_KEY]
        if record.sparse and not record.sparse.blocks and args.get("layout"):
            record.sparse.layout = args["layout"]  # Later hosts give the one that they use, also in a context window.
        record.block, record.block_ran = index, False
        if index in call["foreign"] or self._patched:
            parts = call["net"].blocks[index].modules()
            qkv = [part.qkv_proj.weight for part in parts if hasattr(part, "qkv_proj")]
            record.watch = AttentionWatch(qkv, len(args["img"]), call["net"].hidden_size, self._inner).__enter__()
        record.counted_from = [_counts(record)]

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        record: CallRecord = call["options"][RECORD_KEY]
        idle = not (record.watch and record.watch.computed) and record.found.queries == record.counted_from[0][0]
        if not record.block_ran and index in call["foreign"] and idle:
            record.found.skipped += 1
        else:
            if not record.block_ran:
                self.require_all(call, index, args)
            record.found.blocks += 1
        _stop_watching(record)

    def require_all(self, call: Call, index: int, args: BlockArgs) -> None:
        """A block may compute only some rows, such as the sound's. Its output projection shows how many."""
        record: CallRecord = call["options"][RECORD_KEY]
        queries, finished = (now - then for now, then in zip(_counts(record), record.counted_from[-1], strict=True))
        del record.counted_from[1:]
        ours, computed = queries // self._inner, min(len(args["img"]), finished or len(args["img"]))
        if ours >= computed:
            return
        share = f"the attention of only {ours:,} of its {computed:,} rows" if ours else "none of its attention"
        step, mode = self._schedule.step_of(sigma_of(call)), self.override.mode
        raise RuntimeError(
            f"In step {step + 1} of {self._schedule.steps}, block {index} sent {share} through {mode}: "
            f"{', and '.join(_suspects(call, index, args)) or 'another pack has patched or compiled it'}. "
            f"{one_must_go()} A Sage patch is not needed: mode sage runs that kernel."
        )

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        record: CallRecord = call["options"][RECORD_KEY]
        for name, stream in zip(STREAMS, output, strict=False):
            self._peaks.note(f"model's {name} output", stream)
        dense_mode = self.record.backend or record.found.backend or self.override.mode
        checks.conclude(record, dense_mode, self._inner)
        self.record.add(record.found)

    def lesson(self, call: Call) -> Lesson:
        return asdict(call["options"][RECORD_KEY].found)

    def relearn(self, call: Call, lesson: Lesson) -> None:
        self.record.add(RunRecord(**lesson))

    def end_call(self, call: Call) -> None:
        if record := call["options"].pop(RECORD_KEY, None):
            _stop_watching(record)

    def sample(
        self,
        executor: Any,
        model_wrap: Any,
        sigmas: Tensor,
        extra_args: Any,
        callback: Callable[..., Any] | None,
        noise: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Judge each step in the sampler's callback, however many model calls it took, and then the result."""

        def on_step(step: int, denoised: Tensor, *rest: Any) -> Any:
            self._peaks.note(checks.DENOISED, denoised)
            self._judge(step)
            self.steps += 1
            return None if callback is None else callback(step, denoised, *rest)

        if self.override.sparse and self._schedule.steps > 0:
            self._first_sparse = dense_steps(self._schedule, adds_noise=bool(noise.any()))
        try:
            result = executor(model_wrap, sigmas, extra_args, on_step, noise, *args, **kwargs)
        except IndexError:  # H3 looks its sigma up in a table, which fails like this if the sampler made it NaN.
            self._require_finite(self.steps)
            raise
        if self._schedule.steps > 0:
            self._peaks.note(checks.RESULT, result)
            self._judge(self._schedule.steps)
        return result

    def _sparse_call(self, call: Call, settings: SparseSettings) -> SparseCall:
        schedule, sigma = self._schedule, sigma_of(call)
        # A sampler may call between two steps' sigmas. That call belongs to the step that it is in.
        begun = (step for step in range(schedule.steps) if sigma < schedule.sigmas[step] or schedule.is_at(step, sigma))
        step = max(begun, default=0)
        return SparseCall(
            settings,
            self.override.heads,
            call["latents"][0].device,
            call["payload"].get("layout"),
            self.record.roughness,
            condition=str(call["options"].get("cond_or_uncond")),
            step=step,
            age=step + 1 - self._first_sparse,
            steps_left=schedule.steps - 1 - step,
            may_move=self._may_move,
            calls=self._calls,
        )

    def _require_finite(self, step: int) -> None:
        if name := self._peaks.first_fault():
            mode = _mode(self.override, self.record)
            cause = checks.likely_cause(name, step, self._schedule.sigmas, "float16" in self.record.types, mode)
            raise RuntimeError(f"By {self._step(step)}, the {name} is not finite (NaN or inf). Likely cause: {cause}")

    def _judge(self, step: int) -> None:
        self._require_finite(step)
        # No cache can skip a run's first blocks, as it has nothing to put in their place.
        if not self.record.blocks and not self.record.skipped:
            raise RuntimeError(
                f"In {self._step(step)}, no block passed through ComfyUI's block slots, so its attention cannot be "
                "verified: another pack has replaced the model's forward. Remove that pack, or H3 Strict Attention."
            )
        if NOT_SDPA in self.record.kernels:
            raise RuntimeError(
                f"In {self._step(step)}, pytorch attention never reached torch's SDPA: another pack has replaced "
                "scaled_dot_product_attention. Disable that pack and restart ComfyUI."
            )

    def _step(self, step: int) -> str:
        return f"step {min(step + 1, self._schedule.steps)} of {self._schedule.steps}"


class BlockVerifier(Layer):
    """The layer inside other packs' replacements, which sees each call of the host's own block and moves its rows."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier

    def reads_rows(self, call: Call, index: int) -> bool:
        return False

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        """A replacement may run the block twice, on fewer rows, or with other options."""
        require_slot(self._verifier.override, args["transformer_options"], index)
        record: CallRecord = call["options"][RECORD_KEY]
        record.in_block = record.block_ran = True
        record.counted_from.append(_counts(record))
        if record.sparse and not _is_read_inside(call, index):
            record.sparse.enter_block(index, args)

    def after_block(self, call: Call, index: int, args: BlockArgs, result: BlockArgs) -> None:
        """The block is judged alone, so that a control block's attention in the same slot cannot count for it."""
        call["options"][RECORD_KEY].in_block = False
        self._verifier.require_all(call, index, args)
        if (sparse := call["options"][RECORD_KEY].sparse) and sparse.in_order:
            last = index + 1 == len(call["net"].blocks)
            is_read = last or call["foreign"].keys() & {index, index + 1} or _is_read(call, index + 1)
            sparse.leave_block(args, result, bool(is_read) or _is_read_inside(call, index + 1))


def _stop_watching(record: CallRecord) -> None:
    watch, record.watch, record.block = record.watch, None, None
    if watch:
        watch.__exit__(None, None, None)


def _counts(record: CallRecord) -> tuple[int, int]:
    return record.found.queries, record.watch.finished_rows if record.watch else 0


def _suspects(call: Call, index: int, args: BlockArgs) -> list[str]:
    parts = dict(host.model.uncompiled(call["net"].blocks[index]).named_modules())
    suspects = {"block slot": call["foreign"].get(index), "attention": args.get("attention")}
    for name, place in (("", "forward"), ("attn", "attn.forward")):
        # Undoing an object patch leaves the module's own method as an attribute, so having one proves nothing.
        if name in parts and inspect.getmodule(parts[name].forward) is not inspect.getmodule(host.model.h3_class()):
            suspects[place] = parts[name].forward
    return [f"its {place} is held by {owner(patch)}" for place, patch in suspects.items() if patch is not None]


def _is_read(call: Call, index: int, beyond: int = 0) -> bool:
    """Whether a layer at a stage past `beyond` reads the hidden state before block `index`."""
    layers = (layer for stage, layer in call["options"][LAYERS_KEY] if stage > beyond)
    return any(layer.watches_blocks(call) and layer.reads_rows(call, index) for layer in layers)


def _is_read_inside(call: Call, index: int) -> bool:
    """Such a layer may lie inside ours, and would see the block's input or output while the rows are moved."""
    return any(_is_read(call, side, Stage.FOREIGN) for side in (index, index + 1))


def _workflow() -> int:
    """Tells the running workflow from others by its nodes. A film's segments differ only in their nodes' values."""
    return hash(frozenset((node_id, node["class_type"]) for node_id, node in host.server.running_prompt().items()))


def _mode(override: Override, record: RunRecord) -> str:
    """The mode that would repeat the run."""
    return override.mode if record.answers else record.backend or override.mode


def _settings(override: Override, record: RunRecord, net: Any) -> Arithmetic:
    attn = attention_of(net)
    settings = {
        "backend": _mode(override, record),
        "kernel": _listed(record.kernels),
        "device": _listed(record.devices),
        "type": _listed(record.types),
        "heads": f"{attn.heads} heads of {attn.head_dim}",
        "prompt attention": host.attention.default_attention().__name__,
        **host.installed.versions(),
    }
    if override.sparse and record.answers:
        settings["dense backend"] = record.backend
        settings["max_sparse_error"] = f"{override.sparse.ceiling:g}"
        settings["reference_video"] = "sparse" if override.sparse.sparse_references else "exact"
    return settings


def int8_at_risk(net: Any, record: RunRecord) -> bool:
    """Whether int8 projections ran whole past their own 32-bit limit, which no attention override can mend."""
    attn, rows = attention_of(net), max(record.whole_rows, default=0)
    return any(
        host.layouts.layout_name(part.fc2.weight) in (host.layouts.INT8, host.layouts.W4A8)
        and not stock_addressable(rows, attn.heads * attn.head_dim, part.fc2.in_features)
        for part in net.blocks.modules()
        if hasattr(getattr(part, "fc2", None), "in_features")
    )


def _listed(values: Iterable[str]) -> str:
    return " and ".join(sorted(set(values)))
