"""The table of backends: each one's function in the host, needs and limits, and the sign that it ran."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from .. import tuning
from .._common import host
from .._common.model.limits import SAGE3_SCORES, Limit
from ..watch import Sign
from . import needs
from .needs import Lack, Need, Target


class Unavailable(RuntimeError):
    def __init__(self, mode: str, lack: Lack) -> None:
        cause = f" ({lack.cause})" if lack.cause else ""
        super().__init__(f"{mode} is unavailable in this ComfyUI runtime: {lack.constraint}{cause}. {lack.way_out}")
        self.lack = lack


@dataclass(frozen=True)
class Backend:
    mode: str
    function: str  # its name in the host's attention module
    registered_as: str  # its name in the host's registry
    sign: Sign | None = None  # None: torch chooses one of its SDPA kernels in each call
    kernel: str | None = None  # what the receipt calls it
    package: str | None = None  # whose version the receipt gives beside the kernel
    since: str = "0.30"  # the first ComfyUI that has it
    needs: tuple[Need, ...] = ()  # checked in order
    tolerance: float = tuning.EXACT_TOLERANCE
    limit: Limit = field(default_factory=Limit)
    queries_per_score: int = 0  # how many queries share a row of its score matrix, or 0 if it builds none
    least_queries: int = 0  # with fewer, the host's function would turn to another kernel
    overwrites_keys: bool = False

    def resolve(self, target: Target) -> Any:
        """The host's function for this backend, if all that it needs is there."""
        function = host.attention.attention_function(self.function)
        if function is None:
            way_out = f"Update it to {self.since} or later, or choose mode pytorch."
            raise Unavailable(self.mode, Lack("this ComfyUI is too old", way_out))
        for need in self.needs:
            if lack := need(target):
                raise Unavailable(self.mode, lack)
        # The registry keeps the function that the host defined, whatever has been put under its name since.
        registered = host.attention.registered_attention(self.registered_as) or function
        if inspect.unwrap(function) is not inspect.unwrap(registered):
            raise Unavailable(self.mode, needs.replaced(self.function, function))
        return function

    def kernel_name(self) -> str | None:
        return f"{self.kernel} {host.installed.package_version(self.package)}" if self.package else self.kernel


_TABLE = (
    Backend("pytorch", "attention_pytorch", "pytorch"),
    Backend(
        "ck_int8",
        "attention_comfy_kitchen_int8",
        "comfy_kitchen_int8",
        Sign(functions=("comfy_kitchen.int8_attention", "comfy_kitchen.prequantize_int8_attention")),
        kernel="comfy-kitchen int8",
        since="0.32",
        needs=(needs.kitchen, needs.gpu, needs.int8_kernels, needs.head_sizes(range(1, 257), "256 at most")),
        tolerance=tuning.INT8_TOLERANCE,
        limit=Limit(row_tile=128, head_tile=64),
    ),
    Backend(
        "sage",
        "attention_sage",
        "sage",
        Sign(functions=("sageattention.sageattn",)),
        kernel="SageAttention",
        package="sageattention",
        needs=(
            needs.package("sage", "sageattention", "SageAttention 2 and Triton"),
            needs.gpu,
            needs.capability((7, 5), "RTX 20"),
            needs.sage_precision,
            needs.head_sizes(range(1, 129), "128 at most"),
        ),
        tolerance=tuning.SAGE_TOLERANCE,
        # Its CUDA code has unsigned offsets, which last to 199,729 rows, but its Triton code has signed ones.
        limit=Limit(row_tile=128, head_tile=64),
        overwrites_keys=True,  # Version 1 centres them in place, if it is asked to.
    ),
    Backend(
        "sage3",
        "attention3_sage",
        "sage3",
        Sign(functions=("sageattn3.sageattn3_blackwell",)),
        kernel="SageAttention 3,",
        package="sageattn3",
        needs=(
            needs.package("sage3", "sageattn3", "SageAttention 3"),
            needs.gpu,
            needs.capability((12, 0), "RTX 50"),
            needs.half_precision,
            needs.head_sizes((64, 128), "64 or 128"),
        ),
        tolerance=tuning.SAGE3_TOLERANCE,
        limit=Limit(row_tile=128, scores=SAGE3_SCORES),
        queries_per_score=128,
        least_queries=1025,
        overwrites_keys=True,
    ),
    Backend(
        "flash",
        "attention_flash",
        "flash",
        Sign(operator="ops.comfy.flash_attn.default"),
        kernel="flash-attn",
        package="flash_attn",
        needs=(
            needs.package("flash", "flash_attn", "flash-attn 2"),
            needs.gpu,
            needs.capability((8, 0), "RTX 30"),
            needs.half_precision,
            needs.head_sizes(range(1, 257), "256 at most"),
            needs.own_flash_kernel,
        ),
    ),
    Backend(
        "xformers",
        "attention_xformers",
        "xformers",
        Sign(functions=("xformers.ops.memory_efficient_attention",)),
        kernel="xformers",
        package="xformers",
        needs=(needs.package("xformers", "xformers", "an xformers built for your torch and GPU"), needs.gpu),
    ),
    Backend(
        "sub_quad",
        "attention_sub_quad",
        "sub_quad",
        Sign(operator="baddbmm"),
        kernel="ComfyUI sub-quadratic",
        queries_per_score=1,
    ),
    Backend(
        "split",
        "attention_split",
        "split",
        Sign(operator="Tensor.softmax", retries=True),
        kernel="ComfyUI split",
        queries_per_score=1,
    ),
)
BACKENDS = {backend.mode: backend for backend in _TABLE}
