"""Work that runs out of memory is done again, with one more saving each time, until there is none left.

Packs offer the savings. The model is called again below other packs' wrappers, and outside the model only the torch
operation that failed is repeated. So the sampler, a cache and those wrappers see everything once.

Nothing is kept for later runs. Only a try tells whether a shortage has passed, and every block needs about the same,
so a try that does not fit ends in the first.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.decorators import skip
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from .. import host
from ..host import out_of_memory
from ..host.out_of_memory import ResidentWeights
from ..node.report import log, size
from . import loop
from .declarations import LAYERS_KEY, RECOVERED_KEY, RECOVERY_KEY, SAVINGS_KEY, Recovered, Saving
from .patch import Run
from .random_state import RandomState
from .stages import SavingRank

_LORA_CHANGES = (
    "ComfyUI applies a LoRA in another way to weights that are in RAM, "
    "so fine detail may differ from a clip made with more memory."
)
_WEIGHTS_THAT_MOVE = (SavingRank.IDLE_MODELS, SavingRank.WEIGHTS, SavingRank.WEIGHTS_WITH_LORA)

# By the operation's name. The first kind is many operations in one, and may have done some of them.
_WRITES_BY_TURNS = re.compile(r"backward|_foreach_\w+_$|_fused_")
_DRAWS = re.compile("rand|normal|multinomial|bernoulli|poisson|dropout|gumbel")


@contextmanager
def recovering(run: Run) -> Iterator[None]:
    """Enter it in a run's scope. The outermost pack that does provides it for all."""
    if RECOVERED_KEY in run.options:
        yield
        return
    recovery = Recovery(run)
    run.options[RECOVERED_KEY] = recovery.account
    host.options.add_wrapper(run.options, "sampler_sample", RECOVERY_KEY, recovery.sample, outermost=True)
    host.options.add_wrapper(run.options, "apply_model", RECOVERY_KEY, recovery.prepare, outermost=True)
    loop.wrap_model(run.options, RECOVERY_KEY, recovery.model_call)
    try:
        yield
    finally:
        recovery.close()


def recovered(run: Run) -> Recovered:
    """What was done so far, by this pack or by one whose scope lies around it."""
    account = run.options.get(RECOVERED_KEY)
    return account() if account else Recovered(said=[], failures=0)


class _Taken(NamedTuple):
    why: str
    what: str
    rank: int


