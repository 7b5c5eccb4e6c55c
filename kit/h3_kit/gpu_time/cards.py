"""The cards, and how long a kernel takes on each."""

import math
from typing import Literal, NamedTuple

Arithmetic = Literal["int8", "16 bits", "fp32", "int8 attention", "sparse attention"]

# The shares of a data sheet's peak that kernels reach. The first four are fitted to one block on an RTX 4090.
_BANDWIDTH_SHARE = 0.87
_INT8_SHARE = 0.90
_INT8_ATTENTION_SHARE = 0.686
_SPARSE_PAIR_COST = 1.28  # against a pair of dense int8 attention
_FLOAT_SHARE = 0.95  # assumed, for cuBLAS and flash attention
_KERNEL_SECONDS = 3e-6  # assumed: to start a kernel and drain it


class Kernel(NamedTuple):
    name: str
    traffic: float  # bytes read and written in the card's memory
    operations: float = 0.0  # a multiplication and an addition are two
    arithmetic: Arithmetic = "fp32"
    tiles: int = 1  # the thread blocks among which the operations are shared
    slowest_tile: float = 0.0  # the operations that one multiprocessor could do while the longest tile runs


class Gpu(NamedTuple):
    """From NVIDIA's data sheets. Rates are dense, in 10¹² operations a second."""

    name: str
    gib: float
    multiprocessors: int
    gigabytes_a_second: float
    int8: float
    half: float  # bf16 that accumulates in fp32
    fp32: float
    int8_attention_share: float = _INT8_ATTENTION_SHARE
    link_gigabytes_a_second: float = 22.0  # assumed: pinned memory over 16 lanes of PCIe 4

    def rate(self, arithmetic: Arithmetic) -> float:
        attention = self.int8 * self.int8_attention_share
        rates = {
            "int8": self.int8 * _INT8_SHARE,
            "16 bits": self.half * _FLOAT_SHARE,
            "fp32": self.fp32 * _FLOAT_SHARE,
            "int8 attention": attention,
            "sparse attention": attention / _SPARSE_PAIR_COST,
        }
        return rates[arithmetic] * 1e12

    def seconds(self, kernel: Kernel) -> float:
        """The longer of its arithmetic and its traffic. Multiprocessors that get no tile in the last wave stay idle."""
        moving = kernel.traffic / (self.gigabytes_a_second * 1e9 * _BANDWIDTH_SHARE)
        if not kernel.operations:
            return _KERNEL_SECONDS + moving
        waves = math.ceil(kernel.tiles / self.multiprocessors)
        on_the_busiest = max(waves * kernel.operations / kernel.tiles, kernel.slowest_tile)
        return _KERNEL_SECONDS + max(moving, on_the_busiest * self.multiprocessors / self.rate(kernel.arithmetic))


RTX_4090 = Gpu("RTX 4090", 24, 128, 1008, int8=660.6, half=165.2, fp32=82.6)
# SageAttention alone was measured at 125 on this card, by the authors of Veda.
RTX_5070 = Gpu("RTX 5070", 12, 48, 672, int8=246.9, half=61.7, fp32=30.9, int8_attention_share=125 / 246.9)
RTX_3060 = Gpu("RTX 3060", 12, 28, 360, int8=101.9, half=25.5, fp32=12.7)
GPUS = (RTX_4090, RTX_5070, RTX_3060)
