from dataclasses import replace

import pytest
import torch
from comfy.ldm.modules.attention import attention_pytorch, get_attention_function
from hypothesis import given
from hypothesis import strategies as st

from h3_common.host.attention import attend
from h3_common.model.attention import OVERRIDE_SLOT
from h3_common.model.bounds import CallSize
from h3_common.model.limits import Limit, padded
from h3_strict_backend.kernels.backends import BACKENDS
from h3_strict_backend.kernels.kernel import Kernel
from h3_strict_backend.override import RECORD_KEY, CallRecord, Override


def views(rows, heads=56, head_dim=128, device="meta"):
    fused = torch.randn(rows, 3, heads, head_dim, device=device)
    return [part.transpose(0, 1)[None] for part in fused.unbind(1)]


def through(backend, q, k, v):
    """The result, and the q, k and v of each call that the kernel got."""
    calls = []

    def kernel(*args, **kwargs):
        calls.append([given if isinstance(given, torch.Tensor) else given.peek() for given in args[:3]])
        return attention_pytorch(*args, **kwargs)

    override = Override(backend.mode, Kernel(replace(backend, sign=None), kernel), q.shape[1])
    return attend(None, q, k, v, {OVERRIDE_SLOT: override}), calls


@pytest.mark.parametrize("heads", [56, 4])
@pytest.mark.parametrize("rows, copied", [(99_840, False), (99_841, True), (99_865, True)])
def test_views_of_real_h3s_qkv_are_copied_only_past_the_limit(rows, copied, heads):
    _, (call,) = through(BACKENDS["pytorch"], *(view[:, :heads] for view in views(rows)))
    assert [tensor.is_contiguous() for tensor in call] == [copied] * 3


@pytest.mark.parametrize("rows, groups", [(299_520, [56]), (299_521, [28, 28])])
def test_int8_is_split_by_heads_from_the_row_where_kitchen_raises(rows, groups):
    result, calls = through(BACKENDS["ck_int8"], *views(rows))
    assert [q.shape[1] for q, _, _ in calls] == groups
    assert result.shape == (1, rows, 56 * 128)


@pytest.mark.parametrize("mode", ["sage", "sage3", "flash", "xformers"])
@pytest.mark.parametrize("rows", [15_399, 73_774, 99_865, 109_062, 199_729, 299_521])
def test_no_kernel_gets_offsets_past_32_bits(mode, rows):
    result, calls = through(BACKENDS[mode], *views(rows))
    assert result.shape == (1, rows, 56 * 128)
    assert sum(q.numel() for q, _, _ in calls) >= rows * 56 * 128
    for q, k, v in calls:
        for tensor in (q, k, v):
            assert tensor[-1, -1, -1, -1].storage_offset() - tensor.storage_offset() < 2**31
        if mode == "sage3":  # It indexes the scores of each 128 queries' mean, and the host wants over 1,024 queries.
            assert q.shape[1] * -(-q.shape[2] // 128) * padded(k.shape[2]) < 2**31
            assert q.shape[2] > 1024


@pytest.mark.parametrize("mode", ["sub_quad", "split"])
@pytest.mark.parametrize("rows", [15_399, 37_710, 109_062, 400_000])
def test_score_matrices_stay_within_32_bits_and_the_size_of_the_keys(mode, rows):
    chunks = Kernel(BACKENDS[mode], print).largest_chunk(CallSize(56, rows, rows, 128, 2))
    assert chunks.heads * chunks.queries * rows <= min(2**31 - 1, 56 * rows * 128)


@pytest.mark.parametrize("mode", ["sub_quad", "split"])
@pytest.mark.parametrize("rows, heads", [(600, 40), (1300, 3)])
def test_chunking_the_scores_changes_no_bit(mode, rows, heads):
    q, k, v = views(rows, heads, 32, "cpu")
    function, record = get_attention_function(mode), CallRecord()
    kernel = Kernel(BACKENDS[mode], function)
    assert kernel.largest_chunk(CallSize.of(q, k)) != CallSize.of(q, k)
    result = attend(None, q, k, v, {OVERRIDE_SLOT: Override(mode, kernel, heads), RECORD_KEY: record})
    assert torch.equal(result, function(q, k, v, heads, skip_reshape=True))
    assert (record.found.calls, record.found.queries) == (1, q.numel())


@pytest.mark.parametrize("mode", BACKENDS)
def test_what_cannot_be_made_safe_is_refused(mode):
    with pytest.raises(RuntimeError, match="20,000,000 rows is past"):
        through(BACKENDS[mode], *views(20_000_000))


@given(rows=st.integers(1, 40), heads=st.integers(1, 7), room=st.floats(1, 25))
def test_any_limit_is_kept_and_changes_no_bit(rows, heads, room):
    q, k, v = views(rows, heads, 8, "cpu")
    limit = Limit(elements=int(rows * 8 * room))
    result, calls = through(replace(BACKENDS["pytorch"], limit=limit), q, k, v)
    assert torch.equal(result, attention_pytorch(q, k, v, heads, skip_reshape=True))
    for tensor in (tensor for call in calls for tensor in call):
        assert tensor[-1, -1, -1, -1].storage_offset() - tensor.storage_offset() <= limit.elements
