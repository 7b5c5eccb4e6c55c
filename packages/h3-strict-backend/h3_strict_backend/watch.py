"""See which torch operations a piece of code runs, without changing it or any module."""

import inspect
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

SDPA = torch._C._nn.scaled_dot_product_attention  # Other packs replace the name in `torch.nn.functional`.


class SdpaWatch(TorchFunctionMode):
    """Asks torch for its SDPA kernel from within the call, where the host's order of preference is in force."""

    kernel: str | None = None  # stays None if torch's SDPA is never reached

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            try:
                self.kernel = f"SDPA {SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name.lower()}"
            except NotImplementedError:
                self.kernel = "SDPA (torch names no kernel on this device)"
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Sign:
    """What shows that a kernel itself ran."""

    functions: tuple[str, ...] = ()  # The module that defines one of these works on a tensor.
    operator: str | None = None  # The operator at this path under `torch` returns.
    retries: bool = False  # After an error that it logs, the host runs this same kernel again.

    def namespaces(self) -> list[dict[str, Any]]:
        """The globals of those modules, by which a frame of their code is known."""
        paths = (function.rpartition(".") for function in self.functions)
        return [vars(inspect.getmodule(getattr(sys.modules[package], name))) for package, _, name in paths]


class FellBack(RuntimeError):
    def __init__(self, mode: str, what_happened: str, cause: str = "") -> None:
        super().__init__(
            f"The {mode} kernel {what_happened}{cause and f' ({cause})'}. H3 Strict Attention allows no fallback. "
            "Update or reinstall that kernel's package, or choose another mode."
        )
        self.what_happened, self.cause = what_happened, cause


class KernelWatch(TorchFunctionMode):
    """Proves that one call of a host's attention function was answered by its own kernel.

    Those functions log a kernel's error and carry on with torch's SDPA, and for some inputs turn to SDPA unannounced.
    So the kernel must show its sign, the host must log no error, and SDPA must never start.
    """

    def __init__(self, mode: str, sign: Sign) -> None:
        super().__init__()
        self._mode, self._retries, self._namespaces = mode, sign.retries, sign.namespaces()
        self._operator = sign.operator and attrgetter(sign.operator)(torch)
        self._thread, self._earlier_error = threading.get_ident(), sys.exc_info()[1]
        self._ran = False

    def prove(self, attend: Callable[[], Tensor]) -> Tensor:
        logging.root.addFilter(self._stop_at_logged_error)
        try:
            with self:
                result = attend()
        finally:
            logging.root.removeFilter(self._stop_at_logged_error)
        if not self._ran:
            raise FellBack(self._mode, "never ran: ComfyUI or another pack computed the attention in its place")
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is SDPA:
            raise FellBack(self._mode, "did not take this call, which was about to fall back to PyTorch attention")
        result = func(*args, **(kwargs or {}))
        self._ran = self._ran or func is self._operator or self._called_by_kernel()
        return result

    def _called_by_kernel(self) -> bool:
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals is globals():  # These are this method's and its caller's.
            frame = frame.f_back
        while frame is not None and frame.f_globals is not globals():  # The next of this module's is `prove`.
            if any(frame.f_globals is namespace for namespace in self._namespaces):
                return True
            frame = frame.f_back
        return False

    def _stop_at_logged_error(self, record: logging.LogRecord) -> bool:
        """The host logs from inside its `except`, which is the only place where the kernel's error can be had."""
        error = sys.exc_info()[1]
        ours = record.module == "attention" and threading.get_ident() == self._thread
        if not ours or error is None or error is self._earlier_error or self._retries:
            return True
        if isinstance(error, FellBack | torch.OutOfMemoryError):
            raise error
        raise FellBack(self._mode, f"failed with {type(error).__name__}", str(error)) from error


class AttentionWatch(TorchFunctionMode):
    """Sees what another pack's code in a block's slot does with that block's attention module.

    It tells a replacement that computes the attention by itself from one that skips the block: a cache may normalise,
    modulate, compare and add, but has no use for the qkv projection or an attention kernel. And it counts the rows that
    reach the output projection, which are all the rows whose attention was computed, by whichever kernel.
    """

    def __init__(self, qkv_weights: Sequence[Tensor], rows: int, hidden: int, inner: int) -> None:
        super().__init__()
        self._weights, self._qkv_shape, self._output_widths = qkv_weights, (rows, 3 * inner), (inner, hidden)
        self.computed = False
        self.finished_rows = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            # Prefetched and quantised weights reach the operation as copies, so its shapes are looked at too.
            name = func.__name__
            projects = any(word in name for word in ("linear", "mm", "matmul")) and result.ndim > 1
            self.computed = self.computed or (
                any(word in name for word in ("attention", "attn"))
                or any(arg is weight for arg in args for weight in self._weights)
                or (projects and result.shape[-2:] == self._qkv_shape)
            )
            given = args[0].shape[-1:] if args and isinstance(args[0], Tensor) else ()
            if projects and (*given, result.shape[-1]) == self._output_widths:
                self.finished_rows += result.shape[:-1].numel()
        return result
