"""The chunked code restates the host's block and attention. It is trusted only where it equals them on a sample.

The sample runs through a copy of the model's own block with tiny weights, because casting a real weight once more would
apply its LoRA again under Dynamic VRAM. It runs in the model's type on its device, and in fp32, where any change shows.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.host.attention import replaced_attention
from .._common.host.out_of_memory import is_out_of_memory
from .._common.host.patches import replaced_on_class
from .._common.model.attention import OVERRIDE_SLOT
from .._common.model.fidelity import decibels
from .._common.node.report import log
from .._common.run.layer import BlockArgs, Segment
from ..host import modules
from ..host.modules import with_parts
from ..ladder import sample_checks
from ..ladder.findings import Findings
from ..planning.cuts import Grade
from ..settings import LEAST_TOKENS, LOW
from ..state import fresh
from ..tuning import RESTATED_DB
from .block import ChunkedBlock, chunked_attention
from .setup import BlockSetup

UPDATE = "Update h3-attn-chunk"
_HIDDEN, _HEADS, _ROWS_A_SEGMENT, _SEGMENTS = 16, 3, 4, 5


class HostDifferences(NamedTuple):
    """How an update of the host has changed each of them, or None."""

    block: str | None = None
    attention: str | None = None
    mlp: str | None = None


def kind_of(block: Any, x: Tensor) -> Hashable:
    """What can decide how the host's code runs this block. One check holds for all blocks that agree in it."""
    parts = block, block.attn, block.mlp
    flags = tuple(item for part in parts for item in vars(part).items() if isinstance(item[1], bool | str))
    children = tuple(name for part in parts for name, _ in part.named_children())
    return x.dtype, *map(type, parts), flags, children


def find_changes(setup: BlockSetup, real: Any, real_args: BlockArgs) -> HostDifferences:
    """Only of the parts that are the host's: another pack's code is never run on the tiny weights."""
    x, spares_kernel = real_args["img"], bool(replaced_attention()) and not setup.grade.cuts_theirs
    findings = Findings(setup.findings.reporter, trusts_override=True)
    setup = replace(setup, grade=Grade(LOW, LEAST_TOKENS), findings=findings, state=fresh(LOW, LEAST_TOKENS))
    likes = {(like.device, like.dtype): like for like in (torch.empty(0, device="cpu"), x)}.values()
    tiny_blocks = cache(lambda: [_TinyBlock(setup, real, real_args, like) for like in likes])

    def change(name: str, foreign: bool, attempt: Callable[[_TinyBlock], str | None]) -> str | None:
        try:
            found = None if foreign else next(filter(None, map(attempt, tiny_blocks())), None)
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            log.debug("The check of the host's %s failed.", name, exc_info=error)
            found = f"no longer has the form that we know ({type(error).__name__})"
        return found and f"the host's {name} {found}. {UPDATE}"

    return HostDifferences(
        change("block", _has_foreign_class(real, "DiTBlock") or bool(modules.replaced_helper()), _TinyBlock.block),
        change("attention", _has_foreign_class(real.attn, "Attention") or spares_kernel, _TinyBlock.attention),
        change("MLP", _has_foreign_class(real.mlp, "MLP"), _TinyBlock.mlp),
    )


def _has_foreign_class(module: Any, kind: modules.Kind) -> bool:
    return not modules.is_a(module, kind) or replaced_on_class(module, "forward") is not None


class _TinyBlock:
    """Each method gives how the host's part differs from what we take it for, or None."""

    def __init__(self, setup: BlockSetup, real: Any, real_args: BlockArgs, like: Tensor) -> None:
        rng, t_emb = torch.Generator().manual_seed(0), real_args["t_emb"]
        self._setup = setup
        tiny = modules.tiny_block(_HIDDEN, _HEADS, setup.sizes.head_dim, t_emb.shape[-1], rng)
        tiny.to(like.device, like.dtype)
        self._block = modules.with_tiny_weights(real, tiny)
        picked, self._segments = _few_rows(real_args["mod_segments"], like.device)
        self._x = torch.randn(len(picked), _HIDDEN, generator=rng).to(like)
        self._t_emb = torch.randn(t_emb.shape, generator=rng).to(like)
        self._rope = real_args["rope_freqs"][:, picked].to(like)

    def attention(self) -> str | None:
        attn, theirs, ours = self._block.attn, _PlainAttention(), _PlainAttention()
        expected = attn.forward(self._x, rope_freqs=self._rope, transformer_options={OVERRIDE_SLOT: theirs})
        with chunked_attention(self._setup, attn):
            found = attn.forward(self._x, rope_freqs=self._rope, transformer_options={OVERRIDE_SLOT: ours})
        return (
            _difference(expected, found)
            if theirs.forms == ours.forms
            else "calls its kernel in a way that we do not know"
        )

    def mlp(self) -> str | None:
        return "mixes its rows" if sample_checks.row_fault(self._block.mlp, self._x, _HIDDEN) else None

    def block(self) -> str | None:
        """Its halves are checked by themselves, and may be another pack's, so plain functions stand in for them."""
        block = with_parts(
            self._block,
            attn=with_parts(self._block.attn, forward=lambda x, **_: x.roll(1, 0)),
            mlp=torch.nn.Tanh(),
        )
        given = {"attention": lambda x, **_: x.flip(0)} if modules.takes_attention() else {}
        return self._compare(block, {}) or self._compare(block, given)

    def _compare(self, block: Any, given: dict[str, Any]) -> str | None:
        args = {"t_emb": self._t_emb, "mod_segments": self._segments, "rope_freqs": self._rope}
        expected = block.forward(self._x.clone(), *args.values(), transformer_options={}, **given)
        ours = ChunkedBlock(self._setup, block, {**args, "img": self._x.clone(), "transformer_options": {}})
        return _difference(expected, ours.run_with(given.get("attention", block.attn)))


def _difference(expected: Tensor, found: Tensor) -> str | None:
    if expected.dtype != found.dtype:
        return f"gives {expected.dtype} where ours gives {found.dtype}"
    closeness = decibels(expected, found)
    strict = expected.device.type == "cpu" and expected.dtype == torch.float32
    same = closeness >= RESTATED_DB if strict else sample_checks.agree(expected, found)
    return None if same else f"does not equal ours ({closeness:.0f} dB)"


def _few_rows(real: list[Segment], device: torch.device) -> tuple[list[int], list[Segment]]:
    """Rows spread over the last segments, which are the kinds of row that there are, and their own segments."""
    picked: list[int] = []
    segments: list[Segment] = []
    for start, stop, row in real[-_SEGMENTS:]:
        offsets = list(range(0, stop - start, max(1, (stop - start) // _ROWS_A_SEGMENT)))[:_ROWS_A_SEGMENT]
        segments.append(
            (len(picked), len(picked) + len(offsets), row[offsets].to(device) if isinstance(row, Tensor) else row)
        )
        picked += [start + offset for offset in offsets]
    return picked, segments


class _PlainAttention:
    """Attention by its definition, so that the check neither depends on the user's kernel nor counts as its call."""

    def __init__(self) -> None:
        self.forms: set[str] = set()

    def __call__(self, _: Any, q: Tensor, k: Tensor, v: Tensor, _heads: int, *args: Any, **kwargs: Any) -> Tensor:
        given = {name: value for name, value in kwargs.items() if value is not None and name != "transformer_options"}
        self.forms.add(repr((args, sorted(given.items()))))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
