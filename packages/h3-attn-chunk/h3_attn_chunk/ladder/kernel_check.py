"""Whether another pack's attention kernel may be given a few heads at a time."""

from functools import partial
from typing import Any

from torch import Tensor

from .._common import host
from .._common.model.attention import OVERRIDE_SLOT, owner
from ..tuning import CHECK_ROWS
from . import sample_checks


class KernelCheck:
    """Of one run. A kernel may act only in some blocks or steps, so it gets a short sample before each attention.

    It may also act only on a sequence of the clip's length, so once in a model call it gets two heads of that length.
    If it refuses the short sample only in some blocks, those are where it acts, and one of them gets the long one too.
    """

    def __init__(self, trusted: bool, builds_scores: bool) -> None:
        """A `trusted` override is known to work head by head. It may keep state, and so never gets a sample."""
        self._trusted, self._builds_scores = trusted, builds_scores
        self._faults: dict[str, str] = {}
        self._tried_at_length: set[bool] = set()  # by whether the short sample was refused

    def begin_call(self) -> None:
        self._tried_at_length.clear()

    def fault(self, attn: Any, x: Tensor, options: host.Options, kernel: Any) -> str | None:
        """Why `kernel`, which `attn` would call with these options, must get all heads at once."""
        name = owner(kernel)
        if name not in self._faults and not (self._trusted and kernel is options.get(OVERRIDE_SLOT)):
            attend = partial(host.attention.attend, attn, options=options)
            check = partial(sample_checks.head_fault, kernel, attend, x, attn.head_dim)
            fault = check(attn.heads, 2 * CHECK_ROWS)
            refused = fault == sample_checks.REFUSES
            # The scores of two whole heads are more than a chunked block holds.
            if refused not in self._tried_at_length and (refused or not (fault or self._builds_scores)):
                self._tried_at_length.add(refused)
                fault = check(2, len(x))
            elif refused:
                fault = None
            if fault:
                self._faults[name] = f"its kernel {name} {fault}"
        return self._faults.get(name)
