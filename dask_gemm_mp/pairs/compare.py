"""Comparing panels of rows, and keeping the pairs that qualify."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.pairs.rows import Rows
from dask_gemm_mp.tile.devices import Array, Floats

#: For the panel that starts at each row: scores that `top` pairs of each of its rows reach.
Thresholds = Mapping[int, Floats]


class Criterion(NamedTuple):
    """Which pairs qualify. A pair's *score* is its value, or with `absolute` its magnitude."""

    above: float | None = None
    top: int | None = None
    absolute: bool = False


class Entries(NamedTuple):
    """Pairs and their values, on the host."""

    rows: Array
    cols: Array
    values: Array


class TooManyPairs(MemoryError):
    """More pairs qualify than a `Found` may hold."""


def merge(parts: Sequence[Entries], criterion: Criterion) -> Entries:
    """Join entries for different pairs, keep each row's `top`, and sort by row and column."""
    rows, cols, values = (np.concatenate(x) for x in zip(*parts, strict=True))
    if criterion.top is not None:
        order = np.lexsort((cols, -(abs(values) if criterion.absolute else values), rows))
        ranks = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        rows, cols, values = (x[order[ranks < criterion.top]] for x in (rows, cols, values))
    order = np.lexsort((cols, rows))
    return Entries(rows[order], cols[order], values[order])


def multiply(x: Rows, y: Rows) -> Array:
    """Give the values of all pairs of two small panels, on the host."""
    return x.values @ y.values.T


class Found:
    """What one task has found so far, over many pairs of panels."""

    def __init__(
        self,
        criterion: Criterion,
        symmetric: bool = False,
        limit: int | None = None,
        thresholds: Sequence[Thresholds] = (),
    ) -> None:
        self.criterion = criterion
        self.symmetric = symmetric
        self.limit = limit
        self._parts = [Entries(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, "f4"))]

    def compare(self, x: Rows, y: Rows) -> None:
        """Compare two panels. They are held until `settle`."""
        above, _, absolute = self.criterion
        values = multiply(x, y)
        keep = (abs(values) if absolute else values) >= np.float64(
            -np.inf if above is None else above
        )
        if self.symmetric and x.start == y.start:
            keep = np.triu(keep, 1)
        i, j = np.nonzero(keep)
        self._parts.append(Entries(i + x.start, j + y.start, values[i, j]))
        if self.symmetric:
            self._parts.append(Entries(j + y.start, i + x.start, values[i, j]))
        self._parts = [merge(self._parts, self.criterion)]
        if self.limit is not None and len(self._parts[0].rows) > self.limit:
            raise TooManyPairs(f"More than {self.limit:,} pairs qualify.")

    def settle(self) -> None:
        """Redo the pairs that were put off, and let go of the panels."""

    def entries(self) -> Entries:
        """Settle, and give the pairs, sorted by row and column."""
        return self._parts[0]

    def thresholds(self) -> Thresholds:
        """Give what another task may start from."""
        return {}
