"""Times that others measured on real H3, beside what the model gives for the same job."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .. import foreign, real_size
from ..sampling import REAL_CLIPS, Job
from .answers import Answers
from .cards import RTX_4090, RTX_5070
from .kernels import DENSE, SPARSE, TILE
from .timeline import BLOCKS, Trace
from .tracing import trace, with_references

_trace = partial(trace, blocks=3)  # Nothing here tells one block from another.
_IN_THE_LINEARS = ("int8_linear", "linear's quantising")
_IN_ATTENTION = (DENSE, SPARSE, "attention's quantising", "sparse routing")


class Check(NamedTuple):
    job: str
    published: float
    modelled: float
    fitted: bool = False  # whether a constant was chosen, or a cost added, with this figure in view

    @property
    def miss(self) -> float:
        return self.modelled / self.published - 1


def checks() -> Iterator[Check]:
    yield from _with_a_large_reference()
    yield from _long_clip()
    yield from _small_card()


def _with_a_large_reference() -> Iterator[Check]:
    """fblissjr/ComfyUI-h3-explorations 901bee16, `2026-10-03_r2v_finish_time_budget.md`. It has 119,485 rows."""
    # Pictures of as many rows stand in for its reference and its text.
    job = with_references(Job(shape=real_size.shape(1344, 768, 345), steps=1), (3648, 2048, 1), (4096, 2048, 1))
    lora = partial(foreign.bypass_lora, kind="in place")
    sol = partial(_sol, tau=1.0, exact_rows=17766)
    dense, bypassed = _trace(job=job), _trace(lora, job)
    sparse = _trace(sol, job, answers=Answers(share=1 - (1 - 0.41) / (1 - 17766 / 119485) ** 2))
    attention, linears = _block_ms(dense, _IN_ATTENTION), _block_ms(dense, _IN_THE_LINEARS)
    block = "RTX 4090, 119,485 rows, ms a block"
    yield Check(f"{block}: dense int8 attention", 914, attention, fitted=True)
    yield Check(f"{block}: linears", 172, linears, fitted=True)
    yield Check(f"{block}: norms, modulation, rope, gates", 34, _block_ms(dense) - attention - linears, fitted=True)
    yield Check(f"{block}: sparse attention at a share of 0.41", 494, _block_ms(sparse, _IN_ATTENTION), fitted=True)
    yield Check(f"{block}: a bypass LoRA", 66, _block_ms(bypassed) - _block_ms(dense))
    step = (44 * _trace(lambda model: sol(lora(model)), job).seconds() + 6 * bypassed.seconds()) / BLOCKS
    yield Check("RTX 4090, 119,485 rows, s for 8 steps with that LoRA and 44 sparse blocks", 335, 8 * step)


def _long_clip() -> Iterator[Check]:
    """The same author's 411b276, `2026-08-20_sla_regime_arms.jsonl`. The first step is dense."""
    job = Job(shape=REAL_CLIPS["1344×768, 362 frames"], steps=1)
    run, dense = "RTX 4090, 109,062 rows, s for 4 steps", _trace(job=job).seconds(RTX_4090, merged_lora=True)
    yield Check(f"{run}: Sage", 201, 4 * dense)
    for tau, published in ((1.0, 126), (1.3, 118)):
        sparse = _trace(partial(_sol, tau=tau, exact_rows=2 * job.shape.ticks), job).seconds(merged_lora=True)
        yield Check(f"{run}: sparse at τ {tau}", published, dense + 3 * sparse)


def _small_card() -> Iterator[Check]:
    """veda-sparse/Veda-on-ComfyUI 05ebe21b, `docs/hardware.md`. Its totals include loading, so these are its steps."""
    job, step = Job(shape=REAL_CLIPS["1344×768, 124 frames"], steps=1), "RTX 5070, 38,000 rows, s a step"
    default, sage = (_trace(job=job, gpu=RTX_5070, attention=name) for name in ("pytorch", "sage"))
    with_sage = sage.seconds(merged_lora=True)
    yield Check(f"{step}: default attention", 40.7, default.seconds(merged_lora=True))
    yield Check(f"{step}: Sage", 24.8, with_sage, fitted=True)
    rest = with_sage - _block_ms(sage, _IN_ATTENTION) * BLOCKS / 1000
    yield Check(f"{step}: all but attention", 9.6, rest, fitted=True)  # It misses without the LoRA's merging.


def _block_ms(run: Trace, names: tuple[str, ...] | None = None) -> float:
    """Of the kernels with these names, or of all."""
    spent = run.breakdown()
    return 1000 * sum(spent[name] for name in spent if name != "idle" and name in (names or spent)) / run.blocks_run


def _sol(model: Any, tau: float, exact_rows: int) -> Any:
    """That author's patch: kitchen's sparse kernel as an override, with the rows before the picture exact."""
    import comfy_kitchen

    def override(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
        exact = [0, -(-exact_rows // TILE)]
        inputs = (each.transpose(1, 2) for each in (q, k, v))
        return comfy_kitchen.sol_attn(*inputs, tau=tau, sink_blocks=exact, sink_q=exact).flatten(2)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = override
    return clone
