"""What packs tell each other, in `model_options`. Each has its own copy of every class, so none tests for one."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict

from ..model.bounds import CallSize
from ..model.schedule import Schedule

# `model_options[PACKS_KEY]` maps a pack's name to what it declares. This key and the field "protocol" never change,
# so that packs of any age can name each other. PROTOCOL rises when what they exchange changes incompatibly.
PACKS_KEY = "h3_packs"
PROTOCOL = 2
PLAN_KEY = "h3_packs.plan.v1"  # of a run's own `model_options`
LAYERS_KEY = "h3_packs.layers.v1"  # of a run's `transformer_options`: a tuple of (stage, layer), as in `layer.py`
SAVINGS_KEY = "h3_packs.savings.v1"  # of the same: a tuple of `Saving`
RECOVERED_KEY = "h3_packs.recovered.v1"  # of the same: a function that gives `Recovered`
RECOVERY_KEY = "h3_packs.recovery.v1"  # of the wrappers that recover from running out of memory
CHUNKED_CALL_KEY = "h3_packs.chunked_call.v1"  # of the model's wrapper in which a pack chunks a call


STOCK = "stock"  # the `mode` of a model that runs as the host runs it


class Way(TypedDict):
    """One way to run the model, and its memory. Only the pack that offers it knows what the first three mean."""

    mode: str
    chunk_tokens: int
    cuts: int
    chunked: bool  # whether blocks are computed in parts
    peak_bytes: int  # of one model call, with no margin
    lasting_bytes: int  # the part of that which is held between two blocks
    host_bytes: int  # offloaded to the system's RAM
    extra_bytes: int  # what one block reads and writes on the device beyond the host's own block
    last_resort: bool  # it cuts another pack's code, which cannot be proved to give the same clip


WayFinder = Callable[[Any], list[Way]]  # from a `Sizes`: all that a pack may take, the fastest first


class Saving(TypedDict):
    """Something that can give way in a run, if a model call runs out of memory."""

    rank: int  # a `SavingRank`: the lowest is used up first
    take: Callable[[], str | None]  # saves a step more and says so, as in "moved the cache to RAM", or else gives None


class Recovered(TypedDict):
    """What a run has done about running out of memory."""

    said: list[str]  # in sentences for a summary
    failures: int  # how often it ran out


class CachedRun(NamedTuple):
    """What a cache is asked about."""

    rows: int
    video_rows: int  # this and the next are without references
    audio_rows: int
    hidden: int
    itemsize: int
    latent_bytes: int
    conditions: int
    steps: int
    schedule: Schedule | None  # where it is known


class CacheMemory(TypedDict):
    kept_bytes: int  # the most in the store, for all conditions
    working_bytes: int  # on the device on top of a model call's peak, wherever the store is
    skipping_bytes: int  # on the device beside the hidden state, between blocks or in a skipped step


class Declaration(TypedDict, total=False):
    """Every pack declares `protocol`. A reader passes over the fields that it does not know."""

    protocol: int
    title: str  # of its node, for another pack's messages
    inputs: dict[str, Any]  # its node's settings, for whoever inspects a model
    # The caches. `cache_memory` marks one.
    cache_memory: Callable[[CachedRun], CacheMemory]
    cache_place: str  # "auto", "model" or "cpu"
    cache_place_input: str  # the input of its node that sets the place
    # Low-memory execution.
    memory_mode: str
    chunk_tokens: int
    ways_to_run: Callable[[Any, dict[str, Any]], WayFinder]  # from the model and its options, before it is loaded
    # The attention override. The workspace is one call's beyond q, k, v and the output: see `kernel_workspace`.
    attention_workspace: Callable[[CallSize], int]
    attention_mode: str  # in words, for whoever inspects a model
    # The reserve.
    reserve_bytes: Callable[[Any], int]  # a policy's, from the device
    memory_limit_bytes: int  # the most that a run may use, or 0. Its declarer applies the plan's reserve.


class ChunkingOffer(TypedDict):
    """What the `chunking_offer` of a node that chunks gives a pack that switches chunking on for one run."""

    declaration: Declaration
    run_wrapper: Callable[..., Any]  # an OUTER_SAMPLE wrapper
    whole_parts: Callable[[], list[str]]  # after the run: what could not be chunked
    remarks: Callable[[], list[str]]  # after the run: sentences for the asker's summary


class Plan(TypedDict):
    """What was decided at the start of a run, from all declarations."""

    made_for: str  # tells this run from one that is started inside it
    way: Way
    mode: str  # this and the next are those of `way`
    chunk_tokens: int
    cache_place: Literal["model", "cpu"]
    reserve_bytes: int
    peak_bytes: int  # of one model call
    need_bytes: int  # all that must be on the device besides resident weights
    margin_bytes: int  # the part of the need that is no predicted tensor
    room_bytes: int  # what is there for the need
    free_bytes: int  # what is there for one model call
    fits: bool
    rows: int  # of the longest condition
    sizes: Any  # the `Sizes` of that condition
    reason: str
    uncounted: list[str]
    planned_bytes: int  # the need, and a cache that lies on the device only because there is room
    failure: str  # why there is no plan, or else empty. The mode is then "stock", `sizes` is None, and each figure 0.


def declared(model_options: dict[str, Any], reader: str = "the other h3-packs") -> dict[str, Declaration]:
    """What each of our packs on this model declares, by pack name. One of another protocol is refused."""
    packs = model_options.get(PACKS_KEY, {})
    for name, theirs in packs.items():
        require_protocol(name, theirs["protocol"], reader)
    return packs


def require_protocol(other: str, protocol: int, own: str) -> None:
    """Refuse the pack `other` unless it speaks our protocol, and name the pack that has to be updated."""
    if protocol != PROTOCOL:
        older, newer = (other, own) if protocol < PROTOCOL else (own, other)
        raise RuntimeError(f"{older} is too old to work with {newer}. Update {older}, and restart ComfyUI.")
