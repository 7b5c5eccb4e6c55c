"""The test when the node runs: a small attention call, made as an H3 block makes it, on random numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import tuning
from ._common import host
from ._common.host.out_of_memory import is_out_of_memory
from .evidence.reference import Reference
from .evidence.watch import FellBack
from .kernels.backends import Backend, Unavailable
from .kernels.kernel import Kernel
from .kernels.needs import Lack, Target, type_name
from .override import Override, require_slot
from .records import RECORD_KEY, CallRecord, RunRecord
from .sparse import sol


@dataclass(frozen=True)
class SelfTest:
    attn: Any  # a block's attention module
    dtype: torch.dtype
    device: torch.device

    @property
    def target(self) -> Target:
        return Target(self.device, self.dtype, self.attn.head_dim)

    def proven(self, backend: Backend) -> Kernel:
        """The kernel of `backend`, once it has all that it needs and has given a right answer."""
        kernel = Kernel(backend, backend.resolve(self.target))
        self.require_right(kernel)
        return kernel

    def require_right(self, kernel: Kernel) -> None:
        attend = partial(kernel, heads=tuning.CHECKED_HEADS, skip_reshape=True)
        self._require_right(kernel.mode, kernel.backend.tolerance, attend)

    def sparse_forms(self) -> tuple[str, ...]:
        """The forms that work here. Without the plain one there is no sparse attention."""
        if lack := sol.lack(self.target):
            raise Unavailable(sol.SPARSE, lack)
        forms = []
        for form in tuning.FORMS:
            # Only the last two tiles are not exact. They are neighbours, so the answer must be that of dense attention.
            attend = partial(sol.attend, form=form, kept=0.99, exact=math.ceil(tuning.CHECKED_ROWS / sol.TILE) - 2)
            try:
                self._require_right(sol.SPARSE, tuning.SOL_TOLERANCE, attend)
            except Unavailable:
                if form == tuning.PLAIN:
                    raise
            else:
                forms.append(form)
        return tuple(forms)

    def _require_right(self, mode: str, tolerance: float, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        reference = Reference(*self._inputs(torch.device("cpu")), {"overall": (0, tuning.CHECKED_ROWS)})
        failed = f"a trial call ({type_name(self.dtype)}, heads of {self.attn.head_dim}, on {self.device}) failed"
        way_out = "Update torch, the kernel's package and the GPU driver, or choose another mode."
        try:
            (error,) = reference.errors(attend(*self._inputs(self.device)).cpu()).values()
        except FellBack as raised:
            raise Unavailable(
                mode, Lack(f"{failed}: the kernel {raised.what_happened}", way_out, raised.cause)
            ) from raised
        except Exception as raised:  # A kernel may raise anything, and each is the answer that the trial asks for.
            if is_out_of_memory(raised):  # That says nothing of the kernel.
                raise
            raise Unavailable(mode, Lack(f"{failed} with {type(raised).__name__}", way_out, str(raised))) from raised
        allowed = max(tolerance, 2 * torch.finfo(self.dtype).eps)
        if not error <= allowed:  # NaN fails this test too.
            wrong = f"{error:.1%} from the reference, {allowed:.1%} allowed"
            lack = Lack(f"{failed}: {wrong if math.isfinite(error) else 'its answer is not finite'}", way_out)
            raise Unavailable(mode, lack)

    def require_bound(self, override: Override, mode: str, options: host.Options) -> None:
        """Prove that the function which H3's blocks call, given these options, arrives at `override`.

        `mode` is a backend that it can run, so that `fastest` does not make its choice on these random numbers.
        """
        require_slot(override, options)
        record = CallRecord(RunRecord(backend=mode))
        host.attention.attend(self.attn, *self._inputs(self.device), {**options, RECORD_KEY: record})
        if not record.found.calls:
            raise RuntimeError(
                "H3 Strict Attention installed its override, but H3's attention does not call it: another pack has "
                "replaced ComfyUI's optimized_attention. Disable that pack and restart ComfyUI."
            )

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as `[1, heads, rows, head_dim]` views of one `[rows, 3, heads, head_dim]`."""
        shape = tuning.CHECKED_ROWS, 3, tuning.CHECKED_HEADS, self.attn.head_dim
        fused = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, self.dtype)
        q, k, v = (part.transpose(0, 1).unsqueeze(0) for part in fused.unbind(1))
        return q, k, v
