"""The trial when the node runs: a small attention call, made as an H3 block makes it, on random numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import tuning
from ._common import host
from ._common.host.out_of_memory import is_out_of_memory
from ._common.model.attention import OVERRIDE_SLOT
from .evidence.reference import Reference
from .evidence.tally import TALLY_KEY, Findings, Tally
from .evidence.trials import Choice
from .evidence.watch import FellBack
from .kernels.backends import Backend, Unavailable
from .kernels.needs import Lack, Target, type_name
from .kernels.override import StrictOverride, require_slot
from .modes import Override
from .sparse import sol
from .sparse.order import TILE


@dataclass(frozen=True)
class Trial:
    attn: Any  # a block's attention module
    dtype: torch.dtype
    device: torch.device

    @property
    def target(self) -> Target:
        return Target(self.device, self.dtype, self.attn.head_dim)

    def proven(self, backend: Backend) -> StrictOverride:
        """An override for `backend`, once it has all that it needs and has given a right answer."""
        override = StrictOverride(backend, backend.resolve(self.target))
        self.require_right(override)
        return override

    def require_right(self, override: StrictOverride) -> None:
        options = {OVERRIDE_SLOT: override}
        self._require_right(override.mode, override.backend.tolerance, lambda fused: self._call(fused, options))

    def require_sparse_kernel(self) -> None:
        """With every tile kept, its answer must be that of dense attention."""
        if lack := sol.lack(self.target):
            raise Unavailable(sol.SPARSE, lack)

        def attend(fused: Tensor) -> Tensor:
            q, k, v = (part[None].contiguous() for part in fused.to(self.device).unbind(1))
            return sol.attend(q, k, v, threshold=0.0, exact_tiles=math.ceil(len(fused) / TILE)).flatten(2)

        self._require_right(sol.SPARSE, tuning.SOL_TOLERANCE, attend)

    def _require_right(self, mode: str, tolerance: float, attend: Callable[[Tensor], Tensor]) -> None:
        fused = self._fused()
        reference = Reference(*_views(fused), {"overall": (0, tuning.CHECKED_ROWS)})
        failed = f"a trial call ({type_name(self.dtype)}, heads of {self.attn.head_dim}, on {self.device}) failed"
        way_out = "Update torch, the kernel's package and the GPU driver, or choose another mode."
        try:
            (error,) = reference.errors(attend(fused).cpu()).values()
        except FellBack as raised:
            raise Unavailable(mode, Lack(f"{failed}: the kernel {raised.what_happened}", way_out)) from raised
        except Exception as raised:  # A kernel may raise anything, and each is the answer that the trial asks for.
            if is_out_of_memory(raised):  # That says nothing of the kernel.
                raise
            raise Unavailable(mode, Lack(f"{failed} with {type(raised).__name__}: {raised}", way_out)) from raised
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
        tally = Tally(Findings(choice=Choice(mode)))
        self._call(self._fused(), {**options, TALLY_KEY: tally})
        if not tally.calls:
            raise RuntimeError(
                "H3 Strict Attention installed its override, but H3's attention does not call it: another pack has "
                "replaced ComfyUI's optimized_attention. Disable that pack and restart ComfyUI."
            )

    def _fused(self) -> Tensor:
        shape = tuning.CHECKED_ROWS, 3, tuning.CHECKED_HEADS, self.attn.head_dim
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(self.dtype)

    def _call(self, fused: Tensor, options: host.Options) -> Tensor:
        return host.attention.attend(self.attn, *_views(fused.to(self.device)), options)


def _views(fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as `[1, heads, rows, head_dim]` views of `[rows, 3, heads, head_dim]`."""
    q, k, v = (part.transpose(0, 1).unsqueeze(0) for part in fused.unbind(1))
    return q, k, v
