"""The checks made when the node runs, in their order, and then the patch."""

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
from ._common.model.attention import OVERRIDE_SLOT, SPARSE_FROM_ROWS, attention_of, override_owner, owner
from ._common.model.detect import compute_dtype, require_h3
from ._common.node.report import Reporter
from ._common.run.patch import patch_model
from .kernels.backends import BACKENDS, Backend, Unavailable
from .kernels.fastest import FASTEST, Fastest, RankingsByDevice
from .kernels.kernel import Kernel
from .kernels.needs import Lack, Target, type_name
from .override import RECORD_KEY, CallRecord, Override, RunRecord, one_must_go, require_slot
from .reference import Reference
from .run import EarlierRuns, verified
from .sparse import sol
from .sparse.call import SparseSettings
from .sparse.sol import SPARSE, idle_rows
from .watch import FellBack

MODES = (*BACKENDS, FASTEST, SPARSE)
REFERENCE_VIDEO_MODES = (SPARSE, "exact")


@dataclass(frozen=True)
class SelfTest:
    """A small attention call, made as an H3 block makes it, on random numbers."""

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


def apply_strict(
    model: Any,
    mode: str,
    reporter: Reporter,
    earlier: EarlierRuns,
    max_error: float = tuning.DEFAULT_MAX_ERROR,
    max_sparse_error: float = tuning.DEFAULT_MAX_SPARSE_ERROR,
    sparse_from_rows: int = SPARSE_FROM_ROWS,
    reference_video: str = SPARSE,
) -> Any:
    net = _require_the_hosts_h3(model, reporter.title)
    if other := override_owner(model.model_options["transformer_options"]):
        raise ValueError(
            f"{reporter.title} refuses a MODEL that already has an attention override, from {other}. "
            f"{one_must_go(reporter.title)}"
        )
    test, sparse = SelfTest(attention_of(net), compute_dtype(model), model.load_device), None
    if mode == SPARSE:
        kernel = test.sparse_forms(), idle_rows(test.device)
        sparse = SparseSettings(max_sparse_error, sparse_from_rows, reference_video == SPARSE, *kernel)
    dense = test.proven(BACKENDS[mode]) if mode in BACKENDS else _fastest(test, max_error, earlier.trials)
    override = Override(mode, dense, test.attn.heads, sparse)

    clone = patch_model(
        model,
        "h3-strict-backend",
        reporter,
        partial(verified, override, reporter, earlier),
        attention_mode=f"{mode} within {max_sparse_error:g} from {sparse_from_rows} rows" if mode == SPARSE else mode,
        attention_workspace=override.workspace,
    )
    options = clone.model_options["transformer_options"]
    options[OVERRIDE_SLOT] = override
    test.require_bound(override, next(iter(dense.candidates)) if isinstance(dense, Fastest) else mode, options)
    return clone


def _require_the_hosts_h3(model: Any, title: str) -> Any:
    net = require_h3(model, title)
    patched = model.get_model_object("diffusion_model")  # This is what an object patch will put in its place.
    for found in (net, host.model.uncompiled(patched)):
        if type(found) is not host.model.h3_class():
            raise TypeError(
                f"{title} needs exactly ComfyUI's MiniMaxH3Model, but got {owner(found)}, whose attention "
                "it cannot vouch for. Remove this node, or use it on a video checkpoint from ComfyUI's own loader."
            )
    return net


def _fastest(test: SelfTest, max_error: float, rankings: RankingsByDevice) -> Fastest:
    candidates, unavailable = {}, {}
    for mode, backend in BACKENDS.items():
        try:
            candidates[mode] = test.proven(backend)
        except Unavailable as refusal:
            unavailable[mode] = refusal.lack
    if not candidates:
        causes = "; ".join(f"{mode}: {lack.constraint}" for mode, lack in unavailable.items())
        raise Unavailable(FASTEST, Lack(f"no backend can run ({causes})", unavailable["pytorch"].way_out))
    return Fastest(candidates, unavailable, max_error, test.attn.heads, rankings, test.target)
