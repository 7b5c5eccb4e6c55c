"""The node's modes, and the overrides that run them."""

from .choosing.fastest import FASTEST, FastestOverride
from .kernels.backends import BACKENDS
from .kernels.override import StrictOverride
from .sparse.override import SparseOverride
from .sparse.sol import SPARSE

MODES = (*BACKENDS, FASTEST, SPARSE)

Override = StrictOverride | FastestOverride | SparseOverride