class Recovery:
    def __init__(self, run: Run) -> None:
        self._run, self._device = run, run.model.load_device
        self._weights = ResidentWeights(run.guider)
        self._second_tries = SecondTries(self._device, self._make_room)
        self._taken: list[_Taken] = []
        self._failures = self._reserve = 0
        self._sigma: Tensor | None = None  # of the latest model call
        self._shares = {with_lora: [0.5, 1.0] for with_lora in (False, True)}  # of the weights, still to be moved

    def close(self) -> None:
        """The run's options refer to this object. If it referred back, their tensors would wait for the collector."""
        del self._run, self._weights, self._second_tries, self._sigma

    def account(self) -> Recovered:
        said = [
            f"{why}, so it {', then '.join(dict.fromkeys(each.what for each in taken))}."
            for why, taken in groupby(self._taken, lambda each: each.why)
        ]
        changes_clip = any(each.rank == SavingRank.WEIGHTS_WITH_LORA for each in self._taken)
        return Recovered(said=said + [_LORA_CHANGES] * changes_clip, failures=self._failures)

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A SAMPLER_SAMPLE wrapper."""
        with self._second_tries.given():
            return executor(*args, **kwargs)

    def prepare(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """An APPLY_MODEL wrapper. It comes before the host opens its malloc graph, and before a compile node's swap."""
        if self._sigma is None:
            self._weights.note_modules()
        self._sigma = sigma
        # The graph holds memory of its own.
        with host.memory.without_malloc_graph() if self._failures else nullcontext():
            return executor(x, sigma, *args, **kwargs)

    @torch.compiler.disable(recursive=False)  # the model that it calls is still compiled, if the user asked for that
    def model_call(
        self, executor: Any, x: Any, timestep: Tensor, context: Tensor, options: host.Options, *rest: Any, **kwargs: Any
    ) -> Any:
        """A DIFFUSION_MODEL wrapper, inside other packs' and outside our own."""
        if "multigpu_thread_device" in options:  # several GPUs call at once
            return executor(x, timestep, context, options, *rest, **kwargs)
        while True:
            conditions, rewinds = self._begin_try(options)
            try:
                with conditions:
                    return executor(x, timestep, context, options, *rest, **kwargs)
            except RuntimeError as error:
                if not self._take_after(error, rewinds):
                    raise
            out_of_memory.return_freed_memory()

    @torch.compiler.disable
    def _begin_try(self, options: host.Options) -> tuple[ExitStack, list[Callable[[], None]]]:
        layers = (layer for _, layer in options.get(LAYERS_KEY, ()))
        rewinds = [RandomState(self._device).restore, *(layer.savepoint() for layer in layers)]
        conditions = ExitStack()
        conditions.enter_context(self._second_tries.withheld())
        conditions.enter_context(out_of_memory.raised_from_loras())
        if self._reserve:  # set for each call, because another pack's scope may put back a reserve that it found
            conditions.enter_context(host.memory.reserved(self._reserve))
        return conditions, rewinds

    @torch.compiler.disable
    def _take_after(self, error: RuntimeError, rewinds: list[Callable[[], None]]) -> bool:
        """Whether the model is to be called again."""
        if not out_of_memory.may_be_out_of_memory(error):
            return False
        with self._second_tries.withheld():
            out_of_memory.abandon_call(self._run.net, error)
            for rewind in rewinds:
                rewind()
            self._failures += 1
            return self._take(self._savings())

    def _make_room(self, failures: int) -> bool:
        """For an operation outside the model, which has failed so often. The first time it gets only what is unused."""
        out_of_memory.drop_malloc_graph()
        if failures == 1:
            self._failures += 1
        elif not self._take([each for each in self._savings() if self._helps_an_operation(each["rank"])]):
            return False
        out_of_memory.return_freed_memory()
        return True

    def _helps_an_operation(self, rank: int) -> bool:
        """Chunks and a reserve act only in the next model call, and no weight may leave while it is in use."""
        if rank in _WEIGHTS_THAT_MOVE:
            is_a_reserve = rank != SavingRank.IDLE_MODELS and self._run.model.is_dynamic()
            return not is_a_reserve and not self._weights.may_be_in_use()
        return rank == SavingRank.CACHE

    def _take(self, savings: list[Saving]) -> bool:
        why = f"It ran out of memory in step {self._step()}"
        for saving in savings:
            if (what := saving["take"]()) is not None:
                log.warning("%s, so h3-packs %s.", why, what)
                self._taken.append(_Taken(why, what, saving["rank"]))
                return True
        return False

    def _savings(self) -> list[Saving]:
        """All that packs have offered, also those whose scope lies inside ours, and the weights."""
        savings = [
            *self._run.guider.model_options["transformer_options"].get(SAVINGS_KEY, ()),
            Saving(rank=SavingRank.IDLE_MODELS, take=self._move_idle_models),
            Saving(rank=SavingRank.WEIGHTS, take=lambda: self._move_weights(with_lora=False)),
            Saving(rank=SavingRank.WEIGHTS_WITH_LORA, take=lambda: self._move_weights(with_lora=True)),
        ]
        if self._run.model.is_dynamic():
            has_lora = out_of_memory.has_lora(self._run.model)
            rank = SavingRank.WEIGHTS_WITH_LORA if has_lora else SavingRank.DYNAMIC_WEIGHTS
            savings.append(Saving(rank=rank, take=self._reserve_the_card))
        return sorted(savings, key=lambda saving: saving["rank"])

    def _move_idle_models(self) -> str | None:
        moved = self._weights.move_idle()
        return f"moved {size(moved)} of other models to RAM" if moved else None

    def _move_weights(self, with_lora: bool) -> str | None:
        shares = self._shares[with_lora]
        moved = self._weights.move(shares.pop(0), with_lora) if shares else 0
        return f"moved {size(moved)} of the model's weights to RAM" if moved else None

    def _reserve_the_card(self) -> str | None:
        """Dynamic VRAM has evicted weights before an error shows. So this seldom helps: it has one try, at the end."""
        if self._reserve:
            return None
        self._reserve = host.memory.total_and_free(self._device)[0]
        return "kept the model's weights in RAM"

    def _step(self) -> int:
        return 1 if self._sigma is None else self._run.schedule.step_of(float(self._sigma.flatten()[0])) + 1


class SecondTries(TorchFunctionMode):
    """Repeats a single torch operation that runs out of memory, for as long as `make_room` says so.

    An operation allocates before it writes, so it has changed no tensor yet. That holds only where torch's allocator
    refused: the driver's own error for a full card may come after the work, or be an earlier operation's.
    """

    def __init__(self, device: torch.device, make_room: Callable[[int], bool]) -> None:
        super().__init__()
        self._device, self._make_room, self._given = device, make_room, False

    @contextmanager
    def given(self) -> Iterator[None]:
        # A sampler may have started a run of its own. And a CPU's allocator never raises the error that is caught here.
        if self._given or self._device.type == "cpu":
            yield
            return
        with self._giving(True), self:
            yield

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """For the model, whose many operations should not pass through Python, and whose weights are in use."""
        with self._giving(False):
            if _get_current_function_mode() is self:
                with _pop_mode_temporarily():
                    yield
            else:  # another pack's mode lies above this one
                yield

    @contextmanager
    def _giving(self, given: bool) -> Iterator[None]:
        before, self._given = self._given, given
        try:
            yield
        finally:
            self._given = before

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # another pack's compiled code keeps its graph whole
            return func(*args, **kwargs or {})
        return self._tried(func, args, kwargs or {})

    # Never compiled by itself. Without the marks that `skip` also leaves, it is still traced as part of such code.
    vars(skip(__torch_function__)).clear()

    @torch.compiler.disable
    def _tried(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, generators = getattr(func, "__name__", ""), filter(None, [kwargs.get("generator")])
        noise = RandomState(self._device, generators) if _DRAWS.search(name) else None
        for failures in count(1):
            try:
                return func(*args, **kwargs)
            except torch.OutOfMemoryError:
                if not self._given or _WRITES_BY_TURNS.match(name) or not self._make_room(failures):
                    raise
            if noise:
                noise.restore()
        return None
