"""The checks made when the node runs, in their order, and then the patch."""

from functools import partial
from typing import Any

from . import tuning
from ._common import host
from ._common.model.attention import OVERRIDE_SLOT, SPARSE_FROM_ROWS, attention_of, override_owner, owner
from ._common.model.detect import compute_dtype, require_h3
from ._common.node.report import Reporter
from ._common.run.patch import patch_model
from .kernels.backends import BACKENDS, Unavailable
from .kernels.fastest import FASTEST, Fastest, RankingsByDevice
from .kernels.needs import Lack
from .override import Override, one_must_go
from .sampling.run import EarlierRuns, verified
from .self_test import SelfTest
from .sparse.call import SparseSettings
from .sparse.sol import SPARSE, idle_rows

MODES = (*BACKENDS, FASTEST, SPARSE)
REFERENCE_VIDEO_MODES = (SPARSE, "exact")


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
