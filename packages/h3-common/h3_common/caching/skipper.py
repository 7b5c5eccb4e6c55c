"""What a cache does at the model: it skips a step, keeps a state for each condition, and watches for other caches."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from torch import Tensor

from ..host.sampling import ConditionsCall
from ..model.attention import owner
from ..model.schedule import Schedule
from ..run.layer import BlockArgs, Call, Layer, Lesson
from .rehearsal import OWN_WAY, Unsuitable
from .skip_plan import Verdict

ANSWERED_BY_ANOTHER = "another node answers steps without running the model. Use one cache at a time"
SKIPS_BLOCKS = "another pack's cache skips blocks of this model. Use one cache at a time"

Learnt = TypeVar("Learnt")


class Skipper:
    """How a step is skipped. This one skips all of it. A subclass may have the model compute a cheaper guess."""

    correction = 1.0  # how far a guess is moved towards the curve through the steps on either side of it

    def agree(self, value: float) -> float:
        """The largest of the values that the processes which sample together give here. They then skip alike."""
        return value

    def objection(self, step: int) -> Verdict | None:
        """Why `step` cannot be skipped, though the plan and the audits allow it."""
        return None

    def begin_step(self, schedule: Schedule, step: int, verdict: Verdict, later_skips: int) -> None:
        """Comes before the model calls of each step, for as long as a step may still be skipped."""

    def guess(self, call: ConditionsCall, forecast: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The conditions' answers in a skipped step."""
        return forecast()

    def rest(self) -> None:
        """Nothing more will be skipped, so all that was kept can go."""


class ByCondition(Generic[Learnt]):
    """A state for each condition. It is dropped once a step has passed without it, as when its prompt has ended."""

    def __init__(self, make: Callable[[Hashable], Learnt], drop: Callable[[Learnt], None]) -> None:
        self._make, self._drop = make, drop
        self._states: dict[Hashable, Learnt] = {}
        self._calls: dict[Hashable, int] = {}  # in this step
        self._used: set[Hashable] = set()

    def states(self) -> list[Learnt]:
        return list(self._states.values())

    def begin_step(self) -> None:
        for name in self._states.keys() - self._used:
            self._drop(self._states.pop(name))
        self._calls.clear()
        self._used.clear()

    def state_of(self, call: Call) -> Learnt:
        """Ask once for each model call."""
        window = call["options"].get("context_window")
        condition = (*call["options"].get("uuids", ()), *(window.index_list if window is not None else ()))
        # Guidance nodes call the model again, with the same condition and other patches.
        self._calls[condition] = self._calls.get(condition, 0) + 1
        name = condition, self._calls[condition], *(latent.shape for latent in call["latents"])
        self._used.add(name)
        if name not in self._states:
            self._states[name] = self._make(name)
        return self._states[name]

    def clear(self) -> None:
        while self._states:
            self._drop(self._states.popitem()[1])


class BlockWatch(Layer):
    """Notices a cache that we do not know, when a model call runs fewer blocks than an earlier one did.

    The first call is the measure, because a replacement may do a block's work by itself, and never call the host's.
    """

    def __init__(self) -> None:
        self._rehearsing = False
        self._most_blocks = 0
        self._blocks: set[int] = set()  # that have run in the present call
        self._counts: list[int] = []  # of each call that came to its end
        self.patches: dict[int, str] = {}  # who has replaced each block

    @contextmanager
    def forbidding_calls(self) -> Iterator[None]:
        """For the rehearsal. A sampler that reaches the model past its guider would do so in each replay too."""
        self._rehearsing = True
        try:
            yield
        finally:
            self._rehearsing = False

    def rival(self) -> str | None:
        """What the model calls since the last question show. Ask after a step's first evaluation, if it ran in full.

        Guidance nodes evaluate again, and some leave out blocks then. Those calls are for `overlook`.
        """
        counts, self._counts = self._counts, []
        usual, self._most_blocks = self._most_blocks, max([self._most_blocks, *counts[:1]])
        if not counts:
            return ANSWERED_BY_ANOTHER
        return SKIPS_BLOCKS if min(counts) < usual else None

    def overlook(self) -> bool:
        """Forgets the model calls since the last question, and returns whether there were any."""
        counts, self._counts = self._counts, []
        return bool(counts)

    def before_call(self, call: Call) -> None:
        if self._rehearsing:
            raise Unsuitable(OWN_WAY)
        self.patches |= {index: owner(theirs) for index, theirs in call["foreign"].items()}
        # Blocks without a replacement always run.
        self._blocks = set(range(len(call["net"].blocks))) - set(call["foreign"])

    def watches_blocks(self, call: Call) -> bool:
        return bool(call["foreign"])

    def reads_rows(self, call: Call, index: int) -> bool:
        return False

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        self._blocks.add(index)

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        self._counts.append(len(self._blocks))

    def lesson(self, call: Call) -> Lesson:
        return {"blocks": len(self._blocks)}

    def relearn(self, call: Call, lesson: Lesson) -> None:
        self.before_call(call)
        self._counts.append(lesson["blocks"])
