"""The process grid: which worker owns each tile, and which tiles share a block.

Tile (i, j) belongs to position (i mod P, j mod Q) of a P×Q grid, whose positions are folded onto
the workers that there are. A block is a group of tile rows crossed with a
group of tile columns, where each group stays within one row or column of the grid.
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
    """The squarest grid of `owners` among those that give the most owners a tile."""
    grids = [(p, owners // p) for p in range(1, owners + 1) if owners % p == 0]
    return min(
        grids, key=lambda g: (-min(g[0], numblocks[0]) * min(g[1], numblocks[1]), sum(g), g[0])
    )


@dataclass(frozen=True)
class BlockSize:
    """How large blocks should be."""

    side: int = 2048  #: From this many entries a side, BLAS runs at its full rate.
    limit: int = 8192  #: Memory allows no more entries a side than this.
    #: A product joins the blocks of its result up to this side, if there is such a limit.
    largest: int | None = None

    def count(self, length: int) -> int:
        """The number of groups to make of one worker's `length` entries on an axis.

        A few groups of about `side` let a product work through them in little memory. Past four,
        groups grow as far as the limit allows, to keep the graph small.
        """
        wanted = math.ceil(length / self.side)
        return max(1, wanted if wanted <= 4 else 2, math.ceil(length / self.limit))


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
        """Group the tiles of each class; class c is at line c mod `lines`."""
        sizes, groups = np.asarray(chunks), []
        for c in np.unique(classes):
            tiles = np.flatnonzero(classes == c)
            length = int(sizes[tiles].sum())
            count = max(block_size.count(length), min(least, round(2 * length / block_size.side)))
            for group in _cut(tiles, sizes[tiles], count, block_size.limit):
                groups.append((group, int(c) % lines))
        groups.sort()
        return cls(tuple(chunks), *map(tuple, zip(*groups, strict=True)))

    @classmethod
    def singles(cls, chunks: tuple[int, ...]) -> Axis:
        """Each tile in a group of its own."""
        return cls(chunks, tuple((t,) for t in range(len(chunks))), (0,) * len(chunks))

    def joined(self, count: int, limit: int | None) -> Axis:
        """This axis with the tiles of each line in `count` groups, or more to keep to `limit`."""
        sizes, joined = np.asarray(self.chunks), []
        for line in sorted(set(self.lines)):
            own = [group for group, at in zip(self.groups, self.lines, strict=True) if at == line]
            tiles = np.concatenate(own)
            length = int(sizes[tiles].sum())
            parts = max(count, math.ceil(length / (limit or max(length, 1))))
            fewer = _cut(tiles, sizes[tiles], parts, limit or length) if parts < len(own) else own
            joined += [(group, line) for group in fewer]
        return Axis(self.chunks, *map(tuple, zip(*sorted(joined), strict=True)))

    def by_line(self, tiles: Sequence[int]) -> list[tuple[list[int], tuple[int, ...]]]:
        """For each line that has any of `tiles`, their positions there and they, in block order."""
        found: dict[int, list[int]] = {}
        for at in sorted(range(len(tiles)), key=lambda n: self.places[tiles[n]]):
            found.setdefault(self.lines[self.places[tiles[at]][0]], []).append(at)
        return [(own, tuple(tiles[at] for at in own)) for own in found.values()]

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each tile, its group and its position there."""
        return {t: (g, n) for g, group in enumerate(self.groups) for n, t in enumerate(group)}

    @cached_property
    def line_lengths(self) -> list[int]:
        """The entries in each row or column of the process grid."""
        return np.bincount(self.lines, self.lengths).astype(int).tolist()  # type: ignore[no-any-return]

    @cached_property
    def lengths(self) -> list[int]:
        return [sum(self.chunks[t] for t in group) for group in self.groups]

    @cached_property
    def group_of(self) -> Ints:
        """The group of each tile."""
        result = np.empty(len(self.chunks), np.int64)
        for number, group in enumerate(self.groups):
            result[list(group)] = number
        return result

    def touching(self, tiles: Sequence[int]) -> list[int]:
        """The groups that hold any of `tiles`."""
        return sorted({self.places[tile][0] for tile in tiles})

    def total(self, values: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        """Sum an array with an entry per tile along `axis` to an entry per group."""
        starts = np.cumsum([0, *map(len, self.groups[:-1])])
        return np.add.reduceat(values.take(np.concatenate(self.groups), axis), starts, axis)


def _cut(tiles: Ints, sizes: Ints, count: int, limit: int) -> Iterator[tuple[int, ...]]:
    """About `count` even runs of `tiles`; only a run of one tile is longer than `limit`."""
    parts = (np.cumsum(sizes) - sizes / 2) * count // max(sizes.sum(), 1)
    starts = np.flatnonzero(np.diff(np.minimum(parts, count - 1))) + 1
    for run, lengths in zip(np.split(tiles, starts), np.split(sizes, starts), strict=True):
        if len(run) > 1 and lengths.sum() > limit:
            for side in (slice(len(run) // 2), slice(len(run) // 2, None)):
                yield from _cut(run[side], lengths[side], 1, limit)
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
        # Grouping both axes alike makes the columns of one operand match the rows of the next.
        alike = max(grid) % min(grid) == 0
        rows, cols = (
            Axis.deal(
                sizes, np.arange(len(sizes)) % (max(grid) if alike else lines), lines, block_size
            )
            for sizes, lines in zip(chunks, grid, strict=True)
        )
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
        """An index for a block's part of an array with an entry per tile."""
        return np.ix_(self.rows.groups[block[0]], self.cols.groups[block[1]])

    def per_block(self, per_tile: NDArray[Any]) -> NDArray[Any]:
        return self.cols.total(self.rows.total(per_tile, 0), 1)

    def per_owner(self, per_tile: NDArray[Any]) -> NDArray[np.float64]:
        weights = self.per_block(per_tile).ravel()
        return np.bincount(self.owners.ravel(), weights, self.size).astype(np.float64)
