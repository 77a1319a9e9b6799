"""The process grid: which worker owns each tile, and which tiles share a block.

Tile (i, j) belongs to position (i mod P, j mod Q) of a P×Q grid, whose positions are folded onto
the workers that there are. A line is one row or one column of that grid. A block is a group of tile
rows crossed with a group of tile columns, where each group stays within one line.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Grid = tuple[int, int]
Ints = NDArray[np.int64]
#: A block's group of tile rows, and its group of tile columns.
BlockId = tuple[int, int]


def check_grid(grid: Any) -> Grid:
    valid = isinstance(grid, tuple | list) and len(grid) == 2
    if not valid or not all(isinstance(n, int | np.integer) and n >= 1 for n in grid):
        raise ValueError(f"grid must be two positive integers (P, Q), not {grid!r}")
    return int(grid[0]), int(grid[1])


def fit_grid(owners: int, numblocks: tuple[int, int]) -> Grid:
    """Return the squarest grid of `owners` among those that give the most owners a tile."""

    def preference(grid: Grid) -> tuple[int, int, int]:
        p, q = grid
        with_a_tile = min(p, numblocks[0]) * min(q, numblocks[1])
        return -with_a_tile, p + q, p

    grids = [(p, owners // p) for p in range(1, owners + 1) if owners % p == 0]
    return min(grids, key=preference)


@dataclass(frozen=True)
class BlockSize:
    """How large blocks should be."""

    side: int = 2048  #: From this many entries a side, BLAS runs at its full rate.
    limit: int = 8192  #: Memory allows no more entries a side than this.
    #: A product joins the blocks of its result up to this side, if there is such a limit.
    largest: int | None = None

    def count(self, length: int) -> int:
        """Return the number of groups to make of one worker's `length` entries on an axis.

        A few groups of about `side` let a product work through them in little memory. Past four,
        groups grow as far as the limit allows, to keep the graph small.
        """
        wanted = math.ceil(length / self.side)
        if wanted > 4:
            wanted = 2
        needed = math.ceil(length / self.limit)
        return max(1, wanted, needed)


@dataclass(frozen=True)
class Axis:
    """The tiles along one axis, in groups."""

    chunks: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    lines: tuple[int, ...]  #: The row or column of the process grid that each group is in.

    @classmethod
    def deal(
        cls, chunks: Sequence[int], classes: Ints, lines: int, block_size: BlockSize, least: int = 1
    ) -> Axis:
        """Group the tiles of each class. Class c lies on line c mod `lines`.

        A class gets `least` groups or more, if these can be about half of the block size's side.
        """
        sizes = np.asarray(chunks)
        placed = []
        for tile_class in np.unique(classes):
            tiles = np.flatnonzero(classes == tile_class)
            length = int(sizes[tiles].sum())
            half_sides = round(2 * length / block_size.side)
            count = max(block_size.count(length), min(least, half_sides))
            line = int(tile_class) % lines
            for group in _cut(tiles, sizes[tiles], count, block_size.limit):
                placed.append((group, line))
        return cls._from_groups(chunks, placed)

    @classmethod
    def _from_groups(cls, chunks: Sequence[int], placed: list[tuple[tuple[int, ...], int]]) -> Axis:
        """Make an axis from pairs of a group and its line, in the order of their first tiles."""
        groups, lines = zip(*sorted(placed), strict=True)
        return cls(tuple(chunks), groups, lines)

    @classmethod
    def singles(cls, chunks: tuple[int, ...]) -> Axis:
        """Put each tile in a group of its own."""
        return cls(chunks, tuple((t,) for t in range(len(chunks))), (0,) * len(chunks))

    def joined(self, count: int, limit: int | None) -> Axis:
        """Join the groups of each line into `count`, or into more if `limit` needs that."""
        sizes = np.asarray(self.chunks)
        placed = []
        for line in sorted(set(self.lines)):
            groups = [g for g, at in zip(self.groups, self.lines, strict=True) if at == line]
            tiles = np.concatenate(groups)
            length = int(sizes[tiles].sum())
            longest = limit or max(length, 1)
            wanted = max(count, math.ceil(length / longest))
            if wanted < len(groups):
                groups = list(_cut(tiles, sizes[tiles], wanted, longest))
            placed += [(group, line) for group in groups]
        return Axis._from_groups(self.chunks, placed)

    def by_line(self, tiles: Sequence[int]) -> list[tuple[list[int], tuple[int, ...]]]:
        """Split `tiles` by line. Return each line's positions in `tiles`, and the tiles at those.

        Within a line, they come in the order in which blocks hold them.
        """
        by_line: dict[int, list[int]] = {}
        for position in sorted(range(len(tiles)), key=lambda n: self.places[tiles[n]]):
            group, _ = self.places[tiles[position]]
            by_line.setdefault(self.lines[group], []).append(position)
        return [(positions, tuple(tiles[n] for n in positions)) for positions in by_line.values()]

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each tile, its group and its position there."""
        return {t: (g, n) for g, group in enumerate(self.groups) for n, t in enumerate(group)}

    @cached_property
    def line_lengths(self) -> list[int]:
        """The entries in each row or column of the process grid."""
        lengths: list[int] = np.bincount(self.lines, weights=self.lengths).astype(int).tolist()
        return lengths

    @cached_property
    def lengths(self) -> list[int]:
        """The entries in each group."""
        return [sum(self.chunks[t] for t in group) for group in self.groups]

    @cached_property
    def group_of(self) -> Ints:
        """The group of each tile."""
        result = np.empty(len(self.chunks), np.int64)
        for number, group in enumerate(self.groups):
            result[list(group)] = number
        return result

    def find_groups(self, tiles: Sequence[int]) -> list[int]:
        """Return the groups that hold any of `tiles`."""
        return sorted({self.places[tile][0] for tile in tiles})

    def total(self, values: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        """Sum an array with an entry per tile along `axis` to an entry per group."""
        starts = np.cumsum([0, *map(len, self.groups[:-1])])
        by_group = values.take(np.concatenate(self.groups), axis)
        return np.add.reduceat(by_group, starts, axis)


def _cut(tiles: Ints, sizes: Ints, count: int, limit: int) -> Iterator[tuple[int, ...]]:
    """Cut `tiles` into about `count` even runs. Only a run of one tile is longer than `limit`."""
    # Each tile goes to the run in which its middle falls.
    middles = np.cumsum(sizes) - sizes / 2
    parts = middles * count // max(sizes.sum(), 1)
    starts = np.flatnonzero(np.diff(np.minimum(parts, count - 1))) + 1
    for run, lengths in zip(np.split(tiles, starts), np.split(sizes, starts), strict=True):
        if len(run) > 1 and lengths.sum() > limit:
            half = len(run) // 2
            yield from _cut(run[:half], lengths[:half], 1, limit)
            yield from _cut(run[half:], lengths[half:], 1, limit)
        else:
            yield tuple(run.tolist())


@dataclass(frozen=True)
class Layout:
    """The blocks of a matrix and the owner of each."""

    rows: Axis
    cols: Axis
    grid: Grid
    #: Whether owners are numbered along the grid's rows ("C") or down its columns ("F").
    order: Literal["C", "F"] = "C"

    @classmethod
    def cyclic(cls, chunks: Sequence[Sequence[int]], grid: Grid, block_size: BlockSize) -> Layout:
        """Deal the tiles to `grid` in turn along both axes, and group them into blocks."""
        # Grouping both axes alike makes the columns of one operand match the rows of the next.
        alike = max(grid) % min(grid) == 0
        axes = []
        for sizes, lines in zip(chunks, grid, strict=True):
            period = max(grid) if alike else lines
            classes = np.arange(len(sizes)) % period
            axes.append(Axis.deal(sizes, classes, lines, block_size))
        rows, cols = axes
        return cls(rows, cols, grid)

    @property
    def chunks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.rows.chunks, self.cols.chunks

    @property
    def size(self) -> int:
        """The number of owners."""
        return self.grid[0] * self.grid[1]

    @property
    def T(self) -> Layout:
        return Layout(self.cols, self.rows, self.grid[::-1], "C" if self.order == "F" else "F")

    @cached_property
    def owners(self) -> Ints:
        """The owner of each block."""
        steps = (1, self.grid[0]) if self.order == "F" else (self.grid[1], 1)
        owners: Ints = np.add.outer(
            np.multiply(self.rows.lines, steps[0]), np.multiply(self.cols.lines, steps[1])
        )
        return owners

    def blocks(self) -> Iterator[tuple[int, int]]:
        return itertools.product(range(len(self.rows.groups)), range(len(self.cols.groups)))

    def tiles_of(self, block: tuple[int, int]) -> tuple[Ints, ...]:
        """Return an index for a block's part of an array with an entry per tile."""
        return np.ix_(self.rows.groups[block[0]], self.cols.groups[block[1]])

    def per_block(self, per_tile: NDArray[Any]) -> NDArray[Any]:
        """Sum an array with an entry per tile to an entry per block."""
        return self.cols.total(self.rows.total(per_tile, 0), 1)

    def per_owner(self, per_tile: NDArray[Any]) -> NDArray[np.float64]:
        """Sum an array with an entry per tile to an entry per owner."""
        weights = self.per_block(per_tile).ravel()
        return np.bincount(self.owners.ravel(), weights, self.size).astype(np.float64)
