"""A model call that runs out of memory is made again, with one more saving each time, until there is none left.

Packs offer the savings. What had to be taken is remembered until ComfyUI stops, and later runs take it beforehand.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import host
from ..host import out_of_memory
from ..host.out_of_memory import is_out_of_memory
from ..node.report import log, size
from ..run.declarations import LAYERS_KEY, RECOVERY_KEY, SAVINGS_KEY, Saving
from ..run.patch import Run
from ..run.random_state import RandomState
from ..run.stages import SavingRank
from .plan import plan_for

# The malloc graph of later hosts holds memory of its own, and a call that fails inside it has to be aborted. So it
# stays on only where the room is this many times the need.
AMPLE_ROOM = 2

# By device and model: the most bytes that a model call may count on. It lies between a failure and a success.
CEILINGS: dict[Hashable, float] = {}


@contextmanager
def recovering(run: Run) -> Iterator[Callable[[], list[str]]]:
    """Enter it in a run's scope. It gives a function that tells, in sentences, what had to be done so far.

    As with the plan, the outermost caller provides it, and those inside inherit that one.
    """
    if RECOVERY_KEY in run.options:
        yield run.options[RECOVERY_KEY]
        return
    recovery = Recovery(run)
    run.options[RECOVERY_KEY] = recovery.account
    # Outermost, because a compile node swaps modules in its wrapper, under which the host cannot offload weights.
    host.options.add_wrapper(run.options, "apply_model", RECOVERY_KEY, recovery.model_call, outermost=True)
    yield recovery.account


class Recovery:
    def __init__(self, run: Run) -> None:
        plan, model = plan_for(run), run.model
        self._net, self._schedule, self._planned = run.net, run.schedule, plan["peak_bytes"]
        self._lesson = model.load_device, model.model_size(), *plan["uncounted"]
        self._weights = ResidentWeights(model)
        self._ample = AMPLE_ROOM * plan["need_bytes"] <= plan["room_bytes"]
        self._taken: list[tuple[str, str]] = []  # why, and what

    def account(self) -> list[str]:
        by_cause: dict[str, list[str]] = {}
        for why, what in self._taken:
            by_cause.setdefault(why, []).append(what)
        return [f"{why}, so it {', then '.join(done)}." for why, done in by_cause.items()]

    def model_call(
        self,
        executor: Any,
        x: Tensor,
        sigma: Tensor,
        c_concat: Any,
        c_crossattn: Any,
        control: Any,
        transformer_options: host.Options,
        **kwargs: Any,
    ) -> Tensor:
        """An APPLY_MODEL wrapper."""
        arguments = x, sigma, c_concat, c_crossattn, control, transformer_options
        if "multigpu_thread_device" in transformer_options:  # several GPUs call at once
            return executor(*arguments, **kwargs)
        savings = sorted([*transformer_options.get(SAVINGS_KEY, ()), self._weights.saving()], key=lambda s: s["rank"])
        while self._demand(savings) > CEILINGS.get(self._lesson, float("inf")):
            if not self._take(savings, self._taken[-1][0] if self._taken else "An earlier run ran out of memory"):
                break
        failed: int | None = None
        while True:
            demand, rewinds = self._demand(savings), _savepoints(transformer_options, x.device)
            try:
                with self._conditions():
                    output = executor(*arguments, **kwargs)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                out_of_memory.abandon_call(self._net, error)
                for rewind in rewinds:
                    rewind()
                if not self._take(savings, f"It ran out of memory in {self._step(sigma)}"):
                    raise
                failed = demand
            else:
                if failed is not None:
                    CEILINGS[self._lesson] = (failed + demand) / 2
                return output
            gc.collect()
            out_of_memory.return_freed_memory()

    def _demand(self, savings: list[Saving]) -> int:
        """A byte comes off for each saving that was taken, so that one whose gain cannot be told is remembered too."""
        return self._planned + sum(saving["held"]() for saving in savings) - len(self._taken)

    def _take(self, savings: list[Saving], why: str) -> bool:
        what = next(filter(None, (saving["take"]() for saving in savings)), None)
        if what is not None:
            log.warning("%s, so h3-packs %s.", why, what)
            self._taken.append((why, what))
        return what is not None

    @contextmanager
    def _conditions(self) -> Iterator[None]:
        """Set for each call, because another pack's scope may put back a reserve that it found before."""
        with ExitStack() as stack:
            stack.enter_context(out_of_memory.raised_from_loras())
            if self._taken or not self._ample:
                stack.enter_context(host.memory.without_malloc_graph())
            if self._weights.reserve:
                stack.enter_context(host.memory.reserved(self._weights.reserve))
            yield

    def _step(self, sigma: Tensor) -> str:
        return f"step {self._schedule.step_of(float(sigma.flatten()[0])) + 1}"


class ResidentWeights:
    """The last saving: half of the weights leave the device, and then all. Those of idle models go first."""

    def __init__(self, model: Any) -> None:
        self._device = model.load_device
        # Under Dynamic VRAM weights give way to a reserve. This is the most that they could have.
        self._dynamic = host.memory.total_and_free(self._device)[0] if model.is_dynamic() else 0
        self._shares = [("half", 0.5), ("all", 1.0)]
        self.reserve = 0

    def saving(self) -> Saving:
        return Saving(rank=SavingRank.WEIGHTS, held=self._held, take=self._take)

    def _held(self) -> int:
        return out_of_memory.offloadable_bytes(self._device) + self._dynamic - self.reserve

    def _take(self) -> str | None:
        if not self._shares or not self._held():
            return None
        words, share = self._shares.pop(0)
        self.reserve = int(share * self._dynamic)
        moved = out_of_memory.offload(self._device, share)
        if self.reserve:
            return f"kept {words} of the card free of weights"
        return f"moved {size(moved)} of weights to RAM" if moved else None


def _savepoints(options: host.Options, device: torch.device) -> list[Callable[[], None]]:
    layers = (layer for _, layer in options.get(LAYERS_KEY, ()))
    return [RandomState(device).restore, *(layer.savepoint() for layer in layers)]
