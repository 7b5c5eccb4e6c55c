"""One sampling run: take the mode from the run's plan, offer leaner ones for its recovery, and say what happened."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import torch

from .._common.host.out_of_memory import is_out_of_memory
from .._common.memory.demand import STOCK
from .._common.memory.plan import plan_for
from .._common.memory.recovery import recovering
from .._common.model.detect import compute_dtype
from .._common.node.report import Reporter
from .._common.run.declarations import RECOVERY_KEY, Plan, Saving
from .._common.run.patch import Run
from .._common.run.stages import SavingRank
from ..planning.advice import advice
from ..settings import AUTO, LOW, NORMAL, ULTRA, Settings
from ..state import State, fresh
from . import summary
from .model_calls import ModelCalls


def initial_state(settings: Settings) -> State:
    return fresh(None if settings.mode == AUTO else settings.mode, settings.chunk_tokens)


@contextmanager
def low_memory(settings: Settings, state: State, reporter: Reporter, run: Run) -> Iterator[None]:
    state.update(initial_state(settings))
    state["started"] = True
    plan = plan_for(run)
    state["mode"], state["mode_reason"] = plan["mode"], _reason(plan, settings)
    state["uncounted"] = list(plan["uncounted"])
    try:
        with _unplanned(plan, state) if plan["failure"] else _planned(plan, settings, state, reporter, run):
            yield
            state["finished"] = True
    finally:
        if settings.node:
            reporter.show(summary.describe(state))


@contextmanager
def _unplanned(plan: Plan, state: State) -> Iterator[None]:
    state["advice"] = f"There is no plan for it, so nothing could be split: {plan['failure']}."
    yield


@contextmanager
def _planned(plan: Plan, settings: Settings, state: State, reporter: Reporter, run: Run) -> Iterator[None]:
    calls, in_fp16 = ModelCalls(settings, state, reporter, run, plan), compute_dtype(run.model) == torch.float16
    calls.install(run)
    if settings.mode == AUTO:
        run.offer_saving(Saving(rank=SavingRank.CHUNKS, held=calls.beyond_plan, take=calls.go_leaner))
    if plan["mode"] == NORMAL and calls.sizes.overflows:
        reporter.warn(summary.overflow(settings))
    try:
        with closing(calls), recovering(run) if settings.mode == AUTO else nullcontext():
            yield
    except RuntimeError as error:
        if not (calls.under_way and is_out_of_memory(error)) or calls.mode == STOCK:
            raise
        sizes, known = calls.sizes_seen(), calls.notes.findings.costs
        lines = [advice(calls.mode, state["chunk_tokens"], sizes, plan["free_bytes"], known, settings)]
        if calls.mode != NORMAL:
            lines.append(summary.attention_at_the_peak(state, sizes, calls.notes, in_fp16) or "")
        if parts := "; ".join(state["stock_parts"]):
            lines.append(f"These parts may take more than is counted: {parts}.")
        # It is of the same type, so that the host still unloads its models.
        raise torch.OutOfMemoryError(" ".join(filter(None, lines))) from error
    finally:
        state["recovered"] = run.options.get(RECOVERY_KEY, list)()
        state["wrappers"] = sorted(calls.notes.findings.wrappers)
        state["advice"] = summary.next_step(settings, state, calls.sizes, calls.notes, in_fp16)


def _reason(plan: Plan, settings: Settings) -> str:
    if settings.mode == AUTO or plan["failure"]:
        return f"{settings.mode}: {plan['reason']}"
    if settings.mode == plan["mode"]:
        return "as requested"
    return f"{ULTRA} equals {LOW} where the model is on the CPU: there is nothing to move"
