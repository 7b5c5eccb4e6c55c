"""See which torch operations a piece of code runs, without changing it or any module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode


class KernelWatch(TorchFunctionMode):
    """Asks torch for its SDPA kernel from within the call, where the host's order of preference is in force."""

    kernel: str | None = None  # stays None if torch's SDPA is never reached

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ == "scaled_dot_product_attention":
            try:
                self.kernel = f"SDPA {SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name.lower()}"
            except NotImplementedError:
                self.kernel = "SDPA (torch names no kernel on this device)"
        return func(*args, **kwargs)


class AttentionWatch(TorchFunctionMode):
    """Tells a replacement that computes its block's attention by itself from one that skips the block.

    A cache may normalise, modulate, compare and add. It has no use for the qkv projection or an attention kernel.
    """

    def __init__(self, qkv_weights: Sequence[Tensor], rows: int, qkv_width: int) -> None:
        super().__init__()
        self._weights, self._qkv_shape = qkv_weights, (rows, qkv_width)
        self.computed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.computed and isinstance(result, Tensor):
            # Streamed and quantised weights reach the operation as copies, so its result is looked at too.
            name = func.__name__
            self.computed = (
                any(word in name for word in ("attention", "attn"))
                or any(arg is weight for arg in args for weight in self._weights)
                or (any(word in name for word in ("linear", "mm", "matmul")) and result.shape[-2:] == self._qkv_shape)
            )
        return result
