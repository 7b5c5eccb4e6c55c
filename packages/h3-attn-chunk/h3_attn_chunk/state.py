"""The H3_ATTENTION_CHUNK_STATE socket: one plain dict, filled in as a run goes and reset by the next."""

from typing import TypedDict, cast

from .settings import AUTO

SLOT_TAKEN = "another optimized_attention_override is already present"
OWN_KERNEL = "the checkpoint names its own attention kernel, which an override would turn off"


class ChunkState(TypedDict):
    enabled: bool  # whether query chunking has the override slot. The other modes do not need it.
    reason: str
    chunk_tokens: int
    calls: int  # the attention calls that the host makes, or would make: one for each block that runs
    chunked_calls: int  # those of them that were split, by queries or by heads
    max_sequence_tokens: int
    max_chunks_per_call: int
    mode: str | None  # the mode in force. `auto` has none until a run starts.
    mode_reason: str
    cuts: str  # how far the blocks were cut, in words
    peak_bytes: int  # activations of the largest model call
    peak_measured: bool  # by the CUDA allocator. Otherwise the peak is computed.
    streamed_blocks: int  # how many blocks were chunked, over all steps
    stock_parts: list[str]  # what could not be chunked or counted, and why
    stock_peak_bytes: int  # the computed peak without this pack
    wrappers: list[str]  # other packs' modules that were called on chunks
    unproved: list[str]  # other packs' code that had to be tried on samples, so that the same clip cannot be proved
    uncounted: list[str]  # other packs' code whose own memory a computed peak can only assume
    recovered: list[str]  # what was done after running out of memory
    recoveries: int  # how often it ran out
    pauses_compile: bool
    started: bool
    finished: bool
    left_behind: str  # a sentence, if code that another pack has left on the loaded model cost memory
    advice: str  # what to do next


def fresh(mode: str, chunk_tokens: int) -> ChunkState:
    """Before a run. The fields that are not named here are zero, false or empty."""
    empty = {name: kind() for name, kind in ChunkState.__annotations__.items() if name != "mode"}
    named = {
        "enabled": True,
        "reason": "query chunking active",
        "chunk_tokens": chunk_tokens,
        "mode": None if mode == AUTO else mode,
        "mode_reason": "the model has not run yet",
        "advice": "Check that the sampler gets its model or guider from the node that made this state.",
    }
    return cast(ChunkState, empty | named)


def count_call(state: ChunkState, rows: int, chunks: int) -> None:
    state["calls"] += 1
    state["chunked_calls"] += chunks > 1
    state["max_sequence_tokens"] = max(state["max_sequence_tokens"], rows)
    state["max_chunks_per_call"] = max(state["max_chunks_per_call"], chunks)
