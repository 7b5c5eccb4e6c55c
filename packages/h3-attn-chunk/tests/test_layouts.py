"""Some outputs of a quantised weight, taken in its own layout, are those outputs of the whole."""

import pytest
import torch
from comfy_kitchen import tensor as kitchen
from comfy_kitchen.tensor import base

from h3_attn_chunk.host import slicing
from h3_common.host import layouts

SPANS = [(128, 256), (512, 768)]
OUTPUTS, INPUTS = 768, 256
W4A8 = {"group_size": 16, "convrot_groupsize": 64}
QUANTISED = [
    (layouts.INT8, {}),
    (layouts.INT8, {"per_channel": True, "convrot": True, "convrot_groupsize": 64}),
    (layouts.W4A8, W4A8),
    (layouts.W4A8, W4A8 | {"symmetric": False, "codebook": False}),
    (layouts.W4A8, W4A8 | {"bits": 6}),
    (layouts.NVFP4, {}),
    ("TensorCoreMXFP8Layout", {}),
    ("TensorCoreFP8Layout", {}),
    ("TensorCoreConvRotW4A4Layout", {"convrot_groupsize": 64}),
]


def drawn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def quantised(name, how):
    return kitchen.QuantizedTensor.from_float(drawn(OUTPUTS, INPUTS), name, **how)


def assert_slices(weight):
    assert slicing.can_slice(weight, 128)
    part, x = slicing.take_outputs(weight, SPANS), drawn(40, INPUTS).to(weight.dtype)
    expected = slicing.gather(torch.nn.functional.linear(x, weight), SPANS, axis=1)
    torch.testing.assert_close(torch.nn.functional.linear(x, part), expected)


def test_every_layout_of_the_installed_kitchen_and_host_is_classified():
    assert set(base.LAYOUTS) <= set(slicing.LAYOUTS)
    assert layouts.W4A8 in base.LAYOUTS


@pytest.mark.parametrize(("name", "how"), QUANTISED)
def test_layouts_that_kitchen_can_make(name, how):
    assert_slices(quantised(name, how))


@pytest.mark.parametrize("name", ["TensorCoreAWQW4A16Layout", "TensorCoreSVDQuantW4A4Layout"])
def test_layouts_that_are_calibrated_offline(name):
    codes = (40 * drawn(OUTPUTS, INPUTS // 2)).to(torch.int8)
    if "AWQ" in name:
        fields = {"zeros": drawn(INPUTS // 64, OUTPUTS) + 1}
    else:
        fields = {
            "proj_down": drawn(INPUTS, 16),
            "proj_up": drawn(OUTPUTS, 16),
            "smooth_factor": 1 + drawn(INPUTS).abs(),
        }
    fields = {key: value.bfloat16() for key, value in {"scale": drawn(INPUTS // 64, OUTPUTS), **fields}.items()}
    params = kitchen.get_layout_class(name).Params(orig_dtype=torch.bfloat16, orig_shape=(OUTPUTS, INPUTS), **fields)
    assert_slices(kitchen.QuantizedTensor(codes, name, params))


@pytest.mark.parametrize("how", [how for name, how in QUANTISED if name == layouts.W4A8])
def test_w4a8_decoded_beforehand_multiplies_as_kitchen_does(how, monkeypatch):
    monkeypatch.setattr(slicing, "DECODED_AT_ONCE", 100 * INPUTS)
    weight, x = quantised(layouts.W4A8, how), drawn(40, INPUTS)
    assert torch.equal(*(torch.nn.functional.linear(x, w) for w in (slicing.decoded_w4a8(weight), weight)))


def test_interleaved_scales_and_transposed_weights_are_not_sliced():
    assert not slicing.can_slice(quantised(layouts.NVFP4, {}), 64)
    assert not slicing.can_slice(quantised(layouts.W4A8, W4A8).t(), 128)
