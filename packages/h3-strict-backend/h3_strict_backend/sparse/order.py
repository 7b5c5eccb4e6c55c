"""The order in which the sparse kernel gets the rows. It keeps or drops whole tiles of 64, so those should be alike."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import tuning
from .._common.model.limits import Span
from .._common.run.layer import Segment
from ..reference import PICTURE, REFERENCE_VIDEO, SOUND
from .sol import NEIGHBOURS, TILE

Grid = tuple[int, int, int]  # a video's frames, lines and columns, in rows of the sequence
_CUBE = 4  # A tile is this many frames, lines and columns.


class Piece(NamedTuple):
    """A part of the host's sequence, such as the text or one reference."""

    start: int
    stop: int
    stream: str | None = None
    grid: Grid | None = None  # of a video that may be sparse


def pieces_of(layout: Any, sparse_references: bool) -> list[Piece]:
    """From the host's `PackedLayout`, in which stills and reference videos are of one kind."""
    pieces = []
    for start, stop, kind in layout.segments:
        piece = Piece(start, stop, SOUND if kind == "audio" else None)
        if kind == "video":
            piece = Piece(start, stop, PICTURE, _grid(layout.position_ids[start:stop]))
        elif kind == "ref_img" and sparse_references and (grid := _grid(layout.position_ids[start:stop]))[0] > 1:
            piece = Piece(start, stop, REFERENCE_VIDEO, grid)
        pieces.append(piece)
    return pieces


@dataclass(frozen=True)
class Order:
    """The rows that stay exact come first, and then the videos, each in cubes. Every piece stays together."""

    starts: dict[Piece, int]  # where each piece begins in this order
    device: torch.device

    @classmethod
    def of(cls, pieces: list[Piece], device: torch.device) -> "Order":
        starts, start = {}, 0
        for piece in sorted(pieces, key=lambda piece: piece.grid is not None):
            starts[piece], start = start, start + piece.stop - piece.start
        return cls(starts, device)

    @cached_property
    def length(self) -> int:
        return max(piece.stop for piece in self.starts)

    @cached_property
    def exact_tiles(self) -> int:
        """These hold text, stills, keyframes and sound. They are never pooled, and their queries see every key."""
        return -(-min(start for piece, start in self.starts.items() if piece.grid) // TILE)

    @cached_property
    def streams(self) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for piece, start in reversed(self.starts.items()):
            if piece.stream:
                spans[piece.stream] = start, spans.get(piece.stream, (0, start + piece.stop - piece.start))[1]
        return spans

    @cached_property
    def rows(self) -> Tensor:
        """Which row of the host's sequence stands at each place."""
        parts = []
        for piece, start in self.starts.items():
            if piece.grid:  # The video's last rows fill the tile that it starts in, so that each cube is one tile.
                parts.append(piece.start + in_cubes(piece.grid, self.device).roll(-start % TILE))
            else:
                parts.append(torch.arange(piece.start, piece.stop, device=self.device))
        return torch.cat(parts)

    @cached_property
    def places(self) -> Tensor:
        """Where each row of the host's sequence stands."""
        return self.rows.argsort()

    @property
    def moves_pieces(self) -> bool:
        """If it does not, then the host's own order has the same exact tiles and streams, and lacks only the cubes."""
        return any(piece.start != start for piece, start in self.starts.items())

    @property
    def sparse_pairs(self) -> float:
        """The share of all pairs of a query and a key in which neither is exact."""
        return max(0.0, 1 - self.exact_tiles * TILE / self.length) ** 2

    def left_out(self, kept: float) -> float:
        """The least share of all pairs that the kernel leaves out, if it is asked to keep `kept` of the tiles."""
        tiles = max(1, -(-self.length // TILE) - self.exact_tiles)
        return self.sparse_pairs * max(0.0, 1 - (max(1, round(kept * tiles)) + NEIGHBOURS) / tiles)

    def moved(self, segments: list[Segment]) -> list[Segment] | None:
        """The host's modulation for rows in this order, or None if a segment would not stay together."""
        moved: list[Segment] = []
        for first, last, row in segments:
            piece = next((piece for piece in self.starts if piece.start <= first and last <= piece.stop), None)
            if piece is None or (piece.grid and (first, last) != piece[:2]):
                return None
            start = self.starts[piece] + first - piece.start
            stop = start + last - first
            moved.append((start, stop, row[self.rows[start:stop] - first] if isinstance(row, Tensor) else row))
        return sorted(moved, key=lambda segment: segment[:2])


def permute_(hidden: Tensor, rows: Tensor) -> None:
    """In place and a few columns at a time: the host still holds the tensor, so a copy would stay beside it."""
    for columns in hidden.chunk(tuning.PERMUTED_IN_PARTS, dim=1):
        columns.copy_(columns[rows])


def in_cubes(grid: Grid, device: torch.device) -> Tensor:
    """A video's rows in strips of 4 frames and 4 lines, column by column, so that each 64 in a row are a cube.

    Each strip runs back the way that the last one came, as the kernel always keeps the tiles before and after a
    query's own: this way those are its neighbours in the video too.
    """
    _, lines, columns = grid
    frame, line, column = torch.meshgrid(*(torch.arange(size, device=device) for size in grid), indexing="ij")
    slab, strips = frame // _CUBE, math.ceil(lines / _CUBE)
    strip = slab * strips + _there_and_back(line // _CUBE, strips, slab)
    return (strip * columns + _there_and_back(column, columns, strip)).flatten().argsort(stable=True)


def _there_and_back(position: Tensor, length: int, lap: Tensor) -> Tensor:
    return torch.where(lap % 2 == 0, position, length - 1 - position)


def _grid(positions: Tensor) -> Grid:
    """From each row's time, height and width. They are on the CPU."""
    as_the_first = positions[:, :2] == positions[0, :2]
    frame_rows, columns = int(as_the_first[:, 0].sum()), int(as_the_first.all(1).sum())
    return len(positions) // frame_rows, frame_rows // columns, columns
