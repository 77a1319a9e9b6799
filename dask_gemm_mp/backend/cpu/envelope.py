"""Leaving out the parts of a BLAS call that are zero, as in banded and triangular tiles."""

from __future__ import annotations

import itertools

import numpy as np

from dask_gemm_mp.tile.devices import Array, Floats, Mask
from dask_gemm_mp.tile.memory import temporary

#: The rows, inner indices and columns of a part of a product.
Part = tuple[slice, slice, slice]

#: With a shorter side, reading the operands once more costs too much of what can be saved.
_LEAST_SIDE = 192
#: Rows and columns are cut into at most this many strips, of at least this width.
_MOST_STRIPS, _LEAST_WIDTH = 16, 64
#: BLAS copies the other operand for each strip, which takes as long as this many more rows would.
_COPY_ROWS = 32
#: A corner looks empty if a square of this side is below this share of the largest corner entry.
_CORNER, _FAINT = 32, 2.0**-50


def has_zero_corner(x: Array, y: Array) -> bool:
    """Whether `parts` is worth its pass over `x` and `y`. Of full ones this reads 8 entries."""
    return min(*x.shape, y.shape[1]) >= _LEAST_SIDE and any(map(_has_empty_corner, (x, y)))


def _has_empty_corner(x: Array) -> bool:
    ends = {0: slice(_CORNER), -1: slice(-_CORNER, None)}
    corners = {(i, j): abs(x.item(i, j)) for i in ends for j in ends}
    faint = _FAINT * max(corners.values())
    return any(
        size <= faint and abs(x[ends[i], ends[j]]).max() <= faint
        for (i, j), size in corners.items()
    )


def parts(x: Array, y: Array, negligible: float) -> list[Part]:
    """Disjoint parts of ``x @ y`` that hold every term above `negligible`, or not finite."""
    with np.errstate(all="ignore"):
        (rows, a), (cols, b) = _column_sums(x), _column_sums(y.T)
        # Zero times NaN or inf is NaN, so such terms are kept.
        needed = ~(a[:, :, None] * b.T <= negligible)
    whole = [(slice(0, len(x)), slice(0, len(y)), slice(0, y.shape[1]))]
    by_cols = [part[::-1] for part in _strips(needed.T, cols, rows)]
    return min(whole, _strips(needed, rows, cols), by_cols, key=lambda own: sum(map(_cost, own)))


def _column_sums(x: Array) -> tuple[list[int], Floats]:
    """Where strips of rows begin and end, and the sum of the magnitudes in each column of each."""
    count = min(len(x) // _LEAST_WIDTH, _MOST_STRIPS)
    cuts = [len(x) * n // count for n in range(count + 1)]
    strips = (x[start:stop] for start, stop in itertools.pairwise(cuts))
    sizes = (np.abs(strip, out=temporary("strip", strip, x.dtype)) for strip in strips)
    return cuts, np.array([np.ones(len(s), x.dtype) @ s for s in sizes], np.float64)


def _strips(needed: Mask, rows: list[int], cols: list[int]) -> list[Part]:
    """For each strip of rows, the least part that holds its `needed` terms (i, l, j)."""
    found = []
    for i, own in enumerate(needed):
        (inner,), (j,) = own.any(1).nonzero(), own.any(0).nonzero()
        if len(j):
            down, across = slice(rows[i], rows[i + 1]), slice(cols[j[0]], cols[j[-1] + 1])
            found.append((down, slice(inner[0], inner[-1] + 1), across))
    return found


def _cost(part: Part) -> int:
    m, k, n = (int(side.stop - side.start) for side in part)
    return k * (m * n + _COPY_ROWS * (m + n))
