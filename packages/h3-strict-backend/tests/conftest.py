"""Stand-ins for the attention packages, which need a GPU. The host's own functions call them.

Each has the signature and the layout of its original, and does to its inputs what that does: SageAttention 2.2.0,
SageAttention 3 (commit d1a57a5), flash-attn 2.8.4 and xformers 0.0.33. The arithmetic is exact.
"""

import sys
from dataclasses import dataclass, field, replace
from types import ModuleType

import pytest
import torch

from h3_kit import host


@dataclass
class Kernels:
    calls: list = field(default_factory=list)  # the mode, and the shapes of q and k as `[1, heads, rows, head_dim]`
    spoil: object = None  # takes the mode, q and the answer, and gives another answer or raises

    def answer(self, mode, q, k, v):
        self.calls.append((mode, q.shape, k.shape))
        result = ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)
        return self.spoil(mode, q, result) if self.spoil else result

    def sageattn(self, q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
        assert (tensor_layout, is_causal, sm_scale) == ("HND", False, None)
        return self.answer("sage", q, k, v)

    def sageattn3_blackwell(self, q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **kwargs):
        k -= k.mean(dim=-2, keepdim=True)
        return self.answer("sage3", q, k, v)

    def flash_attn_func(self, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        return self.answer("flash", *(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).contiguous()

    def memory_efficient_attention(self, query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None):
        return self.answer("xformers", *(x.transpose(1, 2) for x in (query, key, value))).transpose(1, 2)


@pytest.fixture(autouse=True)
def pack():
    """The pack as the host loaded it, which is another copy than `h3_strict_backend`. It has no earlier runs."""
    node = host.pack_node("h3-strict-backend", "H3PacksStrictAttention")
    nodes = sys.modules[node.__module__]
    nodes.EARLIER_RUNS.trials.clear()
    nodes.EARLIER_RUNS.settings.clear()
    yield sys.modules[nodes.__package__]
    nodes.EARLIER_RUNS.trials.clear()
    nodes.EARLIER_RUNS.settings.clear()


@pytest.fixture
def installed(monkeypatch):
    """All four packages, loaded and registered as the host does when it starts."""
    from comfy.ldm.modules import attention

    kernels = Kernels()
    for name, function in {
        "sageattention": kernels.sageattn,
        "sageattn3": kernels.sageattn3_blackwell,
        "flash_attn": kernels.flash_attn_func,
        "xformers.ops": kernels.memory_efficient_attention,
    }.items():
        monkeypatch.setitem(sys.modules, name, package := ModuleType(name))
        setattr(package, function.__name__, function)
        package.__version__ = "9.9"
        monkeypatch.setattr(attention, function.__name__, function, raising=False)
    monkeypatch.setitem(sys.modules, "xformers", xformers := ModuleType("xformers"))
    xformers.ops, xformers.__version__ = sys.modules["xformers.ops"], "9.9"
    monkeypatch.setattr(attention, "xformers", xformers, raising=False)
    for name in ("sage", "flash", "xformers"):
        monkeypatch.setitem(attention.REGISTERED_ATTENTION_FUNCTIONS, name, getattr(attention, f"attention_{name}"))
    monkeypatch.setitem(attention.REGISTERED_ATTENTION_FUNCTIONS, "sage3", attention.attention3_sage)
    return kernels


class OnGpu(torch.Tensor):
    """The host's function for Sage 3 looks at the device by itself."""

    device = torch.device("cuda", 0)


@pytest.fixture
def kernels(installed, pack, monkeypatch):
    """The same, with the CPU in the GPU's place, so that the node takes them."""
    from comfy.ldm.modules import attention

    table = pack.kernels.backends.BACKENDS
    for mode in ("sage", "sage3", "flash", "xformers"):
        monkeypatch.setitem(table, mode, replace(table[mode], needs=table[mode].needs[:1]))
    hosts = attention.attention3_sage

    def attention3_sage(q, k, v, *args, **kwargs):
        result = hosts(q.half().as_subclass(OnGpu), k, v, *args, **kwargs)
        return result.as_subclass(torch.Tensor).to(q.dtype)

    monkeypatch.setattr(attention, "attention3_sage", attention3_sage)
    monkeypatch.setitem(attention.REGISTERED_ATTENTION_FUNCTIONS, "sage3", attention3_sage)
    return installed
