"""The checks made when the node runs, in their order, and then the patch."""

from functools import partial
from typing import Any

from . import tuning
from ._common import host
from ._common.model.attention import OVERRIDE_SLOT, attention_of, override_owner, owner
from ._common.model.detect import compute_dtype, require_h3
from ._common.node.inputs import require_choice, require_range
from ._common.node.report import Reporter
from ._common.run.patch import patch_model
from .choosing.fastest import FASTEST, FastestOverride
from .evidence.trials import Trials
from .kernels.backends import BACKENDS, Unavailable
from .kernels.needs import Lack
from .kernels.override import one_must_go
from .kernels.workspace import CallSize
from .modes import MODES as MODES
from .modes import Override
from .sampling.run import EarlierRuns, verified
from .sparse.override import SparseOverride
from .sparse.sol import SPARSE
from .trial import Trial


def apply_strict(
    model: Any,
    mode: str,
    reporter: Reporter,
    earlier: EarlierRuns,
    max_error: float = tuning.DEFAULT_MAX_ERROR,
    max_sparse_error: float = tuning.DEFAULT_MAX_SPARSE_ERROR,
    sparse_from_rows: int = tuning.DEFAULT_SPARSE_FROM_ROWS,
) -> Any:
    net = _require_the_hosts_h3(model, reporter.title)
    if other := override_owner(model.model_options["transformer_options"]):
        raise ValueError(
            f"{reporter.title} refuses a MODEL that already has an attention override, from {other}. "
            f"{one_must_go(reporter.title)}"
        )
    require_choice("mode", mode, MODES)
    require_range("max_error", max_error, 0, 1)
    require_range("max_sparse_error", max_sparse_error, 0, 1)
    require_range("sparse_from_rows", sparse_from_rows, 0, tuning.MOST_ROWS, whole=True)
    trial = Trial(attention_of(net), compute_dtype(model), model.load_device)
    override: Override
    if mode in BACKENDS:
        override, runnable = trial.proven(BACKENDS[mode]), mode
    else:
        if mode == SPARSE:
            trial.require_sparse_kernel()
        fastest = _fastest(trial, max_error, earlier.trials)
        override = SparseOverride(fastest, max_sparse_error, sparse_from_rows) if mode == SPARSE else fastest
        runnable = next(iter(fastest.candidates))

    clone = patch_model(
        model,
        "h3-strict-backend",
        reporter,
        partial(verified, override, reporter, earlier),
        attention_mode=f"{mode} within {max_sparse_error:g} from {sparse_from_rows} rows" if mode == SPARSE else mode,
        attention_workspace=partial(_workspace, override),
    )
    options = clone.model_options["transformer_options"]
    options[OVERRIDE_SLOT] = override
    trial.require_bound(override, runnable, options)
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


def _fastest(trial: Trial, max_error: float, trials: Trials) -> FastestOverride:
    candidates, unavailable = {}, {}
    for mode, backend in BACKENDS.items():
        try:
            candidates[mode] = trial.proven(backend)
        except Unavailable as refusal:
            unavailable[mode] = refusal.lack
    if not candidates:
        causes = "; ".join(f"{mode}: {lack.constraint}" for mode, lack in unavailable.items())
        raise Unavailable(FASTEST, Lack(f"no backend can run ({causes})", unavailable["pytorch"].way_out))
    return FastestOverride(candidates, unavailable, max_error, trial.attn.heads, trials, trial.target)


def _workspace(override: Override, **call: int) -> int:
    return override.workspace(CallSize(**{name: call[name] for name in CallSize._fields if name in call}))
