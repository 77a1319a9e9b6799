"""Finding the pairs of a patch that their bounds cannot rule out.

The array code here runs on a GPU and without Numba, and is the reference for the compiled loops.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.pairs.dots import CACHED_ENTRIES, cut, find_loops
from dask_gemm_mp.pairs.estimates import Terms
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.memory import temporary


class Patch(NamedTuple):
    """The sums of some rows with some columns, on the task's device, and how to read them."""

    sums: Array
    left: Terms
    right: Terms
    absolute: bool
    diagonal: bool  #: Whether its rows and columns are the same rows of one operand.


class Survivors(NamedTuple):
    """Pairs, with bounds on their scores. A bound that is NaN says nothing."""

    rows: Array  #: These two are int32.
    cols: Array
    lowers: Floats
    uppers: Floats

    def take(self, chosen: Array) -> Survivors:
        return Survivors(*(x.take(chosen) for x in self))


def join(parts: list[Survivors]) -> Survivors:
    return Survivors(*map(np.concatenate, zip(*parts, strict=True)))


def _find_loops(patch: Patch) -> Any:
    return find_loops(patch.sums.size) if isinstance(patch.sums, np.ndarray) else None


def find_survivors(
    patch: Patch, row_floors: Floats, col_floors: Floats, most: int
) -> Survivors | None:
    """Give the pairs that may reach the floor of their row or column, or None if over `most` do.

    Of a diagonal patch, it gives only pairs above the diagonal.
    """
    sums, left, right, absolute, diagonal = patch
    if loops := _find_loops(patch):
        dtypes = np.int32, np.int32, np.float64, np.float64
        out = tuple(temporary(f"survivors {n}", sums, x, (most,)) for n, x in enumerate(dtypes))
        count = loops.scan(sums, left, right, (row_floors, col_floors), absolute, diagonal, out)
        return None if count < 0 else Survivors(*(x[:count].copy() for x in out))

    xp = devices.library_of(sums)
    row_floors, col_floors = xp.asarray(row_floors), xp.asarray(col_floors)
    parts = []
    for strip, scores, bounds in _score_strips(patch):
        with np.errstate(all="ignore"):
            uppers = scores + bounds
            survives = ~((uppers < row_floors[strip, None]) & (uppers < col_floors))
            if diagonal:
                survives &= ~xp.tri(*survives.shape, strip.start, dtype=bool)
            places = xp.flatnonzero(survives)
            most -= len(places)
            if most < 0:
                return None
            found = places, scores.take(places) - bounds.take(places), uppers.take(places)
        places, lowers, uppers = (devices.move(x, "cpu") for x in found)
        rows, cols = np.divmod(places.astype(np.int32), sums.shape[1])
        parts.append(Survivors(rows + strip.start, cols, lowers, uppers))
    return join(parts)


def fold_lower_bounds(patch: Patch, groups: int) -> tuple[Floats, Floats]:
    """Give each row's best lower bound among the columns j with each j mod `groups`.

    The second array has the same for each column. The diagonal does not count.
    """
    sums, left, right, absolute, diagonal = patch
    height, width = sums.shape
    across = np.full((height, groups), -np.inf)
    down = np.full((groups, width), -np.inf)
    if loops := _find_loops(patch):
        loops.fold(sums, left, right, absolute, diagonal, across, down)
        return across, down.T

    xp = devices.library_of(sums)
    for strip, scores, bounds in _score_strips(patch):
        with np.errstate(all="ignore"):
            lowers = scores - bounds
        lowers = xp.where(xp.isnan(lowers), -np.inf, lowers)
        if diagonal:
            xp.fill_diagonal(lowers[:, strip], -np.inf)
        across[strip] = _fold_rows(lowers.T, groups).T
        np.maximum(down, np.roll(_fold_rows(lowers, groups), strip.start, 0), out=down)
    return across, down.T


def _fold_rows(matrix: Array, groups: int) -> Floats:
    """Give the largest of the rows i with each i mod `groups`, on the host."""
    height, width = matrix.shape
    padded = devices.library_of(matrix).empty((height + -height % groups, width))
    padded[:height] = matrix
    padded[height:] = -np.inf
    return devices.move(padded.reshape(-1, groups, width).max(0), "cpu")


def _score_strips(patch: Patch) -> Iterator[tuple[slice, Array, Array]]:
    """Yield strips of rows, with their estimated scores and the bounds on the errors of those."""
    sums, left, right, absolute, _ = patch
    xp = devices.library_of(sums)
    height, width = sums.shape
    by_row, by_col = xp.asarray(np.array(left)), xp.asarray(np.array(right))
    norms_and_errors = xp.asarray(np.array([right.norms, right.errors]))
    is_shifted = left.shifts.any()
    for strip in cut(height, CACHED_ENTRIES // width if xp is np else height):
        with np.errstate(all="ignore"):
            scores = sums[strip] * by_col[0]
            scores *= by_row[0, strip, None]
            if is_shifted:
                scores -= by_row[1, strip, None] * by_col[1]
            bounds = by_row[2:, strip].T @ norms_and_errors
        yield strip, xp.abs(scores, out=scores) if absolute else scores, bounds
