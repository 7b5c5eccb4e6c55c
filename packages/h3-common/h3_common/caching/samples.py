"""A few thousand values that stand for a whole tensor."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..host.sampling import Shapes
from . import tuning


def sample_count(shape: Sequence[int]) -> int:
    return min(math.prod(shape), max(tuning.SAMPLED_VALUES, *shape))


@lru_cache(maxsize=16)
def sampled_places(shape: tuple[int, ...]) -> NDArray[numpy.int64]:
    """Flat indices, the same for each tensor of this shape. Along each axis every position comes equally often.

    A stride would not do: it falls in step with the rows of a frame, and then sees only a few of its columns.
    """
    count = sample_count(shape)
    if count == math.prod(shape):
        return numpy.arange(count, dtype=numpy.int64)
    generator, places = numpy.random.default_rng(0), numpy.zeros(count, numpy.int64)
    for size in shape:
        places = places * size + generator.permutation(count) % size
    return places


def sample_of(values: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """In fp32, on the CPU. `shape` is that of the stream which flat `values` hold."""
    places = torch.from_numpy(sampled_places(tuple(values.shape if shape is None else shape)))
    return values.flatten().index_select(0, places.to(values.device)).to("cpu", torch.float32)


def streams_of(latent: Tensor, shapes: Shapes) -> Sequence[Tensor]:
    """Views of a contiguous latent's streams, `[batch, values]` each."""
    return latent.flatten(1).split([math.prod(shape[1:]) for shape in shapes], dim=1)


def stream_samples(latent: Tensor, shapes: Shapes) -> list[Tensor]:
    return [sample_of(stream, shape) for stream, shape in zip(streams_of(latent, shapes), shapes, strict=True)]
