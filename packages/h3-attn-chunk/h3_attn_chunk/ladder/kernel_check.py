"""Whether another pack's attention kernel is to get all heads in one call, as it does in a stock run."""

from functools import partial
from typing import Any

from torch import Tensor

from .._common import host
from .._common.model.attention import owner
from ..host import kernels
from ..planning.hindrances import Hindrance as H
from ..tuning import CHECK_ROWS
from . import sample_checks
from .parts import PartSource


def needs_all_heads(source: PartSource, attn: Any, x: Tensor, options: host.Options) -> bool:
    """Of the kernel that `attn` would call with these options. It gets no sample unless it has to be cut."""
    findings, replaced = source.findings, host.attention.replaced_attention()
    if (kernel := replaced or kernels.their_override(options, findings.trusts_override)) is None:
        return False
    findings.hindrances |= H.THEIR_KERNEL if replaced else H.THEIR_OVERRIDE
    name = f"its kernel {owner(kernel)}"
    if not source.cuts_theirs:
        findings.note_spared("attention", source.index, f"{name} is another pack's")
        return True
    if not findings.faults.get(name):
        findings.faults[name] = _fault(source, attn, x, options)
    findings.note_sampled(f"the attention kernel {owner(kernel)}", findings.faults[name])
    if fault := findings.faults[name]:
        findings.note(H.WHOLE_KERNEL, "attention", source.index, f"{name} {fault}")
    return bool(fault)


def _fault(source: PartSource, attn: Any, x: Tensor, options: host.Options) -> str | None:
    """A kernel may act only in some blocks or steps, so it gets a short sample before each attention.

    It may also act only on a sequence of the clip's length, so once in a model call it gets two heads of that length.
    If it refuses the short sample only in some blocks, those are where it acts, and one of them gets the long one too.
    """
    check = partial(sample_checks.head_fault, partial(host.attention.attend, attn, options=options), x, attn.head_dim)
    fault, tried = check(attn.heads, 2 * CHECK_ROWS), source.findings.tried_at_length
    refused = fault == sample_checks.REFUSES
    # The scores of two whole heads are more than a chunked block holds.
    if refused not in tried and (refused or not (fault or source.findings.builds_scores)):
        tried.add(refused)
        return check(2, len(x))
    return None if refused else fault
