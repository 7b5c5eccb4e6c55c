"""The audits see the whole clip, at H3's real sizes."""

import math

import numpy
import pytest
import torch

from h3_common.caching.forecast import sample_of, sampled_places, stream_samples
from h3_kit.sampling import REAL_CLIPS

SHAPES = [
    shape
    for clip in REAL_CLIPS.values()
    for shape in ((1, 24, clip.frames, clip.height, clip.width), (1, 32, 2, clip.ticks), (clip.rows, 5376))
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_channel_frame_row_and_column_is_sampled_equally_often(shape):
    for size, positions in zip(shape, numpy.unravel_index(sampled_places(shape), shape), strict=True):
        counts = numpy.bincount(positions, minlength=size)
        assert 1 <= counts.min() >= counts.max() - 1


def test_a_corner_of_the_clip_gets_its_share_of_the_sample():
    video = torch.zeros(1, 24, 37, 30, 54)
    video[:, :, 18:, :15, 36:] = 1
    assert float(sample_of(video).mean()) == pytest.approx(float(video.mean()), rel=0.15)


def test_each_stream_of_a_packed_latent_has_a_sample_of_its_own():
    shapes = SHAPES[:2]
    packed = torch.cat([torch.full((1, 1, math.prod(shape)), float(i)) for i, shape in enumerate(shapes)], -1)
    assert [sample.unique().tolist() for sample in stream_samples(packed, shapes)] == [[0], [1]]
