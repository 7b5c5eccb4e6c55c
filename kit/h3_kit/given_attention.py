"""Put q, k and v of our choice through an H3 run, and find the true error and work of the attention that they get."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import comfy_kitchen
import torch
from torch import Tensor

from h3_common.host.attention import attend

TILE = 64

Source = Callable[[int, int, int], Tensor]  # from step, block and rows: `[3, rows, heads, head_dim]`


class Judged(NamedTuple):
    """One block's attention in one step."""

    step: int
    block: int
    picture: Tensor  # each head's relative error, over all of the picture's rows
    others: float  # the worst head's, over text, references and sound
    share: float  # of the scores, that were computed


@dataclass
class Judge:
    picture_rows: int
    judged: list[Judged] = field(default_factory=list)

    def given(self, model: Any, source: Source) -> Any:
        """A clone whose blocks attend to what `source` gives, through whatever override it has or gets."""
        return with_attention(model, source, self._attend)

    def _attend(self, step: int, block: int, attn: Any, inputs: Tensor, options: dict[str, Any]) -> Tensor:
        q, k, v = inputs.transpose(1, 2)[:, None]
        exact = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())[0].transpose(0, 1)
        with sparse_calls() as calls:
            result = attend(attn, q, k, v, options)
        missed, start = result[0].view(exact.shape) - exact, len(exact) - self.picture_rows
        picture, others = (
            missed[rows].norm(dim=(0, 2)) / exact[rows].norm(dim=(0, 2)) for rows in (slice(start, None), slice(start))
        )
        share = 1 - sum(call.heads * (1 - call.share) for call in calls) / attn.heads
        self.judged.append(Judged(step, block, picture, float(others.max()), share))
        return result


def with_attention(model: Any, source: Source, answer: Callable[..., Tensor] | None = None) -> Any:
    """Each block still does its own projections, so that it takes its usual time."""

    def forward(attn: Any, block: int, x: Tensor, transformer_options: dict[str, Any], **_: Any) -> Tensor:
        sigma = transformer_options["sigmas"][0]
        step = int((transformer_options["sample_sigmas"].to(sigma.device) - sigma).abs().argmin())
        own = attn.qkv_proj(x).view(len(x), 3, attn.heads, -1).transpose(0, 1)
        inputs = own.copy_(source(step, block, len(x)))
        if answer:
            return attn.out_proj(answer(step, block, attn, inputs, transformer_options)[0])
        q, k, v = inputs.transpose(1, 2)[:, None]
        return attn.out_proj(attend(attn, q, k, v, transformer_options)[0])

    clone = model.clone()
    for index, block in enumerate(model.model.diffusion_model.blocks):
        clone.add_object_patch(f"diffusion_model.blocks.{index}.attn.forward", partial(forward, block.attn, index))
    return clone


class SparseCall(NamedTuple):
    heads: int
    tau: float
    share: float


@contextmanager
def sparse_calls() -> Iterator[list[SparseCall]]:
    """Every call of kitchen's sparse kernel, which runs as ever."""
    calls, kernel = [], comfy_kitchen.sol_attn

    def counted(q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
        kept = kept_tiles(q, k, settings["tau"], settings["sink_blocks"], settings["sink_q"]).float()
        lengths = q.new_tensor([len(tile) for tile in q[0].split(TILE)], dtype=torch.float32) / q.shape[1]
        calls.append(SparseCall(q.shape[2], settings["tau"], float((kept @ lengths @ lengths).mean())))
        return kernel(q, k, v, **settings)

    with mock.patch.object(comfy_kitchen, "sol_attn", counted):
        yield calls


def kept_tiles(q: Tensor, k: Tensor, tau: float, sink_blocks: list[int], sink_q: list[int]) -> Tensor:
    """What the kernel computes, which it does not tell: `[heads, tiles of queries, tiles of keys]`."""
    queries, keys = (torch.stack([tile.float().mean(0) for tile in x[0].split(TILE)], dim=1) for x in (q, k))
    keys = keys - keys.mean(1, keepdim=True)
    kept = queries @ keys.mT > tau * (queries.square() * keys.square().mean(1, keepdim=True)).sum(2, True).sqrt()
    kept |= torch.ones_like(kept).triu(-1).tril(1)
    kept[:, slice(*sink_q)] = kept[:, :, slice(*sink_blocks)] = True
    return kept


def one_threshold(model: Any, tau: float, picture_rows: int) -> Any:
    """The peer: kitchen's kernel as ComfyUI's own sparse node calls it, with one `tau` and the rows as they lie.

    The first fifth of the steps is dense, and the tiles before the picture are exact.
    """

    def override(default: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **kwargs: Any) -> Tensor:
        schedule, sigma = (kwargs["transformer_options"][name] for name in ("sample_sigmas", "sigmas"))
        if float(sigma[0]) > float(schedule[math.ceil((len(schedule) - 1) / 5)]):
            return default(q, k, v, heads, **kwargs)
        head_dim, exact = q.shape[-1], [0, math.ceil((q.shape[2] - picture_rows) / TILE)]
        padded = (torch.nn.functional.pad(x.transpose(1, 2), (0, 128 - head_dim)) for x in (q, k, v))
        result = comfy_kitchen.sol_attn(*padded, tau=tau, scale=head_dim**-0.5, sink_blocks=exact, sink_q=exact)
        return result[..., :head_dim].flatten(2)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = override
    return clone
