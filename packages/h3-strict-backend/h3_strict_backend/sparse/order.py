"""The order in which the sparse kernel gets the rows. It keeps or drops whole tiles of 64, so those should be alike."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 64  # The kernel calls these blocks. Here that word is taken by the model's.

Grid = tuple[int, int, int]  # the picture's frames, lines and columns, in rows of the sequence


@dataclass(frozen=True)
class Order:
    rows: Tensor  # which row of the sequence stands at each place. Only the picture's have moved.
    sound_start: int
    picture_start: int

    @classmethod
    def of(cls, grid: Grid, sound_rows: int, all_rows: int, device: torch.device) -> "Order":
        picture = in_strips(grid, device)
        start = all_rows - len(picture)
        return cls(torch.cat([torch.arange(start, device=device), start + picture]), start - sound_rows, start)

    @property
    def exact_tiles(self) -> int:
        """The first tiles hold text, references and sound. They are never pooled, and their queries see every key."""
        return -(-self.picture_start // TILE)


def in_strips(grid: Grid, device: torch.device) -> Tensor:
    """Each frame's rows in strips of 8 lines, column by column, so that a tile is a square of the picture.

    Each strip runs back the way that the last one came, as the kernel always keeps the tiles before and after a
    query's own: this way those are its neighbours in the picture too.
    """
    _, lines, columns = grid
    frame, line, column = torch.meshgrid(*(torch.arange(size, device=device) for size in grid), indexing="ij")
    height = math.isqrt(TILE)
    strips_a_frame = math.ceil(lines / height)
    strip = frame * strips_a_frame + _there_and_back(line // height, strips_a_frame, frame)
    return (strip * columns + _there_and_back(column, columns, strip)).flatten().argsort(stable=True)


def _there_and_back(position: Tensor, length: int, lap: Tensor) -> Tensor:
    return torch.where(lap % 2 == 0, position, length - 1 - position)
