"""Leaving out the parts of a BLAS call that are zero, as in banded and triangular tiles.

A precision map can skip only whole tiles, but the tiles on the diagonal of such matrices are mostly
or half zeros. With 2048 rows in tiles of 1024, this takes the CPU time of a product of two bands of
33 diagonals to about 1/15, and that of two triangles to about 0.6. For full operands, it costs a
read of their eight corner entries.
"""

from __future__ import annotations

import itertools

import numpy as np

from dask_gemm_mp.tile.devices import Array, Floats, Mask
from dask_gemm_mp.tile.memory import temporary

#: The rows, inner indices and columns of a part of a product.
Part = tuple[slice, slice, slice]

#: With a shorter side, reading the operands once more costs too much of what can be saved.
_LEAST_TRIMMED_SIDE = 192
#: Rows and columns are cut into at most this many strips.
_MOST_STRIPS = 16
#: A strip is at least this wide.
_LEAST_STRIP_WIDTH = 64
#: BLAS copies the other operand for each strip, which takes as long as this many more rows would.
_COPY_ROWS = 32
#: A corner is a square of this side.
_CORNER_SIDE = 32
#: A corner counts as zero if it is all below this share of the largest of the four corner entries.
_ZERO_SHARE = 2.0**-50


def has_zero_corner(x: Array, y: Array) -> bool:
    """Whether `find_parts` is worth its pass over `x` and `y`."""
    if min(*x.shape, y.shape[1]) < _LEAST_TRIMMED_SIDE:
        return False
    return _is_any_corner_zero(x) or _is_any_corner_zero(y)


def _is_any_corner_zero(x: Array) -> bool:
    """Look at a corner's square only if its outermost entry is small enough."""
    ends = {0: slice(_CORNER_SIDE), -1: slice(-_CORNER_SIDE, None)}
    corners = {(i, j): abs(x.item(i, j)) for i in ends for j in ends}
    threshold = _ZERO_SHARE * max(corners.values())
    return any(
        magnitude <= threshold and abs(x[ends[i], ends[j]]).max() <= threshold
        for (i, j), magnitude in corners.items()
    )


def find_parts(x: Array, y: Array, negligible: float) -> list[Part]:
    """Return disjoint parts of ``x @ y`` that hold every term above `negligible`, or not finite."""
    with np.errstate(all="ignore"):
        row_cuts, x_sums = _sum_strips(x)
        col_cuts, y_sums = _sum_strips(y.T)
        # Zero times NaN or inf is NaN, so such terms are kept.
        needed = ~(x_sums[:, :, None] * y_sums.T <= negligible)
    whole = [(slice(0, len(x)), slice(0, len(y)), slice(0, y.shape[1]))]
    by_rows = _enclose_strips(needed, row_cuts, col_cuts)
    by_cols = [part[::-1] for part in _enclose_strips(needed.T, col_cuts, row_cuts)]
    return min(whole, by_rows, by_cols, key=lambda parts: sum(map(_cost, parts)))


def _sum_strips(x: Array) -> tuple[list[int], Floats]:
    """Cut `x` into strips of rows. Return the cuts, and Σ|x| down each column of each strip."""
    count = min(len(x) // _LEAST_STRIP_WIDTH, _MOST_STRIPS)
    cuts = [len(x) * n // count for n in range(count + 1)]
    sums = []
    for start, stop in itertools.pairwise(cuts):
        strip = x[start:stop]
        magnitudes = np.abs(strip, out=temporary("strip", strip, x.dtype))
        sums.append(np.ones(len(strip), x.dtype) @ magnitudes)
    return cuts, np.array(sums, np.float64)


def _enclose_strips(needed: Mask, row_cuts: list[int], col_cuts: list[int]) -> list[Part]:
    """Return, for each strip of rows, the smallest part that holds its needed terms.

    `needed` is indexed by the strip of rows, the inner index and the strip of columns.
    """
    parts = []
    for i, terms in enumerate(needed):
        (inner,) = terms.any(1).nonzero()
        (col_strips,) = terms.any(0).nonzero()
        if len(col_strips):
            rows = slice(row_cuts[i], row_cuts[i + 1])
            cols = slice(col_cuts[col_strips[0]], col_cuts[col_strips[-1] + 1])
            parts.append((rows, slice(inner[0], inner[-1] + 1), cols))
    return parts


def _cost(part: Part) -> int:
    """Estimate the time of a part's call, in multiplications."""
    m, k, n = (int(side.stop - side.start) for side in part)
    return k * (m * n + _COPY_ROWS * (m + n))
