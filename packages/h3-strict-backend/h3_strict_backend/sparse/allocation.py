"""Share a block's allowance of error among its heads, for the least work.

At a given *price* of work, a head takes the option with the least error² + price × work. Work is least when all heads
pay the same price: the highest at which their errors still fit.

H3 Low VRAM hands over a few heads at a time, and the clip must not depend on how many. So the heads choose in turn,
each from its own survey, from what is left of the allowance, and from a forecast of what the later heads will need.
A wrong forecast costs some work and adds no error, as any head can run dense.
"""

from bisect import bisect_right

import torch
from torch import Tensor

from .survey import Options

DENSE = 0  # the first of a head's options

# As multiples of the allowed error²: from a price at which no head gives up anything, to one at which all do.
_PRICES = torch.logspace(-2, 3, 101)


class Allocation:
    def __init__(
        self,
        heads: int,
        max_error: float,
        earlier: "Allocation | None",
        neighbour: "Allocation | None",
        dense_is_exact: bool = True,
    ) -> None:
        """`earlier` is this block's in the last step, and `neighbour` the block before in this step.

        A dense kernel that is not exact is taken to round as the sparse one does: both are int8 inside.
        """
        self._dense_is_exact = dense_is_exact
        self._heads, self._prices, self._left = heads, _PRICES * max_error**2, heads * max_error**2
        self.taken = 0  # heads that have chosen
        self._needs: Tensor = torch.zeros(heads, len(_PRICES))  # each head's error² at each price
        self._earlier_needs = earlier._needs if earlier else None
        self._others_needs = neighbour._needs if neighbour else self._needs[:0]
        # What the kernels' own arithmetic adds to each head's error², which only its real answer shows.
        self._rounding: Tensor = earlier._rounding.clone() if earlier else torch.zeros(heads)
        if neighbour and not earlier:
            self._rounding += neighbour._rounding.double().mean()

    @property
    def free(self) -> int:
        return self._heads - self.taken

    def choose(self, options: Options) -> list[int]:
        """An option for each of the next heads."""
        these = slice(self.taken, self.taken + len(options.shares))
        errors = options.squared_errors + self._rounding[these, None]
        if self._dense_is_exact:
            errors[:, DENSE] = 0
        at_price = (errors[:, None] + self._prices[:, None] * options.shares[:, None]).argmin(2)
        self._needs[these] = errors.gather(1, at_price)
        with_later_heads = (self._needs + self._forecast())[these]
        chosen = []
        for needs, choices, own in zip(with_later_heads.tolist(), at_price.tolist(), errors.tolist(), strict=True):
            affordable = bisect_right(needs, self._left)
            chosen.append(choices[affordable - 1] if affordable else DENSE)
            self._left -= own[chosen[-1]]
        self.taken = these.stop
        return chosen

    def learn(self, chosen: list[int], excess: Tensor) -> None:
        """Note how far the real error² of the heads that chose last lay above their survey's."""
        these = slice(self.taken - len(chosen), self.taken)
        unseen = (torch.tensor(chosen) == DENSE) & self._dense_is_exact
        self._rounding[these] = self._rounding[these].where(unseen, excess.clamp_min(0))

    def _forecast(self) -> Tensor:
        """`[heads, prices]`: for each head, the error² that all after it will need together."""
        if self._earlier_needs is not None:  # A head changes little from step to step.
            from_here_on = self._earlier_needs.flip(0).cumsum(0).flip(0)
            return torch.nn.functional.pad(from_here_on[1:], (0, 0, 0, 1))
        seen = torch.arange(1, self._heads + 1)[:, None]
        mean = (self._others_needs.sum(0) + self._needs.cumsum(0)) / (len(self._others_needs) + seen)
        return mean * (self._heads - seen)
