"""Other caches on the same model. Two caches would each learn from the other's guesses, so only one may run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from torch import Tensor

from ..run.declarations import Declaration, declared
from ..run.layer import BlockArgs, Call, Layer
from ..run.patch import Run
from .rehearsal import OWN_WAY, SamplerTraits, Unsuitable

ANSWERED_BY_ANOTHER = "another node answers steps without running the model. Use one cache at a time"
SEVERAL_GPUS = "the conditions run on several GPUs at once. Use H3 Cache with reuse set to forecast"
SKIPS_BLOCKS = "another pack's cache skips blocks of this model. Use one cache at a time"


def refusal_before_sampling(run: Run, pack: str, known: Mapping[str, str]) -> str | None:
    """Why `pack` must not cache in this run, as far as can be told without trying the sampler.

    `known` names other caches by a word in the keys of their wrappers. Any other is found by what it does, and so only
    at its first skip: see `BlockWatch`.
    """
    caches = _caches(run)
    if not all("cache_saving" in theirs for theirs in caches.values()):  # one knows only the step count
        best = max(caches, key=lambda name: (caches[name]["cache_claim"](run.schedule.steps), name))
        if best != pack:
            return runs_instead(run, best)
    for key in (str(key).lower() for keyed in run.options["wrappers"].values() for key in keyed):
        for word, name in known.items():
            if word in key:
                return f"{name} is also on this model. Use one cache at a time"
    return None if run.schedule.falling else "the sigmas do not fall at every step"


def better_cache(run: Run, pack: str, traits: SamplerTraits) -> str | None:
    """Another of our caches that would save more than `pack` with this sampler and schedule."""
    savings = {
        name: theirs["cache_saving"](schedule=asdict(run.schedule), traits=asdict(traits), depth=len(run.net.blocks))
        for name, theirs in _caches(run).items()
        if "cache_saving" in theirs
    }
    best = max(savings, key=lambda name: (savings[name], name))
    return best if best != pack and savings[best] > 0 else None


def other_cache(run: Run, pack: str) -> str:
    return next((name for name in _caches(run) if name != pack), "another cache")


def runs_instead(run: Run, pack: str) -> str:
    title = _caches(run).get(pack, {}).get("title")
    return f"{f'{title} ({pack})' if title else pack} is also on this model and suits this run better"


def _caches(run: Run) -> dict[str, Declaration]:
    return {name: theirs for name, theirs in declared(run.model_options).items() if "cache_claim" in theirs}


class BlockWatch(Layer):
    """Notices a cache that we do not know, when a model call runs fewer blocks than an earlier one did.

    The first call is the measure, because a replacement may do a block's work by itself, and never call the host's.
    """

    def __init__(self) -> None:
        self._rehearsing = False
        self._most_blocks = 0
        self._blocks: set[int] = set()  # that have run in the present call
        self._counts: list[int] = []  # of each call that came to its end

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
        # Blocks without a replacement always run.
        self._blocks = set(range(len(call["net"].blocks))) - set(call["foreign"])

    def watches_blocks(self, call: Call) -> bool:
        return bool(call["foreign"])

    def before_block(self, call: Call, index: int, args: BlockArgs) -> None:
        self._blocks.add(index)

    def after_call(self, call: Call, output: list[Tensor]) -> None:
        self._counts.append(len(self._blocks))
