"""Put q, k and v of our choice through an H3 run, and find the true error and work of the attention that they get."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

import comfy_kitchen
import torch
from torch import Tensor

from . import plain_sol
from .plain_sol import TILE, KernelCall

Source = Callable[
    [int, int, int], Tensor
]  # from step, block and rows: `[3, heads, rows, head_dim]`, in the host's order


class Judged(NamedTuple):
    """One block's attention in one step."""

    step: int
    block: int
    missed: Tensor  # `[rows, heads]` in the host's order: the squared distance from exact attention
    size: Tensor  # the same of exact attention from 0
    calls: list[KernelCall]  # of the sparse kernel
    dense_heads: int

    def errors(self, rows: slice) -> Tensor:
        """Each head's, over these rows."""
        return (self.missed[rows].sum(0) / self.size[rows].sum(0)).sqrt()

    def error(self, rows: slice) -> float:
        return float(self.errors(rows).square().mean().sqrt())

    @property
    def work(self) -> float:
        """As a share of dense attention's, with any trials and whatever was computed twice."""
        return (self.dense_heads + sum(call.heads * call.share for call in self.calls)) / self.size.shape[1]


class Given(NamedTuple):
    """One attention call that got a source's q, k and v."""

    step: int
    block: int
    heads: slice
    inputs: Tensor  # of all heads
    rows: Tensor  # which of the host's rows stands at each place


@contextmanager
def giving(
    source: Source, heads: int, depth: int, then: Callable[[Given, Tensor], None] | None = None
) -> Iterator[None]:
    """Each block's attention gets the source's q, k and v. Wire the nodes first, as they test their kernels."""
    from comfy.ldm.minimax import model as h3

    hosts, seen = h3.optimized_attention, 0

    def attend(q: Any, k: Any, v: Any, count: int, **kwargs: Any) -> Tensor:
        nonlocal seen
        options = kwargs["transformer_options"]
        if "sigmas" not in options:  # The prompt is read before the run.
            return hosts(q, k, v, count, **kwargs)
        own = [each if isinstance(each, Tensor) else each.peek() for each in (q, k, v)]
        step = int((options["sample_sigmas"].cpu() - options["sigmas"][0].cpu()).abs().argmin())
        block, first, rows = seen // heads % depth, seen % heads, own[0].shape[2]
        given = Given(
            step, block, slice(first, first + count), source(step, block, rows), _present_order(options, rows)
        )
        for target, tensor in zip(own, given.inputs[:, given.heads], strict=True):
            target.copy_(tensor[:, given.rows])
        result, seen = hosts(q, k, v, count, **kwargs), seen + count
        if then:
            then(given, result)
        return result

    def passing_on(*args: Any, **kwargs: Any) -> Tensor:
        return attend(*args, **kwargs)

    # With the host's globals it counts as the host's function, so H3 Low VRAM groups the heads as it usually does.
    as_the_hosts = FunctionType(passing_on.__code__, hosts.__globals__, hosts.__name__, closure=passing_on.__closure__)
    with mock.patch.object(h3, "optimized_attention", as_the_hosts):
        yield


@dataclass
class Judge:
    source: Source
    heads: int
    depth: int
    same_in_each_step: bool = False  # Then the exact answers are computed only once.
    _exact: dict[Hashable, Tensor] = field(default_factory=dict)

    @contextmanager
    def giving(self, plain_kernel: bool = True) -> Iterator[list[Judged]]:
        """The dense calls are counted only if they run on PyTorch's attention."""
        import comfy.ops

        judged: list[Judged] = []

        def judge(given: Given, result: Tensor) -> None:
            exact = self._exact_answer(given)[:, given.heads]
            missed = result[0].cpu()[given.rows.argsort()].view(exact.shape) - exact
            queries = (call.args[0].shape for call in dense.call_args_list)
            whole = sum(heads for _, heads, rows, _ in queries if rows == len(exact))
            dense_heads = min(whole, exact.shape[1])  # In a run's first call, `fastest` also times its backends.
            part = Judged(*given[:2], missed.square().sum(2), exact.square().sum(2), list(calls), dense_heads)
            judged.append(_joined(judged.pop(), part) if given.heads.start else part)
            calls.clear()
            dense.reset_mock()

        sdpa = comfy.ops.scaled_dot_product_attention
        kernel: AbstractContextManager[list[KernelCall]] = plain_sol.installed() if plain_kernel else nullcontext([])
        with (
            kernel as calls,
            mock.patch.object(comfy.ops, "scaled_dot_product_attention", wraps=sdpa) as dense,
            giving(self.source, self.heads, self.depth, judge),
        ):
            yield judged

    def _exact_answer(self, given: Given) -> Tensor:
        key = 0 if self.same_in_each_step else given.step, given.block, given.inputs.shape
        if key not in self._exact:
            self._exact[key] = torch.nn.functional.scaled_dot_product_attention(*given.inputs[:, None].float())[0]
        return self._exact[key].transpose(0, 1)


def _present_order(options: dict[str, Any], rows: int) -> Tensor:
    """Mode `sparse` may have moved the rows."""
    sparse = getattr(options.get("h3_strict_backend.call"), "sparse", None)
    return sparse.order.rows.cpu() if sparse and sparse.in_order else torch.arange(rows)


def _joined(first: Judged, later: Judged) -> Judged:
    """Two groups of one block's heads."""
    missed, size = torch.cat([first.missed, later.missed], 1), torch.cat([first.size, later.size], 1)
    return Judged(*first[:2], missed, size, first.calls + later.calls, first.dense_heads + later.dense_heads)


def as_the_hosts_node(model: Any, picture_rows: int, sound_rows: int) -> Any:
    """The peer: kitchen's kernel as ComfyUI's BlockSparseAttention calls it by default, with the rows as they lie.

    The first fifth of the steps is dense, all keys before the picture are exact, and so are the sound's queries.
    """

    def override(default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **kwargs: Any) -> Tensor:
        schedule, sigma = (kwargs["transformer_options"][name] for name in ("sample_sigmas", "sigmas"))
        if float(sigma[0]) > float(schedule[math.ceil((len(schedule) - 1) / 5)]):
            return default(q, k, v, heads, **kwargs)
        head_dim, start = q.shape[-1], q.shape[2] - picture_rows
        keys, queries = [0, math.ceil(start / TILE)], [(start - sound_rows) // TILE, math.ceil(start / TILE)]
        padded = (torch.nn.functional.pad(x.transpose(1, 2), (0, 128 - head_dim)) for x in (q, k, v))
        result = comfy_kitchen.sol_attn(*padded, 1.3, head_dim**-0.5, keys, queries, token_aug=256)
        return result[..., :head_dim].flatten(2)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = override
    return clone
